"""Memoizing modules inside a denoiser, and the first use of that: cross-attention K/V."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from holdover.exact.cache import GRADIENTS, MIB, Budgeted, Bytes, ExactCache, Scope
from holdover.exact.keys import Unkeyable, chain, digest, tensor_key
from holdover.exact.store import Eviction
from holdover.exact.weights import Weights, is_library
from holdover.pipeline.hooks import Forward, denoisers, unwrap
from holdover.pipeline.ranks import anyone
from holdover.pipeline.targets import CHAIN_ENDS, text_modules
from holdover.pipeline.values import tensors

_CARRIED = digest("an activation")


class Memo:
    """The hooks of one cache on one denoiser, for one pipeline call."""

    def __init__(
        self, cache: "ModuleCache", scope: Scope, denoiser: nn.Module, modules: dict[str, nn.Module], portable: bool
    ) -> None:
        self.cache, self.scope = cache, scope
        self._keys: dict[str, bytes] | None = None
        self._stock = scope.survey(denoiser).stock
        self._read = scope.known.key if self._stock else tensor_key
        # Only diffusers' own loops are known to leave the prompt alone between steps, and to count their edits.
        self._lasting = type(scope.pipe).__module__.startswith("diffusers.")
        self.weights = scope.weights[self] = Weights(modules, portable, settled=self._stock and self._lasting)
        # Code from outside the libraries may hold a collective, which no rank may skip alone.
        self._voting = {name for name, module in modules.items() if scope.groups and not is_library(module.modules())}
        scope.hooks.intercept(denoiser, self._forward)
        for name, module in modules.items():
            scope.hooks.intercept(module, functools.partial(self._module, name))

    def carry(self, activation: nn.Module) -> None:
        if self._stock and isinstance(activation, nn.SiLU):
            self.scope.hooks.intercept(activation, self._carrier)

    def _forward(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        self._keys = None  # read at the first module, where the weights are on the device and LoRA is scaled
        if not self._lasting or torch.is_inference_mode_enabled():
            self.scope.known.forget()
        return forward(*args, **kwargs)

    def _carrier(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        key = chain(_CARRIED, self._read(args[0]))
        output = forward(*args, **kwargs)
        self.scope.known.tag(output, key)
        return output

    def _module(self, name: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        cache = self.cache
        single = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        inputs = args if single else tensors(args, kwargs)
        try:
            if torch.is_grad_enabled() or not inputs:
                raise Unkeyable(GRADIENTS if inputs else f"{name} takes no tensor")
            if self._keys is None:
                self._keys = self.weights.keys(inputs[0].device)
                cache.checked(self._keys, inputs[0].device)
            if name not in self._keys:
                raise Unkeyable(self.weights.obstacles[name])
            read = self._read(args[0]) if single else digest(args, kwargs, read=self._read)
            key: bytes | None = chain(self._keys[name], read)
        except Unkeyable as reason:
            cache.note(str(reason))
            key = None
        voting = name in self._voting and bool(inputs)
        missing = voting and anyone(key not in cache.store, self.scope.groups, inputs[0].device)
        if key is None:
            return forward(*args, **kwargs)
        output = None if missing else cache.lookup(self.scope, name, key, inputs[0].device)
        if output is None:
            before = digest(inputs) if name in cache.unproven else None
            output, repeatable = cache.compute(
                self.scope, name, key, inputs[0].device, lambda: forward(*args, **kwargs)
            )
            if before is not None and before != digest(inputs):
                cache.store.discard(key)
                cache.note(f"{name} edits its input in place")
            if not repeatable:
                return output
        if type(output) is Tensor and not name.endswith(CHAIN_ENDS):
            self.scope.known.tag(output, key)
        return output


class ModuleCache(ExactCache):
    eviction: ClassVar[Eviction] = "cyclic"
    unproven: frozenset[str] = frozenset()  # modules that are not in our table

    def checked(self, keys: dict[str, bytes], device: torch.device) -> None:
        """Called once a denoiser call, with the keys of the modules as they then stand."""

    def memoize(
        self, scope: Scope, denoiser: nn.Module, modules: dict[str, nn.Module], portable: bool = False
    ) -> Memo | None:
        if reason := scope.survey(denoiser).obstacle:
            self.note(reason)
            return None
        return Memo(self, scope, denoiser, modules, portable)


class CrossAttention(Budgeted):
    """Compute the text projection and every block's K and V once a prompt. Bit-identical."""

    budget: Bytes = 1536 * MIB


class CrossAttentionCache(ModuleCache):
    def begin(self, scope: Scope) -> None:
        super().begin(scope)
        for part, denoiser in denoisers(scope.pipe).items():
            found = text_modules(unwrap(denoiser))
            if found:
                self.memoize(scope, denoiser, {f"{part}.{name}": module for name, module in found.items()})
            else:
                self.note(f"no text cross-attention is known in {type(unwrap(denoiser)).__name__}")

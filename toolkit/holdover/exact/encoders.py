"""The encoder output cache: text encoders, image encoders and VAE encoding, memoized by content."""

import functools
import re
from typing import Any

import torch
from torch import nn

from holdover.exact.cache import GRADIENTS, MIB, Budgeted, Bytes, ExactCache, Scope
from holdover.exact.keys import Unkeyable, digest
from holdover.exact.weights import offload_obstacle
from holdover.pipeline.hooks import Forward, models, pass_offload_turn
from holdover.pipeline.values import tensors

_ENCODER = re.compile(r"(text|image)_encoder(_\d+)?")


class Encoders(Budgeted):
    """Encode a repeated prompt or image once. Bit-identical."""

    budget: Bytes = 256 * MIB


def encoder_key(scope: Scope, name: str, model: nn.Module, device: torch.device) -> bytes:
    """The key of a whole encoder. Raises `Unkeyable` with the reason if it has none."""
    if reason := (GRADIENTS if torch.is_grad_enabled() else offload_obstacle(model.modules())):
        raise Unkeyable(reason)
    weights = scope.whole(name, model)
    if name not in (keys := weights.keys(device)):
        raise Unkeyable(weights.obstacles[name])
    return keys[name]


class EncoderCache(ExactCache):
    def begin(self, scope: Scope) -> None:
        super().begin(scope)
        # A VAE returns a distribution. The pipeline samples it afterwards, so the generator advances as before.
        methods = {
            name: "encode" if name == "vae" else "__call__"
            for name, model in models(scope.pipe).items()
            if _ENCODER.fullmatch(name) or (name == "vae" and hasattr(type(model), "encode"))
        }
        for name, method in methods.items():
            model = getattr(scope.pipe, name)
            scope.hooks.intercept(model, functools.partial(self._encode, scope, name, model), method)
        if not methods:
            self.note("the pipeline has no encoder")

    def _encode(self, scope: Scope, name: str, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        device = next((tensor.device for tensor in tensors((args, kwargs))), torch.device("cpu"))
        try:
            key: bytes | None = digest(digest(args, kwargs), str(device), encoder_key(scope, name, model, device))
        except Unkeyable as reason:
            self.note(f"{name}: {reason}")
            key = None
        if key is None:
            return forward(*args, **kwargs)
        output = self.lookup(scope, name, key)
        if output is None:
            return self.compute(scope, name, key, device, lambda: forward(*args, **kwargs))[0]
        pass_offload_turn(model)
        return output

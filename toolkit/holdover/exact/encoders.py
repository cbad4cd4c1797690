"""The encoder output cache: text encoders, image encoders and VAE encoding, memoized by content."""

import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from holdover.exact.cache import Budgeted, ExactCache, Scope
from holdover.exact.keys import Unkeyable, digest
from holdover.exact.store import Eviction
from holdover.pipeline.devices import CPU
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.pipeline.parts import models
from holdover.pipeline.placement import pass_offload_turn
from holdover.pipeline.values import tensors
from holdover.settings import MIB, Bytes

_ENCODER = re.compile(r"(text|image)_encoder(_\d+)?")


class Encoders(Budgeted):
    """Encode a repeated prompt or image once. Bit-identical."""

    budget: Bytes = 256 * MIB


class _Layers(NamedTuple):
    hidden_states: dict[int, Tensor]


def _only_layers(work: Callable[[], Any], layers: tuple[int, ...]) -> _Layers:
    """FLUX.2 reads three hidden states. With the others and the logits, one prompt would not fit in the budget."""
    states = work().hidden_states
    return _Layers({layer: states[layer] for layer in layers})


class EncoderCache(ExactCache):
    eviction: ClassVar[Eviction] = "sized"

    def install(self, scope: Scope) -> None:
        methods = {}
        for name, model in models(scope.pipe).items():
            if _ENCODER.fullmatch(name):
                methods[name] = "__call__"
            elif name == "vae" and hasattr(type(model), "encode"):
                # It returns a distribution. The pipeline samples that afterwards, so the generator advances as before.
                methods[name] = "encode"
        for name, method in methods.items():
            model = getattr(scope.pipe, name)
            scope.intercept_model(model, functools.partial(self._encode, scope, name, model), method)
        if not methods:
            self.step_aside("the pipeline has no encoder")

    def _encode(self, scope: Scope, name: str, model: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        device = next((tensor.device for tensor in tensors(args, kwargs)), CPU)
        work = functools.partial(forward, *args, **kwargs)
        is_for_its_layers = kwargs.get("output_hidden_states") and kwargs.get("use_cache") is False
        layers = scope.demand.encoder_layers if is_for_its_layers and not scope.survey.has_own_loop else ()
        try:
            weights = scope.encoder(name, model, device)
            key = digest(weights.key(name), digest(args, kwargs), str(device), layers)
        except Unkeyable as reason:
            self.step_aside(f"{name}: {reason}")
        else:
            wanted = functools.partial(_only_layers, work, layers) if layers else work
            found = self.look_up(scope, name, key, wanted, device, lambda: weights.check_unchanged(name))
            if found.hit:
                pass_offload_turn(model)
            return found.output
        return work()

"""Describing a whole pipeline as far as it can be read, so that a study knows when to check its references."""

import contextlib
import functools
import types
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from diffusers import SchedulerMixin
from torch import Tensor, nn

from holdover.exact.checksums import checksums
from holdover.exact.fingerprint import adapter_layers, fingerprint
from holdover.exact.keys import SCALARS, digest, is_plain, unpacked
from holdover.exact.state import WORDS, State, adapter_switches
from holdover.pipeline import code, private
from holdover.pipeline.devices import numerics
from holdover.pipeline.hooks import locked
from holdover.pipeline.inspector import Inspector
from holdover.pipeline.parts import describe_scheduler, guiders, models
from holdover.pipeline.private import Pipeline
from holdover.pipeline.reach import captured, globals_used, instructions, members
from holdover.settings import Settings

_LONGEST = 1000  # items of a container that are read
_REACH = 8  # objects deep that the user's code is followed
_RUN_STATE = ("deprecation_warnings", "momentum_buffer")
_NOISE_TABLES = ("betas", "alphas_cumprod")


def switches(pipe: Pipeline) -> list[object]:
    """What decides the references besides the models' own content."""
    adapters = []
    for model in models(pipe).values():
        for *flags, scales in adapter_switches(adapter_layers(model)):
            # Scaling a LoRA for one call and back leaves rounding behind, which is no change.
            adapters.append((*flags, [f"{scale:.9g}" for scale in scales]))
    options = {name: value for name, value in pipe.config.items() if name[0] != "_" and isinstance(value, SCALARS)}
    blocks = [type(block).__name__ for block in private.modular_blocks(pipe)]
    return [type(pipe).__name__, options, adapters, *describe_scheduler(pipe.scheduler), *blocks]


class ModelKey(NamedTuple):
    name: str  # under which a study files its work, from the weights, options and hardware. It must never change
    weights: bytes  # the same without the options, which code may change as it runs


def model_key(pipe: Pipeline) -> ModelKey:
    with locked(pipe):
        prints = {name: fingerprint(private.unwrap(model), portable=True) for name, model in models(pipe).items()}
        settings = numerics(private.execution_device(pipe))
        name = digest({part: each.whole for part, each in prints.items()}, switches(pipe), settings)
        return ModelKey(name.hex()[:16], digest({part: each.weights for part, each in prints.items()}, settings))


class Glance(State):
    """The public options and the code in a pipeline, and which weights were written to. It reads no tensor."""

    def __init__(self, pipe: Pipeline, *others: object) -> None:
        self._scheduler = pipe.scheduler
        # Between calls these keep the state of the last one in private attributes.
        self._stateful = [pipe, *guiders(pipe).values(), *(part for part in vars(pipe).values() if _is_tokenizer(part))]
        inspector = Inspector()
        super().__init__(
            [pipe, *others, switches(pipe), inspector.everywhere(), inspector.torch_description()], inspector
        )

    def gap(self, value: object, reason: str) -> None:
        self.words.append(code.name_of(value))

    def add_tensor(self, tensor: Tensor) -> None: ...

    def add_weights(self, module: nn.Module) -> None:
        self.words.append([private.version(weight) for _, weight in private.own_tensors(module)])

    def is_read(self, name: str, value: object) -> bool:
        return name[:1] != "_" and not isinstance(value, Tensor)

    def add_attributes(self, holder: object, attributes: Mapping[str, object]) -> None:
        items = [(name, value) for name, value in list(attributes.items()) if value is not None]
        if holder is self._scheduler or isinstance(holder, SchedulerMixin):
            items = [(name, value) for name, value in items if callable(value) or name in _NOISE_TABLES]
            if holder is not self._scheduler:  # such as the one for audio, which `switches` leaves out
                items.append(("settings", describe_scheduler(holder)))
        elif any(holder is each for each in self._stateful):
            items = [(name, value) for name, value in items if str(name)[:1] != "_" or value is True]
            items = [(name, value) for name, value in items if name not in _RUN_STATE]
            items.append(("length", len(holder) if _is_tokenizer(holder) else 0))  # type: ignore[arg-type]
        super().add_attributes(holder, {name: value for name, value in items if self.is_read(str(name), value)})

    def add_compound(self, value: object) -> None:
        if isinstance(value, list | tuple | set | dict) and len(value) > _LONGEST:
            self.words.append(len(value))
        else:
            super().add_compound(value)


def _is_tokenizer(part: object) -> bool:
    return hasattr(type(part), "get_vocab") and hasattr(type(part), "__len__")


class Look(Glance):
    """Also private state, quantized weights, and the source and variables of the user's code."""

    _reach = 0

    def is_read(self, name: str, value: object) -> bool:
        return True

    def add_tensor(self, tensor: Tensor) -> None:
        self.tensors += unpacked(tensor)
        self.words.append([value for value in vars(tensor).values() if type(value) in WORDS or isinstance(value, int)])

    def add_weights(self, module: nn.Module) -> None:
        for _, weight in private.own_tensors(module):
            if self._reach or not (weight.is_meta or is_plain(weight.data)):  # `model_key` has the rest
                self.add_tensor(weight)

    def add_compound(self, value: object) -> None:
        is_ours = type(value).__module__.startswith("holdover.") and not isinstance(value, nn.Module | Settings)
        if isinstance(value, types.ModuleType) or is_ours or self._reach > _REACH:
            self.words.append(getattr(value, "__name__", None) if isinstance(value, types.ModuleType) else None)
            return
        step = bool(self._reach)
        self._reach += step
        try:
            super().add_compound(value)
        finally:
            self._reach -= step

    def gap(self, value: object, reason: str) -> None:
        super().gap(value, reason)
        if value is None or self.is_repeat(value, "as code"):
            return
        self._reach += 1
        with contextlib.suppress(Exception):  # it stays unread
            for each in _contents(value):
                self.add(each)
        self._reach -= 1

    def digest(self) -> str:
        return digest(repr(self.words), checksums(self.tensors, portable=True)).hex()[:16]


def _contents(value: object) -> Iterable[object]:
    """What can be read of something that is not plain state."""
    if isinstance(value, types.FunctionType):
        return [instructions(value.__code__), captured(value), globals_used(value)]
    if isinstance(value, type):
        return members(value)
    if isinstance(value, torch.ScriptObject):  # the packed weights of torch's own quantization
        return [value.__getstate__()] if hasattr(value, "__getstate__") else []
    if isinstance(value, types.MethodType | functools.partial | nn.Module):
        return [value]
    return [getattr(value, "__dict__", None)]

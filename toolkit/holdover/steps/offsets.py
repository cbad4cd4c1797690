"""Trained offsets to a denoiser's biases and other small parameters, one set for each computed step.

A module finds an attribute of its instance before its parameter of that name. So the sums are put there for the length
of a call, which adds no arithmetic to it, and the parameters themselves are never written, moved or replaced.
"""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from holdover.notes import Mismatch
from holdover.pipeline import private
from holdover.pipeline.hooks import Args, Forward, Hooks, Kwargs
from holdover.pipeline.overview import Overview
from holdover.pipeline.parts import denoisers
from holdover.pipeline.placement import held_weights
from holdover.pipeline.targets import Parts
from holdover.pipeline.values import tensors
from holdover.settings import Settings
from holdover.steps.terms import Mix

Adjuster = Callable[[int, nn.Module, Forward, Args, Kwargs], Any]  # makes a model's call in a plan's nth computed step
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WRAPPED = ".base_layer"  # where PEFT keeps the layer that it adapts


def _decode(text: str, dtype: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(base64.b64decode(text, validate=True), dtype).copy())


def _encode(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()


class Trained(Settings):
    """What training adds to a plan."""

    mixes: tuple[Mix, ...]
    opens: bool
    """Whether the first step has offsets."""
    sizes: dict[str, Annotated[int, Field(ge=1)]] = Field(min_length=1, repr=False)
    """The parameters that have them, by name."""
    scales: str = Field(repr=False)
    """Base64 of a little-endian float32 for each step and parameter."""
    values: str = Field(repr=False)
    """Base64 of an int8 for each step and value, which its scale multiplies."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        scales = _decode(self.scales, "<f4")
        found = (len(scales), len(_decode(self.values, "i1")))
        expected = (len(self.mixes) * len(self.sizes), len(self.mixes) * sum(self.sizes.values()))
        if found != expected or not scales.isfinite().all():
            raise ValueError("the trained offsets are cut off or damaged")
        return self

    @classmethod
    def of(cls, mixes: list[Mix], sizes: dict[str, int], offsets: Tensor) -> Self:
        """`offsets` has a row for each step."""
        pieces = offsets.split(list(sizes.values()), 1)
        scales = [piece.abs().amax(1, keepdim=True) / 127 for piece in pieces]
        values = [(piece / scale).nan_to_num().round() for piece, scale in zip(pieces, scales, strict=True)]
        packed = {"scales": _encode(torch.cat(scales, 1), "<f4"), "values": _encode(torch.cat(values, 1), "i1")}
        return cls(mixes=tuple(mixes), opens=bool(offsets[0].any()), sizes=sizes, **packed)

    def offsets(self, device: torch.device) -> Tensor:
        scales = _decode(self.scales, "<f4").view(len(self.mixes), -1).to(device)
        values = _decode(self.values, "i1").view(len(self.mixes), -1).to(device)
        sizes = torch.tensor(list(self.sizes.values()), device=device)
        return scales.repeat_interleave(sizes, 1, output_size=values.shape[1]) * values


def slot_name(part: str, path: str, name: str) -> str:
    """A parameter's name, whether or not an adapter is loaded."""
    return ".".join(filter(None, [part, path.replace(_WRAPPED, ""), name]))


class _Slot(NamedTuple):
    place: int  # among the parameters of all models
    owner: nn.Module
    name: str
    held: Tensor | None  # none for a layer without a bias


def _places(part: str, parts: Parts, sizes: dict[str, int]) -> dict[int, tuple[str, str]]:
    """The path of the module, and the name in it, of each parameter that belongs to this model."""
    found = {}
    for place, whole in enumerate(sizes):
        owner, _, name = whole.rpartition(".")
        model, _, path = owner.partition(".")
        if model == part:
            found[place] = (path + _WRAPPED if path + _WRAPPED in parts else path, name)
    return found


def _is_offloaded_and_flagged(slot: _Slot) -> bool:
    own = getattr(slot.owner, slot.name, None)
    return own is not None and own.is_meta and own.requires_grad


def _shaped(slot: _Slot, flat: Tensor) -> Tensor:
    return flat if slot.held is None or slot.held.ndim == 1 else flat.view(slot.held.shape)


class Slots:
    """One model's share of the parameters in `sizes`. Raises `Mismatch` if it lacks one."""

    def __init__(self, survey: Overview, part: str, sizes: dict[str, int]) -> None:
        model = denoisers(survey.pipe)[part]
        parts = survey.parts(model)
        self._sizes = list(sizes.values())
        self._is_compiled = survey.is_compiled(model)
        self._slots: list[_Slot] = []
        self._base: Tensor | None = None
        self._kinds: list[tuple[torch.device, torch.dtype]] = []
        places = _places(part, parts, sizes)
        held = dict(held_weights(parts, only={f"{path}.{name}" for path, name in places.values()}))
        for place, (path, name) in places.items():
            value = held.get(f"{path}.{name}")
            fits = (path in parts and name == "bias") if value is None else value.numel() == self._sizes[place]
            if not fits:
                raise Mismatch(f"this model has no {path}.{name} of {self._sizes[place]} values")
            self._slots.append(_Slot(place, parts[path], name, value))
        # Sequential offload makes each parameter anew, with the `requires_grad` of what it finds under its name.
        self._flagged = [at for at, slot in enumerate(self._slots) if _is_offloaded_and_flagged(slot)]

    def _kind(self, slot: _Slot, given: Tensor) -> tuple[torch.device, torch.dtype]:
        """Where and how a parameter is held while its module runs."""
        like: Any = slot.owner.weight if slot.held is None else slot.held
        casting = private.diffusers_hooks(slot.owner).get("layerwise_casting")
        dtype = like.dtype if casting is None else casting.compute_dtype
        is_offloaded = like.device.type != given.device.type
        return given.device if is_offloaded else like.device, dtype if dtype in _FLOATS else given.dtype

    def sums(self, offsets: Tensor, given: Tensor) -> list[Tensor]:
        """Each parameter plus its part of one step's offsets. `given` is the model's input."""
        if self._base is None:
            pieces = list(torch.zeros_like(offsets).split(self._sizes))
            for slot in self._slots:
                if slot.held is not None:
                    pieces[slot.place] = slot.held.detach().reshape(-1).to(offsets)
            self._base = torch.cat(pieces)
            self._kinds = [self._kind(slot, given) for slot in self._slots]
        total = self._base + offsets
        by_kind = {kind: total.to(*kind).split(self._sizes) for kind in set(self._kinds)}
        sums = [_shaped(slot, by_kind[kind][slot.place]) for slot, kind in zip(self._slots, self._kinds, strict=True)]
        for at in self._flagged:
            sums[at].requires_grad_()
        return sums

    @contextmanager
    def showing(self, sums: list[Tensor]) -> Iterator[None]:
        with Hooks() as hooks:
            if self._is_compiled:  # its guards miss a new attribute, and notice a new class
                for owner in {slot.owner for slot in self._slots}:
                    hooks.disguise(owner)
            try:
                for slot, value in zip(self._slots, sums, strict=True):
                    vars(slot.owner)[slot.name] = value
                yield
            finally:
                for slot in self._slots:
                    vars(slot.owner).pop(slot.name, None)


def slots_by_model(survey: Overview, sizes: dict[str, int]) -> dict[nn.Module, Slots]:
    return {model: Slots(survey, part, sizes) for part, model in denoisers(survey.pipe).items()}


class Offsets:
    """An `Adjuster` for one trajectory."""

    def __init__(self, trained: Trained, survey: Overview) -> None:
        self.trained = trained
        self._slots = slots_by_model(survey, trained.sizes)
        self._offsets: Tensor | None = None
        self._sums: dict[tuple[int, nn.Module], list[Tensor]] = {}  # of the current step, for its other branches

    def __call__(self, number: int, model: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if model not in self._slots:
            return forward(*args, **kwargs)
        slots = self._slots[model]
        if (number, model) not in self._sums:
            given = tensors(*args, *kwargs.values())[0]
            if self._offsets is None:
                self._offsets = self.trained.offsets(given.device)
            self._sums = {(number, model): slots.sums(self._offsets[number], given)}
        with slots.showing(self._sums[number, model]):
            return forward(*args, **kwargs)

"""What the exact caches share: a budget, a store, counters, and the reasons for stepping aside."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, ByteSize, Field, PlainSerializer, TypeAdapter
from torch import nn

from holdover.exact.keys import KnownTensors
from holdover.exact.store import Eviction, Store
from holdover.exact.weights import Weights, is_compiled, is_offloaded_whole, is_stock, offload_obstacle
from holdover.pipeline.hooks import Hooks, synchronize, unwrap
from holdover.pipeline.values import clone, nbytes
from holdover.steps.policy import Settings

MIB, GIB = 2**20, 2**30
GRADIENTS = "gradients are enabled"
NO_ROOM = "some results did not fit in the budget"
COMPILED = "the model is compiled, and a lookup cannot run inside the traced graph"


def _write_size(size: int) -> int | str:
    return next(
        (f"{size // unit} {name}" for name, unit in [("GiB", GIB), ("MiB", MIB)] if size and not size % unit), size
    )


Bytes = Annotated[
    int,
    Field(ge=0),
    BeforeValidator(lambda size: TypeAdapter(ByteSize).validate_python(size) if isinstance(size, str) else size),
    PlainSerializer(_write_size, when_used="json"),
]


class Budgeted(Settings):
    budget: Bytes
    """The most that the cache holds on the model's device: bytes, or text such as "256 MiB"."""


class Access(NamedTuple):
    """One lookup. A chain of prefix blocks is one lookup of several keys."""

    module: str
    step: int
    keys: tuple[bytes, ...]
    hits: int
    size: int  # for each key, where it was computed
    seconds: float  # likewise


class Survey(NamedTuple):
    obstacle: str | None  # why no module inside the denoiser can be cached
    stock: bool  # only library code runs there


@dataclass
class Scope:
    """What the exact caches share during one pipeline call."""

    pipe: Any
    hooks: Hooks
    groups: list[Any]  # of the ranks that must agree before any of them skips a collective
    profile: bool = False  # wait for the device around each miss, so that its time is true
    step: Callable[[], int] = lambda: 0
    known: KnownTensors = field(default_factory=KnownTensors)
    weights: dict[Any, Weights] = field(default_factory=dict)
    _surveys: dict[nn.Module, Survey] = field(default_factory=dict)

    def whole(self, name: str, model: nn.Module) -> Weights:
        """One check of an entire model, for every cache that needs it."""
        if name not in self.weights:
            self.weights[name] = Weights({name: unwrap(model)}, portable=is_offloaded_whole(model))
        return self.weights[name]

    def survey(self, denoiser: nn.Module) -> Survey:
        if denoiser not in self._surveys:
            parts = list(denoiser.modules())
            self._surveys[denoiser] = Survey(
                COMPILED if is_compiled(parts) else offload_obstacle(parts), is_stock(parts)
            )
        return self._surveys[denoiser]

    def doubt(self) -> None:
        """The user's code ran, and may have changed any weight or tensor."""
        self.known.forget()
        for weights in self.weights.values():
            weights.doubt()


def random_state(device: torch.device) -> bytes:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state.numpy().tobytes()


class ExactCache:
    eviction: ClassVar[Eviction] = "lru"

    def __init__(self, settings: Budgeted) -> None:
        self.store = Store(settings.budget, self.eviction)
        self.hits = self.misses = 0
        self.reasons: dict[str, None] = {}
        self.trace: list[Access] = []  # of the latest call

    def begin(self, scope: Scope) -> None:
        """Install this call's hooks. Subclasses extend it."""
        self.store.new_cycle()
        self.trace = []

    def note(self, reason: str) -> None:
        self.reasons[reason] = None

    def close(self) -> None:
        self.store.clear()
        self.trace = []

    def figures(self) -> dict[str, Any]:
        """What this cache reports beyond the common counters."""
        return {}

    def lookup(self, scope: Scope, name: str, key: bytes, device: torch.device | None = None) -> Any:
        """A copy of the stored value, so that the caller cannot spoil it, or None."""
        value = self.store.get(key)
        if value is None:
            return None
        self.hits += 1
        self.trace.append(Access(name, scope.step(), (key,), 1, 0, 0.0))
        return clone(value, device)

    def compute(
        self, scope: Scope, name: str, key: bytes, device: torch.device, forward: Callable[[], Any]
    ) -> tuple[Any, bool]:
        """Run a miss and store it. Also says whether `key` decides the result."""
        self.misses += 1
        random = random_state(device)
        output, seconds = timed(forward, device if scope.profile else None)
        if random != random_state(device):
            self.note("a module draws random numbers, as dropout does in training mode")
            return output, False
        # The copy of a view is smaller than what the view pins, so size the copy unless it could never fit.
        oversize = isinstance(output, torch.Tensor) and output.nbytes > self.store.budget
        kept = output if oversize else clone(output)
        size, rejected = nbytes(kept), self.store.rejected
        self.store.put(key, kept, size)
        if self.store.rejected > rejected:
            self.note(NO_ROOM)
        self.trace.append(Access(name, scope.step(), (key,), 0, size, seconds))
        return output, True


def timed(work: Callable[[], Any], device: torch.device | None) -> tuple[Any, float]:
    """Run `work` and time it, waiting for `device` on both sides if one is given."""
    if device is not None:
        synchronize(device)
    start = time.perf_counter()
    result = work()
    if device is not None:
        synchronize(device)
    return result, time.perf_counter() - start

"""What the exact caches share: a budget, a store, a trace, and their view of one pipeline call."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from holdover.exact.keys import KnownTensors, Unkeyable
from holdover.exact.memo import Memo, Recalled
from holdover.exact.store import STORES, Eviction
from holdover.exact.weights import Weights
from holdover.pipeline import private
from holdover.pipeline.demand import Demand
from holdover.pipeline.hooks import Args, Forward, Handler, Hooks, Kwargs
from holdover.pipeline.placement import is_offloaded_whole, offload_obstacle
from holdover.pipeline.survey import Survey
from holdover.pipeline.values import clone, nbytes, tensors
from holdover.settings import Bytes, Settings

GRADIENTS = "gradients are enabled"
COMPILED = "the model is compiled, and a lookup cannot run inside the traced graph"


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


class Scope:
    """What the exact caches share during one pipeline call."""

    def __init__(
        self,
        survey: Survey,
        hooks: Hooks,
        demand: Demand,
        step: Callable[[], int],
        profile: bool,
        adjusted: tuple[str, ...] = (),
    ) -> None:
        self.adjusted = adjusted  # the parameters that a trained plan varies from step to step
        self.pipe = survey.pipe
        self.survey = survey
        self.hooks = hooks
        self.demand = demand
        self.step = step
        self.profile = profile  # wait for the device around each miss, so that its time is true
        self.known = KnownTensors()
        self._weights: list[Weights] = []
        self._encoders: dict[str, Weights] = {}
        self._distrusted = False
        self._is_in_model = False

    def watch(self, modules: dict[str, nn.Module], portable: bool) -> Weights:
        self._weights.append(Weights(modules, self.survey, portable))
        return self._weights[-1]

    def encoder(self, name: str, model: nn.Module, device: torch.device) -> Weights:
        """One check of an entire model, for every cache that needs it. Raises `Unkeyable` if there can be none."""
        if torch.is_grad_enabled():
            raise Unkeyable(GRADIENTS)
        self.catch_up()
        if reason := offload_obstacle(self.survey.parts(model).values()):
            raise Unkeyable(reason)
        if name not in self._encoders:
            self._encoders[name] = self.watch({name: private.unwrap(model)}, portable=is_offloaded_whole(model))
        self._encoders[name].update(device)
        return self._encoders[name]

    def distrust(self) -> None:
        """The user's code is about to run, and may change any weight, option or tensor."""
        self._distrusted = True

    def intercept_model(self, model: nn.Module, handler: Handler, method: str = "__call__") -> None:
        """Hook a whole model. Any code of the user's in the pipeline may have run since the last one returned."""

        def enter(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            if self._is_in_model:  # another cache's hook came first
                return handler(forward, args, kwargs)
            if self.survey.has_users_code:
                self.distrust()
            if torch.is_inference_mode_enabled():  # where tensors do not count their edits
                self.known.forget()
            self._is_in_model = True
            try:
                return handler(forward, args, kwargs)
            finally:
                self._is_in_model = False

        self.hooks.intercept(model, enter, method)

    def catch_up(self) -> None:
        """Before a model's first lookup: forget whatever the user's code may have changed."""
        if not self._distrusted:
            return
        self._distrusted = False
        self.survey.refresh()
        self.known.forget()
        for weights in self._weights:
            weights.distrust()


class ExactCache(Memo):
    eviction: ClassVar[Eviction] = "lru"

    def __init__(self, settings: Budgeted) -> None:
        super().__init__()
        self.store = STORES[self.eviction](settings.budget)
        self.overflowed = False
        self.freed = 0  # the bytes that it held when it was closed
        self.trace: list[Access] = []  # of the latest call

    def begin(self, scope: Scope) -> None:
        self.store.new_cycle()
        self.trace = []
        if reason := private.missing(private.Feature.WEIGHTS):
            self.step_aside(reason)
        else:
            self.install(scope)

    def install(self, scope: Scope) -> None:
        """Hook the modules that this cache serves, for one call."""
        raise NotImplementedError

    def close(self) -> None:
        self.freed = self.store.bytes or self.freed
        self.store.clear()
        self.trace = []

    def figures(self) -> dict[str, Any]:
        """What this cache reports beyond the common counters."""
        return {}

    def fetch(self, key: bytes) -> Any:
        value = self.store.get(key)
        return None if value is None else clone(value)

    def keep(self, key: bytes, output: Any) -> int:
        # The copy of a view is smaller than what the view pins, so size the copy unless it could never fit.
        oversize = sum({id(each): each.nbytes for each in tensors(output)}.values()) > self.store.budget
        kept = output if oversize else clone(output)
        size = nbytes(kept)
        rejected = self.store.rejected
        self.store.put(key, kept, size)
        self.overflowed |= self.store.rejected > rejected
        return size

    def look_up(
        self,
        scope: Scope,
        name: str,
        key: bytes,
        work: Callable[[], Any],
        device: torch.device,
        check: Callable[[], None],
    ) -> Recalled:
        """`recall`, with an entry in the trace."""
        found = self.recall(key, work, device, check, scope.profile)
        if found.repeatable:
            self.trace.append(Access(name, scope.step(), (key,), int(found.hit), found.size, found.seconds))
        return found

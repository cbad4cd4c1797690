"""The exact projection cache: timestep and adaLN projections, memoized across calls."""

import fnmatch
from collections.abc import Callable
from typing import Any

import torch

from holdover.exact.cache import Budgeted, Scope
from holdover.exact.fingerprint import version_1_key
from holdover.exact.keys import Unkeyable
from holdover.exact.memo import Recalled
from holdover.exact.modules import DenoiserHooks, ModuleCache, is_by_token, obstacle
from holdover.exact.offload import OffloadedWeights
from holdover.exact.table import VERSION, Table
from holdover.exact.weights import Weights
from holdover.files import PathLike
from holdover.pipeline import private
from holdover.pipeline.devices import numerics
from holdover.pipeline.parts import denoisers
from holdover.pipeline.private import Pipeline
from holdover.pipeline.targets import CARRIERS, Parts, matching, projection_modules, weight_bytes
from holdover.pipeline.values import clone
from holdover.settings import MIB, Bytes


class Projections(Budgeted):
    """Compute each timestep projection once for a schedule. Bit-identical."""

    budget: Bytes = 256 * MIB
    min_weight_bytes: Bytes = MIB
    """Smaller projections cost less than a lookup, and are left alone."""
    modules: tuple[str, ...] = ()
    """More modules to memoize, whatever their size: names inside the denoiser, with * as a wildcard."""
    offload_weights: bool = False
    """Move a projection's weights to host memory once all its results are held. A miss brings them back."""


def check_names(settings: Projections, pipe: Pipeline) -> None:
    for glob in settings.modules:
        every = (dict(private.unwrap(denoiser).named_modules()) for denoiser in denoisers(pipe).values())
        if not any(matching(parts, "", [glob]) for parts in every):
            raise ValueError(f"projections.modules: {glob!r} matches no module in the denoiser.")


class ProjectionCache(ModuleCache):
    def __init__(self, settings: Projections) -> None:
        super().__init__(settings)
        self.settings = settings
        self.offloaded = OffloadedWeights()
        self._keys: dict[str, bytes] = {}
        self._device: torch.device | None = None
        self._numerics: dict[str, object] = {}
        self._loaded: Table | None = None  # its `modules` are those not yet compared with the pipeline's
        self._version_1_keys: dict[bytes, bytes] = {}  # by the key that each stands in for
        self._unverified: set[str] = set()  # modules whose version 1 entries have not been checked yet

    def _is_named(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name.partition(".")[2], glob) for glob in self.settings.modules)

    def _choose(self, part: str, parts: Parts) -> Parts:
        found = {f"{part}.{name}": module for name, module in projection_modules(parts, self.settings.modules).items()}
        floor = self.settings.min_weight_bytes
        chosen = {name: each for name, each in found.items() if self._is_named(name) or weight_bytes(each) >= floor}
        if not found:
            self.step_aside(f"no timestep projection is known in {type(parts['']).__name__}")
        elif left_out := len(found) - len(chosen):
            small = "1 projection is" if left_out == 1 else f"{left_out} projections are"
            self.step_aside(f"{small} too small to pay (see min_weight_bytes)")
        return chosen

    def install(self, scope: Scope) -> None:
        self.offloaded.reconcile()
        self.unproven = frozenset()
        for part, denoiser in denoisers(scope.pipe).items():
            parts = scope.survey.parts(denoiser)
            chosen = self._choose(part, parts)
            if chosen and (reason := obstacle(scope.survey, denoiser)):
                self.step_aside(reason)
                chosen = {}
            if not chosen:
                self.offloaded.restore(parts[""])
                continue
            self.unproven |= {name for name in chosen if self._is_named(name)}
            # Portable, because offloaded weights are checked on the host.
            hooks = DenoiserHooks(self, scope, denoiser, chosen, portable=True)
            for activation in matching(parts, CARRIERS).values():
                hooks.carry(activation)
            if self.settings.offload_weights:
                scope.hooks.callback(self._offload, parts, chosen)

    def check_input(self, name: str, given: torch.Tensor) -> None:
        if is_by_token(given) and name not in self.unproven:
            raise Unkeyable("the timesteps are given for each token, and reading them would cost more than a hit saves")

    def module_keys(self, weights: Weights, device: torch.device) -> dict[str, bytes]:
        self._numerics = numerics(device)
        if self._loaded is not None:
            self._compare_table(self._loaded, weights, device)
        keys = weights.keys
        if self._version_1_keys:
            keys = {name: self._version_1_keys.get(key, key) for name, key in keys.items()}
        self._keys.update(keys)
        if device != self._device:
            self._device = device
            for key, value in self.store.items():
                self.store.put(key, clone(value, device))
            self.store.new_cycle()
        return keys

    def _compare_table(self, table: Table, weights: Weights, device: torch.device) -> None:
        keys = {name: key for name, key in weights.keys.items() if name in table.modules}
        if table.version == 1:
            keys = {name: version_1_key(weights.modules[name], device, portable=True) for name in keys}
            matched = [name for name in keys if keys[name] == table.modules[name]]
            self._version_1_keys |= {weights.keys[name]: keys[name] for name in matched}
            self._unverified.update(matched)
        if difference := table.difference(keys, self._numerics):
            self.step_aside(f"the loaded table was computed with {difference}, so those projections were recomputed")
        for name in keys:
            del table.modules[name]

    def look_up(
        self,
        scope: Scope,
        name: str,
        key: bytes,
        work: Callable[[], Any],
        device: torch.device,
        check: Callable[[], None],
    ) -> Recalled:
        if name in self._unverified and key in self.store:
            # Version 1 keys did not cover all of a module's state, so one result of each is computed again.
            self._unverified.remove(name)
            output = work()
            if not torch.equal(output, self.store.get(key)):
                self.step_aside(f"the loaded table holds other results for {name}, so it was dropped")
                self.store.clear()
                self._version_1_keys.clear()
                self._unverified.clear()
                return Recalled(output, repeatable=False)
        return super().look_up(scope, name, key, work, device, check)

    def _offload(self, parts: Parts, modules: Parts) -> None:
        denoiser = parts[""]
        if any(map(private.accelerate_hook, parts.values())):
            self.step_aside("the denoiser is offloaded as a whole, so offload_weights does nothing")
            return
        if next(denoiser.parameters()).is_cpu:
            self.step_aside("the denoiser runs on the CPU, so offloaded weights stay in the same memory")
        used = {access.module for access in self.trace}
        incomplete = {access.module for access in self.trace if access.keys[0] not in self.store}
        for name in (used - incomplete) & modules.keys():
            self.offloaded.offload(denoiser, name.partition(".")[2])

    def save(self, path: PathLike) -> None:
        if not len(self.store):
            why = "; ".join(self.reasons) or "call the pipeline once first"
            raise ValueError(f"There are no projections to save: {why}.")
        version = 1 if self._version_1_keys else VERSION  # the entries are filed under those keys
        Table(self._keys, self._numerics, dict(self.store.items()), version).save(path)

    def load(self, path: PathLike) -> None:
        table = Table.load(path)
        self.store.new_cycle()
        for key, value in table.entries.items():
            self.store.put(key, value)
        if any(key not in self.store for key in table.entries):
            self.step_aside("the loaded table is larger than the budget, so only part of it is held")
        table.entries = {}
        self._version_1_keys.clear()
        self._loaded = table
        self._device = None

    def figures(self) -> dict[str, Any]:
        return {"offloaded_bytes": self.offloaded.bytes} if self.settings.offload_weights else {}

    def close(self) -> None:
        super().close()
        self.offloaded.restore()

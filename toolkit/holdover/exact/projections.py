"""The exact projection cache: timestep and adaLN projections, memoized across calls."""

import fnmatch
from typing import Any

import torch
from torch import nn

from holdover.exact.cache import MIB, Budgeted, Bytes, Scope
from holdover.exact.cross_attention import ModuleCache
from holdover.exact.keys import numerics
from holdover.exact.offload import Parking
from holdover.exact.table import Table
from holdover.files import PathLike
from holdover.pipeline.hooks import denoisers, unwrap
from holdover.pipeline.targets import CARRIERS, matching, projection_modules, weight_bytes
from holdover.pipeline.values import clone


class Projections(Budgeted):
    """Compute each timestep projection once for a schedule. Bit-identical."""

    budget: Bytes = 256 * MIB
    min_weight_bytes: Bytes = MIB
    """Smaller projections cost less than a lookup, and are left alone."""
    modules: tuple[str, ...] = ()
    """More modules to memoize, whatever their size: names inside the denoiser, with * as a wildcard."""
    offload_weights: bool = False
    """Move a projection's weights to host memory once all its results are held. A miss brings them back."""


class ProjectionCache(ModuleCache):
    def __init__(self, settings: Projections) -> None:
        super().__init__(settings)
        self.settings = settings
        self.parking = Parking()
        self._keys: dict[str, bytes] = {}
        self._numerics: dict[str, Any] = {}
        self._loaded: Table | None = None
        self._device: torch.device | None = None

    def check_names(self, pipe: Any) -> None:
        for glob in self.settings.modules:
            if not any(matching(unwrap(denoiser), "", [glob]) for denoiser in denoisers(pipe).values()):
                raise ValueError(f"projections.modules: {glob!r} matches no module in the denoiser.")

    def _is_named(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name.partition(".")[2], glob) for glob in self.settings.modules)

    def _choose(self, part: str, denoiser: nn.Module) -> dict[str, nn.Module]:
        found = {f"{part}.{name}": m for name, m in projection_modules(denoiser, self.settings.modules).items()}
        floor = self.settings.min_weight_bytes
        chosen = {name: m for name, m in found.items() if self._is_named(name) or weight_bytes(m) >= floor}
        if not found:
            self.note(f"no timestep projection is known in {type(denoiser).__name__}")
        elif len(chosen) < len(found):
            self.note(f"{len(found) - len(chosen)} projections are too small to pay (see min_weight_bytes)")
        return chosen

    def begin(self, scope: Scope) -> None:
        super().begin(scope)
        self.parking.reconcile()
        self.unproven = frozenset()
        for part, denoiser in denoisers(scope.pipe).items():
            chosen = self._choose(part, unwrap(denoiser))
            self.unproven |= {name for name in chosen if self._is_named(name)}
            # Portable, because parked weights are checked on the host.
            memo = self.memoize(scope, denoiser, chosen, portable=True) if chosen else None
            if memo is None:
                self.parking.restore(unwrap(denoiser))
                continue
            for activation in matching(denoiser, CARRIERS).values():
                memo.carry(activation)
            if self.settings.offload_weights:
                scope.hooks.callback(self._park, denoiser, chosen)

    def checked(self, keys: dict[str, bytes], device: torch.device) -> None:
        self._keys.update(keys)
        self._numerics = numerics(device)
        if self._loaded is not None and (difference := self._loaded.difference(keys, self._numerics)):
            self.note(f"the loaded table was computed with {difference}, so those projections were recomputed")
        if self._loaded is not None:
            self._loaded.modules = {name: key for name, key in self._loaded.modules.items() if name not in keys}
        if device != self._device:
            self._device = device
            for key, value in self.store.items():
                self.store.put(key, clone(value, device))
            self.store.new_cycle()

    def _park(self, denoiser: nn.Module, modules: dict[str, nn.Module]) -> None:
        if any(hasattr(part, "_hf_hook") for part in denoiser.modules()):
            self.note("the denoiser is offloaded as a whole, so offload_weights does nothing")
            return
        if next(denoiser.parameters()).is_cpu:
            self.note("the denoiser runs on the CPU, so offloaded weights stay in the same memory")
        used = {access.module for access in self.trace}
        incomplete = {access.module for access in self.trace if access.keys[0] not in self.store}
        for name in (used - incomplete) & modules.keys():
            self.parking.park(denoiser, name.partition(".")[2])

    def save(self, path: PathLike) -> None:
        if not len(self.store):
            why = "; ".join(self.reasons) or "call the pipeline once first"
            raise ValueError(f"There are no projections to save: {why}.")
        Table({name: key.hex() for name, key in self._keys.items()}, self._numerics, dict(self.store.items())).save(
            path
        )

    def load(self, path: PathLike) -> None:
        table = Table.load(path)
        self.store.new_cycle()
        for key, value in table.entries.items():
            self.store.put(key, value)
        if any(key not in self.store for key in table.entries):
            self.note("the loaded table is larger than the budget, so only part of it is held")
        table.entries = {}
        self._loaded, self._device = table, None

    def figures(self) -> dict[str, Any]:
        return {"offloaded_bytes": self.parking.bytes} if self.settings.offload_weights else {}

    def close(self) -> None:
        super().close()
        self.parking.restore()

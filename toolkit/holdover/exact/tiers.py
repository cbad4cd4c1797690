"""Entries that move between the device, pinned host memory and disk."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from holdover.exact.disk import Disk
from holdover.exact.store import Store

Layers = Sequence[Tensor]


class Tiers:
    """What the device evicts goes to the host. The disk gets every entry at once, so a restart loses none."""

    def __init__(self, budget: int, host_budget: int, disk: Disk | None) -> None:
        self.host = Store(host_budget)
        self.device = Store(budget, on_evict=self._demote)
        self.disk = disk
        self.hits: Counter[str] = Counter()

    def _demote(self, key: bytes, layers: Layers) -> None:
        if self.host.get(key) is None and sum(layer.nbytes for layer in layers) <= self.host.budget:
            pinned = [torch.empty_like(t, device="cpu", pin_memory=t.is_cuda).copy_(t) for t in layers]
            self.host.put(key, pinned)

    def find(self, key: bytes) -> tuple[str, Any] | None:
        """The nearest tier that holds `key`, and something that gives the entry's layers by index."""
        for name, tier in [("device", self.device), ("host", self.host), ("disk", self.disk)]:
            if tier is not None and (entry := tier.get(key)) is not None:
                return name, entry
        return None

    def keep(self, chain: Sequence[tuple[bytes, Layers]]) -> None:
        """Hold a chain of entries, tail first: an entry is no use once the one before it has gone."""
        for key, layers in reversed(chain):
            if self.device.get(key) is None and not self.device.put(key, layers):
                self._demote(key, layers)
        if self.disk is not None:
            self.disk.keep(chain)

    def discard(self, key: bytes) -> None:
        for tier in (self.device, self.host, self.disk):
            if tier is not None:
                tier.discard(key)

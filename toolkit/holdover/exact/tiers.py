"""The one tiered store: entries that move from the device to host memory, and from there to disk."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from holdover.exact.disk import Disk, Entry, Tensors
from holdover.exact.store import Store


class Found(NamedTuple):
    tier: str
    entry: Entry


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


class Tiers:
    """What one tier evicts, or has no room for, goes to the next.

    With `write_through` the disk gets every entry at once instead, so that a restart loses none.
    """

    def __init__(self, device_budget: int, host_budget: int, disk: Disk | None, write_through: bool = False) -> None:
        self.device = Store(device_budget, on_evict=self._to_host)
        self.host = Store(host_budget, on_evict=self._to_disk)
        self.disk = disk
        self._write_through = write_through

    def _to_host(self, name: str, tensors: Tensors) -> None:
        if self.host.get(name) is not None:
            return
        fits = sum(tensor.nbytes for tensor in tensors.values()) <= self.host.budget
        if not (fits and self.host.put(name, {part: _on_host(tensor) for part, tensor in tensors.items()})):
            self._to_disk(name, tensors)

    def _to_disk(self, name: str, tensors: Tensors) -> None:
        if self.disk is not None and not self._write_through:
            self.disk.keep([(name, tensors)])

    def find(self, name: str) -> Found | None:
        """The entry in the nearest tier that holds it."""
        for tier, store in [("device", self.device), ("host", self.host), ("disk", self.disk)]:
            entry = None if store is None else store.get(name)
            if entry is not None:
                return Found(tier, entry)
        return None

    def hold(self, name: str, tensors: Tensors) -> None:
        """Put an entry in the nearest tier that has room."""
        if self.device.get(name) is None and not self.device.put(name, tensors):
            self._to_host(name, tensors)

    def keep(self, chain: Sequence[tuple[str, Tensors]]) -> None:
        """Hold a chain of entries, tail first: an entry is no use once the one before it has gone."""
        for name, tensors in reversed(chain):
            self.hold(name, tensors)
        if self.disk is not None and self._write_through:
            self.disk.keep(chain)

    def forget(self, name: str) -> None:
        """Drop an entry from memory."""
        self.device.discard(name)
        self.host.discard(name)

    def discard(self, name: str) -> None:
        self.forget(name)
        if self.disk is not None:
            self.disk.discard(self.disk.path(name))

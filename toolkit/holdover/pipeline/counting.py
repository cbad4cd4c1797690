"""Counting the calls that modules really get. Caches and studies mind any hook of the user's, but not this one."""

from collections.abc import Iterable

from torch import nn


class CallCounter:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.count = 0
        for module in modules:
            module.register_forward_pre_hook(self._add)

    def _add(self, module: nn.Module, args: object) -> None:
        self.count += 1

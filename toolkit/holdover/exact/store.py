"""The one in-memory store behind every cache."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

from cachetools import Cache, LRUCache

from holdover.pipeline.values import nbytes

Eviction = Literal["lru", "cyclic"]
_KEPT_SHARE = 7 / 8


class Store:
    """Values under a byte budget.

    "lru" evicts the least recently used. That never hits on a cycle larger than the budget, so "cyclic" keeps the
    first part of the current cycle, and passes the rest through an eighth of the budget, where a step's second
    guidance branch still finds it. Entries that the cycle has not used go first, starting with those that would be
    needed last, which is how a new schedule displaces an old one.
    """

    def __init__(
        self, budget: int, eviction: Eviction = "lru", on_evict: Callable[[Any, Any], object] | None = None
    ) -> None:
        self.budget = budget
        self.eviction = eviction
        self.evicted = 0
        self.rejected = 0
        self._on_evict = on_evict
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(budget, getsizeof=lambda entry: entry[1])
        self._forget_cycle()

    @property
    def bytes(self) -> int:
        return int(self._entries.currsize)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def items(self) -> Iterator[tuple[Any, Any]]:
        """The entries in the order of arrival. Reading them does not count as use."""
        return ((key, Cache.__getitem__(self._entries, key)[0]) for key in list(self._entries))

    def new_cycle(self) -> None:
        for key in reversed([*self._kept, *self._passing]):
            self._entries[key]  # reading marks it as recent
        self._forget_cycle()

    def _forget_cycle(self) -> None:
        self._kept: dict[Hashable, int] = {}
        self._passing: dict[Hashable, int] = {}
        self._kept_bytes = 0
        self._passing_bytes = 0

    def _use(self, key: Hashable, size: int) -> None:
        if self.eviction == "lru" or key in self._kept or key in self._passing:
            return
        if self._kept_bytes + size <= self.budget * _KEPT_SHARE:
            self._kept[key] = size
            self._kept_bytes += size
        else:
            self._passing[key] = size
            self._passing_bytes += size

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._use(key, entry[1])
        return entry[0]

    def put(self, key: Hashable, value: object, size: int | None = None) -> bool:
        """Hold `value` if the budget allows, and say whether it did."""
        size = max(1, nbytes(value) if size is None else size)
        self.discard(key)
        if self._kept_bytes + size > self.budget:
            self.rejected += 1
            return False
        while self._kept_bytes + self._passing_bytes + size > self.budget:
            self.discard(next(iter(self._passing)))
            self.rejected += 1
        while self.bytes + size > self.budget:
            old_key, (old_value, _) = self._entries.popitem()
            self.evicted += 1
            if self._on_evict is not None:
                self._on_evict(old_key, old_value)
        self._entries[key] = (value, size)
        self._use(key, size)
        return True

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)
        self._kept_bytes -= self._kept.pop(key, 0)
        self._passing_bytes -= self._passing.pop(key, 0)

    def clear(self) -> None:
        self._entries.clear()
        self._forget_cycle()

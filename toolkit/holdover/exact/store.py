"""Values in memory under a byte budget, and the rules for which of them go."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

from holdover.pipeline.values import nbytes

Eviction = Literal["lru", "sized", "cyclic"]
_PASSING_SHARE = 1 / 8


class _Entry(NamedTuple):
    value: Any
    size: int


class Store:
    """Evicts the least recently used.

    The subclasses rank entries in a way that does not depend on the budget, and hold only an unbroken run from the
    top. So a larger budget holds all that a smaller one does. This class promises that only for entries of one size.
    """

    def __init__(self, budget: int, on_evict: Callable[[Any, Any], object] | None = None) -> None:
        self.budget = budget
        self.bytes = 0
        self.evicted = 0
        self.rejected = 0
        self._on_evict = on_evict
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def items(self) -> Iterator[tuple[Any, Any]]:
        """Reading them does not count as use."""
        return ((key, entry.value) for key, entry in list(self._entries.items()))

    def new_cycle(self) -> None:
        """A pipeline call begins."""

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._use(key)
        return entry.value

    def put(self, key: Hashable, value: object, size: int | None = None) -> bool:
        """Hold `value` if the budget allows, and say whether it did."""
        size = max(1, nbytes(value) if size is None else size)
        self.discard(key)
        self._add(key, _Entry(value, size))
        self._use(key)
        self._make_room(key)
        return key in self._entries

    def discard(self, key: Hashable) -> None:
        if key in self._entries:
            self.bytes -= self._entries.pop(key).size

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
        self.new_cycle()

    def _add(self, key: Hashable, entry: _Entry) -> None:
        self._entries[key] = entry
        self.bytes += entry.size

    def _use(self, key: Hashable) -> None:
        self._entries.move_to_end(key)

    def _make_room(self, new: Hashable) -> None:
        if self._entries[new].size > self.budget:
            self._reject(new)
        while self.bytes > self.budget:
            last = next(iter(self._entries))
            drop = self._reject if last == new else self._evict
            drop(last)

    def _reject(self, key: Hashable) -> None:
        self.discard(key)
        self.rejected += 1

    def _evict(self, key: Hashable) -> None:
        value = self._entries[key].value
        self.discard(key)
        self.evicted += 1
        if self._on_evict is not None:
            self._on_evict(key, value)


class SizedStore(Store):
    """As LRU, but an entry ranks below the latest ones that are together smaller, so it cannot push them out."""

    def _add(self, key: Hashable, entry: _Entry) -> None:
        super()._add(key, entry)
        self._entries.move_to_end(key, last=False)  # it rises from the bottom

    def _use(self, key: Hashable) -> None:
        room = self._entries[key].size
        smaller = []
        for other, entry in reversed(self._entries.items()):
            room -= entry.size
            if room <= 0:
                break
            smaller.append(other)
        for each in [key, *reversed(smaller)]:
            self._entries.move_to_end(each)


class CyclicStore(Store):
    """For a schedule, on which LRU never hits unless all of it fits.

    Entries of earlier cycles go first, starting with those that would be needed last. Once a cycle outgrows the
    budget, its first part is kept. The rest passes through an eighth of the budget, where a step's second guidance
    branch may still find it.
    """

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self._earlier: OrderedDict[Hashable, None] = OrderedDict()  # in the order of need
        self._kept: dict[Hashable, None] = {}  # in the order of first use
        self._passing: OrderedDict[Hashable, None] = OrderedDict()  # by last use. Until it overflows, the whole cycle
        self._kept_bytes: int | None = None  # once it has overflowed

    def new_cycle(self) -> None:
        for key in self._passing.keys() - self._kept.keys():
            self._evict(key)
        self._earlier = OrderedDict.fromkeys([*self._kept, *self._earlier])
        self._kept = {}
        self._passing.clear()
        self._kept_bytes = None

    def discard(self, key: Hashable) -> None:
        if self._kept_bytes is not None and key in self._kept:
            self._kept_bytes -= self._entries[key].size
        for order in (self._earlier, self._kept, self._passing):
            order.pop(key, None)
        super().discard(key)

    def clear(self) -> None:
        for order in (self._earlier, self._kept, self._passing):
            order.clear()
        super().clear()

    def _use(self, key: Hashable) -> None:
        if self._kept_bytes is None:
            self._earlier.pop(key, None)
            self._kept[key] = None
        elif key in self._kept:
            return
        self._passing[key] = None
        self._passing.move_to_end(key)

    def _split(self) -> None:
        self._kept_bytes = self.bytes
        while self._kept_bytes > self.budget * (1 - _PASSING_SHARE):
            key, _ = self._kept.popitem()
            self._kept_bytes -= self._entries[key].size
        for key in self._kept:
            del self._passing[key]

    def _make_room(self, new: Hashable) -> None:
        while self.bytes > self.budget and self._earlier:
            self._evict(next(reversed(self._earlier)))
        if self.bytes > self.budget and self._kept_bytes is None:
            self._split()
        while self._kept_bytes is not None and self.bytes - self._kept_bytes > self.budget * _PASSING_SHARE:
            self._reject(next(iter(self._passing)))


STORES: dict[Eviction, Callable[[int], Store]] = {"lru": Store, "sized": SizedStore, "cyclic": CyclicStore}

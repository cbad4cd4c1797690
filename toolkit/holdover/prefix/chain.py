"""Chain-hashing a token sequence in blocks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from holdover.exact.keys import digest


class Media(NamedTuple):
    """An image or video that stands in for `length` tokens from `offset` on."""

    key: bytes
    offset: int
    length: int


class BlockChain:
    """The key of each full block covers the model, all tokens up to its end, and the media among them.

    Two sequences therefore share exactly the keys of the blocks in their common prefix.
    """

    def __init__(self, model: bytes | str, block_size: int = 16) -> None:
        if block_size < 1:
            raise ValueError(f"block_size must be at least 1, got {block_size}.")
        self.block_size = block_size
        self._keys: list[bytes] = []
        self._root = digest(model, block_size)
        self._pending: list[object] = []
        self._media: list[Media] = []

    def extend(self, tokens: Sequence[object], media: Iterable[Media] = ()) -> list[bytes]:
        """Append tokens, hash only the blocks that they complete, and return all keys. Offsets count from token 0."""
        size = self.block_size
        media = list(media)
        if any(item.offset < len(self._keys) * size for item in media):
            raise ValueError("A media item starts in a block that is already hashed. Pass it with its first token.")
        self._media = sorted([*self._media, *media], key=lambda item: item.offset)
        self._pending += tokens
        full = len(self._pending) // size * size
        for at in range(0, full, size):
            start = len(self._keys) * size
            overlapping = [item for item in self._media if item.offset - size < start < item.offset + item.length]
            previous = self._keys[-1] if self._keys else self._root
            self._keys.append(digest(previous, self._pending[at : at + size], overlapping))
        del self._pending[:full]
        return self.keys

    @property
    def keys(self) -> list[bytes]:
        return list(self._keys)

"""Reading the content of weights, quickly and on their own device."""

import weakref
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from holdover.exact.keys import content, layout, raw_bytes
from holdover.pipeline import private

_ROW = 1021  # a prime, so that no regular pattern of changes lines up with the columns
_sealed: weakref.WeakKeyDictionary[object, dict[object, bytes]] = weakref.WeakKeyDictionary()


def _summary(weight: Tensor) -> list[Tensor]:
    """The column and row sums of the raw words, and the bytes left over."""
    raw = raw_bytes(weight)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = raw.numel() // (8 * _ROW) * (8 * _ROW)
    if not whole:
        return [raw]
    words = raw[:whole].view(torch.int64).view(-1, _ROW)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), raw[whole:]]


def sealed_copy(weight: Tensor, device: torch.device) -> Tensor:
    """A copy whose portable checksum is remembered until it is next written to.

    Torch clears a storage's copy-on-write mark at any write, even one through `.data`. That holds only where nobody
    took the address before the mark, so it cannot serve the user's own weights.
    """
    copy = weight.to(device, copy=True)
    if not private.missing(private.Feature.SEALS):
        _sealed[copy.untyped_storage()] = {layout(copy): checksums([weight], portable=True)[0]}
        private.mark_copy_on_write(copy)
    return copy


def _under_seal(weight: Tensor) -> bytes | None:
    known = _sealed.get(weight.untyped_storage()) if _sealed else None
    if known and private.is_copy_on_write(weight):
        return known.get(layout(weight))
    return None


def checksums(weights: Sequence[Tensor], portable: bool) -> list[bytes]:
    """A position-sensitive checksum of each tensor, taken on its own device with one wait for them all.

    Unless the result must be `portable` between devices, tensors on the CPU are hashed whole, which is faster there.
    """
    if not portable and all(weight.is_cpu for weight in weights):
        return [content(weight) for weight in weights]
    sums: dict[int, bytes] = {}
    by_device: dict[torch.device, dict[int, list[Tensor]]] = {}
    for at, weight in enumerate(weights):
        if known := _under_seal(weight):
            sums[at] = known
        else:
            by_device.setdefault(weight.device, {})[at] = _summary(weight)
    for summaries in by_device.values():
        joined = torch.cat([piece for pieces in summaries.values() for piece in pieces]).cpu().numpy().data
        start = 0
        for at, pieces in summaries.items():
            end = start + sum(piece.numel() for piece in pieces)
            sums[at] = xxhash.xxh3_128_digest(joined[start:end])
            start = end
    return [sums[at] for at in range(len(weights))]

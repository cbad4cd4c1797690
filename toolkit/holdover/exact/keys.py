"""The one way to build a key. Keys depend on content alone, so they hold across copies and processes."""

import functools
import weakref
from collections.abc import Callable, Mapping

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from holdover.pipeline.private import as_plain, has_memory, version

SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)


class Unkeyable(TypeError):
    """The content of a value cannot be read."""


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than the numbers in its memory."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def unpacked(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a quantized, sparse or sharded one, as far as they can be found."""
    if is_plain(tensor):
        return [tensor]
    if tensor.is_meta:
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [plain for each in inner if isinstance(each, Tensor) for plain in unpacked(each)]
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return unpacked(as_plain(tensor)) if has_memory(tensor) else []
    if tensor.is_nested:
        return list(tensor.unbind())
    return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense()]


def raw_bytes(tensor: Tensor) -> Tensor:
    if not is_plain(tensor):
        raise Unkeyable(f"a {type(tensor).__name__} on {tensor.device} has no plain content")
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may carry any stride


def content(tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(raw_bytes(tensor).cpu().numpy().data)


def tensor_key(tensor: Tensor) -> bytes:
    # Strides choose kernels, and kernels round differently.
    return digest(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type, content(tensor))


def digest(*parts: object, read: Callable[[Tensor], bytes] = tensor_key) -> bytes:
    """A 128-bit key for nested values. Types and lengths are part of it, so neighbours cannot run together."""

    def frame(value: object) -> object:
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, Tensor):
            return ["tensor", read(value)]
        if isinstance(value, list | tuple):
            return tuple(map(frame, value))
        if isinstance(value, Mapping):
            items = [(repr(frame(name)), frame(item)) for name, item in value.items()]
            return ["mapping", *sorted(items, key=lambda pair: pair[0])]
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return ["array", value.shape, value.dtype.str, xxhash.xxh3_128_digest(value.tobytes())]
        if isinstance(value, Image.Image):
            return ["image", value.mode, value.size, value.getpalette(), xxhash.xxh3_128_digest(value.tobytes())]
        if isinstance(value, torch.device):
            return ["device", value.type]
        raise Unkeyable(f"the content of a {type(value).__name__} cannot be read")

    return xxhash.xxh3_128_digest(repr(frame(parts)).encode())


def chain(*keys: bytes) -> bytes:
    """`digest` for the hot path, where every part is itself a key of fixed length."""
    return xxhash.xxh3_128_digest(b"".join(keys))


def layout(tensor: Tensor) -> tuple[object, ...]:
    """How a tensor views its storage."""
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class KnownTensors:
    """The keys of the tensors that one call passes around, so that each is read back at most once.

    An entry dies with its storage, so a reused address finds nothing. What a cached module returns is known by the
    key that made it, and is never read at all.
    """

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[object, dict[object, bytes]] = weakref.WeakKeyDictionary()

    def key(self, tensor: Tensor) -> bytes:
        if not is_plain(tensor):
            return tensor_key(tensor)  # which says why it has none
        known = self._seen.setdefault(tensor.untyped_storage(), {})
        edits = version(tensor)
        view = layout(tensor)
        if (view, edits) not in known:
            origin = known.get(edits)
            known[view, edits] = tensor_key(tensor) if origin is None else chain(origin, _view_key(view))
        return known[view, edits]

    def tag(self, tensor: Tensor, key: bytes) -> None:
        """Record that `key` decides the whole of a fresh tensor."""
        if tensor.untyped_storage().nbytes() == tensor.nbytes:
            self._seen.setdefault(tensor.untyped_storage(), {version(tensor): key})

    def forget(self) -> None:
        self._seen.clear()


@functools.lru_cache(1024)
def _view_key(view: tuple[object, ...]) -> bytes:
    return digest(view)

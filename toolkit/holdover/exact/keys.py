"""The one way to build a key. Keys depend on content alone, so they hold across copies and processes."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)
_ROW = 1021  # a prime, so that no regular pattern of changes lines up with the columns
_sealed: weakref.WeakKeyDictionary[Any, dict[Any, bytes]] = weakref.WeakKeyDictionary()


class Unkeyable(TypeError):
    """The content of a value cannot be read."""


def _bytes(tensor: Tensor) -> Tensor:
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
        raise Unkeyable(f"a {type(tensor).__name__} on {tensor.device} has no plain content")
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may carry any stride


def content(tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(_bytes(tensor).cpu().numpy().data)


def tensor_key(tensor: Tensor) -> bytes:
    # Strides choose kernels, and kernels round differently.
    return digest(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type, content(tensor))


def digest(*parts: Any, read: Callable[[Tensor], bytes] = tensor_key) -> bytes:
    """A 128-bit key for nested values. Types and lengths are part of it, so neighbours cannot run together."""

    def frame(value: Any) -> Any:
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, Tensor):
            return ["tensor", read(value)]
        if isinstance(value, list | tuple):
            return tuple(map(frame, value))
        if isinstance(value, Mapping):
            return ["mapping", *sorted(((repr(frame(k)), frame(v)) for k, v in value.items()), key=lambda kv: kv[0])]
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


def _summary(weight: Tensor) -> list[Tensor]:
    """The column and row sums of the raw words, and the bytes left over."""
    raw = _bytes(weight)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = raw.numel() // (8 * _ROW) * (8 * _ROW)
    if not whole:
        return [raw]
    words = raw[:whole].view(torch.int64).view(-1, _ROW)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), raw[whole:]]


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def sealed_copy(weight: Tensor, device: torch.device) -> Tensor:
    """A copy whose portable checksum is remembered until it is next written to.

    Torch clears a storage's copy-on-write mark at any write, even one through `.data`. That holds only where nobody
    took the address before the mark, so it cannot serve the user's own weights.
    """
    copy = weight.to(device, copy=True)
    _sealed[copy.untyped_storage()] = {_view(copy): checksums([weight], portable=True)[0]}
    torch._lazy_clone(copy)
    return copy


def _under_seal(weight: Tensor) -> bytes | None:
    known = _sealed.get(weight.untyped_storage()) if _sealed and weight.layout == torch.strided else None
    return known.get(_view(weight)) if known and torch._C._is_cow_tensor(weight) else None  # type: ignore[attr-defined]


def checksums(weights: Sequence[Tensor], portable: bool) -> list[bytes]:
    """A position-sensitive checksum of each tensor, taken on its own device with one wait for them all.

    Unless the result must be `portable` between devices, tensors on the CPU are hashed whole, which is faster there.
    """
    if not portable and all(weight.is_cpu for weight in weights):
        return [content(weight) for weight in weights]
    sums = {at: known for at, weight in enumerate(weights) if (known := _under_seal(weight))}
    by_device: dict[torch.device, dict[int, list[Tensor]]] = {}
    for at, weight in enumerate(weights):
        if at not in sums:
            by_device.setdefault(weight.device, {})[at] = _summary(weight)
    for summaries in by_device.values():
        unread = torch.cat([piece for pieces in summaries.values() for piece in pieces]).cpu().numpy().data
        for at, pieces in summaries.items():
            size = sum(piece.numel() for piece in pieces)
            sums[at], unread = xxhash.xxh3_128_digest(unread[:size]), unread[size:]
    return [sums[at] for at in range(len(weights))]


@functools.cache
def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else device.type


def numerics(device: torch.device) -> dict[str, Any]:
    """The settings under which equal weights and inputs can give other bits."""
    backends, kind = torch.backends, device.type
    settings = {
        "torch": str(torch.__version__),
        "hardware": hardware(device),
        "autocast": str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "attention": [backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()],
    }
    if kind == "cuda":
        matmul, cudnn = backends.cuda.matmul, backends.cudnn
        return settings | {
            "precision": [matmul.fp32_precision, cudnn.conv.fp32_precision],  # type: ignore[attr-defined]
            "reduction": [matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction],
            "fp16 accumulation": matmul.allow_fp16_accumulation,
            "cudnn": [cudnn.enabled, cudnn.deterministic, cudnn.benchmark, backends.cuda.cudnn_sdp_enabled()],
        }
    mkldnn: Any = backends.mkldnn
    precision = [mkldnn.enabled, mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision]
    return settings | {"precision": precision, "threads": torch.get_num_threads()}


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class KnownTensors:
    """The keys of the tensors that one call passes around, so that each is read back at most once.

    An entry dies with its storage, so a reused address finds nothing. What a cached module returns is known by the
    key that made it, and is never read at all.
    """

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Any, dict[Any, bytes]] = weakref.WeakKeyDictionary()

    def key(self, tensor: Tensor) -> bytes:
        known, edits = self._seen.setdefault(tensor.untyped_storage(), {}), version(tensor)
        view = _view(tensor)
        key = known.get((view, edits))
        if key is None:
            origin = known.get(edits)
            key = known[view, edits] = tensor_key(tensor) if origin is None else chain(origin, _view_key(view))
        return key

    def tag(self, tensor: Tensor, key: bytes) -> None:
        """Record that `key` decides the whole of a fresh tensor."""
        if tensor.untyped_storage().nbytes() == tensor.nbytes:
            self._seen.setdefault(tensor.untyped_storage(), {version(tensor): key})

    def forget(self) -> None:
        self._seen.clear()


@functools.lru_cache(1024)
def _view_key(view: tuple[Any, ...]) -> bytes:
    return digest(view)

"""Sharing denoiser work between runs.

Outputs are memoized by the content of the denoiser's inputs. Runs that begin with the same decisions therefore
share that beginning, whatever their policy, and get the very same bits.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from holdover.exact.cache import GIB
from holdover.exact.disk import Disk
from holdover.exact.keys import SCALARS, Unkeyable, digest
from holdover.exact.store import Store
from holdover.pipeline.hooks import Forward

DISK_BUDGET = 16 * GIB


class SharedWork:
    def __init__(self, memory_limit: int, folder: str) -> None:
        self._disk = Disk(folder, DISK_BUDGET)
        self._store = Store(memory_limit, on_evict=self._spill)
        self._forms: dict[bytes, tuple[Any, list[Any]]] = {}

    def _spill(self, key: bytes, tensors: list[Tensor]) -> None:
        with suppress(OSError):  # a full disk costs only the sharing
            self._disk.keep([(key, [tensor.contiguous() for tensor in tensors])])

    def _find(self, key: bytes) -> Any:
        entry = self._store.get(key) or self._disk.get(key)
        if entry is None or key not in self._forms:
            return None
        spec, leaves = self._forms[key]

        def restore(index: int, stride: tuple[int, ...], device: torch.device) -> Tensor:
            saved = entry[index]
            return torch.empty_strided(saved.shape, stride, dtype=saved.dtype, device=device).copy_(saved)

        return pytree.tree_unflatten([restore(*leaf) if isinstance(leaf, tuple) else leaf for leaf in leaves], spec)

    def call(self, context: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
        try:
            key = digest(context, args, kwargs)
        except Unkeyable:
            return forward(*args, **kwargs)
        if (output := self._find(key)) is not None:
            return output
        output = forward(*args, **kwargs)
        leaves, spec = pytree.tree_flatten(output)
        if all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in leaves):
            kept = []
            for at, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    kept.append(leaf.to("cpu", copy=True))
                    leaves[at] = (len(kept) - 1, kept[-1].stride(), leaf.device)
            self._forms[key] = (spec, leaves)
            if not self._store.put(key, kept):
                self._spill(key, kept)
        return output

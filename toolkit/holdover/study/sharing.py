"""Sharing denoiser work between runs.

Outputs are memoized by the content of the denoiser's inputs. Runs that begin with the same decisions therefore
share that beginning, whatever their policy, and get the very same bits.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from holdover.exact.disk import Damaged, Disk
from holdover.exact.keys import SCALARS, Unkeyable, digest
from holdover.exact.memo import Memo
from holdover.exact.tiers import Tiers
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.pipeline.private import pytree
from holdover.settings import GIB

DISK_BUDGET = 16 * GIB


class _Place(NamedTuple):
    """Stands for a tensor of an output. A file keeps neither of these."""

    stride: tuple[int, ...]
    device: torch.device


class SharedWork(Memo):
    def __init__(self, memory_limit: int, folder: Path) -> None:
        super().__init__()
        self._tiers = Tiers(0, memory_limit, Disk(folder, ".shared.safetensors", DISK_BUDGET))
        self._forms: dict[bytes, tuple[pytree.TreeSpec, list[object]]] = {}

    def fetch(self, key: bytes) -> Any:
        found = self._tiers.find(key.hex()) if key in self._forms else None
        if found is None:
            return None
        structure, form = self._forms[key]
        leaves = list(form)
        for at, place in enumerate(form):
            if not isinstance(place, _Place):
                continue
            try:
                saved = found.entry[str(at)]
            except Damaged:
                self._tiers.discard(key.hex())
                return None
            leaves[at] = torch.empty_strided(saved.shape, place.stride, dtype=saved.dtype, device=place.device).copy_(
                saved
            )
        return pytree.tree_unflatten(leaves, structure)

    def keep(self, key: bytes, output: Any) -> int:
        form, structure = pytree.tree_flatten(output)
        if not all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in form):
            return 0
        kept = {}
        for at, leaf in enumerate(form):
            if isinstance(leaf, Tensor):
                kept[str(at)] = leaf.to("cpu", copy=True)
                form[at] = _Place(kept[str(at)].stride(), leaf.device)
        self._forms[key] = (structure, form)
        with contextlib.suppress(OSError):  # a full disk costs only the sharing
            self._tiers.hold(key.hex(), kept)
        return sum(tensor.nbytes for tensor in kept.values())

    def call(self, context: object, device: torch.device, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        work = functools.partial(forward, *args, **kwargs)
        try:
            key = digest(context, args, kwargs)
        except Unkeyable:
            return work()
        return self.recall(key, work, device).output

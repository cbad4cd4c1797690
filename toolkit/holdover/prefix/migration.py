"""Taking over blocks of format version 1, whose keys did not cover all of the encoder's state."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from holdover.exact.disk import Damaged, Disk, DiskEntry, Tensors
from holdover.exact.keys import content, digest

SUFFIX = ".block-v1.safetensors"


def has_old_blocks(disk: Disk) -> bool:
    return any(disk.folder.glob(f"*{SUFFIX}"))


def _read(path: Path, key: bytes) -> dict[str, Tensor]:
    entry = DiskEntry(path, key.hex())
    layers = {}
    for index in range(len(entry.parts())):
        layer = entry.unchecked(str(index))
        if digest(key, index, tuple(layer.shape), layer.dtype, content(layer)).hex() != entry.header.get(str(index)):
            raise Damaged(f"{path.name} is damaged")
        layers[str(index)] = layer
    return layers


def _agree(saved: Tensors, fresh: Tensors) -> bool:
    """To the rounding by which one prefix differs between prompts of other lengths."""
    if saved.keys() != fresh.keys():
        return False
    for part, layer in saved.items():
        share = max(1e-4, 4 * torch.finfo(layer.dtype).eps)
        if (fresh[part].cpu().float() - layer.float()).norm() > share * layer.float().norm():
            return False
    return True


def adopt(disk: Disk, old_keys: list[bytes], new_keys: list[bytes], first_block: Callable[[], Tensors]) -> None:
    """Copy a chain's old blocks to their new keys, if the encoder still gives the first. The old ones age out."""
    paths = [disk.folder / f"{key.hex()}{SUFFIX}" for key in old_keys]
    wanted = [at for at, key in enumerate(new_keys) if disk.get(key.hex()) is None and paths[at].is_file()]
    if not wanted:
        return
    blocks = []
    with contextlib.suppress(Damaged):  # the chain ends at a block that is missing or damaged
        for path, old_key, new_key in zip(paths, old_keys, new_keys, strict=True):
            blocks.append((new_key.hex(), _read(path, old_key)))
    if len(blocks) > wanted[0] and _agree(blocks[0][1], first_block()):
        disk.keep(blocks)

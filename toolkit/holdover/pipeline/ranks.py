"""Agreeing among the ranks that compute one denoiser together."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from holdover.pipeline.hooks import unwrap


def parallel_groups(denoisers: Iterable[nn.Module]) -> list[Any]:
    """The process groups of a tensor-parallel, context-parallel or sharded denoiser. Data-parallel copies have none."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    meshes: dict[int, Any] = {}
    for denoiser in map(unwrap, denoisers):
        context = getattr(getattr(denoiser, "_parallel_config", None), "context_parallel_config", None)
        found = [getattr(weight, "device_mesh", None) for weight in denoiser.parameters()]
        meshes |= {id(mesh): mesh for mesh in [getattr(context, "_flattened_mesh", None), *found] if mesh is not None}
    return list(dict.fromkeys(group for mesh in meshes.values() for group in mesh.get_all_groups()))


def anyone(wants: bool, groups: Sequence[Any], device: torch.device) -> bool:
    """Whether any rank wants to compute. If one does, all must, or it would wait for ever in a collective."""
    if not groups:
        return wants
    vote = torch.tensor([int(wants)], device=device)
    for group in groups:
        dist.all_reduce(vote, dist.ReduceOp.MAX, group)
    return bool(vote)

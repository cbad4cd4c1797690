"""Agreeing among the ranks that compute one denoiser together."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from holdover.pipeline import private

Group = dist.ProcessGroup


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def parallel_groups(denoisers: Iterable[nn.Module]) -> list[Group]:
    """The process groups of a tensor-parallel, context-parallel or sharded denoiser. Data-parallel copies have none."""
    if not is_distributed():
        return []
    meshes = []
    for denoiser in map(private.unwrap, denoisers):
        if not private.missing(private.Feature.RANKS):
            meshes.append(private.context_parallel_mesh(denoiser))
        meshes += [getattr(weight, "device_mesh", None) for weight in denoiser.parameters()]
    distinct = {id(mesh): mesh for mesh in meshes if mesh is not None}
    return list(dict.fromkeys(group for mesh in distinct.values() for group in mesh.get_all_groups()))


def any_rank(wants: bool, groups: Sequence[Group], device: torch.device) -> bool:
    """Whether any rank wants to compute. If one does, all must, or it would wait for ever in a collective."""
    if not groups:
        return wants
    vote = torch.tensor([int(wants)], device=device)
    for group in groups:
        dist.all_reduce(vote, dist.ReduceOp.MAX, group)
    return bool(vote)

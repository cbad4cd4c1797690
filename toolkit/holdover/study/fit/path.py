"""Choosing the steps to compute, from the Gram matrix of a recorded run.

The matrix has T + 1 rows of latents, then T rows of velocities.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_CANDIDATES = 128  # the search is cubic in them
RIDGE = 1e-6


class Weighing(NamedTuple):
    growth: float  # how much more an error grows, the less of the picture is decided
    power: float  # how much more harm one long jump does than two short ones


# From the earliest steps to the latest. No one suits every model, so a fit measures its way along them.
LADDER = (Weighing(6, 4), Weighing(3, 4), Weighing(1, 2), Weighing(-1, 2), Weighing(-3, 2))
FIRST_RUNG = 1


def regress(products: Tensor, targets: Tensor, ridge: float = RIDGE) -> Tensor:
    """Least-squares weights from normal equations, with a ridge relative to each term's own size. Batched."""
    scale = products.diagonal(dim1=-2, dim2=-1).clamp_min(1e-30).sqrt()[..., None]
    eye = torch.eye(products.shape[-1], dtype=products.dtype)
    return torch.linalg.solve(products / scale / scale.mT + ridge * eye, targets / scale) / scale


def choose_steps(
    products: Tensor, count: int, forced: Sequence[int] = (), clipped: bool = False, rung: int = FIRST_RUNG
) -> tuple[int, ...]:
    """The shortest path of `count` computed steps that takes in step 0 and the `forced` ones.

    Its nodes are pairs of successive computed steps. An edge costs the error of predicting the next computed
    step's latent from the latents and velocities at that pair and at step 0, weighted by how far it will grow.
    """
    steps = len(products) // 2
    needed = {0, *forced}
    spread = min(steps, max(MAX_CANDIDATES, count))
    nodes = sorted(needed | {i * steps // spread for i in range(spread)})
    count = max(count, len(needed))
    if count >= len(nodes):
        return tuple(nodes)
    at = torch.tensor(nodes)
    ends = torch.tensor([*nodes, steps])
    previous, current = torch.meshgrid(at, at, indexing="ij")
    latents = torch.stack([previous, current, torch.zeros_like(current)], -1)
    # The latent after a step holds its clipped clean estimate, which the plan will have as a term.
    terms = torch.cat([latents, latents + steps + 1, *([latents + 1] if clipped else [])], -1)
    targets = products[terms[..., None], ends]
    explained = (regress(products[terms[..., None], terms[..., None, :]], targets) * targets).sum(-2)
    error = ((products[ends, ends] - explained).clamp_min(0) / products[steps, steps].clamp_min(1e-30)).sqrt()
    undecided = pad(error[..., -1].diagonal(), (0, 1))  # the share of the result that each step leaves open
    growth, power = LADDER[rung]
    cost = (error * (growth * undecided).exp()) ** power  # by previous, current and next step
    limit = torch.tensor([min(step for step in [*needed, steps] if step > node) for node in nodes])
    cost[:, (ends <= at[:, None]) | (ends > limit[:, None])] = torch.inf

    best = torch.full((len(nodes), len(nodes)), torch.inf, dtype=cost.dtype)
    choices = []
    best[0, 0] = 0
    for _ in range(count - 1):
        best, choice = (best[..., None] + cost[..., :-1]).min(0)
        choices.append(choice)
    path = list(divmod(int((best + cost[..., -1]).argmin()), len(nodes)))
    for choice in reversed(choices):
        path.insert(0, int(choice[path[0], path[1]]))
    return tuple(nodes[i] for i in path[1:])

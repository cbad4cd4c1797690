"""Solving for one jump's mix, from each sample's products of the terms and the error."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from holdover.steps.terms import Mix, base_of
from holdover.study.fit.path import regress

_REWEIGHTINGS = 5
# On another request a filtered or guidance term may be as large as its parent. It is left out where it was under this
# share of that, or within this share of the term that it filters.
_FAINT = 0.01


def _parent(name: str) -> str | None:
    """The term that bounds how large this one can become."""
    if name.startswith("guidance"):
        return base_of(name).replace("guidance", "velocity")
    return base_of(name) if "." in name else None


def _is_exercised(name: str, terms: list[str], products: Tensor) -> bool:
    """Whether calibration showed a term to be something of its own: neither next to nothing, nor its own base."""
    parent = _parent(name)
    if parent is None:
        return True
    own = terms.index(name)
    base = terms.index(base_of(name))
    if products[own, own] <= _FAINT**2 * products[terms.index(parent), terms.index(parent)]:
        return False
    apart = products[own, own] - 2 * products[own, base] + products[base, base]
    return own == base or bool(apart > _FAINT**2 * products[base, base])


def shares_of(errors: Tensor) -> Tensor:
    """How much each sample counts in a mix. One that is nearly exact must not outweigh the rest."""
    return 1 / (errors + errors.median() / 100)


def solve(terms: list[str], products: Tensor, anchor: str) -> Mix:
    """The mix with the best mean PSNR, given each sample's products of the terms and, last, the anchor's error.

    That is least squares with each sample weighted by the inverse of its own error, so a sample that went to
    another picture, or has a higher guidance scale, does not decide for the rest.
    """
    mean = products.mean(0)
    used = [name for name in terms if _is_exercised(name, terms, mean)]
    at = torch.tensor([*map(terms.index, used), len(terms)])
    products = products[:, at[:, None], at]
    shares = torch.ones(len(products), dtype=products.dtype)
    for _ in range(1 + _REWEIGHTINGS):
        pooled = torch.tensordot(shares / shares.sum(), products, 1)
        correction = regress(pooled[:-1, :-1], pooled[:-1, -1:])[:, 0]
        residual = pad(correction, (0, 1), value=-1)
        errors = (products @ residual @ residual).clamp_min(1e-30)
        shares = shares_of(errors)
    weights = dict(zip(used, correction.tolist(), strict=True))
    weights[anchor] += 1
    return {name: float(f"{weight:.9g}") for name, weight in weights.items() if weight}

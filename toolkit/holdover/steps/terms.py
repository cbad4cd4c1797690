"""The tensors that a plan mixes."""

from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d

# "stepped" is where the scheduler got to, and a number counts computed steps back from the last.
Term = Annotated[str, Field(pattern=r"^(stepped|first|latent0|(velocity|guidance|clean)[012])(\.blur|\.mean)?$")]
Mix = dict[Term, float]
_FILTERED = ("latent0", "velocity0", "velocity1", "guidance0", "clean0")


def base_of(name: str) -> str:
    return name.partition(".")[0]


def term(name: str, plain: dict[str, Tensor]) -> Tensor:
    """A plain term, its 3x3 blur, or its mean over the third axis from the end (frames, or an image's channels)."""
    base, _, view = name.partition(".")
    x = plain[base]
    if view == "blur":
        return avg_pool2d(x.float().flatten(0, -3), 3, stride=1, padding=1, count_include_pad=False).view(x.shape)
    if view == "mean":
        return x.float().mean(-3, keepdim=True).expand(x.shape)
    return x


def term_names(plain: dict[str, Tensor]) -> list[str]:
    """Every term that a fit may use. Latents that are packed into a sequence have no neighbours to filter over."""
    spatial = [name for name in _FILTERED if name in plain and plain[name].ndim >= 4]
    return [*plain, *(f"{name}.{view}" for name in spatial for view in ("blur", "mean"))]

"""What a config was tuned on."""

from pydantic import Field

from holdover.settings import is_unset
from holdover.steps.basis import Basis
from holdover.steps.estimate import Estimator


class Tuned(Basis):
    """What a config was tuned on, and what was measured on calls that the fit did not see."""

    model: str
    """The checkpoint's name without the folders above it, if it has one."""
    hardware: str
    measured: dict[str, float] = {}
    estimator: Estimator | None = Field(None, exclude_if=is_unset)
    """Of each call's PSNR, if the study could fit one that ranks unseen calls well enough."""

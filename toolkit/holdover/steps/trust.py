"""The requests that a plan must not serve, since nothing that it was fitted on says how it would do.

Beyond these limits plans were measured to be no better than asking for as many steps. See docs/benchmarks.md.
"""

import math
import re
from collections.abc import Iterator, Sequence

from holdover.notes import Mismatch
from holdover.steps.basis import BRANCHES, SIZES, Basis, Condition

_GUIDANCE = re.compile(r".*(guidance|cfg)_scale(_\d+)?")
_STRONGER = 1.5  # times the scale. The path bends more under strong guidance, which no linear mix foresees
_LESS_FAINT = 6  # times what guidance added in the fit, which is the scale less one
_WEAKER = 2.5  # times below the lowest scale
_SMALLER = 3  # times fewer values in a latent. The same noise hides more of a smaller picture
_LARGER = 16
_OTHER_START = 1.25  # times the noise level, beyond the range fitted


def _numbers(values: Sequence[Condition]) -> list[float]:
    return [value for value in values if isinstance(value, int | float)]


def _on_the_model(basis: Basis, request: Basis) -> Iterator[str]:
    if difference := basis.other_model(request):
        yield f"the plan was fitted on another model ({difference})"
    if not basis.architecture and basis.pipeline != request.pipeline:  # all that version 1 knew of the model
        yield f"the plan was tuned on a {basis.pipeline}, and this is a {request.pipeline}"


def _is_near(asked: float, fitted: list[float]) -> bool:
    """Whether a guidance scale is near enough to those fitted. Every scale up to 1 means none."""
    asked = max(1, asked)
    strongest = max(1, *fitted)
    highest = min(_STRONGER * strongest, 1 + _LESS_FAINT * (strongest - 1))
    return min(fitted) / _WEAKER <= asked <= highest


def _on_guidance(basis: Basis, request: Basis) -> Iterator[str]:
    for name, values in request.conditions.items():
        fitted = _numbers(basis.conditions.get(name, ()))
        for asked in _numbers(values) if fitted else ():
            has_other_branches = name == BRANCHES and asked not in fitted
            is_far = bool(_GUIDANCE.fullmatch(name)) and not _is_near(asked, fitted)
            if has_other_branches or is_far:
                seen = ", ".join(f"{value:g}" for value in fitted)
                yield f"the plan was fitted with quite other guidance ({name} {seen}, and this call has {asked:g})"


def _is_video(basis: Basis) -> bool:
    """Whether every latent has several frames. They lie along its first or second axis, unless it is packed."""
    if all(len(shape) == 4 for shape in basis.shapes):
        return all(1 not in shape[:2] for shape in basis.shapes)
    return min(_numbers(basis.conditions.get("num_frames", ())), default=1) > 1


def _extents(basis: Basis, any_length: bool) -> dict[str, list[float]]:
    if any_length and any(len(shape) < 4 for shape in basis.shapes):  # a packed latent does not show its frame
        heights, widths = (_numbers(basis.conditions.get(side, ())) for side in ("height", "width"))
        return {"frame": [height * width for height in heights for width in widths]}
    whole: dict[str, list[float]] = {} if any_length else {"latent": list(map(math.prod, basis.shapes))}
    return whole | {"latent's frame": [math.prod(shape[-2:]) for shape in basis.shapes]}


def _on_size(basis: Basis, request: Basis) -> Iterator[str]:
    any_length = _is_video(basis) and _is_video(request)
    requested = _extents(request, any_length)
    for extent, fitted in _extents(basis, any_length).items():
        for asked in requested.get(extent, []) if fitted else []:
            if asked * _SMALLER <= min(fitted):
                yield f"this {extent} is {min(fitted) / asked:.0f} times smaller than any that the plan was fitted on"
            if asked > _LARGER * max(fitted):
                yield f"this {extent} is {asked / max(fitted):.0f} times larger than any that the plan was fitted on"


def check_start(fitted: list[float], asked: float) -> None:
    """For the noise level at which a trajectory starts."""
    if not min(fitted) / _OTHER_START <= asked <= max(fitted) * _OTHER_START:
        nearest = min(fitted, key=lambda level: abs(level - asked))
        raise Mismatch(
            f"this run starts at noise level {asked:.2f} and the plan at {nearest:.2f}, as at another strength"
        )


def serves_guidance(fitted: Basis, request: Basis) -> bool:
    return not any(_on_guidance(fitted, request))


def may_be_declined_later(basis: Basis, request: Basis) -> bool:
    """Before the first step. An unfamiliar argument may yet add a guidance branch, or noise."""
    judged = {"weights", "shape", "dtype", *SIZES}
    if min(_numbers(request.conditions.get("guidance_scale", ())), default=0) > 1:
        judged.add("guidance_scale")
    return bool(basis.differences(request, any_schedule=True).keys() - judged)


def check_trusted(basis: Basis, request: Basis) -> None:
    for reasons in (_on_the_model, _on_guidance, _on_size):
        for reason in reasons(basis, request):
            raise Mismatch(reason)

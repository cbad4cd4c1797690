"""Writing the file: the package's own runner, and a policy as data."""

import keyword
import sys
import warnings
from collections.abc import Container
from pathlib import Path

from holdover.files import PathLike, write_text
from holdover.settings import Settings
from holdover.standalone.bundle import Bundle
from holdover.steps.identity import is_version_2_digest
from holdover.steps.mask import FixedMask
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.steps.tuned import Tuned

_WIDTH = 120
_LIBRARIES = ("PIL", "diffusers", "holdover", "numpy", "safetensors", "torch", "transformers")
_FIRST_LINE = '"""Step skipping for one diffusers model, exported by Holdover. It needs only torch and diffusers.\n'
_SCRIPT = '''{first_line}
    import {name}

    {name}.apply(pipe)  # or as a context manager
    pipe(...)
    {name}.remove(pipe)

The tuned data comes first. The rest is the runner, which follows the pipeline's loop and checks each request.
"""

{imports}
# At a call that differs from the tuning: "compute" warns once and goes on, "error" raises Mismatch.
ON_MISMATCH = {on_mismatch!r}


def apply(pipe) -> "Applied":
    """Skip steps in every call of `pipe` from now on. Applying again replaces the earlier plan."""
    return Applied(pipe, step_policy(), tuned_on(), strict=ON_MISMATCH == "error")


def tuned_on() -> "Tuned | None":
    return {tuned}


def step_policy() -> "StepPolicy":
    return {policy}


{runner}'''


def _wrapped(opening: str, items: list[str], closing: str, indent: int) -> str:
    flat = opening + ", ".join(items) + closing
    if len(flat) <= _WIDTH // 2 and "\n" not in flat:
        return flat
    margin = " " * (indent + 4)
    lines: list[str] = []
    for item in items:
        is_short = len(item) < _WIDTH // 3 and "\n" not in item
        if is_short and lines and len(f"{lines[-1]} {item},") <= _WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{margin}{item},")
    return "\n".join([opening, *lines, " " * indent + closing.lstrip(",")])


def _literal(value: object, fields: Container[str], indent: int = 4) -> str:
    """Python for a setting, with only these fields. Every text in it goes through `repr`."""

    def inner(item: object) -> str:
        return _literal(item, fields, indent + 4)

    if isinstance(value, Settings):
        items = [f"{name}={inner(item)}" for name, item in value if name in fields]
        return _wrapped(f"{type(value).__name__}(", items, ")", indent)
    if isinstance(value, dict):
        return _wrapped("{", [f"{key!r}: {inner(item)}" for key, item in value.items()], "}", indent)
    if isinstance(value, tuple):
        return _wrapped("(", list(map(inner, value)), ",)" if len(value) == 1 else ")", indent)
    return repr(value)


def _without_older_digests(policy: StepPolicy, tuned: Tuned | None) -> tuple[StepPolicy, Tuned | None]:
    """Version 2 knew the weights by a hash that the standard library lacks."""
    basis = tuned or getattr(policy, "basis", None)
    if basis is None or not is_version_2_digest(basis.weights):
        return policy, tuned
    warnings.warn(
        "Holdover: this config is from an earlier release, so the exported file will not notice other weights. "
        "For that, export study.evaluate(config).config instead.",
        stacklevel=5,
    )
    blank = basis.model_copy(update={"weights": ""})
    return (policy, blank) if tuned else (policy.model_copy(update={"basis": blank}), None)


def check_exportable(policy: StepPolicy | None) -> StepPolicy:
    if policy is None or type(policy) not in (FittedPlan, FixedMask):
        what = "no step policy" if policy is None else f"a {type(policy).__name__}"
        raise ValueError(f"A stand-alone file runs a FittedPlan or a FixedMask, and this config has {what}.")
    return policy


def module_name(path: PathLike) -> str:
    target = Path(path)
    if target.suffix != ".py" or not target.stem.isidentifier() or keyword.iskeyword(target.stem):
        raise ValueError(f"Python could not import {target.name!r}. Use letters, digits and _, as in my_plan.py.")
    if target.stem in (*sys.stdlib_module_names, *_LIBRARIES):
        raise ValueError(f"{target.name} would hide the library {target.stem}. Choose another name.")
    return target.stem


def _script(name: str, policy: StepPolicy, tuned: Tuned | None, on_mismatch: str) -> str:
    policy, tuned = _without_older_digests(policy, tuned)
    kind = type(policy)
    runner = [f"holdover.standalone.applied.{each}" for each in ("Applied", "remove")]
    bundle = Bundle([f"{kind.__module__}.{kind.__name__}", *runner], attributes=["hardware", "measured"])
    return _SCRIPT.format(
        first_line=_FIRST_LINE,
        name=name,
        imports=bundle.imports(),
        on_mismatch=on_mismatch,
        tuned=_literal(tuned, bundle.attributes),
        policy=_literal(policy, bundle.attributes),
        runner=bundle.source(),
    )


def write_script(
    path: PathLike, policy: StepPolicy | None, tuned: Tuned | None, on_mismatch: str, overwrite: bool
) -> None:
    policy = check_exportable(policy)
    name = module_name(path)
    target = Path(path).expanduser()
    if target.is_file() and not overwrite and _FIRST_LINE.rstrip().encode() not in target.read_bytes():
        raise FileExistsError(f"{path} exists, and is not an exported plan. Choose another name, or overwrite it.")
    write_text(path, _script(name, policy, tuned, on_mismatch))

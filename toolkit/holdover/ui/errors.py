"""Errors as sentences. A widget has no traceback to show."""

import linecache
import traceback
from types import FrameType

from pydantic import ValidationError

from holdover.pipeline.code import is_library
from holdover.settings import explain
from holdover.steps.policy import Trajectory

Frames = list[tuple[FrameType, int]]


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _cause(error: Exception, frames: Frames) -> str:
    if isinstance(error, ValidationError):
        return f"{error.title} cannot take that. {explain(error)}"
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"There is no file “{error.filename}”."
    if isinstance(error, OSError) and error.filename:
        return f"“{error.filename}” cannot be used: {str(error.strerror).lower()}."
    is_ours = bool(frames) and _module(frames[-1][0]).startswith("holdover.")
    if is_ours and str(error).endswith("."):  # it was written to be read
        return str(error)
    return _sentence(f"{type(error).__name__}: {error}".removesuffix(": "))


def _step(frames: Frames) -> int | None:
    runs = [value for frame, _ in frames for value in frame.f_locals.values() if isinstance(value, Trajectory)]
    return runs[-1].step if runs else None


def describe(error: Exception) -> str:
    """What went wrong and, in the user's own code, at which line and step."""
    frames = list(traceback.walk_tb(error.__traceback__))
    cause = _cause(error, frames)
    own = [(frame, line) for frame, line in frames if not is_library(_module(frame))]
    asking = [entry for entry in frames if isinstance(entry[0].f_locals.get("self"), Trajectory)]
    step = _step(asking)
    at_step = "" if step is None else f" at step {step}"
    if not own:
        return cause if step is None else f"The policy failed{at_step}. {cause}"
    frame, line = own[-1]
    source = linecache.getline(frame.f_code.co_filename, line).strip()
    quoted = f": “{source}”" if source else ""
    return f"{frame.f_code.co_qualname} failed{at_step}, in line {line}{quoted}. {cause}"

"""The base of every validated setting and record, and sizes in bytes."""

import re
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
)

MIB = 2**20
GIB = 2**30
# pydantic reads as much of a size as it can and drops the rest, so that "1,5 GiB" would be one byte.
_SIZE = re.compile(r"\s*([0-9]+|[0-9]*\.?[0-9]+\s*(b|[kmgtpe](i?b)?))\s*", re.IGNORECASE)


class Settings(BaseModel):
    """Frozen, and strict about what a person might mistype."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def is_unset(value: object) -> bool:
    """For `exclude_if`: a field that is left out while unset keeps a file readable by older releases."""
    return not value


def read_size(size: str | bool) -> int:
    if isinstance(size, bool) or len(size) > 64 or not _SIZE.fullmatch(size):
        raise ValueError(f'{size!r:.70} is not a size. Give bytes, or text such as "256 MiB" or "1.5 GB".')
    return int(TypeAdapter(ByteSize).validate_python(size))


def _read_size(size: object) -> object:
    return read_size(size) if isinstance(size, str | bool) else size


def _write_size(size: int) -> int | str:
    for name, unit in [("GiB", GIB), ("MiB", MIB)]:
        if size and not size % unit:
            return f"{size // unit} {name}"
    return size


Bytes = Annotated[int, Field(ge=0), BeforeValidator(_read_size), PlainSerializer(_write_size, when_used="json")]


def explain(error: ValidationError) -> str:
    """One sentence for each bad field."""
    problems = error.errors()
    # A rejected item also leaves its list too short, which is no second mistake.
    problems = [problem for problem in problems if problem["type"] != "too_short"] or problems
    sentences = []
    for problem in problems[:5]:
        place = ".".join(map(str, problem["loc"]))
        cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
        cause = cause.removesuffix(".")
        sentences.append(f"{place}: {cause}." if place else f"{cause}.")
    return " ".join(sentences)

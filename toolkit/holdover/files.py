"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has written all of it."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    partial = target.with_name(f".holdover-{uuid.uuid4().hex}-{target.name[-64:]}{PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def read_text(path: PathLike, expected: str, limit: int = 16 * 2**20) -> str:
    """Read UTF-8 text with or without a byte-order mark. `expected` names the kind of file in errors."""
    with Path(path).expanduser().open(encoding="utf-8-sig") as file:
        try:
            text = file.read(limit + 1)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Expected {expected}, saved as UTF-8.") from None
    if len(text) > limit:
        raise ValueError(f"{path} is over the limit of {limit // 2**20} MiB. Expected {expected}.")
    return text

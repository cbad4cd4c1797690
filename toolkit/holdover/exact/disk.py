"""A folder of checksummed entries, under a byte budget if need be, which several processes may share."""

import contextlib
import functools
import math
import os
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from holdover.exact.keys import content, digest
from holdover.files import PARTIAL, PathLike, write_bytes

Tensors = Mapping[str, Tensor]


class Entry(Protocol):
    """Named tensors, in memory or in a file."""

    def __getitem__(self, part: str, /) -> Tensor: ...


class Damaged(ValueError):
    """A saved file is missing, cut off or changed."""


def _checksum(name: str, part: str, tensor: Tensor) -> str:
    return digest(name, part, tuple(tensor.shape), tensor.dtype, content(tensor)).hex()


class DiskEntry:
    """Reads one tensor at a time, and checks each against the checksum that was written with it."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, SafetensorError):
            raise Damaged(f"{self.path.name} is missing or cut off") from None

    @functools.cached_property
    def _file(self) -> safe_open:
        with self._reading():
            return safe_open(self.path, "pt")

    @functools.cached_property
    def header(self) -> dict[str, str]:
        return self._file.metadata() or {}

    def parts(self) -> list[str]:
        return self._file.keys()

    def unchecked(self, part: str) -> Tensor:
        with self._reading():
            return self._file.get_tensor(part).clone()  # a view would keep the whole file mapped

    def __getitem__(self, part: str) -> Tensor:
        tensor = self.unchecked(part)
        if _checksum(self.name, part, tensor) != self.header.get(part):
            raise Damaged(f"{self.path.name} is damaged")
        return tensor


class Disk:
    """Files appear whole or not at all. Writers take turns, and evict the least recently used of our own files.

    An entry's file is its name and `suffix`. Files that end in one of `older` count towards the budget too.
    """

    def __init__(self, folder: PathLike, suffix: str, budget: float = math.inf, older: Sequence[str] = ()) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.budget = budget
        self._suffix = suffix
        self._suffixes = (suffix, *older)
        self._lock = FileLock(self.folder / ".holdover.lock", timeout=600)
        self._last_writer = self.folder / ".holdover.writer"
        self._own_mark: tuple[str, int] | None = None
        self._sizes: OrderedDict[Path, int] = OrderedDict()  # least recently used first
        self._total = 0
        self._make_folder()

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the files give away the prompts

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{self._suffix}"

    def listing(self, prefix: str = "") -> dict[Path, os.stat_result]:
        """Our own files, oldest first."""
        found = {}
        for suffix in self._suffixes:
            for path in self.folder.glob(f"{prefix}*{suffix}"):
                with contextlib.suppress(FileNotFoundError):  # another process evicted it
                    found[path] = path.stat()
        return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))

    @property
    def held(self) -> int:
        return sum(stat.st_size for stat in self.listing().values())

    def get(self, name: str) -> DiskEntry | None:
        path = self.path(name)
        return DiskEntry(path, name) if path.is_file() else None

    def _mark(self) -> tuple[str, int] | None:
        try:
            return self._last_writer.read_text(encoding="latin-1"), self.folder.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Take our turn. The folder is listed only if someone else has changed it since our last."""
        self._make_folder()
        with self._lock:
            if self._own_mark is None or self._own_mark != self._mark():
                for suffix in self._suffixes:
                    for left in self.folder.glob(f".holdover-*{suffix}{PARTIAL}"):  # by a process killed in mid-write
                        left.unlink()
                self._sizes = OrderedDict((path, stat.st_size) for path, stat in self.listing().items())
                self._total = sum(self._sizes.values())
                self._last_writer.write_text(uuid.uuid4().hex, encoding="latin-1")
            self._own_mark = None  # until the turn has ended well
            yield
            self._own_mark = self._mark()

    def _remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._total -= self._sizes.pop(path, 0)

    def _write(self, name: str, tensors: Tensors, header: dict[str, str], protected: int = 0) -> int | None:
        """Returns the bytes written, or None if they do not fit beside the most recent `protected` bytes."""
        on_host = {part: tensor.cpu().contiguous() for part, tensor in tensors.items()}
        data = save(on_host, {part: _checksum(name, part, tensor) for part, tensor in on_host.items()} | header)
        if protected + len(data) > self.budget:
            return None
        while self._total + len(data) > self.budget:
            self._remove(next(iter(self._sizes)))
        path = self.path(name)
        write_bytes(path, data)
        self._total += len(data) - self._sizes.pop(path, 0)
        self._sizes[path] = len(data)
        return len(data)

    def put(self, name: str, tensors: Tensors, header: dict[str, str]) -> None:
        with self.writing():
            self._write(name, tensors, header)

    def keep(self, chain: Sequence[tuple[str, Tensors]]) -> None:
        """Write the entries of one chain that are missing, as far as they fit. Its head becomes the most recent."""
        paths = [self.path(name) for name, _ in chain]
        if not all(path.is_file() for path in paths):
            with self.writing():
                self._write_missing(chain, paths)
        self._touch(paths)

    def _write_missing(self, chain: Sequence[tuple[str, Tensors]], paths: list[Path]) -> None:
        self._touch(paths)
        protected = sum(self._sizes.get(path, 0) for path in paths)
        for (name, tensors), path in zip(chain, paths, strict=True):
            if path.is_file():
                continue
            written = self._write(name, tensors, {}, protected)
            if written is None:
                return
            protected += written

    def _touch(self, paths: list[Path]) -> None:
        for path in reversed(paths):
            with contextlib.suppress(FileNotFoundError):
                now = time.time_ns()  # the file system's own clock is too coarse to order a chain
                os.utime(path, ns=(now, now))
            if path in self._sizes:
                self._sizes.move_to_end(path)

    def discard(self, path: Path) -> None:
        with contextlib.suppress(OSError), self.writing():
            self._remove(path)

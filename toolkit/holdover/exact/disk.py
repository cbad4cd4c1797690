"""A folder of layered entries under a byte budget, which several processes may share."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from holdover.exact.keys import content, digest
from holdover.files import PARTIAL, replacing

SUFFIX = ".block-v1.safetensors"


def _checksum(key: bytes, layer: int, tensor: Tensor) -> str:
    return digest(key, layer, tuple(tensor.shape), tensor.dtype, content(tensor)).hex()


class DiskEntry:
    """Reads one layer at a time, and checks each against the checksum that was written with it."""

    def __init__(self, path: Path, key: bytes) -> None:
        self._path, self._key = path, key
        self._file: safe_open | None = None

    def __getitem__(self, layer: int) -> Tensor:
        self._file = self._file or safe_open(self._path, "pt")
        tensor = self._file.get_tensor(str(layer))
        if _checksum(self._key, layer, tensor) != (self._file.metadata() or {}).get(str(layer)):
            raise ValueError("a file in the disk tier is damaged")
        return tensor


class Disk:
    """Files appear whole or not at all. Writers take turns, and evict the least recently used of our own files."""

    def __init__(self, folder: str, budget: int) -> None:
        self.folder, self.budget = Path(folder).expanduser().resolve(), budget
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # K/V gives away the prompts
        self._lock = FileLock(self.folder / ".holdover.lock", timeout=30)

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}{SUFFIX}"

    def _files(self) -> list[tuple[int, int, Path]]:
        found = []
        for path in self.folder.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):  # another process evicted it
                stat = path.stat()
                found.append((stat.st_mtime_ns, stat.st_size, path))
        return found

    @property
    def held(self) -> int:
        return sum(size for _, size, _ in self._files())

    def get(self, key: bytes) -> DiskEntry | None:
        return DiskEntry(self._path(key), key) if self._path(key).is_file() else None

    def keep(self, chain: Sequence[tuple[bytes, Sequence[Tensor]]]) -> None:
        """Write the entries of one chain that are missing, as far as they fit. Its head becomes the most recent."""
        if any(self.get(key) is None for key, _ in chain):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._lock:
                self._write(chain)
        for key, _ in reversed(chain):
            with suppress(FileNotFoundError):
                now = time.time_ns()  # the file system's own clock is too coarse to order a chain
                os.utime(self._path(key), ns=(now, now))

    def _write(self, chain: Sequence[tuple[bytes, Sequence[Tensor]]]) -> None:
        for left in self.folder.glob(f".holdover-*{SUFFIX}{PARTIAL}"):  # from a process that was killed in mid-write
            left.unlink()
        files, ours = self._files(), {self._path(key) for key, _ in chain}
        victims = sorted((file for file in files if file[2] not in ours), reverse=True)
        held, spare = sum(size for _, size, _ in files), sum(size for _, size, _ in victims)
        for key, layers in chain:
            if self.get(key) is not None:
                continue
            named = {str(i): layer.cpu() for i, layer in enumerate(layers)}
            data = save(named, {name: _checksum(key, int(name), layer) for name, layer in named.items()})
            if held - spare + len(data) > self.budget:
                return
            while held + len(data) > self.budget:
                _, size, path = victims.pop()
                path.unlink(missing_ok=True)
                held, spare = held - size, spare - size
            with replacing(self._path(key)) as partial:
                partial.write_bytes(data)
            held += len(data)

    def discard(self, key: bytes) -> None:
        with suppress(OSError):
            self._path(key).unlink()

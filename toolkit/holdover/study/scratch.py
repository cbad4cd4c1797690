"""A temporary folder that goes with its study or, if that was killed, with the next study that starts."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from filelock import FileLock

_PREFIX = "holdover-"
_LOCK = ".owner.lock"
_CLAIMED = ".claimed"  # made once the lock is held, so that a new folder is not taken for an abandoned one


def _remove(folder: Path, lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for claim in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_CLAIMED}"):
        folder = claim.parent
        with contextlib.suppress(OSError):  # its study is alive, or is another user's
            if not folder.is_symlink():
                lock = FileLock(folder / _LOCK, timeout=0)
                lock.acquire()
                _remove(folder, lock, os.getpid())


class Scratch:
    def __init__(self) -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = FileLock(self.path / _LOCK, thread_local=False)
        lock.acquire()
        (self.path / _CLAIMED).touch()
        weakref.finalize(self, _remove, self.path, lock, os.getpid())

"""Where a study keeps its work: in memory up to a limit, and on disk beyond it or when it lives in a folder."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from torch import Tensor

from holdover.exact.disk import Damaged, Disk, DiskEntry, Tensors
from holdover.exact.keys import digest
from holdover.exact.tiers import Tiers
from holdover.files import PathLike
from holdover.study.scratch import Scratch

VERSION = 2
_SUFFIX = ".study.safetensors"
_LABEL = "holdover.study"
_CHECKSUM = "holdover.checksum"


class _Item(NamedTuple):
    record: dict[str, Any]
    parts: list[str]
    version: int
    stamp: tuple[int, int] | None  # of its file, in a lasting folder


class Folder:
    """Named items, each a record with tensors, in one file that appears whole or not at all.

    An item whose file is damaged counts as missing, since all of this can be computed again.
    """

    def __init__(self, path: PathLike | None, memory_limit: int) -> None:
        self.scratch = Scratch()
        self.lasting = path is not None
        self.repair: Callable[[], None] = lambda: None  # computes whatever is missing
        self._disk = Disk(self.scratch.path if path is None else path, _SUFFIX)
        self._tiers = Tiers(0, memory_limit, self._disk, write_through=self.lasting)
        self._items: dict[str, _Item] = {}
        self._intact: set[str] = set()

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            stat = self._disk.path(name).stat()
            return stat.st_size, stat.st_mtime_ns
        return None

    def put(self, name: str, record: BaseModel | None = None, tensors: Tensors | None = None) -> None:
        tensors = tensors or {}
        fields = {} if record is None else record.model_dump()
        self.forget(name)
        try:
            if self.lasting:
                text = json.dumps({"version": VERSION, "record": fields})
                self._disk.put(name, tensors, {_LABEL: text, _CHECKSUM: digest(name, text, sorted(tensors)).hex()})
            else:
                self._disk.path(name).unlink(missing_ok=True)
            if tensors:
                self._tiers.hold(name, tensors)
        except OSError as error:
            raise OSError(f"Cannot write the study to {self._disk.folder}: {error.strerror or error}") from None
        self._items[name] = _Item(fields, list(tensors), VERSION, self._stamp(name) if self.lasting else None)
        self._intact.add(name)

    def note(self, name: str, record: BaseModel | None = None) -> None:
        """Add a mark, or give an item a fuller record. Neither need last, so a read-only folder will do."""
        item = self._item(name)
        tensors = self.tensors(name)
        try:
            self.put(name, record, tensors)
        except OSError:
            fields = {} if record is None else record.model_dump()
            self._items[name] = (item or _Item({}, [], VERSION, None))._replace(record=fields)

    def _read(self, name: str) -> _Item | None:
        stamp = self._stamp(name)
        entry = DiskEntry(self._disk.path(name), name)
        try:
            text = entry.header[_LABEL]
            saved = json.loads(text)
            item = _Item(dict(saved["record"]), entry.parts(), int(saved["version"]), stamp)
        except (ValueError, KeyError, TypeError):
            return None
        checksum = entry.header.get(_CHECKSUM)
        is_right = checksum == digest(name, text, sorted(item.parts)).hex()
        if item.version > VERSION and (is_right or checksum is None):
            raise ValueError(f"{self._disk.folder} holds a version {item.version} study. Upgrade Holdover.")
        return item if is_right or (item.version == 1 and checksum is None) else None

    def _item(self, name: str) -> _Item | None:
        if name not in self._items and self.lasting and (item := self._read(name)):
            self._items[name] = item
        return self._items.get(name)

    def __contains__(self, name: str) -> bool:
        return self._item(name) is not None

    def record[R: BaseModel](self, name: str, kind: type[R]) -> R | None:
        item = self._item(name)
        if item is None:
            return None
        try:
            return kind.model_validate(
                {field: value for field, value in item.record.items() if field in kind.model_fields}
            )
        except ValidationError:
            return None

    def _tensor(self, name: str, part: str) -> Tensor:
        item = self._item(name)
        found = self._tiers.find(name)
        if item is None or found is None:
            raise Damaged(f"{self._disk.path(name).name} is missing or damaged")
        if item.version > 1 or not isinstance(found.entry, DiskEntry):
            return found.entry[part]
        tensor = found.entry.unchecked(part)
        if name.startswith("output-") and name != output_name(tensor):
            raise Damaged(f"{found.entry.path.name} is damaged")
        return tensor

    def tensor(self, name: str, part: str) -> Tensor:
        """Raises `Damaged`, after which the item counts as missing."""
        try:
            return self._tensor(name, part)
        except Damaged as error:
            if name in self._items:
                self.discard(name)
            raise Damaged(f"The study's file {error}. The study's next step computes it again.") from None

    def tensors(self, name: str) -> Tensors:
        item = self._item(name)
        return {part: self.tensor(name, part) for part in item.parts} if item else {}

    def pixels(self, name: str) -> Tensor:
        """An item's output, computed again if need be. Not for use in the middle of a run."""
        try:
            return self.tensor(name, "output")
        except Damaged:
            self.repair()
        return self.tensor(name, "output")

    def is_intact(self, name: str) -> bool:
        """Whether every tensor of an item can be read. Each file is read for this once."""
        item = self._item(name)
        if item is None:
            return False
        if name not in self._intact:
            try:
                for part in item.parts:
                    self.tensor(name, part)
            except Damaged:
                return False
            self._intact.add(name)
        return True

    def forget(self, name: str) -> None:
        self._items.pop(name, None)
        self._intact.discard(name)
        self._tiers.forget(name)

    def discard(self, name: str) -> None:
        self.forget(name)
        self._tiers.discard(name)

    def refresh(self) -> None:
        """Forget what was read from files that have changed or gone since."""
        for name, item in list(self._items.items()):
            if self.lasting:
                is_gone = item.stamp != self._stamp(name)
            else:
                is_gone = bool(item.parts) and name not in self._tiers.host and self._disk.get(name) is None
            if is_gone:
                self.forget(name)

    def names(self, prefix: str) -> list[str]:
        """Oldest first."""
        names = list(self._items)
        if self.lasting:
            names = [path.name.removesuffix(_SUFFIX) for path in self._disk.listing(prefix)]
        return [name for name in names if name.startswith(prefix)]


def output_name(pixels: Tensor) -> str:
    """Outputs are named after their content, so equal ones are stored once."""
    return f"output-{digest(pixels.numpy()).hex()}"

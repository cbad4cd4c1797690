"""Where a study keeps its work: in memory up to a limit, and on disk beyond it or when it lives in a folder."""

import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from holdover.files import PathLike, replacing

VERSION = 1
_SUFFIX = ".study.safetensors"


class Vault:
    """Named items, each a JSON record with tensors in one file that appears whole or not at all."""

    def __init__(self, folder: PathLike | None, memory_limit: int) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="holdover-", ignore_cleanup_errors=True)
        self.lasting = folder is not None
        self.folder = Path(self.scratch.name if folder is None else folder).expanduser().resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.held, self._limit = 0, memory_limit
        self._records: dict[str, Any] = {}
        self._tensors: dict[str, dict[str, Tensor]] = {}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"

    def put(self, name: str, record: Any, tensors: dict[str, Tensor] | None = None) -> Any:
        tensors, text = tensors or {}, json.dumps({"version": VERSION, "record": record})
        self.held -= sum(tensor.nbytes for tensor in self._tensors.pop(name, {}).values())
        size = sum(tensor.nbytes for tensor in tensors.values())
        fits = self.held + size <= self._limit
        if self.lasting or not fits:
            with replacing(self._path(name)) as partial:
                try:
                    save_file(tensors, partial, {"holdover.study": text})
                except SafetensorError as error:
                    raise OSError(f"Cannot write the study to {self.folder}: {error}") from None
        if fits:
            self._tensors[name], self.held = tensors, self.held + size
        self._records[name] = json.loads(text)["record"]
        return self._records[name]

    def record(self, name: str) -> Any:
        """The item's record, or None. A damaged file counts as missing, since all of this can be computed again."""
        if name not in self._records and self.lasting:
            try:
                with safe_open(self._path(name), "pt") as file:
                    saved = json.loads((file.metadata() or {})["holdover.study"])
            except (FileNotFoundError, SafetensorError, KeyError, json.JSONDecodeError):
                return None
            if saved["version"] > VERSION:
                raise ValueError(f"{self.folder} holds a version {saved['version']} study. Upgrade Holdover.")
            self._records[name] = saved["record"]
        return self._records.get(name)

    def tensor(self, name: str, part: str) -> Tensor:
        if name in self._tensors:
            return self._tensors[name][part]
        with safe_open(self._path(name), "pt") as file:
            return file.get_tensor(part).clone()  # a view would keep the whole file mapped

    def names(self, prefix: str) -> list[str]:
        """The items on disk, oldest first."""
        paths = sorted(self.folder.glob(f"{prefix}*{_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)
        return [path.name.removesuffix(_SUFFIX) for path in paths]

"""The file format of a precomputed projection table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from holdover.exact.keys import content, digest
from holdover.files import PathLike, write_bytes

VERSION = 2
_LABEL = "holdover.projections"
_Key = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class _Versioned(BaseModel):
    version: int = Field(ge=1, strict=True)


class _Header(_Versioned):
    modules: dict[str, _Key]
    numerics: dict[str, JsonValue]
    order: list[_Key]
    checksum: str = ""

    def checksum_of(self, entries: dict[str, Tensor]) -> str:
        contents = {name: (tuple(entry.shape), entry.dtype, content(entry)) for name, entry in entries.items()}
        if self.version == 1:
            return digest(contents).hex()
        return digest(contents, self.model_dump(exclude={"checksum"})).hex()


@dataclass
class Table:
    """Every entry's key covers its module's state and the settings, so a stale one cannot hit.

    `modules` and `numerics` are kept to say why.
    """

    modules: dict[str, bytes]
    numerics: dict[str, object]
    entries: dict[bytes, object]
    version: int = VERSION

    def save(self, path: PathLike) -> None:
        # A module may return a structure or layout that the file cannot keep. That is recomputed.
        tensors = {key.hex(): entry for key, entry in self.entries.items() if isinstance(entry, Tensor)}
        entries = {name: tensor.cpu() for name, tensor in tensors.items() if tensor.is_contiguous()}
        modules = {name: key.hex() for name, key in self.modules.items()}
        header = _Header(version=self.version, modules=modules, numerics=self.numerics, order=list(entries))
        header.checksum = header.checksum_of(entries)
        write_bytes(path, save(entries, {_LABEL: header.model_dump_json()}))

    @classmethod
    def load(cls, path: PathLike) -> "Table":
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                text = (file.metadata() or {}).get(_LABEL, "")
                version = _Versioned.model_validate_json(text).version
                if version > VERSION:
                    raise ValueError(f"{path} is a version {version} table. Upgrade Holdover to read it.")
                header = _Header.model_validate_json(text)
                entries = {name: file.get_tensor(name).clone() for name in header.order}
        except (SafetensorError, ValidationError):
            raise ValueError(f"{path} is cut off, damaged or not a projection table.") from None
        if header.checksum_of(entries) != header.checksum:
            raise ValueError(f"{path} is damaged: its content does not match its checksum.")
        modules = {name: bytes.fromhex(key) for name, key in header.modules.items()}
        return cls(modules, dict(header.numerics), {bytes.fromhex(key): entries[key] for key in entries}, version)

    def difference(self, keys: dict[str, bytes], numerics: dict[str, object]) -> str | None:
        changed = [name for name, key in keys.items() if self.modules.get(name, key) != key]
        if not changed:
            return None
        now = {name: numerics.get(name) for name in self.numerics}
        settings = [f"{name} {then}, not {now[name]}" for name, then in self.numerics.items() if now[name] != then]
        if settings:
            return f"other settings ({'; '.join(settings)})"
        return f"other weights or adapters ({changed[0]})"

"""The file format of a precomputed projection table."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from holdover.exact.keys import content, digest
from holdover.files import PathLike, replacing

VERSION = 1


@dataclass
class Table:
    """Every entry's key covers its module's weights and the settings, so a stale one cannot hit.

    `modules` and `numerics` are kept to say why.
    """

    modules: dict[str, str]
    numerics: dict[str, Any]
    entries: dict[bytes, Any]

    def save(self, path: PathLike) -> None:
        # A user's module may return a structure or layout that the file cannot keep. That is recomputed.
        flat = {k.hex(): v.cpu() for k, v in self.entries.items() if isinstance(v, Tensor) and v.is_contiguous()}
        header = {"version": VERSION, "modules": self.modules, "numerics": self.numerics, "order": list(flat)}
        with replacing(path) as partial:
            save_file(flat, partial, {"holdover.projections": json.dumps({**header, "checksum": _checksum(flat)})})

    @classmethod
    def load(cls, path: PathLike) -> "Table":
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                header = json.loads((file.metadata() or {})["holdover.projections"])
                if header["version"] > VERSION:
                    raise ValueError(f"{path} is a version {header['version']} table. Upgrade Holdover to read it.")
                flat = {name: file.get_tensor(name).clone() for name in header["order"]}
        except (SafetensorError, KeyError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is cut off or is not a projection table ({error}).") from None
        if _checksum(flat) != header["checksum"]:
            raise ValueError(f"{path} is damaged: its content does not match its checksum.")
        return cls(header["modules"], header["numerics"], {bytes.fromhex(name): flat[name] for name in flat})

    def difference(self, keys: dict[str, bytes], numerics: dict[str, Any]) -> str | None:
        changed = [name for name, key in keys.items() if self.modules.get(name, key.hex()) != key.hex()]
        if not changed:
            return None
        settings = [f"{k} {v}, not {numerics.get(k)}" for k, v in self.numerics.items() if numerics.get(k) != v]
        return f"other settings ({'; '.join(settings)})" if settings else f"other weights or adapters ({changed[0]})"


def _checksum(flat: dict[str, Tensor]) -> str:
    return digest({name: (tuple(t.shape), t.dtype, content(t)) for name, t in flat.items()}).hex()

"""A study that the command line made, described well enough to open it again."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import JsonValue, ValidationError

from holdover.files import PathLike, read_text, write_text
from holdover.models.load import load
from holdover.settings import Settings, explain
from holdover.study.study import Study

FILE = "job.json"


class Job(Settings):
    version: Literal[1] = 1
    model: str
    prompts: tuple[str, ...] | None = None
    arguments: dict[str, JsonValue] = {}
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    offload: bool = False
    written: str | None = None
    """A digest of the config that this job last wrote, which it may therefore replace."""

    @classmethod
    def read(cls, folder: PathLike) -> "Job":
        path = Path(folder, FILE).expanduser()
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} was not made by `holdover tune`. Open it with Study(pipe, calls, folder=...)."
            )
        try:
            return cls.model_validate_json(read_text(path, "a job description"))
        except ValidationError as error:
            raise ValueError(f"{path} is not a valid job description. {explain(error)}") from None

    def differences(self, other: "Job") -> list[str]:
        return [name for name, value in self if name != "written" and value != getattr(other, name)]

    def write(self, folder: PathLike) -> None:
        write_text(Path(folder, FILE), self.model_dump_json(indent=2))

    def study(self, folder: PathLike, **options: Any) -> Study:
        dtype = getattr(torch, self.dtype) if self.dtype else None
        pipe, calls = load(self.model, self.prompts, device=self.device, dtype=dtype, offload=self.offload)
        return Study(pipe, [call | self.arguments for call in calls], folder=folder, **options)


def open_study(folder: PathLike, **options: Any) -> Study:
    """Load the model and calls of a folder that `holdover tune` left, with its work. `options` go to `Study`."""
    return Job.read(folder).study(folder, **options)

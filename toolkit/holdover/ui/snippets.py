"""Code that applies an export, and runs as it stands in the notebook."""

import ast
import contextlib
from pathlib import Path

from holdover import notebook
from holdover.pipeline.private import execution_device
from holdover.standalone.script import module_name
from holdover.study.calls import Call
from holdover.study.study import Study
from holdover.ui.cells import CellOutput

_WITH_HOLDOVER = """import torch

import holdover

with holdover.attach({pipe}, holdover.Config.load({path!r})) as cache:
{call}
cache.report()"""
_ALONE = """import importlib

import torch

{finding}import {name}

importlib.reload({name})  # in case it was exported again
with {name}.apply({pipe}):
{call}"""


def _is_literal(value: object) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        return (
            isinstance(value, str | int | float | list | tuple | dict | None) and ast.literal_eval(repr(value)) == value
        )
    return False


class Snippets:
    """They make one of the study's calls, through whatever variables the notebook has for these objects."""

    def __init__(self, study: Study, call: Call) -> None:
        self._study = study
        self._call = call
        shell = notebook.shell()
        variables = {} if shell is None else dict(shell.user_ns)
        self._names = {id(value): name for name, value in variables.items() if not name.startswith("_")}
        holders = [value for value in variables.values() if isinstance(value, CellOutput) and id(value) in self._names]
        paths = [f"{self._names[id(tuner)]}.study" for tuner in holders if tuner.is_of(study)]
        self._study_name = self._names.get(id(study), next(iter(paths), None))

    @property
    def _pipe(self) -> str:
        through_study = "pipe" if self._study_name is None else f"{self._study_name}.pipe"
        return self._names.get(id(self._study.pipe), through_study)

    def _argument(self, name: str, value: object) -> str:
        if _is_literal(value):
            return repr(value)
        index = self._study.calls.index(self._call.source or self._call)
        return f"{self._study_name or 'study'}.calls[{index}].kwargs[{name!r}]"

    def _call_lines(self) -> str:
        device = str(execution_device(self._study.pipe))
        arguments = {name: self._argument(name, value) for name, value in self._call.kwargs.items()}
        arguments["generator"] = f"torch.Generator({device!r}).manual_seed({self._call.seed})"
        lines = [f"        {name}={text}," for name, text in arguments.items()]
        return "\n".join([f"    output = {self._pipe}(", *lines, "    )"])

    def with_holdover(self, path: Path) -> str:
        return _WITH_HOLDOVER.format(pipe=self._pipe, path=str(path), call=self._call_lines())

    def alone(self, path: Path) -> str:
        folder = path.parent
        finding = "" if folder == Path() else f"import sys\n\nsys.path.append({str(folder)!r})\n"
        return _ALONE.format(name=module_name(path), finding=finding, pipe=self._pipe, call=self._call_lines())

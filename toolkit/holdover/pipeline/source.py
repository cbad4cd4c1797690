"""All that decides what a user's class does: its code, and the values that this code reads."""

import contextlib
import dataclasses
import dis
import functools
import types
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from holdover.pipeline.code import CONSTANTS, home, is_library, layers, names_used
from holdover.pipeline.reach import instructions, is_pythons

_MOST_ITEMS = 10_000  # of a container or array that are read
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_ANNOTATIONS = "__annotate_func__"  # Python's own, which holds the whole class with all that pydantic has put there


@functools.lru_cache(2**15)  # a policy that calls a large package reaches thousands of functions
def _operands(body: types.CodeType, *operations: str) -> frozenset[str]:
    own = {each.argval for each in dis.get_instructions(body) if each.opname in operations}
    inner = [_operands(each, *operations) for each in body.co_consts if isinstance(each, types.CodeType)]
    return frozenset(own.union(*inner))


def _read_by(function: types.FunctionType) -> list[tuple[str, object]]:
    """The defaults, closure and globals of a function, and what it takes from the user's modules."""
    body = function.__code__
    found = [("", function.__defaults__), *(function.__kwdefaults__ or {}).items()]
    for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found.append((name, cell.cell_contents))
    found += [(name, function.__globals__.get(name)) for name in sorted(_operands(body, "LOAD_GLOBAL"))]
    modules = [each for _, each in found if isinstance(each, types.ModuleType) and not is_library(each.__name__)]
    return found + [(name, vars(module).get(name)) for module in modules for name in names_used(body)]


def _items(value: object) -> Sequence[object] | None:
    """What a plain container holds, or None for anything else."""
    if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", None)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.flatten()[:_MOST_ITEMS].tolist()
    if isinstance(value, dict):
        return [*value.items()][:_MOST_ITEMS]
    if isinstance(value, set | frozenset):
        return sorted(list(value)[:_MOST_ITEMS], key=repr)
    return list(value[:_MOST_ITEMS]) if isinstance(value, list) else None


class Source:
    """`fixed` has the instructions and the constants, without those that the code itself assigns to.

    `containers` has, by name, the lists, dicts and arrays: the code may be reading those, or filling them.
    """

    def __init__(self, kind: type) -> None:
        self.containers: dict[str, list[object]] = defaultdict(list)
        self._constants: list[tuple[str, object]] = []
        self._assigned: set[str] = set()
        self._seen: dict[int, object] = {}  # holding each, so that its id is not used again
        self._add("", kind)
        self.fixed = [entry for entry in self._constants if entry[0] not in self._assigned]

    def _add(self, name: str, value: object, in_container: bool = False) -> None:
        if isinstance(value, (*CONSTANTS, range, np.generic)):
            found = self.containers[name] if in_container else self._constants
            found.append((name, value))
        elif isinstance(value, tuple):
            for each in value:
                self._add(name, each, in_container)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_object(name, value)

    def _add_object(self, name: str, value: object) -> None:
        items = _items(value)
        if items is not None:
            self._add(name, (len(items), *items), in_container=True)
        elif isinstance(value, type):
            self._add_class(value)
        elif callable(value) or isinstance(value, property | classmethod):
            for layer in layers(value):
                self._add_function(layer)

    def _add_class(self, kind: type) -> None:
        if is_library(home(kind)):
            return
        self._add("", kind.__bases__)
        for name, member in list(vars(kind).items()):
            is_method = isinstance(member, types.FunctionType) and name != _ANNOTATIONS
            if is_method or not is_pythons(name):
                self._add(name, member)

    def _add_function(self, function: object) -> None:
        if not isinstance(function, types.FunctionType) or is_library(home(function)):
            return
        self._constants.append(("", instructions(function.__code__)))
        self._assigned |= _operands(function.__code__, *_STORES)
        for name, value in _read_by(function):
            self._add(name, value)

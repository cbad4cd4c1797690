"""What the user's functions and classes hold and name."""

import abc
import contextlib
import dis
import functools
import sys
import types

import numpy as np
import torch

from holdover.pipeline.code import CONSTANTS, FUNCTIONS, home, is_library, layers, names_used, users_part


def captured(function: object) -> list[object]:
    """What a function holds besides its code and its globals."""
    if not isinstance(function, types.FunctionType):
        owner = getattr(function, "__self__", None)
        return [] if isinstance(owner, types.ModuleType) else [owner]
    values: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def globals_used(function: types.FunctionType) -> list[object]:
    return [function.__globals__[name] for name in names_used(function.__code__) if name in function.__globals__]


def _is_pythons(name: str) -> bool:
    return name.startswith("__") or name in vars(abc.ABC)


def members(kind: type) -> list[object]:
    """A class's own constants and functions."""
    own = [member for name, member in vars(kind).items() if name in ("__call__", "__init__") or not _is_pythons(name)]
    return [next(layers(member), None) if hasattr(member, "__get__") else member for member in own]


def instructions(body: types.CodeType) -> list[object]:
    """A function's instructions and constants, those of inner functions included."""
    constants = [instructions(each) if isinstance(each, types.CodeType) else each for each in body.co_consts]
    return [body.co_code, body.co_names, *constants]


@functools.lru_cache(1024)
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


def source_reached(kind: type) -> list[object]:
    """The user's code that a class runs, and the constants that this reads. What it assigns to is no constant."""
    found: list[tuple[str, object]] = []
    assigned: set[str] = set()
    seen: set[int] = set()
    pending: list[tuple[str, object]] = [("", kind)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, CONSTANTS):
            found.append((name, value))
        elif isinstance(value, tuple):
            pending += [(name, each) for each in value]
        elif id(value) in seen:
            continue
        elif isinstance(value, type) and not is_library(home(value)):
            seen.add(id(value))
            own = [(member, each) for member, each in vars(value).items() if callable(each) or not _is_pythons(member)]
            pending += [("", value.__bases__), *own]
        elif isinstance(value, (*FUNCTIONS, property, staticmethod, classmethod)):
            seen.add(id(value))
            for layer in layers(value):
                if isinstance(layer, types.FunctionType) and not is_library(home(layer)):
                    found.append(("", instructions(layer.__code__)))
                    assigned |= _operands(layer.__code__, "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
                    pending += _read_by(layer)
    return [entry for entry in found if entry[0] not in assigned]


def is_self_contained(value: object, seen: set[int] | None = None) -> bool:
    """Whether the user's class or function holds and names only plain values and library code, and so no model."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, (*CONSTANTS, torch.Tensor, np.ndarray, np.generic)):
        return True
    seen.add(id(value))
    if isinstance(value, types.ModuleType):
        return value is not sys and is_library(value.__name__)
    if isinstance(value, type | types.FunctionType) and is_library(home(value)):
        return users_part(value) is None
    if isinstance(value, types.FunctionType):
        inner = [*captured(value), *globals_used(value)]
        if {"globals", "eval", "__main__"} & set(names_used(value.__code__)):
            return False
    elif isinstance(value, type):
        inner = [*members(value), *value.__bases__]
    elif isinstance(value, dict):
        inner = list(value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        inner = list(value)
    else:
        return isinstance(value, types.BuiltinFunctionType)
    return all(is_self_contained(each, seen) for each in inner)

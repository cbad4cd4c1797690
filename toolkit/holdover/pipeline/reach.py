"""What the user's functions and classes hold and name."""

import abc
import contextlib
import sys
import types

import numpy as np
import torch

from holdover.pipeline.code import CONSTANTS, home, is_library, layers, names_used, users_part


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


def is_pythons(name: str) -> bool:
    return name.startswith("__") or name in vars(abc.ABC)


def members(kind: type) -> list[object]:
    """A class's own constants and functions."""
    own = [member for name, member in vars(kind).items() if name in ("__call__", "__init__") or not is_pythons(name)]
    return [next(layers(member), None) if hasattr(member, "__get__") else member for member in own]


def instructions(body: types.CodeType) -> list[object]:
    """A function's instructions and constants, those of inner functions included."""
    constants = [instructions(each) if isinstance(each, types.CodeType) else each for each in body.co_consts]
    return [body.co_code, body.co_names, *constants]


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

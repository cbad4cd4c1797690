"""Finding what has been put into a library's classes and modules in place of its own code."""

import sys
import types
from typing import NamedTuple

import torch
import xxhash
from torch import nn

from holdover.pipeline.code import CONSTANTS, home, layers, name_of, names_used, users_part

_MODELS = ("diffusers.", "transformers.")
TORCH_FUNCTIONS = (torch, nn.functional, torch.Tensor)


def _is_code(value: object) -> bool:
    return type(value) in (staticmethod, classmethod, property) or (callable(value) and not isinstance(value, type))


def _called_in(module: types.ModuleType) -> set[str]:
    """The names that a module's functions use when they run. What only decorates them is not among these."""
    own_classes = [each for each in vars(module).values() if isinstance(each, type) and home(each) == module.__name__]
    code = [member for owner in [module, *own_classes] for member in vars(owner).values() if _is_code(member)]
    functions = [layer for member in code for layer in layers(member) if isinstance(layer, types.FunctionType)]
    return {name for each in functions if home(each) == module.__name__ for name in names_used(each.__code__)}


class Scan(NamedTuple):
    values: tuple[object, ...]  # held, so that their ids stay theirs
    ids: tuple[int, ...]
    patches: list[object]
    description: str
    helpers: list[type | types.ModuleType]  # a module's: the other classes and modules that its code turns to


def _bindings(owner: type | types.ModuleType) -> list[tuple[str, object]]:
    """A class's constants and methods, or a module's aliases, so that one library function put for another shows."""
    items = [(name, value) for name, value in list(vars(owner).items()) if name == "__call__" or name[:2] != "__"]
    code = [(name, next(layers(value), None)) for name, value in items if _is_code(value)]
    if isinstance(owner, types.ModuleType):
        return [(name, name_of(each)) for name, each in code if getattr(each, "__name__", name) != name]
    constants = [(name, value) for name, value in items if type(value) in CONSTANTS]
    return [*constants, *((name, name_of(each)) for name, each in code)]


def _helpers(owner: type | types.ModuleType) -> list[type | types.ModuleType]:
    if not isinstance(owner, types.ModuleType) or not owner.__name__.startswith(_MODELS):
        return []
    called = _called_in(owner)
    used = [value for name, value in vars(owner).items() if name in called and (home(value) or "").startswith(_MODELS)]
    classes = [each for each in used if isinstance(each, type) and not issubclass(each, nn.Module)]
    modules = {home(each) or "" for each in used if isinstance(each, types.FunctionType)}
    return [*classes, *(sys.modules[name] for name in sorted(modules & sys.modules.keys()))]


_scans: dict[object, Scan] = {}


def scan(owner: type | types.ModuleType) -> Scan:
    """What a library's class or module holds. It is read again whenever anything in it has been replaced."""
    namespace = vars(owner)
    values = tuple(namespace.values())
    ids = tuple(map(id, values))
    if owner in _scans and _scans[owner].ids == ids:
        return _scans[owner]
    patches = {
        name: patch for name, value in list(namespace.items()) if _is_code(value) and (patch := users_part(value))
    }
    if patches and isinstance(owner, types.ModuleType) and owner not in TORCH_FUNCTIONS:
        patches = {name: patches[name] for name in sorted(patches.keys() & _called_in(owner))}
    description = xxhash.xxh3_64_hexdigest(repr(_bindings(owner)).encode())
    _scans[owner] = Scan(values, ids, list(patches.values()), description, _helpers(owner))
    return _scans[owner]

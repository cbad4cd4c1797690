"""Telling the libraries' code from the user's.

Library code is known to read only the state of its own object. Other code may read or change anything.
"""

import abc
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from holdover.pipeline import private
from holdover.pipeline.hooks import is_interception
from holdover.pipeline.placement import is_offloaded_whole

_CORE = {"accelerate", "diffusers", "holdover", "peft", "torch", "transformers"}
# What they build on. A user's own file may have one of these names, so these count only where they are installed.
_SUPPORTING = {
    "PIL", "bitsandbytes", "einops", "gguf", "huggingface_hub", "kernels", "numpy", "optimum", "packaging", "pydantic",
    "safetensors", "tokenizers", "torchao", "torchvision", "tqdm", "typing_extensions",
    *(sys.stdlib_module_names - {"unittest"}),
}  # fmt: skip
# Hooks from these modules only watch.
_WATCHERS = ("holdover.", "torch.utils.module_tracker", "torch.utils.flop_counter", "transformers.utils.")
FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_MODELS = ("diffusers.", "transformers.")
_TORCH_FUNCTIONS = (torch, nn.functional, torch.Tensor)
_CONSTANTS = (type(None), bool, int, float, str)


@functools.cache
def _is_installed(file: str | None) -> bool:
    if file is None:  # built in
        return True
    path = Path(file)
    return path.is_relative_to(Path(functools.__file__).parent) or bool(
        {"site-packages", "dist-packages"} & {*path.parts}
    )


def is_library(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if package in _CORE:
        return True
    return package in _SUPPORTING and _is_installed(getattr(sys.modules.get(module_name or ""), "__file__", None))


def layers(function: object) -> Iterator[object]:
    """The functions, classes and callable objects that calling `function` runs, through partials and decorators."""
    for _ in range(32):  # an object may name itself as what it wraps
        if isinstance(function, types.MethodType | staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, property):
            function = function.fget
        elif function is None:
            return
        else:
            if isinstance(function, functools.partial):
                yield from layers(function.func)
            else:
                yield function
            function = getattr(function, "__dict__", {}).get("__wrapped__")


def home(code: object) -> str | None:
    """The module that defines some code. `functools.wraps` changes a function's `__module__`, but not its globals."""
    if isinstance(code, types.FunctionType):
        return code.__globals__.get("__name__")
    if isinstance(code, type | types.BuiltinFunctionType):
        return code.__module__ or "builtins"
    return type(code).__module__


def users_part(function: object) -> object | None:
    """The first layer of a callable that is not library code."""
    return next((layer for layer in layers(function) if not is_library(home(layer))), None)


def name_of(code: object) -> str:
    name = getattr(code, "__qualname__", None)
    return name if isinstance(name, str) else type(code).__qualname__


def acting_hooks(hooks: Iterable[private.Hook]) -> list[private.Hook]:
    return [hook for hook in hooks if not all((home(layer) or "").startswith(_WATCHERS) for layer in layers(hook))]


def is_wrapped(module: nn.Module) -> bool:
    """Whether something stands in for the class's `forward`. Removing a wrapper leaves the bound method behind."""
    forward = vars(module).get("forward")
    if forward is None:
        return False
    own = inspect.getattr_static(type(module), "forward")
    return getattr(forward, "__func__", None) is not own or forward.__self__ is not module


def is_only_offloaded(module: nn.Module) -> bool:
    """Whether a wrapped module's one wrapper is that of model offload, which changes no result."""
    if not is_offloaded_whole(module) or private.diffusers_hooks(module):
        return False
    homes = [home(layer) or "" for layer in layers(vars(module)["forward"])]
    return homes[0].startswith("accelerate.") and all(map(is_library, homes))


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


def is_self_contained(value: object, seen: set[int] | None = None) -> bool:
    """Whether the user's class or function holds and names only plain values and library code, and so no model."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, (*_CONSTANTS, torch.Tensor, np.ndarray, np.generic)):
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


def names_used(body: types.CodeType) -> list[str]:
    """The globals and attributes that some code names, inner functions included."""
    inner = [constant for constant in body.co_consts if isinstance(constant, types.CodeType)]
    return [*body.co_names, *(name for each in inner for name in names_used(each))]


def _is_code(value: object) -> bool:
    return type(value) in (staticmethod, classmethod, property) or (callable(value) and not isinstance(value, type))


def _called_in(module: types.ModuleType) -> set[str]:
    """The names that a module's functions use when they run. What only decorates them is not among these."""
    own_classes = [each for each in vars(module).values() if isinstance(each, type) and home(each) == module.__name__]
    members = [member for owner in [module, *own_classes] for member in vars(owner).values() if _is_code(member)]
    functions = [layer for member in members for layer in layers(member) if isinstance(layer, types.FunctionType)]
    return {name for each in functions if home(each) == module.__name__ for name in names_used(each.__code__)}


class _Scan(NamedTuple):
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
    constants = [(name, value) for name, value in items if type(value) in _CONSTANTS]
    return [*constants, *((name, name_of(each)) for name, each in code)]


def _helpers(owner: type | types.ModuleType) -> list[type | types.ModuleType]:
    if not isinstance(owner, types.ModuleType) or not owner.__name__.startswith(_MODELS):
        return []
    called = _called_in(owner)
    used = [value for name, value in vars(owner).items() if name in called and (home(value) or "").startswith(_MODELS)]
    classes = [each for each in used if isinstance(each, type) and not issubclass(each, nn.Module)]
    modules = {home(each) or "" for each in used if isinstance(each, types.FunctionType)}
    return [*classes, *(sys.modules[name] for name in sorted(modules & sys.modules.keys()))]


_scans: dict[object, _Scan] = {}


def _scan(owner: type | types.ModuleType) -> _Scan:
    """What a library's class or module holds. It is read again whenever anything in it has been replaced."""
    namespace = vars(owner)
    values = tuple(namespace.values())
    ids = tuple(map(id, values))
    if owner in _scans and _scans[owner].ids == ids:
        return _scans[owner]
    patches = {
        name: patch for name, value in list(namespace.items()) if _is_code(value) and (patch := users_part(value))
    }
    if patches and isinstance(owner, types.ModuleType) and owner not in _TORCH_FUNCTIONS:
        patches = {name: patches[name] for name in sorted(patches.keys() & _called_in(owner))}
    description = xxhash.xxh3_64_hexdigest(repr(_bindings(owner)).encode())
    _scans[owner] = _Scan(values, ids, list(patches.values()), description, _helpers(owner))
    return _scans[owner]


class ClassFacts(NamedTuple):
    users_code: list[object]  # its classes that are not the libraries', and patches on those that are
    description: str  # a digest of its bases' names, constants and methods


class Inspector:
    """Finds the user's code as it stands now. It looks at each class once, so make a new one after that code ran."""

    def __init__(self) -> None:
        self._classes: dict[type, ClassFacts] = {}
        self._scan = functools.cache(_scan)

    def facts(self, kind: type) -> ClassFacts:
        if kind not in self._classes:
            self._classes[kind] = self._read(kind)
        return self._classes[kind]

    def _read(self, kind: type) -> ClassFacts:
        users_code: list[object] = []
        description = []
        for base in kind.__mro__[:-1]:
            if is_interception(base):
                continue
            description.append(f"{base.__module__}.{base.__qualname__}")
            if not is_library(base.__module__):
                users_code.append(base)
                continue
            if base.__module__.partition(".")[0] in sys.stdlib_module_names:
                continue  # a notebook's kernel adds its own names there
            for owner in filter(None, [base, sys.modules.get(base.__module__)]):
                scan = self._scan(owner)
                description.append(scan.description)
                users_code += scan.patches
                users_code += [patch for helper in scan.helpers for patch in self._scan(helper).patches]
        return ClassFacts(users_code, xxhash.xxh3_64_hexdigest(" ".join(description).encode()))

    def torch_description(self) -> list[str]:
        return [self._scan(owner).description for owner in _TORCH_FUNCTIONS]

    def everywhere(self) -> list[object]:
        """The user's code that any module runs: global hooks, tensor modes, and patches on torch's functions."""
        modes = [type(mode) for mode in private.active_modes() if not is_library(type(mode).__module__)]
        patches = [patch for owner in _TORCH_FUNCTIONS for patch in self._scan(owner).patches]
        return [*acting_hooks(private.global_forward_hooks()), *modes, *patches]

    def in_callables(self, values: Iterable[object]) -> list[object]:
        found: list[object] = []
        for value in values:
            if isinstance(value, FUNCTIONS):
                found += filter(None, [users_part(value)])
            else:
                found += self.facts(type(value)).users_code
        return found

    def in_hooks(self, module: nn.Module) -> list[object]:
        return self.in_callables(private.forward_hooks(module))

    def in_modules(self, parts: Iterable[nn.Module]) -> list[object]:
        """The user's code that these modules run: classes, patches, hooks, wrappers and attention processors."""
        found: list[object] = []
        kinds = set()
        for part in parts:
            kinds.add(type(part))
            callables = [*filter(callable, vars(part).values()), *private.forward_hooks(part)]
            if callables:
                wrappers = [*private.diffusers_hooks(part).values(), *filter(None, [private.accelerate_hook(part)])]
                found += self.in_callables([*callables, *wrappers])
        return found + [code for kind in kinds for code in self.facts(kind).users_code]

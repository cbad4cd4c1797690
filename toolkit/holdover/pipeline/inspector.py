"""Finding the user's code in a model: its classes, hooks, wrappers and patches."""

import functools
import sys
from collections.abc import Iterable
from typing import NamedTuple

import xxhash
from torch import nn

from holdover.pipeline import private
from holdover.pipeline.code import FUNCTIONS, acting_hooks, is_library, users_part
from holdover.pipeline.hooks import is_interception
from holdover.pipeline.patches import TORCH_FUNCTIONS, scan


class ClassFacts(NamedTuple):
    users_code: list[object]  # its classes that are not the libraries', and patches on those that are
    description: str  # a digest of its bases' names, constants and methods


class Inspector:
    """Finds the user's code as it stands now. It looks at each class once, so make a new one after that code ran."""

    def __init__(self) -> None:
        self._classes: dict[type, ClassFacts] = {}
        self._scan = functools.cache(scan)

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
                found = self._scan(owner)
                description.append(found.description)
                users_code += found.patches
                users_code += [patch for helper in found.helpers for patch in self._scan(helper).patches]
        return ClassFacts(users_code, xxhash.xxh3_64_hexdigest(" ".join(description).encode()))

    def torch_description(self) -> list[str]:
        return [self._scan(owner).description for owner in TORCH_FUNCTIONS]

    def everywhere(self) -> list[object]:
        """The user's code that any module runs: global hooks, tensor modes, and patches on torch's functions."""
        modes = [type(mode) for mode in private.active_modes() if not is_library(type(mode).__module__)]
        patches = [patch for owner in TORCH_FUNCTIONS for patch in self._scan(owner).patches]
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

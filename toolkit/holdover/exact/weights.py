"""Knowing whether a module still computes the same function."""

import torch
from torch import Tensor, nn

from holdover.exact.checksums import checksums
from holdover.exact.keys import Unkeyable, digest
from holdover.exact.state import State, adapter_switches
from holdover.pipeline import code, private
from holdover.pipeline.devices import numerics
from holdover.pipeline.survey import Survey

_RESTLESS = "a module changes its own state as it runs"


def _settings(device: torch.device) -> list[object]:
    cuda = torch.backends.cuda
    attention = [
        private.default_attention_backend(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    ]
    return [numerics(device), attention, torch.get_default_dtype(), torch.get_default_device()]


class Weights:
    """Keys for a group of modules during one pipeline call.

    No metadata shows a write through `.data`, so each module is read whole at its first use in the call, and again
    after `distrust()`. In between only library code runs, whose writes show in the version counters.
    """

    def __init__(self, modules: dict[str, nn.Module], survey: Survey, portable: bool = False) -> None:
        self.modules = modules
        self.portable = portable
        self._survey = survey
        self._obstacles: dict[str, str] = {}
        self._states: dict[str, State] = {}
        self._sums: dict[str, list[bytes]] = {}
        self._contents: dict[str, bytes] = {}
        self._tensors: list[Tensor] = []
        self._versions: list[int | None] | None = None
        self._context: object = None
        self._unwatched: set[str] = set()  # not yet seen to leave their state alone
        self._restless: set[str] = set()  # seen to change it
        self.keys: dict[str, bytes] = {}

    def distrust(self) -> None:
        self._versions = None

    def _read(self) -> None:
        self._states = {}
        self._obstacles = {}
        everywhere = self._survey.inspector.everywhere()
        for name, module in self.modules.items():
            try:
                if everywhere:
                    raise Unkeyable(
                        f"{code.name_of(everywhere[0])} hooks or patches torch, and could change the result"
                    )
                if name in self._restless:
                    raise Unkeyable(_RESTLESS)
                self._states[name] = State(module, self._survey.inspector)
            except Unkeyable as reason:
                self._obstacles[name] = str(reason)
        distinct = {id(tensor): tensor for state in self._states.values() for tensor in state.tensors}
        self._tensors = list(distinct.values())
        sums = dict(zip(distinct, checksums(self._tensors, self.portable), strict=True))
        self._sums = {name: [sums[id(tensor)] for tensor in state.tensors] for name, state in self._states.items()}
        self._contents = {
            name: digest(repr(self._states[name].words), b"".join(own)) for name, own in self._sums.items()
        }
        self._versions = list(map(private.version, self._tensors))
        self._unwatched = set(self._states)
        self._context = None

    def update(self, device: torch.device) -> None:
        """Bring `keys` up to date. A module that has none cannot be cached."""
        if self._versions != list(map(private.version, self._tensors)):
            self._read()
        settings = [_settings(device), self._survey.inspector.torch_description()]
        adapters = {name: adapter_switches(state.adapters) for name, state in self._states.items() if state.adapters}
        if self._context != (settings, adapters):
            self._context = (settings, adapters)
            common = digest(settings)
            self.keys = {name: digest(own, common, adapters.get(name)) for name, own in self._contents.items()}

    def key(self, name: str) -> bytes:
        if name not in self.keys:
            raise Unkeyable(self._obstacles[name])
        return self.keys[name]

    def check_unchanged(self, name: str) -> None:
        """After a module has run. One that changes its own state cannot be skipped, or the change would be lost."""
        if name not in self._unwatched:
            return
        self._unwatched.remove(name)
        before = self._states[name]
        after = State(self.modules[name], self._survey.inspector)
        # Library code never writes to a parameter as it runs, and reading them all again would take long.
        others = [at for at, tensor in enumerate(after.tensors) if not isinstance(tensor, nn.Parameter)]
        sums = checksums([after.tensors[at] for at in others], self.portable)
        if after.words != before.words or sums != [self._sums[name][at] for at in others]:
            self._restless.add(name)
            self._obstacles[name] = _RESTLESS
            del self.keys[name], self._contents[name]
            raise Unkeyable(self._obstacles[name])

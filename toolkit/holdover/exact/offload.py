"""Keeping projection weights in host memory while their results are cached."""

from typing import Any, NamedTuple

import torch
from torch import nn

from holdover.exact.keys import sealed_copy
from holdover.pipeline.targets import weight_bytes


class _Parked(NamedTuple):
    module: nn.Module
    hook: Any


def _move(module: nn.Module, device: torch.device) -> None:
    # Under inference mode the copies would be inference tensors, which LoRA loading and training cannot use.
    with torch.inference_mode(False):
        for weight in module.parameters():
            if weight.device != device:
                # Sealed, or every call would read gigabytes on the host to check them.
                weight.data = sealed_copy(weight.data, device) if device.type == "cpu" else weight.data.to(device)


class Parking:
    """Parked weights stay ordinary parameters, so saving and LoRA merges work on them as before."""

    host = torch.device("cpu")

    def __init__(self) -> None:
        self._parked: dict[tuple[nn.Module, str], _Parked] = {}

    @property
    def bytes(self) -> int:
        return sum(weight_bytes(parked.module) for parked in self._parked.values())

    def park(self, denoiser: nn.Module, name: str) -> None:
        module, first = denoiser.get_submodule(name), next(denoiser.parameters())
        if any(weight is first for weight in module.parameters()):
            return  # diffusers reads a model's device from its first weight
        if (denoiser, name) not in self._parked:
            # Any real forward brings the weights back: a miss, or a call from outside the pipeline.
            hook = module.register_forward_pre_hook(lambda *_: self._fetch(denoiser, name))
            self._parked[denoiser, name] = _Parked(module, hook)
        _move(module, self.host)

    def _fetch(self, denoiser: nn.Module, name: str) -> None:
        self._parked.pop((denoiser, name)).hook.remove()
        _move(denoiser.get_submodule(name), next(denoiser.parameters()).device)

    def reconcile(self) -> None:
        """Bring back modules that were wrapped or unwrapped while parked, as loading a LoRA does."""
        for (denoiser, name), parked in list(self._parked.items()):
            if denoiser.get_submodule(name) is not parked.module:
                self._fetch(denoiser, name)

    def restore(self, only: nn.Module | None = None) -> None:
        for denoiser, name in list(self._parked):
            if only is None or denoiser is only:
                self._fetch(denoiser, name)

"""Keeping projection weights in host memory while their results are cached."""

import torch
from torch import nn

from holdover.exact.checksums import sealed_copy
from holdover.pipeline import private
from holdover.pipeline.devices import CPU
from holdover.pipeline.hooks import Args, Kwargs
from holdover.pipeline.targets import weight_bytes
from holdover.pipeline.values import tensors


def _move(module: nn.Module, device: torch.device) -> None:
    # Under inference mode the copies would be inference tensors, which LoRA loading and training cannot use.
    with torch.inference_mode(False):
        for weight in module.parameters():
            if weight.device == device:
                continue
            # Sealed, or every call would read gigabytes on the host to check them.
            weight.data = sealed_copy(weight.data, device) if device.type == "cpu" else weight.data.to(device)


def _bring_back(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
    """The hook that any real forward meets. It holds no state, so it serves a deep copy of the module too."""
    private.remove_pre_hook(module, _bring_back)
    _move(module, tensors(args, kwargs)[0].device)


def _is_away(module: nn.Module) -> bool:
    return _bring_back in private.forward_hooks(module)


class OffloadedWeights:
    """They stay ordinary parameters, so saving and LoRA merges work on them as before."""

    host = CPU

    def __init__(self) -> None:
        self._modules: dict[tuple[nn.Module, str], nn.Module] = {}  # by denoiser and name

    @property
    def bytes(self) -> int:
        return sum(weight_bytes(module) for module in self._modules.values() if _is_away(module))

    def offload(self, denoiser: nn.Module, name: str) -> None:
        module = denoiser.get_submodule(name)
        first = next(denoiser.parameters())
        if any(weight is first for weight in module.parameters()):
            return  # diffusers reads a model's device from its first weight
        if not _is_away(module):
            module.register_forward_pre_hook(_bring_back, with_kwargs=True)
        self._modules[denoiser, name] = module
        _move(module, self.host)

    def _restore(self, denoiser: nn.Module, name: str) -> None:
        private.remove_pre_hook(self._modules.pop((denoiser, name)), _bring_back)
        _move(denoiser.get_submodule(name), next(denoiser.parameters()).device)

    def reconcile(self) -> None:
        """Bring back modules that were wrapped or unwrapped while away, as loading a LoRA does."""
        for (denoiser, name), module in list(self._modules.items()):
            if denoiser.get_submodule(name) is not module:
                self._restore(denoiser, name)

    def restore(self, only: nn.Module | None = None) -> None:
        for denoiser, name in list(self._modules):
            if only is None or denoiser is only:
                self._restore(denoiser, name)

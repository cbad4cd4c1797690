"""Knowing whether a module still computes the same function."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from holdover.exact.keys import SCALARS, checksums, digest, numerics, version

# Hooks from these modules only watch.
_HARMLESS = ("holdover.", "torch.utils.module_tracker", "torch.utils.flop_counter", "transformers.utils.")


def _is_hooked(*tables: dict[int, Any]) -> bool:
    return any(tables) and any(
        not getattr(hook, "__module__", "").startswith(_HARMLESS) for table in tables for hook in table.values()
    )


def _is_wrapped(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for table in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in table.items() if tensor is not None)


def is_offloaded_whole(module: nn.Module) -> bool:
    return type(getattr(module, "_hf_hook", None)).__name__ == "CpuOffload"


def is_compiled(parts: Iterable[nn.Module]) -> bool:
    return any(
        part._compiled_call_impl is not None
        or "_orig_mod" in part._modules
        or hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable")
        for part in parts
    )


def offload_obstacle(parts: Iterable[nn.Module]) -> str | None:
    for part in parts:
        if "_diffusers_hook" in vars(part) and any("offload" in name for name in vars(part)["_diffusers_hook"].hooks):
            return "group offload keeps the weights where they cannot be checked"
        if getattr(vars(part).get("_hf_hook"), "offload", None) is True:
            return "sequential offload keeps the weights where they cannot be checked"
    return None


def obstacle(module: nn.Module) -> str | None:
    """Why the module's result may depend on more than its weights and inputs, if it may."""
    if _is_hooked(nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks):
        return "a global forward hook could change the result"
    for part in module.modules():
        if _is_hooked(part._forward_hooks, part._forward_pre_hooks):
            return "a forward hook could change the result"
        if _is_wrapped(part) and not is_offloaded_whole(part):
            return "a wrapper around forward (offload, casting or a patch) could change the result"
        if any(type(t) not in (Tensor, nn.Parameter) or t.is_meta for _, t in _own_tensors(part)):
            return "quantized, sharded or absent weights cannot be checked"
    return None


def is_library(parts: Iterable[nn.Module]) -> bool:
    """Whether the modules and their attention processors are all classes of diffusers, torch or PEFT."""
    kinds = {type(each) for part in parts for each in (part, vars(part).get("processor", part))}
    return all(kind.__module__.startswith(("diffusers.", "torch.", "peft.")) for kind in kinds)


def is_stock(parts: list[nn.Module]) -> bool:
    """Whether only library code runs inside the modules. Other code might edit a tensor without leaving a trace."""
    return is_library(parts) and not any(
        _is_hooked(part._forward_hooks, part._forward_pre_hooks) or (_is_wrapped(part) and not is_offloaded_whole(part))
        for part in parts
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return _is_plain(list(value.items())) if isinstance(value, dict) else isinstance(value, SCALARS)


def _options(holder: Any) -> dict[str, Any]:
    # A checkpoint's path changes nothing, and `adapter_state` has the scaling.
    public = ((k, v) for k, v in vars(holder).items() if k[0] != "_" and k not in ("name_or_path", "scaling"))
    return {name: value for name, value in public if _is_plain(value) and value}


def _settings(part: nn.Module) -> str:
    """The class and options of one module: an epsilon, VAE tiling, an adapter's scale, the attention backend."""
    found = [type(part).__name__, _options(part), getattr(vars(part).get("config"), "_attn_implementation", None)]
    if (processor := getattr(part, "processor", None) if "to_q" in part._modules else None) is not None:
        found += [type(processor).__name__, _options(processor), str(getattr(processor, "_attention_backend", None))]
    return repr(found)


def _config(module: nn.Module) -> Any:
    config = vars(module).get("config", vars(module).get("_internal_dict", {}))
    values = config.to_dict() if hasattr(config, "to_dict") else dict(config) if isinstance(config, dict) else {}
    return {name: value for name, value in values.items() if name[0] != "_" and _is_plain(value)}


def _named_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, part in module.named_modules():
        offloaded = getattr(vars(part).get("_hf_hook"), "weights_map", None)
        for key, tensor in _own_tensors(part):
            yield f"{path}.{key}", offloaded[key] if tensor.is_meta and offloaded is not None else tensor


def fingerprints(modules: dict[str, nn.Module], portable: bool) -> dict[str, bytes]:
    """A digest of each module's config, options and weights."""
    held = {name: list(_named_weights(module)) for name, module in modules.items()}
    readable = {id(t): t for each in held.values() for _, t in each if not t.is_meta and type(t.data) is Tensor}
    sums = dict(zip(readable, checksums([t.data for t in readable.values()], portable), strict=True))
    return {
        name: digest(
            _config(module),
            "".join(map(_settings, module.modules())),
            repr([(key, tuple(t.shape), t.stride(), t.dtype, sums.get(id(t))) for key, t in held[name]]),
        )
        for name, module in modules.items()
    }


def adapter_layers(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if "merged_adapters" in vars(part)]


def adapter_state(layers: list[Any]) -> list[Any]:
    """PEFT's switches. A call's LoRA scale shows here only while the model runs."""
    return [
        (
            list(layer.active_adapters),
            list(layer.merged_adapters),
            layer.disable_adapters,
            [float(scale) for scale in getattr(layer, "scaling", {}).values()],
        )
        for layer in layers
    ]


class Weights:
    """Keys for a group of modules during one pipeline call.

    No metadata shows a write through `.data`, so the content is read at the first use in each call, and again after
    `doubt()`. In between, addresses and version counters show every other change. Where only library code
    runs, the weights are `settled`: none is replaced, and their version counters are enough.
    """

    def __init__(self, modules: dict[str, nn.Module], portable: bool = False, settled: bool = False) -> None:
        self.modules, self._portable, self._settled = modules, portable, settled
        self.obstacles: dict[str, str] = {}
        self.fingerprints: dict[str, bytes] = {}
        self._parts: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._adapters: dict[str, list[Any]] = {}
        self._stamp: Any = None
        self._context: Any = None
        self._keys: dict[str, bytes] = {}

    def doubt(self) -> None:
        self._stamp = None

    def _read_stamp(self) -> list[Any]:
        if self._settled:
            return list(map(version, self._tensors))
        return [(t.data_ptr(), version(t)) for part in self._parts for _, t in _own_tensors(part)]

    def keys(self, device: torch.device) -> dict[str, bytes]:
        """The key of each module that can be cached. `obstacles` explains the rest."""
        if self._stamp is None or self._stamp != self._read_stamp():
            self.obstacles = {name: why for name, module in self.modules.items() if (why := obstacle(module))}
            usable = {name: module for name, module in self.modules.items() if name not in self.obstacles}
            self.fingerprints = fingerprints(usable, self._portable)
            self._parts = [part for module in usable.values() for part in module.modules()]
            self._tensors = [t for part in self._parts for _, t in _own_tensors(part)]
            self._adapters = {name: layers for name, module in usable.items() if (layers := adapter_layers(module))}
            self._stamp, self._context = self._read_stamp(), None
        settings, adapters = numerics(device), {name: adapter_state(each) for name, each in self._adapters.items()}
        if self._context != (settings, adapters):
            self._context, common = (settings, adapters), digest(settings)
            self._keys = {name: digest(own, common, adapters.get(name)) for name, own in self.fingerprints.items()}
        return self._keys

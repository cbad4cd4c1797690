"""Every private name of torch, diffusers, transformers and their companions that Holdover relies on.

A renamed attribute would look like one that is not set. So each name has a probe, and a feature asks `missing` before
it trusts what it reads.
"""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

Pipeline = Any  # diffusers gives no type to a pipeline's parts, nor to its call
Scheduler = Any
AdaptedLayer = Any  # PEFT is optional
Hook = Callable[..., object]

# What `nn.Module` itself keeps in every instance. The functions below read all of it that decides a result.
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
# Where a wrapper around `forward` keeps its state.
WRAPPER_STATE = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"})
# Where a model came from, and scratch space that its code resets before each use.
BOOKKEEPING = frozenset({
    "name_or_path", "_name_or_path", "_commit_hash", "_diffusers_version", "_use_default_values", "_is_hf_initialized",
    "_output_capturing_hooks_installed", "_gradient_checkpointing_func", "rope_deltas", "_original_object_hash",
    "_conv_num", "_conv_idx", "_feat_map", "_enc_conv_num", "_enc_conv_idx", "_enc_feat_map",
})  # fmt: skip


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    tables = (module._parameters, module._buffers)
    return [(name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def forward_hooks(module: nn.Module) -> list[Hook]:
    if not (module._forward_pre_hooks or module._forward_hooks):
        return []
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Hook]:
    tables = nn.modules.module
    return [*tables._global_forward_pre_hooks.values(), *tables._global_forward_hooks.values()]


def remove_pre_hook(module: nn.Module, hook: Hook) -> None:
    """Remove a hook without its handle, which a copy of the module does not have."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def active_modes() -> list[object]:
    """The function and dispatch modes that every tensor operation now passes through."""
    functions = torch.overrides._get_current_function_mode_stack()
    return [*functions, *torch.utils._python_dispatch._get_current_dispatch_mode_stack()]


def version(tensor: Tensor) -> int | None:
    """Counts the writes in place, except those through `.data`."""
    return None if tensor.is_inference() else tensor._version


def as_plain(tensor: Tensor) -> Tensor:
    """The tensor that a subclass such as GGUF's is a view of."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor).detach()


def has_memory(tensor: Tensor) -> bool:
    """A subclass that only wraps other tensors has none of its own."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def mark_copy_on_write(tensor: Tensor) -> None:
    torch._lazy_clone(tensor)


def is_copy_on_write(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_compiled(module: nn.Module) -> bool:
    state = vars(module)
    if state.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules:
        return True
    return "forward" in state and hasattr(state["forward"], "_torchdynamo_orig_callable")


def accelerate_hook(module: nn.Module) -> Any:
    return vars(module).get("_hf_hook")


def hook_registry(module: nn.Module) -> Any:
    return vars(module).get("_diffusers_hook")


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    registry = hook_registry(module)
    return {} if registry is None else registry.hooks


def reset_diffusers_cache(model: Any) -> None:
    model._reset_stateful_cache()


@contextlib.contextmanager
def registered_blocks(kinds: set[type[nn.Module]]) -> Iterator[bool]:
    """Make single-stream blocks known to diffusers' caches. Yields whether any was unknown."""
    from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

    TransformerBlockRegistry._register()
    known = TransformerBlockRegistry._registry
    added = [kind for kind in kinds - known.keys() if "tuple" not in str(kind.forward.__annotations__.get("return"))]
    for kind in added:
        TransformerBlockRegistry.register(kind, TransformerBlockMetadata(0, None))
    try:
        yield bool(added)
    finally:
        for kind in added:
            del known[kind]


def has_cache_dit(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_cached", False))


def model_config(module: nn.Module) -> Any:
    """A transformers or diffusers model's config, without the fallbacks of its attribute lookup."""
    return vars(module).get("config", vars(module).get("_internal_dict", {}))


def attention_implementation(module: nn.Module) -> str | None:
    return getattr(vars(module).get("config"), "_attn_implementation", None)


def attention_functions(config: object) -> list[object]:
    """What transformers has registered under the name of a config's attention."""
    name = getattr(config, "_attn_implementation", None)
    if not isinstance(name, str):
        return []
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]


def attention_backend(processor: object) -> object:
    return getattr(processor, "_attention_backend", None)


def default_attention_backend() -> str:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return str(_AttentionBackendRegistry._active_backend)


def context_parallel_mesh(denoiser: nn.Module) -> Any:
    parallel = getattr(denoiser, "_parallel_config", None)
    context = None if parallel is None else parallel.context_parallel_config
    return None if context is None else context._flattened_mesh


def execution_device(pipe: Pipeline) -> torch.device:
    return pipe._execution_device


def source_of(pipe: Pipeline) -> object:
    """The hub name or folder that it was loaded from."""
    return vars(pipe).get("_pretrained_model_name_or_path") or pipe.config.get("_name_or_path")


def modular_blocks(pipe: Pipeline) -> list[Any]:
    """Every block of a modular pipeline, the outermost first. Its public `blocks` is a copy."""
    found = [vars(pipe)["_blocks"]] if "_blocks" in vars(pipe) else []
    for block in found:
        found += block.sub_blocks.values()
    return found


def progress_bar_owners(pipe: Pipeline) -> list[Any]:
    return [block for block in modular_blocks(pipe) if hasattr(block, "loop_step")] or [pipe]


@contextlib.contextmanager
def no_progress_bar(pipe: Pipeline) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner in progress_bar_owners(pipe):
            stack.callback(owner.set_progress_bar_config, **vars(owner).get("_progress_bar_config", {}))
            owner.set_progress_bar_config(disable=True)
        yield


def shift(scheduler: Scheduler) -> object:
    """`set_shift` leaves the config alone."""
    return vars(scheduler).get("_shift", scheduler.config.get("shift"))


def can_count_step(scheduler: Scheduler) -> bool:
    return "_step_index" in vars(scheduler) or not hasattr(scheduler, "step_index")


def count_step(scheduler: Scheduler, count: int = 1) -> None:
    if vars(scheduler).get("_step_index") is not None:
        scheduler._step_index += count


def has_interrupt_flag(pipe: Pipeline) -> bool:
    """Whether `pipe.interrupt` reads the attribute that users set."""
    getter = getattr(getattr(type(pipe), "interrupt", None), "fget", None)
    return getter is not None and getter.__code__.co_names == ("_interrupt",)


def interrupt_flag(pipe: Pipeline) -> object:
    return vars(pipe).get("_interrupt")


def set_interrupt_flag(pipe: Pipeline, flag: object) -> None:
    pipe.__dict__["_interrupt"] = flag


class Feature(enum.Enum):
    WEIGHTS = enum.auto()  # telling that a model has changed: the exact caches, plans and studies
    SEALS = enum.auto()  # not reading offloaded weights again
    RANKS = enum.auto()  # finding the ranks of a parallel denoiser
    STUDIES = enum.auto()


def _sees_tensors() -> bool:
    module = nn.BatchNorm1d(1)
    return dict(own_tensors(module)).keys() == module.state_dict().keys()


def _sees_hooks() -> bool:
    module = nn.Identity()
    module.register_forward_hook(print)
    before: Any = repr
    module.register_forward_pre_hook(before, with_kwargs=True)
    both = forward_hooks(module)
    remove_pre_hook(module, before)
    return both == [before, print] and forward_hooks(module) == [print]


def _sees_writes() -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        return version(tensor) != version(tensor.add_(1))


def _sees_compiling() -> bool:
    """Without compiling anything, which takes a good part of a second the first time."""
    from torch._dynamo import OptimizedModule

    names = OptimizedModule._opt_mod_attributes
    return {"_orig_mod", "_torchdynamo_orig_callable"} <= names and hasattr(nn.Module, "_compiled_call_impl")


def _sees_accelerate() -> bool:
    from accelerate.hooks import ModelHook, add_hook_to_module

    hook = ModelHook()
    return accelerate_hook(add_hook_to_module(nn.Identity(), hook)) is hook


def _sees_diffusers_hooks() -> bool:
    from diffusers.hooks import HookRegistry, ModelHook

    module = nn.Identity()
    HookRegistry.check_if_exists_or_initialize(module).register_hook(ModelHook(), "probe")
    return "probe" in diffusers_hooks(module)


def _sees_configs() -> bool:
    from diffusers import ModelMixin

    return "_internal_dict" in inspect.unwrap(ModelMixin.__getattr__).__code__.co_consts


def _seals() -> bool:
    tensor = torch.zeros(1, device="cpu")
    mark_copy_on_write(tensor)
    marked = is_copy_on_write(tensor)
    tensor.data.add_(1)
    return marked and not is_copy_on_write(tensor)


def _sees_meshes() -> bool:
    from diffusers import ContextParallelConfig, ModelMixin

    return hasattr(ModelMixin, "_parallel_config") and hasattr(ContextParallelConfig, "_flattened_mesh")


def _sees_the_device() -> bool:
    from diffusers import DiffusionPipeline

    return hasattr(DiffusionPipeline, "_execution_device")


PROBES: dict[str, tuple[Feature, Callable[[], object]]] = {
    "Module._parameters": (Feature.WEIGHTS, _sees_tensors),
    "Module._modules": (Feature.WEIGHTS, lambda: "0" in children(nn.Sequential(nn.Identity()))),
    "Module._forward_hooks": (Feature.WEIGHTS, _sees_hooks),
    "_global_forward_hooks": (Feature.WEIGHTS, lambda: isinstance(global_forward_hooks(), list)),
    "_get_current_function_mode_stack": (Feature.WEIGHTS, lambda: isinstance(active_modes(), list)),
    "Tensor._version": (Feature.WEIGHTS, _sees_writes),
    "DisableTorchFunctionSubclass": (Feature.WEIGHTS, lambda: type(as_plain(nn.Parameter())) is Tensor),
    "OptimizedModule._orig_mod": (Feature.WEIGHTS, _sees_compiling),
    "_hf_hook": (Feature.WEIGHTS, _sees_accelerate),
    "_diffusers_hook": (Feature.WEIGHTS, _sees_diffusers_hooks),
    "ConfigMixin._internal_dict": (Feature.WEIGHTS, _sees_configs),
    "_AttentionBackendRegistry": (Feature.WEIGHTS, default_attention_backend),
    "torch._lazy_clone": (Feature.SEALS, _seals),
    "ModelMixin._parallel_config": (Feature.RANKS, _sees_meshes),
    "DiffusionPipeline._execution_device": (Feature.STUDIES, _sees_the_device),
}


def _passes(probe: Callable[[], object]) -> bool:
    try:
        return bool(probe())
    except (AttributeError, ImportError, KeyError, TypeError):
        return False


@functools.cache
def missing(feature: Feature) -> str | None:
    """Why the installed libraries cannot support a feature, if they cannot."""
    for name, (needed_by, probe) in PROBES.items():
        if needed_by is feature and not _passes(probe):
            return f"the installed libraries no longer have `{name}` as this release of Holdover knows it"
    return None

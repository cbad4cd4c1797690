"""All per-model knowledge: which modules see only the prompt, and which see only the timestep."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn


class Targets(NamedTuple):
    text: str = ""
    projections: str = ""


_KV = r".*\.attn2\.(to_k|to_v|to_kv|norm_k|add_k_proj|add_v_proj|to_added_kv|norm_added_k)"
_WAN = Targets(rf"condition_embedder\.(text|image)_embedder|{_KV}", r"condition_embedder\.time_(embedder|proj)")
_CAPTION = rf"caption_(projection|norm)|{_KV}"

# Regular expressions over module names, by the denoiser's class.
TABLE = {
    "HeliosTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "SanaTransformer2DModel": Targets(_CAPTION, r"time_embed\.linear"),
    "PixArtTransformer2DModel": Targets(_CAPTION, r"adaln_single\.linear"),
    "LTXVideoTransformer3DModel": Targets(_CAPTION, r"time_embed\.linear"),
    "UNet2DConditionModel": Targets(_KV),
    "FluxTransformer2DModel": Targets(projections=r"time_text_embed\.\w+_embedder|(.*\.)?norm\w*\.linear"),
    "QwenImageTransformer2DModel": Targets(projections=r".*\.timestep_embedder|.*\.(img|txt)_mod|norm_out\.linear"),
}
# Activations in front of a projection. They are computed, but pass their input's key on.
CARRIERS = r"condition_embedder\.act_fn|.*norm\w*\.silu"
# No cached module reads what these return.
CHAIN_ENDS = (".to_v", ".norm_k")


def targets(denoiser: nn.Module) -> Targets:
    return next((TABLE[cls.__name__] for cls in type(denoiser).__mro__ if cls.__name__ in TABLE), Targets())


def _outermost(denoiser: nn.Module, wanted: Callable[[str], object]) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    inside = "."
    for name, module in denoiser.named_modules():
        if name and not name.startswith(inside) and wanted(name):
            found[name], inside = module, f"{name}."
    return found


def matching(denoiser: nn.Module, pattern: str, globs: Sequence[str] = ()) -> dict[str, nn.Module]:
    patterns = list(filter(None, [pattern, *map(fnmatch.translate, globs)]))
    return _outermost(denoiser, re.compile("|".join(patterns)).fullmatch) if patterns else {}


def text_modules(denoiser: nn.Module) -> dict[str, nn.Module]:
    """The text projection and K/V modules. Some models use `attn2` for self-attention, and those are left out."""
    return {
        name: module
        for name, module in matching(denoiser, targets(denoiser).text).items()
        if getattr(denoiser.get_submodule(name.rpartition(".")[0]), "is_cross_attention", True)
    }


def projection_modules(denoiser: nn.Module, globs: Sequence[str] = ()) -> dict[str, nn.Module]:
    return matching(denoiser, targets(denoiser).projections, globs)


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())

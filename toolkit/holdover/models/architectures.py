"""Well-known pipelines with random weights, for counting and timing. They say nothing about quality."""

import inspect
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import torch
from torch.utils.flop_counter import FlopCounterMode

from holdover.models.demo import FrameAutoencoder
from holdover.pipeline.hooks import Forward, Hooks
from holdover.pipeline.targets import projection_modules, text_modules, weight_bytes
from holdover.pipeline.values import clone


class Architecture(NamedTuple):
    pipeline: str
    denoiser: str
    config: dict[str, Any]  # where it differs from the class's defaults
    narrow: dict[str, Any]  # a version that a CPU can run
    text: tuple[int, int]  # tokens and width
    call: dict[str, Any]


def _narrow(**changes: Any) -> dict[str, Any]:
    return {"num_attention_heads": 2, "num_layers": 2, **changes}


_SANA_600M = {"num_attention_heads": 36, "num_layers": 28, "num_cross_attention_heads": 16}
ARCHITECTURES = {
    "Helios 14B": Architecture(
        "HeliosPipeline", "HeliosTransformer3DModel", {}, _narrow(ffn_dim=512), (512, 4096),
        {"height": 384, "width": 640, "num_frames": 9},  # one chunk, as our small autoencoder does not compress time
    ),
    "Wan 1.3B": Architecture(
        "WanPipeline", "WanTransformer3DModel", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
        _narrow(ffn_dim=512), (512, 4096), {"height": 480, "width": 832, "num_frames": 17},
    ),
    "Sana 600M": Architecture(
        "SanaPipeline", "SanaTransformer2DModel",
        {**_SANA_600M, "cross_attention_head_dim": 72, "cross_attention_dim": 1152},
        _narrow(num_attention_heads=9, num_cross_attention_heads=4, cross_attention_dim=288), (300, 2304),
        {"height": 512, "width": 512, "negative_prompt": None, "use_resolution_binning": False},
    ),
    "Flux": Architecture(
        "FluxPipeline", "FluxTransformer2DModel", {"guidance_embeds": True}, _narrow(num_single_layers=2), (512, 4096),
        {"height": 1024, "width": 1024},
    ),
    "Qwen-Image": Architecture(
        "QwenImagePipeline", "QwenImageTransformer2DModel", {}, _narrow(), (64, 3584), {"height": 1024, "width": 1024},
    ),
}  # fmt: skip


def build(
    name: str, device: torch.device | str = "meta", dtype: torch.dtype = torch.bfloat16, narrow: bool = False
) -> tuple[Any, dict[str, Any]]:
    """A pipeline without encoders, and the arguments of a call that gives it embeddings and returns latents."""
    spec, default = ARCHITECTURES[name], torch.get_default_dtype()
    kind = getattr(diffusers, spec.pipeline)
    parts: dict[str, Any] = dict.fromkeys(kind._get_signature_keys(kind)[0])
    torch.set_default_dtype(dtype)  # a float32 copy of the largest would not fit on a GPU
    try:
        with torch.device(device):
            parts["transformer"] = getattr(diffusers, spec.denoiser)(
                **spec.config | (spec.narrow if narrow else {})
            ).eval()
            if spec.pipeline == "HeliosPipeline":
                parts["vae"] = FrameAutoencoder(16, 8, latents_mean=[0.0] * 16, latents_std=[1.0] * 16).eval()
    finally:
        torch.set_default_dtype(default)
    pipe = kind(**parts | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()})
    pipe.set_progress_bar_config(disable=True)
    like: dict[str, Any] = {"device": device, "dtype": dtype}
    offered = {"pooled_prompt_embeds": torch.randn(1, 768, **like)}
    for side in ("", "negative_") if spec.pipeline != "FluxPipeline" else ("",):
        offered[f"{side}prompt_embeds"] = torch.randn(1, *spec.text, **like)
        offered[f"{side}prompt_attention_mask"] = torch.ones(1, spec.text[0], **like)
    accepted = inspect.signature(pipe.__call__).parameters
    size = dict.fromkeys(("height", "width"), 128) if narrow else {}
    return pipe, {name: value for name, value in offered.items() if name in accepted} | spec.call | size | {
        "output_type": "latent"
    }


class Shares(NamedTuple):
    text_flops: float
    """The share of one denoiser call's FLOPs that depends on the prompt alone."""
    projection_flops: float
    projection_weights: float
    projection_bytes: int


class _Counted(Exception):
    pass


def shares(pipe: Any, call: dict[str, Any]) -> Shares:
    """What the exact caches can remove from a call's first denoiser pass. It works on the meta device."""
    denoiser, counter = getattr(pipe, "transformer", None) or pipe.unet, FlopCounterMode(display=False)

    def count(forward: Forward, args: Any, kwargs: Any) -> None:
        args, kwargs = clone((args, kwargs), denoiser.device)
        # Helios switches autocast off, which the meta device has no notion of.
        with counter, mock.patch("torch.autocast") if denoiser.device.type == "meta" else nullcontext():
            forward(*args, **kwargs)
        raise _Counted

    def schedule_on_cpu(forward: Forward, args: Any, kwargs: Any) -> None:
        forward(*args, **kwargs | {"device": "cpu"})  # pipelines read its values

    with Hooks() as hooks, suppress(_Counted):
        hooks.intercept(pipe.scheduler, schedule_on_cpu, "set_timesteps")
        hooks.intercept(denoiser, count)
        pipe(**{name: value for name, value in call.items() if name != "seed"})
    flops = {name.partition(".")[2]: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    projections = projection_modules(denoiser)
    text, timestep = (sum(flops.get(name, 0) for name in found) for found in (text_modules(denoiser), projections))
    held, total = sum(map(weight_bytes, projections.values())), counter.get_total_flops()
    return Shares(text / total, timestep / total, held / weight_bytes(denoiser), held)


def sana_around(encoder: Any, tokenizer: Any) -> tuple[Any, dict[str, Any]]:
    """A real `SanaPipeline` around a causal language model, with a denoiser too small to matter, and call arguments."""
    sizes = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32, "cross_attention_dim": 64}
    denoiser = diffusers.SanaTransformer2DModel(**_narrow(**sizes), caption_channels=encoder.config.hidden_size)
    pipe = diffusers.SanaPipeline(
        tokenizer, encoder, None, denoiser.eval().to(encoder.device), diffusers.FlowMatchEulerDiscreteScheduler()
    )
    pipe.set_progress_bar_config(disable=True)
    call = {"height": 64, "width": 64, "use_resolution_binning": False, "num_inference_steps": 1, "guidance_scale": 1.0}
    return pipe, call | {"output_type": "latent"}

"""Sana's pipeline around a trained language model, for trying the caches of a causal text encoder."""

from typing import Any

import diffusers
import torch
from transformers import AutoModel, AutoTokenizer

from holdover import notebook
from holdover.models.architectures import sana_around

ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "height": 64,
    "width": 64,
    "use_resolution_binning": False,
    "num_inference_steps": 12,
    "guidance_scale": 1.0,
    "max_sequence_length": 34,
}
_SCENE = "at dawn beside a slow river, painted in thick oils, with mist among the reeds and a pale sun over the hills"


def _autoencoder(latent_channels: int) -> diffusers.AutoencoderDC:
    half = {"block_types": "ResBlock", "block_out_channels": (32,) * 4, "layers_per_block": (1,) * 4}
    half |= {"qkv_multiscales": ((),) * 4}
    coders = {f"{coder}_{name}": value for coder in ("encoder", "decoder") for name, value in half.items()}
    return diffusers.AutoencoderDC(latent_channels=latent_channels, **coders).eval()


def demo_sana() -> tuple[diffusers.SanaPipeline, list[dict[str, Any]]]:
    """The tiny denoiser and autoencoder have seeded random weights, so the pictures are noise."""
    notebook.hide_dead_widgets()
    encoder = AutoModel.from_pretrained(ENCODER, dtype=torch.float32, use_safetensors=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        around, _ = sana_around(encoder, AutoTokenizer.from_pretrained(ENCODER))
        vae = _autoencoder(around.transformer.config.in_channels)
    pipe = diffusers.SanaPipeline(**around.components | {"vae": vae})
    pipe.set_progress_bar_config(disable=True)
    prompts = [f"A {animal} {_SCENE}" for animal in ("fox", "heron", "tortoise", "hare", "otter", "moth")]
    return pipe, [{"prompt": prompt, "seed": seed, **SETTINGS} for seed, prompt in enumerate(prompts)]

"""The embedded demo: a miniature Helios text-to-video pipeline."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from diffusers import ConfigMixin, HeliosPipeline, HeliosScheduler, HeliosTransformer3DModel, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn
from transformers import AutoTokenizer, UMT5EncoderModel

from holdover import notebook

# The pipeline's own defaults suit the 14B model, so every call carries these.
SETTINGS: dict[str, Any] = {
    "height": 64,
    "width": 64,
    "num_frames": 8,
    "num_latent_frames_per_chunk": 4,
    "num_inference_steps": 50,
    "guidance_scale": 3.0,
    "max_sequence_length": 12,
}


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class FrameAutoencoder(ModelMixin, ConfigMixin):
    """Compresses each frame on its own, behind the interface of the video VAE that Helios expects."""

    @register_to_config
    def __init__(
        self,
        z_dim: int = 6,
        width: int = 64,
        scale_factor_spatial: int = 8,
        scale_factor_temporal: int = 1,
        latents_mean: list[float] | None = None,
        latents_std: list[float] | None = None,
    ) -> None:
        super().__init__()
        patch = scale_factor_spatial // 2  # one more halving follows
        fine = width // 2
        self.encoder = nn.Sequential(
            nn.Conv2d(3, fine, patch, stride=patch),
            nn.SiLU(),
            nn.Conv2d(fine, width, 2, stride=2),
            _Residual(width),
            nn.Conv2d(width, 2 * z_dim, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(z_dim, width, 3, padding=1),
            _Residual(width),
            nn.Conv2d(width, 4 * fine, 1),
            nn.PixelShuffle(2),
            _Residual(fine),
            nn.Conv2d(fine, 2 * width, 1),
            nn.SiLU(),
            nn.Conv2d(2 * width, 3 * patch**2, 1),
            nn.PixelShuffle(patch),
        )

    @staticmethod
    def _by_frame(net: nn.Module, video: Tensor) -> Tensor:
        frames = video.transpose(1, 2).flatten(0, 1)
        by_video = net(frames).unflatten(0, (len(video), -1))
        return by_video.transpose(1, 2)

    @apply_forward_hook
    def encode(
        self, video: Tensor, return_dict: bool = True
    ) -> AutoencoderKLOutput | tuple[DiagonalGaussianDistribution]:
        distribution = DiagonalGaussianDistribution(self._by_frame(self.encoder, video))
        return AutoencoderKLOutput(distribution) if return_dict else (distribution,)

    @apply_forward_hook
    def decode(self, latents: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        video = self._by_frame(self.decoder, latents)
        return DecoderOutput(video) if return_dict else (video,)


def load_pipeline(folder: Path) -> HeliosPipeline:
    """Load component by component: diffusers would ask for trust in remote code to import our autoencoder."""
    return HeliosPipeline(
        tokenizer=AutoTokenizer.from_pretrained(folder / "tokenizer"),
        text_encoder=UMT5EncoderModel.from_pretrained(folder / "text_encoder", dtype=torch.float32),
        vae=FrameAutoencoder.from_pretrained(folder / "vae", use_safetensors=True),
        scheduler=HeliosScheduler.from_pretrained(folder / "scheduler"),
        transformer=HeliosTransformer3DModel.from_pretrained(folder / "transformer", use_safetensors=True),
    )


def demo() -> tuple[HeliosPipeline, list[dict[str, Any]]]:
    """Return a trained miniature `HeliosPipeline` and twelve calls for it. Nothing is downloaded."""
    notebook.hide_dead_widgets()
    folder = Path(str(files("holdover.data") / "demo"))
    pipe = load_pipeline(folder)
    pipe.register_to_config(_name_or_path="demo")
    pipe.set_progress_bar_config(disable=True)
    prompts = (folder / "prompts.txt").read_text(encoding="utf-8").splitlines()
    calls = [{"prompt": prompt, "seed": seed, **SETTINGS} for seed, prompt in enumerate(prompts)]
    return pipe, calls

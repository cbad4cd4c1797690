"""Train the benchmarks' two text-to-image pipelines from seeds.

python data/training/stills.py autoencoder VAE
python data/training/stills.py sd benchmarks/models/small-sd --vae VAE
python data/training/stills.py flux benchmarks/models/small-flux --vae VAE
"""

import argparse
from pathlib import Path

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import scenes
from recipe import optimise, word_tokenizer

BATCH = 32
TOKENS = 6
LATENT = scenes.SIZE // 2
PROMPTS = [*map(scenes.prompt, scenes.SCENES), ""]
TOKENIZER = word_tokenizer(scenes.WORDS, model_max_length=TOKENS)
TEXT = TOKENIZER(PROMPTS, padding="max_length", return_tensors="pt").input_ids


def pictures(count: int) -> Tensor:
    """Picture i shows scene i modulo the number of scenes."""
    return torch.stack([scenes.render(scenes.SCENES[index % len(scenes.SCENES)]) for index in range(count)])


def train_autoencoder(steps: int) -> diffusers.AutoencoderKL:
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 16),
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=scenes.SIZE,
        force_upcast=False,
    )
    data = pictures(2000)

    def loss() -> Tensor:
        batch = data[torch.randint(len(data), (8,))]
        mean = vae.encode(batch).latent_dist.mean
        decoded = vae.decode(mean + 0.1 * torch.randn_like(mean)).sample
        return F.mse_loss(decoded, batch).sqrt() + 0.004 * mean.square().mean()

    optimise(vae, loss, steps, 6e-3)
    with torch.no_grad():
        spread = vae.encode(data[:256]).latent_dist.mean.square().mean().sqrt()
    vae.register_to_config(scaling_factor=1 / spread.item(), shift_factor=0.0)
    return vae


class Examples:
    def __init__(self, vae: diffusers.AutoencoderKL) -> None:
        with torch.no_grad():
            encoded = [vae.encode(pictures(len(scenes.SCENES))).latent_dist.mean for _ in range(120)]
        self._latents = torch.cat(encoded) * vae.config.scaling_factor

    def draw(self, unprompted: float) -> tuple[Tensor, Tensor]:
        """Latents, and the tokens of their prompts. A share of those are left empty."""
        picks = torch.randint(len(self._latents), (BATCH,))
        rows = torch.where(torch.rand(BATCH) < unprompted, len(PROMPTS) - 1, picks % len(scenes.SCENES))
        return self._latents[picks], TEXT[rows]


def clip_encoder() -> transformers.CLIPTextModel:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.CLIPTextConfig(vocab_size=len(TOKENIZER), max_position_embeddings=TOKENS, **sizes, **special)
    return transformers.CLIPTextModel(config)


def train_sd(vae: diffusers.AutoencoderKL, steps: int) -> diffusers.DiffusionPipeline:
    """A UNet that predicts noise, on Stable Diffusion's noise levels and with SDXL's sampler."""
    encoder = clip_encoder()
    unet = diffusers.UNet2DConditionModel(
        sample_size=LATENT,
        block_out_channels=(24, 48, 48),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=32,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = diffusers.EulerDiscreteScheduler(**betas, timestep_spacing="leading", steps_offset=1)
    examples = Examples(vae)

    def loss() -> Tensor:
        data, text = examples.draw(unprompted=0.12)
        timesteps = torch.randint(1000, (BATCH,))
        kept = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(data)
        noisy = kept.sqrt() * data + (1 - kept).sqrt() * noise
        predicted = unet(noisy, timesteps, encoder(text).last_hidden_state).sample
        # Unweighted, the noisiest steps teach too little for so short a training.
        return ((predicted - noise).square() / kept.clamp_min(0.05)).mean()

    optimise(nn.ModuleList([encoder, unet]), loss, steps, 4e-3)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(vae, encoder, TOKENIZER, unet, scheduler, **unchecked)


def train_flux(vae: diffusers.AutoencoderKL, steps: int) -> diffusers.DiffusionPipeline:
    """A flow transformer on packed latents, with one branch as in FLUX.1."""
    clip = clip_encoder()
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(TOKENIZER), dropout_rate=0, **sizes))
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=3,
        attention_head_dim=40,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 18, 18),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.FluxPipeline(scheduler, vae, clip, TOKENIZER, t5, TOKENIZER, transformer)
    places = pipe._prepare_latent_image_ids(1, LATENT // 2, LATENT // 2, "cpu", torch.float32)
    examples = Examples(vae)

    def loss() -> Tensor:
        latents, text = examples.draw(unprompted=0)
        data = pipe._pack_latents(latents, BATCH, 4, LATENT, LATENT)
        sigma = torch.where(torch.rand(BATCH) < 0.3, torch.rand(BATCH), torch.sigmoid(0.5 + torch.randn(BATCH)))
        noise = torch.randn_like(data)
        velocity = transformer(
            torch.lerp(data, noise, sigma.view(-1, 1, 1)),
            encoder_hidden_states=t5(text).last_hidden_state,
            pooled_projections=clip(text).pooler_output,
            timestep=sigma,
            img_ids=places,
            txt_ids=torch.zeros(TOKENS, 3),
        ).sample
        return F.mse_loss(velocity, noise - data)

    optimise(nn.ModuleList([clip, t5, transformer]), loss, steps, 4e-3)
    return pipe


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["autoencoder", "sd", "flux"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--vae", type=Path, help="what the first stage wrote")
    parser.add_argument("--steps", type=int, help="default: 1500 for the autoencoder, and 2400 for the others")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.stage == "autoencoder":
        train_autoencoder(args.steps or 1500).save_pretrained(args.out)
    else:
        train = {"sd": train_sd, "flux": train_flux}[args.stage]
        autoencoder = diffusers.AutoencoderKL.from_pretrained(args.vae)
        autoencoder.register_to_config(_name_or_path="")  # or the saved config would name this folder
        pipeline = train(autoencoder, args.steps or 2400)
        pipeline.to(torch.float16).save_pretrained(args.out)  # half the size. They are loaded in float32

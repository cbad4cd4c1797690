"""Train the demo pipeline from seeds: `python data/training/train.py autoencoder OUT`, then `... denoiser OUT`."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import HeliosScheduler, HeliosTransformer3DModel
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

import clips
from holdover.models.demo import SETTINGS, FrameAutoencoder
from recipe import optimise, word_tokenizer

CHUNK = SETTINGS["num_latent_frames_per_chunk"]
HISTORY = [16, 2, 1]  # the pipeline's default `history_sizes`
CHUNK_ODDS = torch.tensor([0.5, 0.26, 0.08, 0.08, 0.08])
LATENT_NOISE = 0.12  # teaches the decoder to draw clean edges from imperfect latents


def train_autoencoder(out: Path, steps: int) -> None:
    vae = FrameAutoencoder()

    def frames(count: int) -> Tensor:
        scenes = torch.randint(len(clips.SCENES), (count,))
        return torch.stack([clips.render(clips.SCENES[s], torch.randint(14, (1,))) for s in scenes])

    def loss() -> Tensor:
        video = frames(16)
        mean = vae.encode(video).latent_dist.mean
        decoded = vae.decode(mean + LATENT_NOISE * torch.randn_like(mean)).sample
        return F.mse_loss(decoded, video).sqrt() + 0.004 * mean.square().mean()

    optimise(vae, loss, steps, 4e-3)
    with torch.no_grad():
        # The loss never reads the variance head, so pin it to a near-certain posterior.
        head = vae.encoder[-1]
        z = vae.config.z_dim
        assert isinstance(head, nn.Conv2d) and head.bias is not None
        head.weight[z:] = 0.0
        head.bias[z:] = -9.0
        std, mean = torch.std_mean(vae.encode(frames(512)).latent_dist.mean, dim=(0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=[std.square().mean().sqrt().item()] * z)
    vae.save_pretrained(out / "vae")


@torch.no_grad()
def encode_clips(vae: FrameAutoencoder, count: int) -> Tensor:
    """Normalised latents; clip i shows scene i modulo the number of scenes."""
    mean, std = (torch.tensor(vae.config[k]).view(-1, 1, 1, 1) for k in ("latents_mean", "latents_std"))
    frames = torch.arange(CHUNK * len(CHUNK_ODDS))
    videos = (clips.render(clips.SCENES[i % len(clips.SCENES)], frames)[None] for i in range(count))
    return (torch.cat([vae.encode(video).latent_dist.mean for video in videos]) - mean) / std


def train_denoiser(out: Path, steps: int, batch: int = 24) -> None:
    vae = FrameAutoencoder.from_pretrained(out / "vae")
    tokenizer = word_tokenizer(["a", "moves", *clips.COLOURS, *clips.SHAPES, *clips.DIRECTIONS])
    encoder = UMT5EncoderModel(
        UMT5Config(vocab_size=len(tokenizer), d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4, dropout_rate=0)
    )
    transformer = HeliosTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=vae.config.z_dim,
        out_channels=vae.config.z_dim,
        text_dim=64,
        freq_dim=64,
        ffn_dim=384,
        num_layers=5,
        rope_dim=(8, 12, 12),
        rope_theta=30.0,
    )
    latents = encode_clips(vae, 100 * len(clips.SCENES))
    prompts = [*map(clips.prompt, clips.SCENES), ""]
    text = tokenizer(prompts, padding="max_length", max_length=SETTINGS["max_sequence_length"], return_tensors="pt")
    past = sum(HISTORY)
    first_at, long_at, mid_at, last_at, chunk_at = torch.arange(1 + past + CHUNK)[None].split([1, *HISTORY, CHUNK], 1)

    def loss() -> Tensor:
        picks = torch.randint(len(latents), (batch,))
        chunks = torch.multinomial(CHUNK_ODDS, batch, replacement=True)
        # As in the pipeline: history before the first frame is zero, and short history is the first and last frame.
        clean = latents[picks]
        seen = F.pad(clean + 0.15 * torch.rand(batch, 1, 1, 1, 1) * torch.randn_like(clean), (0, 0, 0, 0, past, 0))
        history = torch.stack([clip[:, k * CHUNK :][:, :past] for clip, k in zip(seen, chunks, strict=True)])
        data = torch.stack([clip[:, k * CHUNK :][:, :CHUNK] for clip, k in zip(clean, chunks, strict=True)])
        long, mid, last = history.split(HISTORY, 2)
        first = seen[:, :, past : past + 1] * (chunks > 0).view(-1, 1, 1, 1, 1)
        rows = torch.where(torch.rand(batch) < 0.12, len(prompts) - 1, picks % len(clips.SCENES))
        mask = text.attention_mask[rows]
        sigma = torch.where(torch.rand(batch) < 0.3, torch.rand(batch), torch.sigmoid(0.8 + 1.1 * torch.randn(batch)))
        noise = torch.randn_like(data)
        velocity = transformer(
            torch.lerp(data, noise, sigma.view(-1, 1, 1, 1, 1)),
            sigma * 1000,
            encoder(text.input_ids[rows], mask).last_hidden_state * mask[..., None],
            indices_hidden_states=chunk_at,
            indices_latents_history_short=torch.cat([first_at, last_at], 1),
            indices_latents_history_mid=mid_at,
            indices_latents_history_long=long_at,
            latents_history_short=torch.cat([first, last], 2),
            latents_history_mid=mid,
            latents_history_long=long,
        ).sample
        return F.mse_loss(velocity, noise - data)

    optimise(nn.ModuleList([encoder, transformer]), loss, steps, 3e-3)
    parts = {"tokenizer": tokenizer, "text_encoder": encoder, "transformer": transformer}
    for name, part in {**parts, "scheduler": HeliosScheduler(stages=1, stage_range=[0, 1])}.items():
        part.save_pretrained(out / name)


if __name__ == "__main__":
    stages = {"autoencoder": (train_autoencoder, 4000), "denoiser": (train_denoiser, 6000)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    torch.manual_seed(0)
    train, default_steps = stages[args.stage]
    train(args.out, args.steps or default_steps)

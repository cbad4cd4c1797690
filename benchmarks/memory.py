"""Memory over 1,000 calls, and the peak of a study on video of Wan's size. It writes about 12 GB of temporary files."""

import itertools
import resource
import sys
from typing import Any

import diffusers
import numpy as np
import psutil
import torch

import holdover
from common import run_parts

GB = 1e9


class Drift(diffusers.ModelMixin):
    def forward(self, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        return (latents + timestep / 300).sin()


class WanSized(diffusers.DiffusionPipeline):
    """Latents and frames of Wan's size, from a denoiser and a decoder that cost almost nothing."""

    def __init__(self, transformer: Any, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, generator: torch.Generator, output_type: str) -> tuple[np.ndarray]:
        latents = torch.randn(1, 16, 21, 60, 104, generator=generator)
        self.scheduler.set_timesteps(50)
        for t in self.scheduler.timesteps:
            latents = self.scheduler.step(self.transformer(latents, t), t, latents).prev_sample
        frames = torch.nn.functional.interpolate(latents[:, :3].sigmoid(), (81, 480, 832))
        return (frames.permute(0, 2, 3, 4, 1).contiguous().numpy(),)


def many_calls() -> None:
    pipe, calls = holdover.demo()
    small = {"height": 16, "width": 16, "num_frames": 4, "num_inference_steps": 3, "guidance_scale": 1.0}
    prompts = map(" ".join, itertools.product(["red", "blue", "green", "circle", "square", "up"], repeat=4))
    config = holdover.Config(
        steps=holdover.FixedMask(mask="RSR"), cross_attention={"budget": "4 MiB"}, encoders={"budget": "100 KiB"}
    )
    with holdover.attach(pipe, config):
        for number, prompt in enumerate(itertools.islice(prompts, 1000), 1):
            holdover.run(pipe, calls[0], **small, prompt=prompt)
            if number in (100, 1000):
                print(f"After {number} calls with new prompts: {psutil.Process().memory_info().rss / 1e6:.1f} MB")


def large_study() -> None:
    denoiser = Drift()
    denoiser.register_buffer("anchor", torch.zeros(1))  # diffusers reads a model's device from a tensor
    pipe = WanSized(denoiser, diffusers.FlowMatchEulerDiscreteScheduler())
    study = holdover.Study(pipe, [{"seed": seed} for seed in range(8)], fit=7, progress=False)
    trials = list(study.sweep([study.fit(3), *(holdover.FixedMask.even(count, 50) for count in range(2, 26))]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"8 calls and {len(trials)} trials of Wan-sized video: {peak / GB:.1f} GB at the peak")


if __name__ == "__main__":
    run_parts(many_calls, large_study)

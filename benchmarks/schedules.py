"""A plan on requests that it was not tuned on: other step counts, shifts, solvers, strengths and lengths."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import diffusers as d
import numpy as np
import torch
from torch import Tensor

import holdover
from common import race, run_parts, table
from holdover.engine import UNCACHED
from holdover.pipeline.private import Pipeline, Scheduler
from holdover.study.metrics import frame_errors, psnr
from subjects import other_sentences

CIFAR = "google/ddpm-cifar10-32"
Requests = dict[str, tuple[Scheduler, dict[str, Any]]]


def _between(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.mean([psnr(float(np.mean(frames))) for frames in frame_errors(one, other)]))


def _on_requests(pipe: Pipeline, fit: dict[str, Any], test: dict[str, Any], requests: Requests) -> Iterator[list[str]]:
    home = holdover.Study(pipe, [fit, test], fit=1, progress=False)
    tuned = [home.evaluate(home.fit(steps), timed=False) for steps in (5, 8)]
    yield ["As tuned", "", *(f"{trial.psnr:.1f}" for trial in tuned), ""]
    for name, (scheduler, changes) in requests.items():
        other = copy.copy(pipe)
        other.scheduler = scheduler
        cheap = {**fit, "seed": 99, "num_inference_steps": 1}  # a study needs a call to fit on
        study = holdover.Study(other, [cheap, test | changes], fit=[0], progress=False)
        uncached = _between(home.references[1].output(), study.references[1].output())
        served = [study.evaluate(trial.config, timed=False) for trial in tuned]
        pairs = list(zip(tuned, served, strict=True))
        assert all(ours.denoiser_calls == theirs.denoiser_calls for ours, theirs in pairs)
        margin = min(theirs.psnr - min(ours.psnr, uncached) for ours, theirs in pairs)
        yield [name, f"{uncached:.1f}", *(f"{trial.psnr:.1f}" for trial in served), f"{margin:+.1f}"]


_HEADER = ["Between the uncached outputs", "5-step plan", "8-step plan", "Least margin"]


def demo() -> None:
    pipe, stock = holdover.demo()
    fit = {**stock[0], "prompt": [call["prompt"] for call in stock[:8]]}
    test = {**stock[0], "seed": 100, "prompt": other_sentences(stock)[:16]}
    own = pipe.scheduler
    euler = d.HeliosScheduler.from_config(own.config, scheduler_type="euler")
    even = np.linspace(0.999, 0, 31)[:-1]
    requests: Requests = {f"{steps} steps": (own, {"num_inference_steps": steps}) for steps in (12, 28, 80)}
    requests["30 steps, shift 3"] = (own, {"num_inference_steps": 30, "sigmas": 3 * even / (1 + 2 * even)})
    requests |= {f"Euler, {steps} steps": (euler, {"num_inference_steps": steps}) for steps in (28, 50)}
    table(["Demo, tuned on 50 UniPC steps", *_HEADER], _on_requests(pipe, fit, test, requests))


def cifar() -> None:
    pipe, _ = holdover.load(CIFAR)
    own = pipe.scheduler
    requests: Requests = {f"{steps} steps": (own, {"num_inference_steps": steps}) for steps in (20, 40)}
    requests["Trailing spacing"] = (d.DDIMScheduler.from_config(own.config, timestep_spacing="trailing"), {})
    fit, test = {"batch_size": 8, "seed": 0}, {"batch_size": 8, "seed": 1}
    table(["CIFAR-10, tuned on 50 DDIM steps", *_HEADER], _on_requests(pipe, fit, test, requests))


class Edit(d.DiffusionPipeline):
    """The loop of diffusers' img2img and inpainting pipelines, for a model that works on pixels."""

    def __init__(self, unet: d.UNet2DModel, scheduler: Scheduler) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(
        self,
        image: Tensor,
        generator: torch.Generator,
        strength: float = 1.0,
        mask: Tensor | None = None,
        num_inference_steps: int = 50,
        output_type: str = "np",
    ) -> tuple[np.ndarray]:
        scheduler = self.scheduler
        scheduler.set_timesteps(num_inference_steps)
        timesteps = scheduler.timesteps[num_inference_steps - int(num_inference_steps * strength) :]
        noise = torch.randn(image.shape, generator=generator)
        latents = (
            noise * scheduler.init_noise_sigma if strength == 1 else scheduler.add_noise(image, noise, timesteps[:1])
        )
        for at, timestep in enumerate(timesteps):
            output = self.unet(scheduler.scale_model_input(latents, timestep), timestep).sample
            latents = scheduler.step(output, timestep, latents).prev_sample
            if mask is not None:
                is_last = at == len(timesteps) - 1
                known = image if is_last else scheduler.add_noise(image, noise, timesteps[at + 1 : at + 2])
                latents = mask * latents + (1 - mask) * known
        return ((latents / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy(),)


def _editor() -> tuple[Edit, list[dict[str, Any]]]:
    """The pipeline, with a call to fit on and one to score on. Their pictures are the model's own."""
    pipe, _ = holdover.load(CIFAR)
    pictures = holdover.run(pipe, {"batch_size": 16, "seed": 7, "num_inference_steps": 10, "output_type": "np"})[0]
    images = torch.from_numpy(pictures).permute(0, 3, 1, 2) * 2 - 1
    scheduler = d.DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=False)
    return Edit(pipe.unet, scheduler), [{"image": images[:8], "seed": 0}, {"image": images[8:], "seed": 1}]


def solvers() -> None:
    pipe, (fit, test) = _editor()
    kinds = [d.DPMSolverMultistepScheduler, d.UniPCMultistepScheduler, d.EulerDiscreteScheduler]
    requests: Requests = {
        f"{kind.__name__}, 25 steps": (kind.from_config(pipe.scheduler.config), {"num_inference_steps": 25})
        for kind in kinds
    }
    karras = d.EulerDiscreteScheduler.from_config(pipe.scheduler.config, use_karras_sigmas=True)
    requests["Euler, Karras sigmas"] = (karras, {})
    table(["CIFAR-10, tuned on 50 DDIM steps that do not clip", *_HEADER], _on_requests(pipe, fit, test, requests))


def _score(study: holdover.Study, plan: holdover.FittedPlan) -> str:
    trial = study.evaluate(plan, timed=False)
    return f"{trial.psnr:.1f}" if trial.steps < study.steps else "full"


def strengths(steps: int = 4) -> None:
    pipe, calls = _editor()
    half = torch.zeros(32, 32)
    half[:, 16:] = 1

    def rows(task: str, **extra: Tensor) -> Iterator[list[object]]:
        fit, test = (call | extra | {"num_inference_steps": 30} for call in calls)
        studies = {
            strength: holdover.Study(pipe, [call | {"strength": strength} for call in (fit, test)], progress=False)
            for strength in (0.4, 0.5, 0.6, 0.7, 0.8)
        }
        ends = [fit | {"strength": strength} for strength in (0.4, 0.8)]
        spanning = holdover.Study(pipe, [*ends, test | {"strength": 0.1}], fit=[0, 1], progress=False)
        others = [spanning.fit(steps), studies[0.6].fit(steps)]
        for strength, study in studies.items():
            with study.working():
                scores = [_score(study, plan) for plan in (study.fit(steps), *others)]
                fewer = study.fewer_steps(steps, respace=False, timed=False)
            yield [task, strength, *scores, f"{fewer.psnr:.1f}"]

    header = ["CIFAR-10", "Strength", "Its own plan", "Tuned at 0.4 and 0.8", "Tuned at 0.6", "Fewer steps"]
    table(header, itertools.chain(rows("img2img"), rows("Inpainting", mask=half)))


def lengths(steps: int = 6) -> None:
    pipe, stock = holdover.demo()
    prompts = other_sentences(stock)[:8]
    fit = {**stock[0], "prompt": [call["prompt"] for call in stock[:8]]}
    test = {**stock[0], "seed": 100, "prompt": prompts}

    def study_of(chunks: int, frames: int) -> holdover.Study:
        length = {"num_frames": chunks * frames, "num_latent_frames_per_chunk": frames}
        return holdover.Study(pipe, [fit | length, test | length], fit=1, progress=False)

    def rows() -> Iterator[list[object]]:
        tuned = study_of(2, 4).fit(steps)
        for chunks, frames in [(1, 4), (5, 4), (2, 2), (1, 8), (1, 16)]:
            study = study_of(chunks, frames)
            fewer = study.fewer_steps(steps, respace=False, timed=False)
            yield [chunks, frames, _score(study, study.fit(steps)), _score(study, tuned), f"{fewer.psnr:.1f}"]

    table(["Demo: chunks", "Frames in each", "Its own plan", "Tuned on 2 chunks of 4", "Fewer steps"], rows())


def overhead(steps: int = 5) -> None:
    pipe, calls = holdover.demo()
    plan = holdover.Study(pipe, calls[:3], progress=False).fit(steps)
    euler = copy.copy(pipe)
    euler.scheduler = d.HeliosScheduler.from_config(pipe.scheduler.config, scheduler_type="euler")

    def planned(**changes: object) -> None:
        with holdover.attach(pipe, UNCACHED.replace(steps=plan)):
            holdover.run(pipe, calls[3], **changes)

    runs = {
        "fewer": lambda: holdover.run(euler, calls[3], num_inference_steps=steps),
        "50 steps": planned,
        "28 steps": lambda: planned(num_inference_steps=28),
        "500 steps": lambda: planned(num_inference_steps=500),
        "50 steps, with a step callback": lambda: planned(callback_on_step_end=lambda *_: {}),
    }
    seconds = race(runs, 40)
    fewer = seconds.pop("fewer")
    header = [f"A {steps}-step plan on the demo, asked for", f"Time over {steps} Euler steps"]
    table(header, ([name, f"{taken / fewer:.3f}"] for name, taken in seconds.items()))


if __name__ == "__main__":
    run_parts(demo, cifar, solvers, strengths, lengths, overhead)

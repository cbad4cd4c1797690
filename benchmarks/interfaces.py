"""The demo through each interface: the widget's delays, a sweep's sharing, the command line, and two ranks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import holdover
from common import count_blocks, run_parts, table
from holdover.pipeline.devices import timed
from holdover.study.thresholds import threshold


def first_picture(tuner: holdover.Tuner, control: Any, value: Any) -> float:
    """Seconds from moving a slider until the kernel sends a new picture."""
    seen: list[float] = []
    pictures = tuner.gallery.viewer.pictures
    pictures.observe(note := lambda _: seen.append(time.perf_counter()), "value")
    began = time.perf_counter()
    control.value = value
    tuner.wait()
    pictures.unobserve(note, "value")
    return seen[0] - began


def widget() -> None:
    pipe, calls = holdover.demo()
    study = holdover.Study(pipe, calls[:3], progress=False)
    tuner = holdover.Tuner(study).wait()
    rows = []
    uncached = statistics.median(reference.seconds for reference in study.references)
    moves = {
        "FittedPlan": (tuner.controls["FittedPlan"].steps, (12, 13)),
        "VelocitySkip": (tuner.controls["VelocitySkip"].tiers[0].countdown, (3, 5)),
        "TaylorSeer": (tuner.controls["TaylorSeer"].fields["interval"], (4, 6)),
    }
    for policy, (control, values) in moves.items():
        tuner.policy.value = policy
        tuner.wait()
        new, visited = ([first_picture(tuner, control, value) for value in values] for _ in range(2))
        rows.append([policy, *(f"{max(each):.3f} s ({max(each) / uncached:.1%})" for each in (new, visited))])
    table(["Slowest first picture (share of an uncached call)", "New, about 12 steps", "Visited"], rows)


def sweep() -> None:
    pipe, calls = holdover.demo()
    blocks = count_blocks(pipe.transformer)
    study = holdover.Study(pipe, calls[:2], progress=False).prepare()
    grid = [
        holdover.VelocitySkip(thresholds=[threshold(gap)], countdowns=[n])
        for gap in np.linspace(-3, -1, 5)
        for n in range(2, 7)
    ]
    with study.working():
        blocks.count = 0
        separately = sum(trial.denoiser_calls for trial in study.sweep(grid))
    shared = blocks.count / len(pipe.transformer.blocks)
    print(f"\n25 settings make {shared:.0f} denoiser calls, not {separately:.0f}: {1 - shared / separately:.0%} fewer")


def command_line() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "holdover.cli", "tune", "demo", "--psnr", "35"]
        first, again = (
            timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True), None)[1]
            for _ in range(2)
        )
        config = holdover.Config.load(Path(folder, "tuned.json"))
    assert config.tuned is not None
    print(f"\nholdover tune demo --psnr 35: {first:.0f} s, and {again / first:.0%} of that when run again")
    print(config.steps, config.tuned.measured)


def one_rank(rank: int, size: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=size, rank=rank)
    pipe, calls = holdover.demo()
    study = holdover.Study(pipe, calls[:6], fit=2, progress=False)
    trial, seconds = timed(lambda: study.tune(steps=8), None)
    (folder / f"rank{rank}").write_text(f"{seconds} {trial.psnr}")
    dist.destroy_process_group()


def ranks() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    found = []
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(one_rank, (size, Path(folder)), size)
            found.append(list(map(float, Path(folder, "rank0").read_text().split())))
    print(f"\nTwo ranks: {found[0][0] / found[1][0]:.2f}x as fast, {found[1][1]:.3f} against {found[0][1]:.3f} dB")


if __name__ == "__main__":
    run_parts(widget, sweep, command_line, ranks)

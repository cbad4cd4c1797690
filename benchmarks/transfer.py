"""A plan that is fitted under one condition and served under another, against asking for as many steps.

Each cell is the plan's gain in mean PSNR on unseen samples, or "full" where it declined and every step was computed.
"""

import argparse
import copy
from collections.abc import Iterator

import holdover
from common import machine, table
from holdover.pipeline.private import execution_device

FITTED = 8  # samples


def _demo_study(device: str | None, unseen: int, batch: int | None = None, **changes: object) -> holdover.Study:
    pipe, stock = holdover.load("demo", device=device)
    prompts = [call["prompt"] for call in stock]
    size = batch or FITTED
    to_fit = [prompts[at : at + size] for at in range(0, FITTED, size)]
    others = prompts[FITTED:]
    to_score = [others[at % len(others)] for at in range(unseen)]
    size = batch or unseen
    batches = [*to_fit, *(to_score[at : at + size] for at in range(0, unseen, size))]
    calls = [{**stock[0], **changes, "prompt": each, "seed": seed} for seed, each in enumerate(batches)]
    return holdover.Study(pipe, calls, fit=range(len(to_fit)), progress=False)


def demo(device: str | None, unseen: int) -> dict[str, holdover.Study]:
    conditions: dict[str, dict[str, int | float]] = {"as shipped": {}}
    for frames in (1, 2, 8):
        conditions[f"{frames} a chunk"] = {"num_latent_frames_per_chunk": frames, "num_frames": 2 * frames}
    conditions["one chunk"] = {"num_frames": 4}
    for side in (48, 128):
        conditions[f"{side} px"] = {"height": side, "width": side}
    conditions["batch 4"] = {"batch": 4}
    for scale in (1.0, 2.0, 4.5, 7.0):
        conditions[f"guidance {scale:g}"] = {"guidance_scale": scale}
    return {name: _demo_study(device, unseen, **changes) for name, changes in conditions.items()}  # type: ignore[arg-type]


def cifar(device: str | None, unseen: int) -> dict[str, holdover.Study]:
    pipe, _ = holdover.load("google/ddpm-cifar10-32", device=device)
    batched = [{"batch_size": FITTED, "seed": 0}, {"batch_size": unseen, "seed": 1}]
    single = [{"seed": seed} for seed in range(2, 2 + FITTED + unseen)]
    studies = {"batch 1": holdover.Study(pipe, single, fit=FITTED, progress=False)}
    for side in (24, 32, 48):
        resized = copy.deepcopy(pipe)
        resized.unet.register_to_config(sample_size=side)
        studies[f"{side} px"] = holdover.Study(resized, batched, fit=1, progress=False)
    return studies


def gains(studies: dict[str, holdover.Study], steps: int) -> Iterator[list[float | None]]:
    """For each condition that is served, the gain of each condition's plan."""
    plans = [study.fit(steps) for study in studies.values()]
    for study in studies.values():
        with study.working():
            baseline = study.fewer_steps(steps, respace=False, timed=False).psnr
            yield [_gain(study, plan, baseline) for plan in plans]


def _gain(study: holdover.Study, plan: holdover.FittedPlan, baseline: float) -> float | None:
    trial = study.evaluate(plan, timed=False)
    return trial.psnr - baseline if any("S" in mask for mask in trial.masks) else None


def report(studies: dict[str, holdover.Study], steps: int) -> None:
    rows = list(gains(studies, steps))
    cells = [["full" if gain is None else f"{gain:+.1f}" for gain in row] for row in rows]
    table(
        [f"{steps} steps: served, by fitted", *studies],
        ([name, *row] for name, row in zip(studies, cells, strict=True)),
    )
    across = [gain for served, row in enumerate(rows) for fitted, gain in enumerate(row) if fitted != served]
    ran = [gain for gain in across if gain is not None]
    worse = sum(gain < 0 for gain in ran)
    print(f"\n{len(across)} pairs: {len(across) - len(ran)} in full, {worse} worse, least gain {min(ran):+.1f} dB")


def main() -> None:
    models = {"demo": demo, "cifar": cifar}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 10])
    parser.add_argument("--unseen", type=int, default=12, help="samples to score on (default: %(default)s)")
    parser.add_argument("--device")
    args = parser.parse_args()
    studies = models[args.model](args.device, args.unseen)
    print(machine(execution_device(next(iter(studies.values())).pipe)))
    for steps in args.steps:
        report(studies, steps)


if __name__ == "__main__":
    main()

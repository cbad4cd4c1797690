"""The `holdover` command."""

# These import diffusers' models, which --help should not wait for.
__lazy_modules__ = [
    "holdover.jobs",
    "holdover.models.prompts",
    "holdover.study.progress",
    "holdover.study.targets",
    "holdover.study.train.verdict",
]

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import torch
import torch.distributed as dist

from holdover.blocks.deepcache import DeepCache
from holdover.blocks.first_block import FirstBlockCache
from holdover.blocks.taylorseer import TaylorSeer
from holdover.blocks.teacache import TeaCache
from holdover.config import Config
from holdover.exact.keys import digest
from holdover.files import write_text
from holdover.jobs import FILE, Job
from holdover.models.prompts import read_prompts
from holdover.pipeline.ranks import is_distributed, is_under_torchrun
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.steps.velocity import VelocitySkip
from holdover.study.progress import TargetMissed
from holdover.study.targets import check_seeds, checked_target
from holdover.study.train.verdict import check_training

POLICIES: dict[str, type[StepPolicy]] = {
    "plan": FittedPlan,
    "velocity": VelocitySkip,
    "teacache": TeaCache,
    "first-block": FirstBlockCache,
    "taylorseer": TaylorSeer,
    "deepcache": DeepCache,
}
UNREACHED = 3


def _argument(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("holdover", description="Tune caches for diffusers pipelines.")
    commands = parser.add_subparsers(required=True)
    tune = commands.add_parser("tune", help="find a config that meets a target; run it again to resume")
    tune.set_defaults(run=_tune)
    tune.add_argument("model", metavar="MODEL", help='a hub name, a diffusers folder, or "demo"')
    tune.add_argument("--prompts", type=Path, help="plain text, one prompt a line (default: stock prompts)")
    target = tune.add_mutually_exclusive_group(required=True)
    target.add_argument("--psnr", type=float, help="the mean quality to reach, in dB")
    target.add_argument("--floor", type=float, help="the quality that most requests are to reach, in dB")
    target.add_argument("--steps", type=int, help="the steps to compute in each image, chunk or stage")
    tune.add_argument("--share", type=float, help="the share of requests that are to reach --floor (default: 0.9)")
    tune.add_argument(
        "--max-seeds",
        type=int,
        metavar="N",
        help="the most seeds to add, each an uncached call (default: 8, or 64 for a floor)",
    )
    tune.add_argument("--out", type=Path, default=Path("tuned.json"), help="the config to write (default: %(default)s)")
    tune.add_argument("--study", type=Path, help="the folder that keeps the work (default: OUT with the suffix .study)")
    tune.add_argument("--policy", choices=POLICIES, default="plan", help="default: %(default)s")
    tune.add_argument("--vllm-omni", action="store_true", help="keep --policy velocity to what that server can run")
    tune.add_argument("--train", type=float, metavar="SECONDS", help="train the plan of --steps for this long in all")
    tune.add_argument(
        "--set", type=_argument, action="append", default=[], metavar="NAME=VALUE", help="for each call, or the loader"
    )
    tune.add_argument("--time-limit", type=float, metavar="SECONDS")
    tune.add_argument("--device", help="default: the GPU if there is one")
    tune.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    tune.add_argument("--offload", action="store_true", help="keep only the running component on the GPU")
    tune.add_argument("--force", action="store_true", help="replace OUT even if this job did not write it")
    export = commands.add_parser("export", help="write a plan or mask as a Python file that runs without Holdover")
    export.set_defaults(run=_export)
    export.add_argument("config", type=Path, metavar="CONFIG", help="such as tuned.json")
    export.add_argument("out", type=Path, metavar="OUT", help="such as my_plan.py")
    export.add_argument("--force", action="store_true", help="replace OUT if it exists")
    notebooks = commands.add_parser("notebooks", help="copy the notebooks into a folder")
    notebooks.set_defaults(run=_notebooks)
    notebooks.add_argument("folder", type=Path, nargs="?", default=Path("holdover-notebooks"))
    return parser


def _digest(path: Path) -> str | None:
    return digest(path.read_bytes()).hex() if path.exists() else None


def _describe_job(args: argparse.Namespace) -> Job:
    for secret in {"token", "proxies"} & dict(args.set).keys():
        raise ValueError(f"--set {secret} would be saved in the study's folder. Put it in the environment instead.")
    local = Path(args.model).expanduser()
    is_folder = args.model != "demo" and local.is_dir()
    return Job(
        model=str(local.resolve()) if is_folder else args.model,
        prompts=None if args.prompts is None else tuple(read_prompts(args.prompts)),
        arguments=dict(args.set),
        device=args.device,
        dtype=args.dtype,
        offload=args.offload,
    )


def _claim(job: Job, out: Path, folder: Path, force: bool) -> Job:
    """The job as its folder is to describe it. Raises if running it would replace what another job made."""
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out {out} must be a file in a folder that exists.")
    if out.suffix == ".py":
        raise ValueError("--out is a JSON config. Make a Python file from it afterwards, with `holdover export`.")
    if folder == out:
        raise ValueError("--out and --study must differ.")
    if force:
        return job
    earlier = Job.read(folder) if (folder / FILE).is_file() else job
    differences = earlier.differences(job)
    if out.exists() and (differences or _digest(out) != earlier.written):
        maker = f"its job differs in {', '.join(differences)}" if differences else "is not what this job wrote"
        raise FileExistsError(f"{out} exists, and {maker}. Choose another --out, or pass --force.")
    if "model" in differences:
        raise FileExistsError(f"{folder} is a study of {earlier.model}. Choose another --study, or pass --force.")
    return job.model_copy(update={"written": earlier.written})


def _tune(args: argparse.Namespace) -> int:
    target = {name: getattr(args, name) for name in ("psnr", "floor", "share", "steps")}
    checked_target(**target)
    max_seeds = check_seeds(args.max_seeds)
    if args.vllm_omni and args.policy != "velocity":
        raise ValueError("--vllm-omni needs --policy velocity.")
    if args.train is not None:
        check_training(args.train, None)
        if args.steps is None or args.policy != "plan":
            raise ValueError("--train needs --steps, and trains only plans.")
    out = args.out.expanduser()
    folder = (args.study or out.with_suffix(".study")).expanduser()
    job = _claim(_describe_job(args), out, folder, args.force)
    found = _digest(out)
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    study = job.study(folder, max_seeds=max_seeds)
    is_leader = not is_distributed() or dist.get_rank() == 0
    if is_leader:
        job.write(folder)
        print(f"{study!r}. The work is kept in {folder}.", flush=True)
    if args.train is not None:
        with study.working(args.time_limit):
            trial = study.train(args.steps, time_limit=args.train)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TargetMissed)  # the trial says so itself
            policy = POLICIES[args.policy]
            trial = study.tune(**target, policy=policy, vllm_omni=args.vllm_omni, time_limit=args.time_limit)
    if is_leader:
        if _digest(out) != found:
            raise FileExistsError(f"{out} was written meanwhile. Run again with --study {folder} and another --out.")
        trial.config.save(out)
        job.model_copy(update={"written": _digest(out)}).write(folder)
        print(f"{trial!r}\nSaved {out}. In a notebook: holdover.Tuner(holdover.open_study({str(folder)!r}))")
    return _unreached(is_leader) if trial.reached is False else 0


def _unreached(is_leader: bool) -> int:
    """torchrun reports any status but 0 as a crash, with a traceback, and does not pass it on."""
    if not is_under_torchrun():
        return UNREACHED
    if is_leader:
        print("holdover: the target was not reached. The best config found was saved.", file=sys.stderr)
    return 0


def _export(args: argparse.Namespace) -> int:
    config = Config.load(args.config)
    if args.out.expanduser().is_file() and not args.force:
        raise FileExistsError(f"{args.out} exists. Choose another name, or pass --force.")
    config.to_diffusers(args.out, overwrite=args.force)
    print(f"Saved {config.steps} to {args.out}. Beside it: import {args.out.stem}; {args.out.stem}.apply(pipe)")
    return 0


def _notebooks(args: argparse.Namespace) -> int:
    args.folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(Path(str(files("holdover.notebooks"))).glob("*.ipynb")):
        if (target := args.folder / source.name).exists():
            print(f"Kept {target}, which exists")
        else:
            write_text(target, source.read_text(encoding="utf-8"))
            print(f"Wrote {target}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (ImportError, OSError, ValueError, TypeError) as error:
        print(f"holdover: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nholdover: interrupted. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())

"""The `holdover` command."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from holdover import FittedPlan, VelocitySkip
from holdover.exact.keys import digest
from holdover.files import write_text

POLICIES: dict[str, Any] = {"plan": FittedPlan, "velocity": VelocitySkip}
UNREACHED = 3


def _argument(text: str) -> tuple[str, Any]:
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
    target.add_argument("--steps", type=int, help="the steps to compute in each image, chunk or stage")
    tune.add_argument("--out", type=Path, default=Path("tuned.json"), help="the config to write (default: %(default)s)")
    tune.add_argument("--study", type=Path, help="the folder that keeps the work (default: OUT with the suffix .study)")
    tune.add_argument("--policy", choices=POLICIES, default="plan", help="default: %(default)s")
    tune.add_argument(
        "--set", type=_argument, action="append", default=[], metavar="NAME=VALUE", help="an argument for every call"
    )
    tune.add_argument("--time-limit", type=float, metavar="SECONDS")
    tune.add_argument("--device", help="default: the GPU if there is one")
    tune.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    tune.add_argument("--offload", action="store_true", help="keep only the running component on the GPU")
    tune.add_argument("--force", action="store_true", help="replace OUT even if this study did not write it")
    notebooks = commands.add_parser("notebooks", help="copy the notebooks into a folder")
    notebooks.set_defaults(run=_notebooks)
    notebooks.add_argument("folder", type=Path, nargs="?", default=Path("holdover-notebooks"))
    return parser


def _tune(args: argparse.Namespace) -> int:
    from holdover.jobs import FILE, Job
    from holdover.models.load import read_prompts  # these import diffusers' models, which --help should not wait for
    from holdover.study.search import Target

    Target.checked(args.psnr, args.steps)
    prompts = args.prompts and tuple(read_prompts(args.prompts))
    out = args.out.expanduser()
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out {out} must be a file in a folder that exists.")
    folder = (args.study or out.with_suffix(".study")).expanduser()
    if folder == out:
        raise ValueError("--out and --study must differ.")
    written = Job.read(folder).written if (folder / FILE).is_file() else None
    if out.exists() and not args.force and digest(out.read_bytes()).hex() != written:
        raise FileExistsError(f"{out} exists, and is not what this study wrote. Choose another --out, or pass --force.")
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    local = Path(args.model).expanduser()
    model = str(local.resolve()) if args.model != "demo" and local.is_dir() else args.model
    place = {"device": args.device, "dtype": args.dtype, "offload": args.offload}
    job = Job(model=model, prompts=prompts, arguments=dict(args.set), written=written, **place)
    study = job.study(folder)
    leader = study.ranks.rank == 0
    if leader:
        job.write(folder)
        print(f"{study!r}. The work is kept in {folder}.", flush=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Holdover: (No setting|The time limit)")  # the trial says so itself
        trial = study.tune(psnr=args.psnr, steps=args.steps, policy=POLICIES[args.policy], time_limit=args.time_limit)
    if leader:
        trial.config.save(out)
        job.model_copy(update={"written": digest(out.read_bytes()).hex()}).write(folder)
        print(f"{trial!r}\nSaved {out}. In a notebook: holdover.Tuner(holdover.open_study({str(folder)!r}))")
    return 0 if trial.reached else UNREACHED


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
    except (OSError, ValueError, TypeError) as error:
        print(f"holdover: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nholdover: interrupted. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())

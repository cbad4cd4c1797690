"""Execute notebooks, each in an empty folder, to try them, refresh their saved outputs or check those."""

import argparse
import copy
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"
QUICK = 'CALLS, PROMPTS, OPTIONS = 2, 2, {"num_inference_steps": 6}'

_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?:e[-+]?\d+)?")
# What depends on the machine: whole lines that speak of time, and speed-ups.
_TIMINGS = re.compile(
    r"^.*(?:\btakes\b|Speed-up:|load time|of its speed|relative error).*$\n?|\d[\d.]*x\b", re.MULTILINE
)
_LAST_DIGITS = 3  # by which another CPU's rounding may move a score


def _is_worth_keeping(output: Any) -> bool:
    data = output.get("data", {})
    if WIDGET in data:
        return "image/png" in data
    is_scaffolding = list(data) == ["text/html"]  # a finished progress bar, or the style that tidies dead widgets
    return output.get("name") != "stderr" and not is_scaffolding


def tidy(notebook: Any) -> None:
    """Keep what reads well without a kernel: a tuner's picture, but no progress bars, widget state or library logs."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(_is_worth_keeping, cell.outputs))
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)


def figures(cell: Any) -> str:
    """What a cell printed or showed as text, without its timings."""
    texts = [output.get("text") or output.data.get("text/plain", "") for output in cell.get("outputs", ())]
    return " ".join(_TIMINGS.sub("", "\n".join(texts)).split())


def agree(saved: str, fresh: str) -> bool:
    """The same words and counts, and scores that differ in no more than their last digit."""

    def is_close(old: str, new: str) -> bool:
        decimals = len(old.partition(".")[2])
        return old == new or (decimals > 0 and abs(float(old) - float(new)) <= (_LAST_DIGITS + 0.5) / 10**decimals)

    is_same_text = _NUMBER.sub("#", saved) == _NUMBER.sub("#", fresh)
    return is_same_text and all(map(is_close, _NUMBER.findall(saved), _NUMBER.findall(fresh)))


def differences(saved: Any, fresh: Any) -> list[str]:
    pairs = [(figures(old), figures(new)) for old, new in zip(saved.cells, fresh.cells, strict=True)]
    return [f"  saved: {old}\n  now:   {new}" for old, new in pairs if not agree(old, new)]


def executed(saved: Any, settings: str, twice: bool) -> Any:
    notebook = copy.deepcopy(saved)
    for cell in notebook.cells:
        if settings and "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{settings}"
    if twice:
        notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=3600, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    tidy(notebook)
    return notebook


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", help="such as 02 03 04 (default: all)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="fewer calls and steps")
    mode.add_argument("--write", action="store_true", help="refresh the saved outputs")
    mode.add_argument("--check", action="store_true", help="fail if the saved figures are not what the code gives")
    mode.add_argument("--device", help="such as cuda")
    parser.add_argument("--twice", action="store_true", help="run each cell twice")
    parser.add_argument("--set", default="", metavar="CODE", help="Python to run after the settings cell")
    args = parser.parse_args()
    if (args.set or args.twice) and (args.write or args.check):
        parser.error("saved outputs must come from one run with the notebook's own settings")
    args.paths = [path for path in sorted(FOLDER.glob("*.ipynb")) if not args.numbers or path.name[:2] in args.numbers]
    if not args.paths:
        parser.error("no notebook has such a number")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # the kernel is "python"
    if args.write or args.check:
        os.environ["OMP_NUM_THREADS"] = "1"  # the count of threads changes rounding
    settings = [args.quick and QUICK, args.device and f"OPTIONS = {{'device': {args.device!r}}}", args.set]
    outdated = []
    for path in args.paths:
        saved = nbformat.read(path, 4)
        began = time.monotonic()
        fresh = executed(saved, "\n".join(filter(None, settings)), args.twice)
        print(f"{path.name} ran in {time.monotonic() - began:.0f} s", flush=True)
        if args.write:
            nbformat.write(fresh, path)
        if args.check and (found := differences(saved, fresh)):
            print(*found, sep="\n")
            outdated.append(path.name[:2])
    if outdated:
        sys.exit(f"Saved figures are out of date. Run: python benchmarks/notebooks.py --write {' '.join(outdated)}")


if __name__ == "__main__":
    main()

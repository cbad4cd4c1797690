"""Execute notebooks, each in an empty folder."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"
QUICK = 'CALLS, PROMPTS, OPTIONS = 2, 2, {"num_inference_steps": 16}'


def tidy(notebook: Any) -> None:
    """Keep what reads well without a kernel: a tuner's picture, but no progress bars, widget state or library logs."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr"
                and (WIDGET not in output.get("data", {}) or "image/png" in output.data)
            ]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", help="such as 02 03 04 (default: all)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="fewer calls and steps")
    mode.add_argument("--write", action="store_true", help="refresh the saved outputs")
    mode.add_argument("--device", help="such as cuda")
    parser.add_argument("--set", default="", metavar="CODE", help="Python to run after the settings cell")
    args = parser.parse_args()
    if args.set and args.write:
        parser.error("saved outputs must come from the notebook's own settings")
    paths = [path for path in sorted(FOLDER.glob("*.ipynb")) if not args.numbers or path.name[:2] in args.numbers]
    if not paths:
        parser.error("no notebook has such a number")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # the kernel is "python"
    extra = "\n".join(
        filter(None, [args.quick and QUICK, args.device and f"OPTIONS = {{'device': {args.device!r}}}", args.set])
    )
    for path in paths:
        notebook = nbformat.read(path, 4)
        began = time.monotonic()
        for cell in notebook.cells:
            if extra and "parameters" in cell.metadata.get("tags", ()):
                cell.source += f"\n{extra}"
        with tempfile.TemporaryDirectory() as folder:
            NotebookClient(notebook, timeout=3600, record_timing=False, coalesce_streams=True).execute(cwd=folder)
        if args.write:
            tidy(notebook)
            nbformat.write(notebook, path)
        print(f"{path.name} ran in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()

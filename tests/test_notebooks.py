"""The check of the notebooks' saved figures, and the launcher that opens them."""

import copy
import os
import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
runner = runpy.run_path(str(ROOT / "benchmarks/notebooks.py"))


def printing(text):
    output = nbformat.v4.new_output("stream", name="stdout", text=text)
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=[output])])


SAVED = "Plan(6 steps)\n  PSNR: 36.3 dB, at 2.17x\n  Speed-up: 9.8x (timed)\nA call takes 4 s.\n"


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        ("36.3", "36.4", False),
        ("2.17x", "3.5x", False),
        ("takes 4 s", "takes 2 min", False),
        ("36.3", "35.8", True),
        ("6 steps", "7 steps", True),
        ("PSNR", "SSIM", True),
    ],
)
def test_scores_are_compared_and_timings_are_not(old, new, is_noticed):
    assert bool(runner["differences"](printing(SAVED), printing(SAVED.replace(old, new)))) == is_noticed


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name[:2])
def test_a_saved_notebook_is_one_tidy_run(path):
    saved = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in saved.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    tidied = copy.deepcopy(saved)
    runner["tidy"](tidied)
    assert tidied == saved


@pytest.mark.parametrize(
    ("user", "given", "added"),
    [(0, [], ["--allow-root", "--ip=127.0.0.1"]), (0, ["--ip=::1", "--allow-root"], []), (1000, [], [])],
)
def test_root_may_open_the_notebooks_on_loopback(user, given, added, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: user, raising=False)
    assert runpy.run_path(str(ROOT / "run.py"))["lab_options"](given) == added

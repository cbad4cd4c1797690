"""Reading a comparison at equal quality and at equal cost, and the tables that the docs make of it."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from holdover import plots
from holdover.study.standings import at_cost, at_quality, best_points, work_ratio_interval

POINTS = [
    {"steps": 4, "speedup": 10, "psnr": [25, 35]},
    {"steps": 9, "speedup": 5, "psnr": [20, 22]},  # beaten by the first
    {"steps": 16, "speedup": 2.5, "psnr": [38, 42]},
]


@pytest.fixture(scope="module")
def tables():
    spec = importlib.util.spec_from_file_location("tables", Path(__file__).parents[1] / "benchmarks/tables.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_cost_is_interpolated_on_a_log_scale_along_the_frontier():
    assert at_quality(POINTS, 35) == pytest.approx({"steps": 8, "speedup": 5, "mean": 35, "p10": 32.2, "worst": 31.5})
    assert at_cost(POINTS, 8) == pytest.approx({"mean": 35, "p10": 32.2, "worst": 31.5})


def test_the_interval_of_a_ratio_narrows_with_more_calls_and_pairs_them():
    def points(steps, noise):
        return [{"steps": count, "psnr": list(mean + noise)} for count, mean in zip(steps, (30, 40), strict=True)]

    first, second = np.random.default_rng(0).normal(0, 3, (2, 400))
    assert work_ratio_interval(points((8, 16), first), points((4, 8), first), 35) == pytest.approx((2, 2))
    few, many = (work_ratio_interval(points((8, 16), first[:n]), points((4, 8), second[:n]), 35) for n in (25, 400))
    assert many[0] < 2 < many[1] and few[1] - few[0] > 2 * (many[1] - many[0])


def test_nothing_is_extrapolated():
    assert at_quality(POINTS, 41) is None
    assert at_quality([], 30) is None
    assert at_quality(POINTS, 20)["steps"] == pytest.approx(4)
    assert at_cost(POINTS, 50)["mean"] == 40


def test_work_and_time_each_have_their_own_frontier():
    lean = {"steps": 4, "speedup": 2, "psnr": [30]}
    fast = {"steps": 8, "speedup": 3, "psnr": [35]}
    assert best_points([fast, lean], "steps") == [lean, fast]
    assert best_points([fast, lean], "speedup") == [fast]
    with pytest.raises(ValueError, match="seconds"):
        best_points([fast, lean], "seconds")


def test_the_docs_show_the_saved_scores(tables):
    blocks = tables.generated_blocks(tables.saved_results())
    assert {page.name for page in blocks} == {"README.md", "benchmarks.md"}
    for page, block in blocks.items():
        committed = page.read_text(encoding="utf-8")
        assert committed == tables.with_block(page, block), "Run `python benchmarks/tables.py --write`."


def test_only_the_text_between_the_markers_is_replaced(tables, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"above\n{tables.BEGIN}\nold\n{tables.END}\nbelow\n")
    assert tables.with_block(page, "new") == f"above\n{tables.BEGIN}\n\nnew\n\n{tables.END}\nbelow\n"
    page.write_text(f"above\n{tables.BEGIN}\nold\nbelow\n")
    with pytest.raises(ValueError, match="needs the line"):
        tables.with_block(page, "new")


@pytest.mark.parametrize("name", ["Holdover", "TaylorSeer"])
def test_a_run_of_one_method_has_its_row_and_no_ratios(tables, name):
    printed = tables.comparison_tables({"model": {name: {"points": POINTS, "machine": "CPU"}}})
    assert "| 4.0 | 8.0 | 16.0 | 10.0x | 5.0x | 2.5x |" in printed
    assert "best peer" not in printed


def test_the_plot_of_the_lead_has_each_ratio_inside_its_interval(tables):
    results = tables.saved_results()
    bars, points = plots.lead(results).axes[0].collections[:2]
    ratios = [contest.ratio for contest in tables.contests(results, tables.OURS)]
    assert list(points.get_offsets()[:, 0]) == ratios
    assert all(bar[0, 0] < ratio < bar[1, 0] for bar, ratio in zip(bars.get_segments(), ratios, strict=True))

"""Reading a comparison at equal quality and at equal cost."""

import pytest

from holdover.study.standings import at_cost, at_quality

POINTS = [
    {"steps": 4, "speedup": 10, "psnr": [25, 35]},
    {"steps": 9, "speedup": 5, "psnr": [20, 22]},  # beaten by the first
    {"steps": 16, "speedup": 2.5, "psnr": [38, 42]},
]


def test_cost_is_interpolated_on_a_log_scale_along_the_frontier():
    assert at_quality(POINTS, 35) == pytest.approx({"steps": 8, "speedup": 5, "mean": 35, "p10": 32.2, "worst": 31.5})
    assert at_cost(POINTS, 8) == pytest.approx({"mean": 35, "p10": 32.2, "worst": 31.5})


def test_nothing_is_extrapolated():
    assert at_quality(POINTS, 41) is None and at_quality([], 30) is None
    assert at_quality(POINTS, 20)["steps"] == pytest.approx(4) and at_cost(POINTS, 50)["mean"] == 40

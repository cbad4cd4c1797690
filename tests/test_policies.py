"""Policies on their own, driven by hand."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import holdover
from holdover import FixedMask, VelocitySkip
from holdover.study.fit.path import LADDER, choose_steps
from holdover.study.fit.solve import solve
from holdover.study.recording import gram


def turning(cosines):
    """Unit vectors in which each makes the next cosine with the one before."""
    angles = itertools.accumulate(map(math.acos, cosines), initial=0.0)
    return (torch.tensor([[math.cos(angle), math.sin(angle)]]) for angle in angles)


def drive(policy, velocities, steps=16):
    run = policy.start(steps)
    return [run.velocity(lambda: next(velocities)) for _ in range(steps)], run.mask


@pytest.mark.parametrize(
    ("cosines", "mask"),
    [
        ([0.99] * 16, "RRSSSSRSSSSRSSSS"),
        ([0.94] * 16, "RRSSRSSRSSRSSRSS"),
        ([0.90, 0.94, 0.96, 0.80, 0.92, 0.99], "RRRSSRSSSSRRRSSS"),
    ],
)
def test_dreamzero_worked_examples(cosines, mask):
    assert drive(VelocitySkip(), turning(cosines))[1] == mask


def test_a_threshold_must_be_strictly_exceeded():
    assert drive(VelocitySkip(thresholds=(1.0,), countdowns=(3,)), itertools.repeat(torch.ones(1, 7)))[1] == "R" * 16


def test_last_steps_are_computed():
    assert drive(VelocitySkip(compute_last=3), turning([0.99] * 16))[1] == "RRSSSSRSSSSRSRRR"


def test_reuse_and_extrapolation():
    line = [torch.tensor([[10.0, step]]) for step in range(4)]
    assert torch.equal(drive(VelocitySkip(), iter(line), 4)[0][3], line[1])
    assert torch.equal(drive(VelocitySkip(extrapolate=True), iter(line), 4)[0][3], line[3])


def test_the_least_similar_sample_decides():
    def batch():
        return map(torch.cat, zip(turning([0.999] * 16), turning([0.92] * 16), strict=True))

    assert "S" not in drive(VelocitySkip(), batch())[1]
    assert drive(VelocitySkip(batch="mean"), batch())[1] == "RRSSSSRSSSSRSSSS"


def test_two_streams_compare_the_first_and_reuse_both():
    streams = ((video, torch.tensor([[(-1.0) ** i]])) for i, video in enumerate(turning([0.99] * 16)))
    used, mask = drive(VelocitySkip(), streams)
    assert mask == "RRSSSSRSSSSRSSSS" and used[4][1] == -1


@pytest.mark.parametrize("seed", range(20))
def test_skips_never_outlast_a_countdown(seed):
    rng = random.Random(seed)
    tiers = rng.randint(1, 4)
    thresholds = sorted((rng.uniform(0.5, 1) for _ in range(tiers)), reverse=True)
    policy = VelocitySkip(thresholds=thresholds, countdowns=[rng.randint(1, 6) for _ in range(tiers)])
    mask = drive(policy, turning(rng.uniform(0.4, 1) for _ in range(40)), 40)[1]
    assert mask.startswith("RR")
    assert {len(gap) for gap in mask.split("R")[:-1]} <= {0, *policy.countdowns}


@pytest.mark.parametrize("answer", [None, (False,), "no", 0.3, torch.ones(2, dtype=torch.bool)])
def test_a_policy_must_answer_yes_or_no(answer):
    class Vague(holdover.StepPolicy):
        def computes(self, run):
            return answer

    with pytest.raises(TypeError, match=r"Vague\.computes must return True or False"):
        drive(Vague(), turning([0.5] * 16))


@pytest.mark.parametrize("kind", [int, np.bool_, torch.tensor])
def test_other_kinds_of_yes_and_no(kind):
    class Odd(holdover.StepPolicy):
        def computes(self, run):
            return kind(run.step % 2 == 0)

    assert drive(Odd(), turning([0.5] * 16), 4)[1] == "RSRS"


@pytest.mark.parametrize("prediction", [0.0, torch.zeros(1), (torch.zeros(1, 2),)])
def test_a_prediction_must_be_a_velocity(prediction):
    class Guess(FixedMask):
        def predict(self, run):
            return prediction

    with pytest.raises(TypeError, match=r"Guess\.predict must return None or a velocity with shapes \[\(1, 2\)\]"):
        drive(Guess(mask="RS"), turning([0.5]), 2)


def test_a_mask_is_followed_and_bound_to_its_length():
    assert drive(FixedMask(mask="RRRSSSRSSSRSSRRR"), turning([0.5] * 16))[1] == "RRRSSSRSSSRSSRRR"
    with pytest.raises(holdover.Mismatch, match="4 steps and this run has 5"):
        FixedMask.even(2, 4).start(5)


@pytest.mark.parametrize("seed", range(5))
def test_the_path_is_the_shortest(seed):
    torch.manual_seed(seed)
    steps, forced = 9, [seed + 2] if seed % 2 else []
    velocities = torch.randn(steps, 40, dtype=torch.float64).cumsum(0)
    latents = torch.cat([torch.randn(1, 40), velocities]).cumsum(0)

    def error(before, here, after):
        known = sorted({0, before, here})
        terms = torch.cat([latents[known], velocities[known]]).T
        missed = terms @ torch.linalg.pinv(terms, rtol=1e-9) @ latents[after] - latents[after]
        return missed.norm() / latents[-1].norm()

    def cost(path):
        growth = [(LADDER[seed].growth * error(step, step, steps)).exp() for step in range(steps)] + [1]
        edges = zip([0, *path], path, [*path[1:], steps], strict=False)
        return float(sum((error(*edge) * growth[edge[2]]) ** LADDER[seed].power for edge in edges))

    paths = [(0, *rest) for rest in itertools.combinations(range(1, steps), 3) if set(forced) <= set(rest)]
    chosen = choose_steps(gram([*latents, *velocities]), 4, forced, rung=seed)
    assert chosen in paths and cost(chosen) == pytest.approx(min(map(cost, paths)), rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_one_stray_sample_does_not_decide_a_mix(seed):
    torch.manual_seed(seed)
    terms = torch.randn(6, 2, 200)
    errors = 0.5 * terms[:, 1] + 0.01 * torch.randn(6, 200)
    errors[0] = -20 * terms[0, 1] + torch.randn(200)
    products = torch.stack([gram([*each, error]) for each, error in zip(terms, errors, strict=True)])
    mix = solve(["latent0", "velocity0"], products, "latent0")
    assert mix == pytest.approx({"latent0": 1, "velocity0": 0.5}, abs=0.01)


def test_long_schedules_are_searched_on_a_grid():
    chosen = choose_steps(gram(list(torch.randn(2001, 16).cumsum(0))), 10)
    assert len(set(chosen)) == 10 and chosen[0] == 0

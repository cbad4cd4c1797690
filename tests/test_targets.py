"""What `tune` reports must hold on new requests."""

import numpy as np
import pytest

import holdover
from conftest import count_calls, study_of
from holdover import cli
from holdover.study.confirm import Confirmation, Finding, rounds
from holdover.study.evidence import Evidence
from holdover.study.search import plan_walk
from holdover.study.targets import Floor, Mean

PROMPTS = 8


def draw(chance, seeds, prompts=PROMPTS):
    """How much better than usual each sample scores, and its prompt. One in fifty lands on another picture."""
    luck = chance.normal(0, 1.5, prompts) + chance.normal(0, 3.5, (seeds, prompts))
    luck -= 15 * (chance.random(luck.shape) < 0.02)
    return luck.ravel(), np.tile(np.arange(prompts), seeds)


def usual(steps):
    return 8 + 11 * np.log2(steps)


@pytest.mark.parametrize("target", [Mean(33), Mean(36.3), Mean(41), Floor(30, 0.9), Floor(35, 0.9), Floor(32, 0.75)])
def test_a_search_does_not_flatter_its_winner(target):
    everyone = draw(np.random.default_rng(0), 1, 100_000)[0]
    needed = next(steps for steps in range(1, 50) if target.is_likely(Evidence(everyone + usual(steps), [])))
    chosen = []
    for seed in range(60):
        luck, prompts = draw(np.random.default_rng([1, seed]), 9)

        def score(counts, seeds, luck=luck, prompts=prompts):
            shown = slice(PROMPTS + seeds)
            return Finding(counts[0], Evidence(luck[shown] + usual(counts[0]), prompts[shown].tolist()), seeds)

        search = Confirmation(target, score, PROMPTS, target.most_seeds)
        search.run(plan_walk(50, chunked=False))
        found = search.findings[search.best()]
        if target.is_sure(found.evidence):
            chosen.append(found.cost)
    assert len(chosen) >= 50
    assert np.mean(np.array(chosen) >= needed) >= 0.8 and np.mean(chosen) <= 1.25 * needed


@pytest.mark.parametrize(("seeds", "prompts"), [(1, 8), (9, 8), (20, 3), (1, 40)])
def test_intervals_cover_the_truth_as_often_as_they_say(seeds, prompts):
    everyone = draw(np.random.default_rng(0), 1, 100_000)[0]
    covered = []
    for seed in range(200):
        luck, names = draw(np.random.default_rng([2, seed]), seeds, prompts)
        evidence = Evidence(luck, names.tolist())
        mean, share = evidence.mean_interval(), evidence.share_interval(-4)
        covered.append([mean.low <= everyone.mean() <= mean.high, share.low <= np.mean(everyone >= -4) <= share.high])
    assert np.mean(covered, 0).min() >= 0.85


@pytest.mark.parametrize(("calls", "most"), [(1, 0), (1, 1), (1, 64), (8, 64), (8, 5), (100, 64)])
def test_rounds_grow_up_to_the_limit(calls, most):
    totals = rounds(calls, most)
    assert totals == sorted(set(totals)) and (totals[0], totals[-1]) == (0, most) and len(totals) <= 6


def test_a_floor_adds_seeds_says_their_cost_and_resumes(ddim, tmp_path, capsys):
    pipe, call = ddim
    calls = [{**call, "seed": seed} for seed in range(4)]
    study = holdover.Study(pipe, calls, folder=tmp_path)
    floor = study.evaluate(study.fit(4)).worst() - 4
    trial = study.tune(floor=floor, share=0.8)
    assert trial.reached and trial.timed and trial.added_calls and len(trial.samples) == 3 + len(trial.added_calls)
    assert trial.share_interval(floor, 0.6).low >= 0.8 and "seeds takes about" in capsys.readouterr().out
    low, high = trial.interval()
    assert low < trial.psnr < high and f"({low:.1f} to {high:.1f})" in repr(trial) and "Floor" in repr(trial)
    measured = trial.config.tuned.measured
    assert measured["share_low"] <= measured["share"] == pytest.approx(trial.share(floor), abs=1e-4)

    ran = count_calls(pipe.unet)
    reopened = holdover.Study(pipe, calls, folder=tmp_path)
    assert reopened.tune(floor=floor, share=0.8).config == trial.config and len(ran) == 1
    assert max(len(each.samples) for each in reopened.trials) == len(trial.samples)


def test_an_added_seed_scores_what_attach_gives(ddim):
    study = study_of(*ddim, max_seeds=3)
    trial = study.tune(psnr=study.tune(steps=4).psnr - 6)
    sample = trial.samples[-1]
    assert sample.result.reference.call in trial.added_calls
    with holdover.attach(ddim[0], trial.config):
        output = holdover.run(ddim[0], sample.result.reference.call)[0]
    assert np.array_equal(np.rint(output * 255), sample.output)


def test_a_lost_reference_of_an_added_seed_is_run_again(ddim, tmp_path):
    first = study_of(*ddim, folder=tmp_path, max_seeds=3).tune(psnr=15)
    for path in tmp_path.glob(f"reference-*{first.added_calls[0].key}*"):
        path.write_bytes(b"cut")
    assert study_of(*ddim, folder=tmp_path, max_seeds=3).tune(psnr=15).scores() == first.scores()


@pytest.mark.parametrize(("max_seeds", "remedy"), [(0, "raise max_seeds from 0"), (4, "raise max_seeds from 4")])
def test_it_says_when_it_cannot_be_sure(ddim, max_seeds, remedy):
    with pytest.warns(UserWarning, match=f"cannot be sure of 10 dB in 90% of requests.*{remedy}"):
        trial = study_of(*ddim).tune(floor=10, max_seeds=max_seeds)
    assert trial.reached is False and trial.share(10) == 1 and len(trial.added_calls) == max_seeds


def test_the_command_line_takes_a_floor(ddim, tmp_path, monkeypatch, capsys):
    ddim[0].save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    command = ["tune", "model", "--set", "num_inference_steps=6", "--floor", "10", "--share", "0.95"]
    assert cli.main([*command, "--max-seeds", "0"]) == cli.UNREACHED and "cannot be sure" in capsys.readouterr().out
    assert cli.main(command) == 0 and "% reach 10 dB" in capsys.readouterr().out
    assert holdover.Config.load("tuned.json").tuned.measured["floor"] == 10
    assert cli.main([*command, "--out", "my_plan.py"]) == 1 and "holdover export" in capsys.readouterr().err


def test_a_floor_for_thresholds(wan):
    trial = study_of(*wan, 4).tune(floor=20, share=0.6, policy=holdover.VelocitySkip, max_seeds=8)
    assert trial.reached and trial.steps < 8 and trial.share(20) >= 0.6


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"floor": 30, "share": 90}, "such as 0.9"),
        ({"floor": 30, "share": 1}, "below 1"),
        ({"psnr": 30, "share": 0.9}, "give a floor"),
        ({"psnr": 30, "floor": 25}, "psnr and floor"),
        ({"floor": "30"}, "floor must be"),
        ({"floor": 30, "max_seeds": -1}, "max_seeds"),
    ],
)
def test_a_bad_target_fails_before_anything_runs(ddim, target, cause):
    ran = count_calls(ddim[0].unet)
    with pytest.raises(ValueError, match=cause):
        study_of(*ddim).tune(**target)
    assert not ran

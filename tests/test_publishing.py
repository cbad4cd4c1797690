"""Maps, metrics, tables and figures."""

import csv
import io
import itertools
import random

import numpy as np
import pytest
import torch
from matplotlib import font_manager
from pydantic import Field, model_validator
from scipy import stats

import holdover
import zoo
from conftest import EAGER, count_calls, render, study_of
from holdover import FixedMask, plots
from holdover.plots import fonts
from holdover.study import changes
from holdover.study.fields import first_true, ladders_of

PROMPTS = ["a red cat", "the blue dog", "a green cat sits", "the dog runs", "a cat", "a dog"]


def with_prompts(pipe, call, prompts=PROMPTS, **options):
    calls = [{**call, "prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    return holdover.Study(pipe, calls, fit=1, progress=False, **options)


@pytest.fixture(scope="module")
def study():
    study = with_prompts(*zoo.build("sd"))
    for tried in (EAGER, FixedMask(mask="RRRSRRSR"), holdover.DeepCache(interval=2)):
        study.evaluate(tried)
    return study


def test_the_map_is_the_change_of_each_block():
    pipe, call = zoo.build("helios")
    found = study_of(pipe, call).change_map()
    seen = []
    pipe.transformer.blocks[1].register_forward_hook(lambda _, args, output: seen.append((output, output - args[0])))
    render(pipe, call)
    conditional = seen[::2]
    assert found.blocks == ["blocks.0", "blocks.1"] and found.starts == [0, 8]
    for part, values in enumerate([found.output, found.residual]):
        expected = [holdover.relative_change(conditional[at][part], conditional[at - 1][part]) for at in range(16)]
        expected[0] = expected[8] = np.nan
        assert values[1].tolist() == pytest.approx(expected, rel=1e-4, nan_ok=True)
    assert plots.change_map(found, of="residual")._repr_png_()


def test_the_map_keeps_a_bounded_sample(sd, monkeypatch):
    study = study_of(*sd)
    whole = study.change_map()
    monkeypatch.setattr(changes, "SAMPLED", 256)
    changes._places.cache_clear()
    assert changes._sample(torch.zeros(1, 1).expand(2**20, 2**14)).shape == (256,)
    assert study.change_map().output[:, 1:] == pytest.approx(whole.output[:, 1:], rel=0.3)
    changes._places.cache_clear()


def test_skip_costs_are_those_of_masks_on_a_fit_call(study):
    costs = study.skip_costs(every=3)
    masks = [FixedMask(mask=mask) for mask in ("RSRRRRRR", "RRRRSRRR", "RRRRRRRS")]
    assert costs.steps == [1, 4, 7] and costs.psnr == [study.screen(mask).psnr for mask in masks]
    assert len(study.trials) == 3 and plots.skip_costs(costs)._repr_png_()


def test_metrics_of_the_prompt_and_of_the_whole_set(sd):
    def of_set(references, outputs, prompts):
        assert prompts == ["a cat", "a cat", "the dog", "the dog"] and len(outputs[1:]) == 3
        return np.abs(np.stack(references).mean(0) - np.stack(outputs).mean(0)).mean()

    metrics = {
        "plain": lambda reference, output, scale=2: scale,
        "words": lambda reference, output, prompt: len(prompt),
        "set": holdover.Metric(of_set, higher_is_better=False, whole_set=True),
    }
    pipe, call = sd
    study = with_prompts(
        pipe, {**call, "num_images_per_prompt": 2}, [["a", "a"], ["a cat", "the dog"]], metrics=metrics
    )
    trial = study.evaluate(EAGER)
    assert trial.scores("plain") == [2] * 4 and trial.scores("words") == [5, 5, 7, 7]
    means = [np.mean([getattr(sample, side) for sample in trial.samples], 0) for side in ("reference", "output")]
    assert trial.mean("set") == pytest.approx(np.abs(means[0] - means[1]).mean() / 255, rel=1e-3)
    assert "for the whole set" in repr(trial) and "set" in trial.config.tuned.measured and "set" not in study.rows()[0]
    assert study.table().rows[0]["set_low"] is None and plots.frontier([trial], "set")._repr_png_()
    with pytest.raises(ValueError, match="no single sample"):
        trial.scores("set")


def test_the_table_has_settings_intervals_and_paired_differences(study, tmp_path):
    first, second, third = study.trials
    study.table().save(tmp_path / "table.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text(encoding="utf-8"))))
    assert [row["interval"] for row in rows] == ["", "", "2"] and rows[1]["mask"] == "RRRSRRSR"
    assert [float(row["work"]) for row in rows] == [4, 6, third.work] and rows[0]["psnr_difference"] == ""
    assert [float(rows[1][f"psnr_{end}"]) for end in ("low", "high")] == list(second.interval())
    paired = stats.ttest_rel(second.scores(), first.scores()).confidence_interval(0.9)
    assert [float(rows[1][f"psnr_difference_{end}"]) for end in ("low", "high")] == pytest.approx(list(paired))
    narrow = study.table([second, third], metrics=["psnr"], settings=["interval"], against=first)
    header, _, _, last = narrow.to_markdown().splitlines()[:4]
    assert header == "| Method | interval | Samples | Work | Speed-up | PSNR (dB) | Δ PSNR (dB) |"
    assert last.startswith(f"| DeepCache | 2 | 5 | {third.work:.1f} |") and f"{third.psnr:.1f} ± " in last
    assert {line.count("&") for line in narrow.to_latex().splitlines() if line.endswith(r"\\")} == {6}
    with pytest.raises(ValueError, match=r"End its name in \.csv"):
        narrow.save(tmp_path / "table.xlsx")


def test_text_stays_text_in_every_format(sd):
    study = study_of(*sd)
    name = "=1+1 | <b>50%</b>\n$x_1$ \\input{a}"
    study.add_outputs(name, [render(*sd, seed=5)], 1.0)
    table = study.table()
    assert list(csv.reader(io.StringIO(table.to_csv())))[1][0] == f"'{name}"
    assert r"=1+1 \| \<b\>50%\</b\> \$x\_1\$ \\input{a}" in table.to_markdown()
    assert r"50\%\textless{}/b\textgreater{} \$x\_1\$ \textbackslash{}input\{a\}" in table.to_latex()
    assert "<b>" not in table._repr_html_() and plots.grid(study.trials)._repr_png_()


def test_labels_tell_any_two_trials_apart(wan, tmp_path):
    pipe, call = wan
    study = study_of(pipe, call, folder=tmp_path)
    for changes_ in ({}, {"encoders": False}, {"encoders": {"budget": "1 MiB"}}, {"on_mismatch": "error"}):
        study.evaluate(holdover.Config(steps=EAGER, **changes_), timed=False)
    for draft in (True, False):
        study.evaluate(study.fit(3, draft=draft), timed=False)
    labels = [trial.label.removeprefix(str(EAGER)) for trial in study.trials]
    assert labels[:4] == ["", ", encoders off", ", encoders budget 1 MiB", " #2"] and len(set(labels)) == 6
    assert study.evaluate(holdover.Config(steps=EAGER, encoders=False)).label.endswith("encoders off")
    restored = study_of(pipe, call, folder=tmp_path).prepare().trials
    assert {each.label: each.candidate for each in restored} == {each.label: each.candidate for each in study.trials}


def test_twelve_methods_each_have_their_own_look(sd):
    study = study_of(*sd)
    for number in range(12):
        study.add_outputs(f"Method {number}", [render(*sd, seed=9 + number)], 1.0 + number, work=1 + number)
    figure = plots.frontier(study.trials, cost="work")
    figure._repr_png_()
    axes = figure.axes[0]
    assert len({(line.get_color(), line.get_marker()) for line in axes.get_legend().get_lines()}) == 12
    assert axes.get_legend().get_window_extent().x0 >= axes.get_window_extent().x1


def test_identical_pictures_do_not_squeeze_the_frontier(sd):
    study = study_of(*sd)
    trials = [study.evaluate(each, timed=False) for each in (holdover.Config(), EAGER)]
    axes = plots.frontier(trials).axes[0]
    assert axes.get_ylim()[1] < trials[1].psnr + 5
    assert "Identical to uncached" in [text.get_text() for text in axes.get_legend().get_texts()]


def test_the_grid_is_methods_by_prompts(study):
    figure = plots.grid(study.trials, columns=4)
    cells = np.array(figure.axes).reshape(4, 4)
    assert [axes.get_title() for axes in cells[0]] == PROMPTS[1:5]
    assert np.array_equal(cells[3, 2].images[0].get_array(), study.trials[2].samples[2].output[0])


def test_no_script_is_drawn_as_boxes(sd):
    """Matplotlib warns of each missing letter, and a warning fails a test."""
    prompts = ["a", "雪の中の赤い猫" * 30, "кот قطة 고양이 बिल्ली 🐈"]
    trial = with_prompts(*sd, prompts).evaluate(EAGER, timed=False)
    for figure in (plots.grid([trial]), *map(plots.comparison, trial.samples)):
        assert figure._repr_png_()
    assert plots.grid([trial]).axes[1].get_title().startswith("кот قطة")


def test_an_installed_font_is_used_for_what_the_usual_one_lacks():
    usual = fonts._letters(font_manager.findfont("DejaVu Sans"))
    letter = chr(min(code for code in fonts._letters(font_manager.findfont("STIXGeneral")) - usual if code > 0x2100))
    figure = plots.drawing.new_plot()
    text = fonts.legible(figure.suptitle(f"{letter} and \U0010fffd"))
    assert text.get_text() == f"{letter} and [no font]" and figure._repr_png_()


class Gaps(holdover.StepPolicy):
    gap: int = Field(ge=1, le=8)
    early: float = Field(0.1, gt=0, lt=1)
    spare: list[str] = ["kept"]

    @model_validator(mode="after")
    def _not_five(self):
        assert self.gap != 5
        return self

    def computes(self, run):
        return run.step < self.early * run.steps or run.step % self.gap == 0


del holdover.StepPolicy.kinds["Gaps"]


def test_any_bounded_policy_is_searched(small_sd):
    class Every(holdover.StepPolicy):
        gap: int = Field(2, ge=1, le=12)

        def computes(self, run):
            return run.step % self.gap == 0

    assert small_sd.tune(steps=6, policy=Every).policy == Every(gap=4)
    trial = small_sd.tune(psnr=30, policy=holdover.TaylorSeer(order=2, warmup=1, forecast="output"), max_seeds=0)
    cheaper = small_sd.evaluate(trial.policy.replace(interval=trial.policy.interval + 2), timed=False)
    assert trial.reached and trial.policy.order == 2 and trial.psnr >= 30 and trial.work < 10
    assert cheaper.interval(confidence=0.6).low < 30


@pytest.mark.filterwarnings("ignore:Holdover")
def test_a_search_adds_seeds_for_your_own_code_and_passes_over_invalid_settings(sd):
    class Some(Gaps):
        gap: int = Field(ge=1, le=7)

    study = study_of(*sd, 3)
    trial = study.tune(floor=30, share=0.5, policy=Some, max_seeds=4)
    assert trial.added_calls and trial.timed and trial.work < 8 and trial.config.steps.spare == ["kept"]
    assert not any(each.outdated for each in study.trials)
    assert study.tune(steps=3, policy=Some).work <= 3


def test_a_budget_is_used_up_though_quality_is_bumpy_far_below_it(small_sd):
    class Sparse(holdover.StepPolicy):
        reach: float = Field(0.1, ge=0.01, le=3)

        def computes(self, run):
            return (run.step - run.computed[-1]) / run.steps > self.reach

    assert small_sd.tune(steps=12, policy=Sparse).steps == 12


@pytest.mark.parametrize("count", [1, 2, 7, 49])
def test_the_turn_of_a_test_is_found_from_any_start(count):
    for start, turn in itertools.product(range(count), range(count + 1)):
        assert first_true(turn.__le__, start, count) == turn


def test_a_policy_that_cannot_be_searched_is_refused_before_any_run(sd):
    ran = count_calls(sd[0].unet)
    for policy in (FixedMask(mask="RS"), Gaps(gap=1, early=0.5)):
        with pytest.raises(ValueError, match="no field to search"):
            study_of(*sd).tune(psnr=30, policy=policy)
    assert not ran


@pytest.mark.parametrize("seed", range(20))
def test_ladders_stay_within_bounds_and_are_fine_near_the_default(seed):
    rng = random.Random(seed)
    low = rng.choice([0, -3, 0.999, 1e-6])
    span = 10 ** rng.uniform(-3, 3)
    default = low + span * rng.choice([0.001, 0.05, 0.5, 0.98])

    class Some(holdover.StepPolicy):
        value: float = Field(default, gt=low, le=low + span)

    values = ladders_of(Some)["value"]
    assert all(Some(value=value) for value in values)
    assert min(sum(value < default for value in values), sum(value > default for value in values)) >= 15

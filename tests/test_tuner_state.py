"""Every part of the tuner shows one state, and what is out of date is marked."""

import functools
import random
import sys
import threading
from types import SimpleNamespace

import ipywidgets
import numpy as np
import pytest
import torch
from pydantic import Field

import holdover
from conftest import EAGER, render, study_of
from holdover import Config, FixedMask, Tuner, plots
from holdover.pipeline.parts import pictures_in
from holdover.study.targets import Mean
from holdover.study.verdicts import best_for
from holdover.ui.screen import STALE
from holdover.ui.snippets import Snippets
from stages import hold_at, until

pytestmark = pytest.mark.usefixtures("plain_baseline")
OWN = """
import holdover
from pydantic import Field

LIMIT = {limit}
calls = 0

class Own(holdover.StepPolicy):
    stride: int = Field(2, ge=1, le=4)
    {field}

    def computes(self, run):
        global calls
        calls += 1
        return {rule}
"""


def define(namespace, rule="run.step % self.stride == 0", field="", limit=0):
    """As running a notebook's cell does."""
    exec(OWN.format(rule=rule, field=field, limit=limit), namespace)
    return namespace["Own"]


@pytest.fixture
def cell():
    return {"__name__": "notebook"}


@pytest.fixture
def held(wan):
    """Words of the status at which the work waits."""
    words = []
    hold_at(wan[0], lambda: "".join(words))
    return words


@pytest.fixture
def opened(wan):
    tuners = []

    def open_tuner(start=None, wait=True, study=None):
        tuners.append(Tuner(study or study_of(*wan, 4, fit=1, max_seeds=0), start))
        return tuners[-1].wait(120) if wait else tuners[-1]

    yield open_tuner
    for tuner in tuners:
        tuner.close()


def is_dimmed(widget):
    return STALE in widget._dom_classes


def reach(tuner, words):
    until(lambda: words in tuner.worker.status.value)


def check_agreement(tuner):
    """The controls give the very trial that the figures, the list and the export are of."""
    trial = tuner.wait(120).trial
    recipe = tuner.picker.chosen.recipe()
    if tuner.policy.value == "FittedPlan":
        assert (recipe.first, recipe.later) == trial.policy.counts
    elif tuner.policy.value == "Fewer steps":
        assert recipe.steps == trial.work
    elif trial.policy is None:
        assert tuner.policy.value == "Exact caches only"
    else:
        assert recipe == trial.policy
    assert trial.label in tuner.results.trials.value and f"{trial.psnr:.1f} dB mean" in tuner.results.summary.value
    assert trial.kind == "Fewer steps" or tuner.config.steps == trial.policy
    assert not any(map(is_dimmed, [tuner.results.summary, tuner.gallery.viewer.pictures, tuner.results.trace]))


@pytest.mark.parametrize("seed", [1, 2])
def test_the_parts_agree_after_any_moves_and_cancellations(opened, seed):
    tuner = opened(EAGER)
    rng = random.Random(seed)

    def slide():
        slider = getattr(tuner.picker.chosen, "steps", None)
        if slider is not None:
            slider.value = rng.randint(1, 7)

    moves = [
        slide,
        slide,
        lambda: setattr(tuner.policy, "value", rng.choice(["FittedPlan", "FixedMask", "Fewer steps", "VelocitySkip"])),
        lambda: setattr(tuner.results.trials, "index", rng.randrange(len(tuner.results.trials.options))),
        lambda: tuner.load(Config()),
        tuner.gallery.worst.click,
        tuner.worker.cancel,
    ]
    for _ in range(4):
        for move in rng.choices(moves, k=4):
            with tuner.actions.screen.lock:  # a person sees one state at a time
                move()
            threading.Event().wait(rng.choice([0, 0.02, 0.2]))
        check_agreement(tuner)


def test_while_a_plan_is_fitted_only_its_draft_is_current_and_cancel_undoes_the_move(opened, held):
    tuner = opened()
    before = tuner.trial
    held.append("Fitting")
    tuner.gallery.sample.index = 2
    tuner.controls["FittedPlan"].steps.value = 5
    until(lambda: "Draft" in tuner.gallery.viewer.pictures.value)
    assert is_dimmed(tuner.results.summary) and is_dimmed(tuner.gallery.thumbnails)
    with pytest.raises(ValueError, match="No finished trial"):
        tuner.config  # noqa: B018

    tuner.gallery.worst.click()
    worst = min(before.samples, key=lambda sample: sample.psnr)
    pictures = tuner.gallery.viewer.pictures
    assert is_dimmed(pictures) or worst.label in pictures.value
    until(lambda: worst.label in pictures.value and "Draft" in pictures.value and not is_dimmed(pictures))

    tuner.worker.cancel()
    check_agreement(tuner)
    assert tuner.trial is before and "Draft" not in pictures.value


def test_work_that_was_cancelled_before_any_result_can_go_on(opened, held):
    held.append("references")
    tuner = opened(EAGER, wait=False)
    reach(tuner, "references")
    tuner.worker.cancel()
    assert tuner.wait(120).trial is None and tuner.banner.button.description == "Continue"
    held.clear()
    tuner.banner.button.click()
    check_agreement(tuner)
    assert tuner.config.steps == EAGER and tuner.banner.view.layout.display == "none"


def test_an_edited_policy_is_marked_and_never_exported_under_its_old_scores(opened, wan, cell):
    tuner = opened(define(cell)(stride=4))
    old = tuner.trial
    define(cell, rule="run.step < self.stride")
    with pytest.raises(ValueError, match="older code"):
        tuner.config  # noqa: B018
    assert is_dimmed(tuner.results.summary) and "older code" in tuner.banner.text.value
    assert old.outdated and tuner.controls["Own"].fields["stride"].value == 4

    tuner.controls["Own"].fields["stride"].value = 3
    check_agreement(tuner)
    assert tuner.trial.masks[0] == "RRRSSSSS"
    with holdover.attach(wan[0], Config.from_json(tuner.config.to_json())):
        again = render(wan[0], tuner.trial.samples[0].result.reference.call)
    assert np.array_equal(np.rint(again[0] * 255), tuner.trial.samples[0].output)


def test_an_earlier_trial_of_a_class_that_gained_a_field_is_shown_as_older_code(opened, cell):
    tuner = opened(define(cell)(stride=4))
    define(cell, field="extra: bool = False")
    tuner.controls["Own"].fields["stride"].value = 3
    tuner.wait(120).results.trials.index = 0
    assert tuner.wait(120).trial.outdated and "older code" in tuner.results.trials.value
    assert tuner.controls["Own"].recipe() == cell["Own"](stride=4)
    tuner.banner.button.click()
    check_agreement(tuner)
    assert not tuner.trial.outdated and tuner.trial.steps == 2


def test_a_trial_follows_what_its_policy_reads_and_not_what_it_counts(wan, cell):
    study = study_of(*wan)
    trial = study.evaluate(define(cell, "run.step > LIMIT", limit=3)(), timed=False)
    study.evaluate(cell["Own"](stride=3), timed=False)
    define(cell, "run.step > LIMIT", limit=3)
    assert not trial.outdated and trial.config.tuned.measured["steps"] == 5
    cell["LIMIT"] = 5
    assert trial.outdated and [each.label[-12:] for each in study.trials] == ["(older code)"] * 2
    with pytest.raises(ValueError, match="older code"):
        trial.config  # noqa: B018


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [
        ("run.step in VALUE", [2, 4], [2]),
        ("run.step > VALUE['limit']", {"limit": 2}, {"limit": 5}),
        ("run.step > VALUE[0]", np.array([2]), np.array([5])),
        ("run.step > VALUE", np.int64(2), np.int64(5)),
        ("run.step > VALUE.limit", SimpleNamespace(limit=2), SimpleNamespace(limit=5)),
        ("VALUE(run.step)", functools.cache(lambda step: step > 2), functools.cache(lambda step: step > 5)),
    ],
)
def test_any_plain_value_that_a_policy_reads_is_followed_but_not_its_log(small_sd, cell, rule, before, after):
    cell |= {"VALUE": before, "LOG": []}
    kind = define(cell, f"LOG.append(run.step) or {rule}")
    first = small_sd.screen(kind())
    small_sd.screen(kind(stride=3))
    assert not first.outdated
    cell["VALUE"] = after
    assert first.outdated


def test_an_edit_in_the_middle_of_scoring_outdates_the_result(opened, held, cell):
    held.append("Timing")
    tuner = opened(define(cell, "run.step < LIMIT", limit=7)(), wait=False)
    reach(tuner, "Timing")
    cell["LIMIT"] = 2
    held.clear()
    assert tuner.wait(120).trial.outdated and "older code" in tuner.banner.text.value


def test_a_recording_follows_an_edit_that_leaves_the_settings_alone(opened, cell):
    config = Config(steps=define(cell, "run.step < LIMIT", limit=7)(), cross_attention={"always": True})
    tuner = opened(config)
    tuner.tabs.selected_index = 1
    first = tuner.wait(120).actions.screen.state.recording.workloads["cross_attention"]
    cell["LIMIT"] = 2
    tuner.actions.look_around()
    tuner.banner.button.click()
    assert tuner.wait(120).actions.screen.state.recording.workloads["cross_attention"].lookups * 7 == first.lookups * 2


def test_timing_under_other_budgets_keeps_what_a_search_found(wan):
    study = study_of(*wan, 3, max_seeds=4)
    found = study.tune(floor=20, share=0.6, config=Config())
    again = study.with_caches(found, Config(encoders={"budget": 77}))
    assert found.added_calls and again.scores() == found.scores()
    assert again.config.encoders.budget == 77 and again.config.tuned.measured["floor"] == 20


def test_a_click_is_drawn_without_starting_the_run_again(opened, held):
    tuner = opened(EAGER)
    statuses = []
    held.append("Scoring")
    tuner.search.sweep.click()
    reach(tuner, "Scoring")
    tuner.worker.status.observe(lambda change: statuses.append(change.new), "value")
    before = tuner.gallery.viewer.pictures.value
    tuner.gallery.sample.index = 1
    until(lambda: tuner.gallery.viewer.pictures.value != before)
    assert not statuses


def test_a_changed_pipeline_is_marked_until_the_setting_has_run_again(opened, wan):
    tuner = opened()
    before = tuner.trial
    render(*wan)
    tuner.actions.look_around()
    assert not is_dimmed(tuner.results.summary)
    with torch.no_grad():
        wan[0].transformer.proj_out.weight.mul_(2)
    tuner.actions.look_around()
    assert is_dimmed(tuner.results.summary) and "pipeline looks different" in tuner.banner.text.value
    tuner.export.save.click()
    assert "before you export" in tuner.worker.messages.value
    with pytest.warns(UserWarning, match="looks different"):
        assert tuner.config.steps == before.policy
    tuner.banner.button.click()
    check_agreement(tuner)
    assert tuner.trial.policy.counts == before.policy.counts and tuner.trial.policy != before.policy


def test_budgets_of_other_steps_are_marked_and_can_be_recorded_again(opened, held):
    tuner = opened(Config(steps=FixedMask(mask="RSSSRSSS"), cross_attention={"always": True}))
    row = tuner.budgets["cross_attention"]
    tuner.tabs.selected_index = 1
    first = tuner.wait(120).budgets["cross_attention"].text.value
    tuner.tabs.selected_index = 0
    tuner.controls["FixedMask"].steps.value = 6
    tuner.wait(120)
    held.append("Recording")
    tuner.tabs.selected_index = 1
    reach(tuner, "Recording")
    tuner.worker.cancel()
    row.slider.value = 110
    tuner.wait(120)
    assert tuner.recording.button.description == "Record" and "other steps" in tuner.recording.text.value
    assert is_dimmed(row.view.children[1].children[1]) and row.smallest.disabled

    held.clear()
    tuner.recording.button.click()
    truth = tuner.study.workloads(tuner.wait(120).config)["cross_attention"].unlimited
    assert f"{truth.hit_rate:.1%}" in row.text.value and f"{truth.hit_rate:.1%}" not in first


def test_a_budget_is_typed_and_the_time_is_then_out_of_date(opened):
    tuner = opened(EAGER)
    row = tuner.budgets["encoders"]
    row.size.value = "1.5 GB"
    row.size.value = "62 ℃"
    assert "is not a size" in tuner.worker.messages.value and row.size.value == "1.4 GiB"
    row.size.value = "1.5 GB"
    assert not tuner.worker.messages.value
    assert tuner.wait(120).config.encoders.budget == 1_500_000_000 and "speedup" not in tuner.config.tuned.measured
    tuner.banner.button.click()
    assert tuner.wait(120).trial.config == tuner.config and "speedup" in tuner.config.tuned.measured
    tuner.budgets["prefix"].is_on.value = True
    with pytest.raises(ValueError, match="prefix cache changes rounding"):
        tuner.config  # noqa: B018


def test_budgets_without_a_study(sd):
    pipe, call = sd
    config = Config(cross_attention={"always": True})
    workloads = holdover.record(pipe, [call, call], config)
    budgets = holdover.Budgets(workloads, config)
    row = budgets.rows["cross_attention"]
    row.slider.value = 50
    with holdover.attach(pipe, budgets.config) as cache:
        for _ in range(2):
            render(pipe, call)
    real = cache.report().caches["cross_attention"]
    assert real.hits and f"{real.hits / (real.hits + real.misses):.1%} of lookups hit" in row.text.value
    assert "image/png" in budgets._repr_mimebundle_()
    budgets.close()
    with pytest.raises(ValueError, match="no cache 'prefix'"):
        holdover.Budgets({"prefix": workloads["encoders"]})


@pytest.mark.parametrize("name", ["FixedMask", "VelocitySkip", "Own"])
def test_a_search_is_of_the_chosen_policy_and_takes_a_step_budget(opened, cell, name):
    define(cell)
    tuner = opened(EAGER)
    tuner.policy.value = name
    tuner.search.aim.value, tuner.search.steps.value = "Step budget", 4
    tuner.search.find.click()
    check_agreement(tuner)
    assert tuner.trial.kind == name and tuner.trial.reached and tuner.trial.steps <= 4
    assert tuner.results.cost.value == "work" and "Met: at most 4 steps" in tuner.results.summary.value


def test_a_search_finds_a_better_mask_than_the_even_one(small_sd):
    even = small_sd.evaluate(FixedMask.even(8, 24), timed=False)
    assert small_sd.tune(steps=8, policy=FixedMask).psnr > even.psnr
    cheapest = small_sd.tune(psnr=27, policy=FixedMask, max_seeds=0)
    assert cheapest.reached and cheapest.steps <= 8


def test_the_plot_has_the_target_and_stars_the_cheapest_trial_that_meets_it(small_sd):
    trials = [small_sd.evaluate(FixedMask.even(count, 24), timed=False) for count in (2, 8, 12)]
    target = 25
    assert best_for(trials, Mean(target)) is trials[1] and best_for(trials, 3) is trials[0]
    axes = plots.frontier(trials, chosen=trials[0], cost="work", target={"psnr": target}).axes[0]
    marks = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    assert "Chosen" in marks and list(marks[f"Target: a mean of {target:g} dB"].get_ydata()) == [target] * 2
    assert marks["Best for the target"].get_offsets().tolist() == [[8, trials[1].psnr]]


def test_a_plan_is_trained_from_the_tuner(opened):
    tuner = opened()
    tuner.controls["FittedPlan"].minutes.value = 0.02
    tuner.controls["FittedPlan"].train.click()
    check_agreement(tuner)
    assert tuner.trial.training.curve and "<svg" in tuner.results.learning.value


def test_an_error_in_a_policy_names_its_line_and_step(opened):
    class Failing(holdover.StepPolicy):
        at: int = Field(20, ge=0, le=20)

        def computes(self, run):
            return 1 / (run.step - self.at) > 0

    tuner = opened(Failing())
    tuner.controls["Failing"].fields["at"].value = 3
    with pytest.raises(ZeroDivisionError):
        tuner.wait(120)
    line = Failing.computes.__code__.co_firstlineno + 1
    assert f"Failing.computes failed at step 3, in line {line}: “return 1 / (" in tuner.worker.messages.value
    check_agreement(tuner)


def test_a_missing_file_is_a_sentence_and_no_error_of_the_next_wait(opened, tmp_path):
    tuner = opened(EAGER)
    tuner.export.path.value = str(tmp_path / "missing.json")
    tuner.export.load.click()
    assert "There is no file" in tuner.wait(120).worker.messages.value
    tuner.tabs.selected_index = 2
    tuner.export.path.value = "~nobody by that name/tuned.json"
    tuner.export.save.click()
    assert tuner.wait(120).worker.messages.value and tuner.config.steps == EAGER


def test_a_new_tuner_stops_the_old_one_and_a_cell_goes_before_either(opened, held):
    old = opened(EAGER)
    held.append("Scoring")
    old.search.sweep.click()
    reach(old, "Scoring")
    assert old.study.evaluate(FixedMask.even(3, 8), timed=False).steps == 3
    reach(old, "Scoring")
    new = opened(EAGER, study=old.study)
    assert "Cancelled" in old.wait(120).worker.status.value and new.config.steps == EAGER


def test_the_exported_code_runs_and_gives_the_picture_on_display(opened, wan, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    tuner = opened()
    tuner.tabs.selected_index = 2
    tuner.export.path.value = str(tmp_path / "pasted.json")
    tuner.export.save.click()
    tuner.export.save_script.click()
    assert tuner.export.details.value.count("holds this config") == 2
    sample = tuner.actions.screen.state.scored.sample
    snippets = Snippets(tuner.study, sample.result.reference.call)
    for code in (snippets.with_holdover(tmp_path / "pasted.json"), snippets.alone(tmp_path / "pasted.py")):
        names = {"pipe": wan[0], "study": tuner.study}
        exec(code, names)
        assert np.array_equal(np.rint(pictures_in(names["output"])[0] * 255), sample.output)
    tuner.controls["FittedPlan"].steps.value = 5
    assert tuner.wait(120).export.details.value.count("holds an earlier config") == 2
    tuner.results.trials.index = 0
    tuner.wait(120).budgets["encoders"].size.value = "1 MiB"
    assert "pasted.py holds this" in tuner.export.details.value and "other budgets" in tuner.export.details.value
    (tmp_path / "pasted.py").write_text("")
    tuner.actions.look_around()
    assert "holds this" not in tuner.export.details.value


def test_every_policy_and_control_says_what_it_does(opened, cell):
    define(cell)
    tuner = opened(EAGER)

    def controls(widget):
        if isinstance(widget, ipywidgets.Box):
            return [each for child in widget.children for each in controls(child)]
        return [] if isinstance(widget, ipywidgets.HTML | ipywidgets.Label) else [widget]

    views = [tuner, *(each.view for each in tuner.controls.values())]
    assert [each for view in views for each in controls(view) if not each.tooltip] == []
    assert all(each.about for each in tuner.controls.values())


@pytest.mark.parametrize("from_browser", [True, False])
def test_a_move_made_while_the_screen_is_drawn_is_kept(opened, from_browser):
    tuner = opened()
    screen, dropdown = tuner.actions.screen, tuner.policy
    index = dropdown.options.index("FixedMask")
    move = (dropdown.set_state, {"index": index}) if from_browser else (setattr, dropdown, "index", index)
    person = threading.Thread(target=move[0], args=move[1:])
    with screen.lock:
        person.start()
        person.join(0.2)
        assert not from_browser or dropdown.value == "FittedPlan"
        screen.update()
    person.join()
    assert tuner.wait(120).trial.kind == dropdown.value == "FixedMask"

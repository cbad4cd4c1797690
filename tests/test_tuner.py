"""The tuner through its widgets, without a browser."""

import base64
import gc
import io
import math
import re
import threading
import weakref
from typing import Literal

import ipywidgets
import matplotlib
import pytest
from ipywidgets.widgets.widget import _instances
from pydantic import Field, confloat, conint, create_model, model_validator

import holdover
import zoo
from conftest import EAGER, count_calls, render, same, study_of
from holdover import Config, StepPolicy, Tuner, VelocitySkip, plots
from holdover.ui import actions, worker

pytestmark = pytest.mark.usefixtures("plain_baseline")


class Strided(holdover.StepPolicy):
    stride: int = Field(2, ge=1, le=4)
    fail: bool = False
    bounded: float = Field(0.25, gt=0, lt=1)
    free: float = -2.0
    untouched: tuple[int, ...] = (1,)

    def computes(self, run):
        if self.fail:
            raise ZeroDivisionError("<no>")
        return run.step % self.stride == 0


@pytest.fixture
def tuner(wan):
    tuner = Tuner(study_of(*wan, 3), EAGER).wait(120)
    yield tuner
    tuner.close()


def hold_denoiser(pipe):
    """Stops the tuner's thread inside the denoiser until `go` is set."""
    inside, go, ran = threading.Event(), threading.Event(), []

    def hook(*_):
        if threading.current_thread().name == "holdover-tuner":
            ran.append(1)
            inside.set()
            go.wait(60)

    pipe.transformer.register_forward_pre_hook(hook)
    return inside, go, ran


def shown(tuner):
    return tuner.actions.screen.state.scored.sample


def added_seed(tuner):
    """The place in the list of samples of one that a search added."""
    worst_first = sorted(tuner.trial.samples, key=lambda sample: sample.psnr)
    return next(at for at, sample in enumerate(worst_first) if sample.result.reference.call.added)


def test_it_opens_on_a_plan_that_ends_up_timed_beside_its_baseline(ddim):
    tuner = Tuner(study_of(*ddim)).wait(120)
    assert tuner.trial.timed and tuner.trial.kind == "FittedPlan"
    assert [trial.kind for trial in tuner.study.trials] == ["FittedPlan", "Fewer steps", "Fewer steps"]
    assert tuner.gallery.viewer.pictures.value.count("<img alt=") == 3 and "<svg" in tuner.results.frontier.value
    assert base64.b64decode(tuner._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")
    assert type(ddim[0]).__dict__["__call__"] is type(zoo.build("ddim")[0]).__dict__["__call__"]


def test_the_last_of_many_moves_wins_and_the_picture_never_blanks(tuner):
    pictures = []
    tuner.gallery.viewer.pictures.observe(lambda change: pictures.append(change.new), "value")
    countdown = tuner.controls["VelocitySkip"].tiers[0].countdown
    for move in range(30):
        countdown.value = 1 + move % 4
    countdown.value = 3
    assert tuner.wait(120).config.steps.countdowns == (3,)
    assert pictures and all("<img" in picture for picture in pictures)


def test_a_visited_setting_is_not_run_again_and_choosing_a_trial_restores_it(tuner):
    tuner.policy.value = "FittedPlan"
    tuner.wait(120)
    ran = count_calls(tuner.study.pipe.transformer)
    tuner.results.trials.index = 0
    assert tuner.wait(120).config.steps == EAGER and tuner.policy.value == "VelocitySkip"
    assert len(ran) == 2 * 2  # two jobs each check one step of two branches


def test_tiers_are_added_and_thresholds_slide_on_a_log_scale(tuner):
    controls = tuner.controls["VelocitySkip"]
    controls.tiers[0].slider.value = 2.0
    controls.add.click()
    assert tuner.wait(120).config.steps.thresholds == (0.99, 0.98)
    controls.remove.click()
    controls.tiers[0].threshold.value = 1.0
    tuner.wait(120)
    assert "Nothing was skipped" in tuner.results.notes.value
    controls.tiers[0].threshold.value = 7.0
    assert "A threshold is a cosine" in tuner.worker.messages.value
    assert tuner.wait(120).controls["VelocitySkip"].tiers[0].threshold.value == 1


def test_a_users_policy_gets_sliders_and_its_error_keeps_the_last_result(tuner):
    tuner.policy.value = "Strided"
    tuner.controls["Strided"].fields["stride"].value = 4
    good = tuner.wait(120).trial
    assert good.steps == 2 and "Strided" in tuner.results.trials.label
    tuner.controls["Strided"].fields["fail"].value = True
    with pytest.raises(ZeroDivisionError):
        tuner.wait(120)
    assert "ZeroDivisionError: &lt;no&gt;" in tuner.worker.messages.value and tuner.trial is good
    assert tuner.config.steps == Strided(stride=4)


def test_cancel_stops_a_sweep_within_a_step(tuner):
    before = tuner.trial
    inside, go, ran = hold_denoiser(tuner.study.pipe)
    tuner.search.sweep.click()
    assert inside.wait(60)
    tuner.worker.cancel_button.click()
    go.set()
    tuner.wait(120)
    assert len(ran) == 1 and tuner.trial is before and "Cancelled" in tuner.worker.status.value


def test_another_cell_may_call_the_pipeline_meanwhile(tuner, wan):
    plain = render(*wan)
    inside, go, _ = hold_denoiser(tuner.study.pipe)
    tuner.search.sweep.click()
    assert inside.wait(60)
    threading.Timer(0.05, go.set).start()
    assert all(same(render(*wan), plain) for _ in range(3))
    assert len(tuner.wait(120).study.trials) > 4


def test_find_the_fastest(tuner):
    assert tuner.search.aim.value == "Mean PSNR"
    tuner.policy.value, tuner.search.decibels.value = "FittedPlan", 30
    tuner.search.find.click()
    assert tuner.wait(120).trial.psnr >= 30 and tuner.controls["FittedPlan"].steps.value == tuner.trial.steps


def test_find_the_fastest_with_a_floor_and_look_at_an_added_seed(tuner):
    tuner.policy.value, tuner.search.decibels.value, tuner.search.aim.value = "FittedPlan", 30, "Floor for 80%"
    tuner.search.find.click()
    assert tuner.wait(120).trial.reached and "reach 30 dB" in tuner.results.summary.value
    assert tuner.trial.added_calls and tuner.config.tuned.measured["floor"] == 30
    tuner.gallery.sample.index = added_seed(tuner)
    tuner.controls["FittedPlan"].steps.value = 7
    assert tuner.wait(120).trial.steps == 7


def test_samples_frames_and_metrics(tuner):
    results = tuner.results
    tuner.gallery.sample.index = 1
    tuner.gallery.worst.click()
    results.metric.value = "ssim"
    tuner.wait(120)
    assert shown(tuner).psnr == tuner.trial.worst() and "SSIM" in results.frontier.value
    first = tuner.gallery.viewer.pictures.value
    scores = shown(tuner).psnr_by_frame
    assert scores[tuner.gallery.viewer.frame.value - 1] == min(scores)
    tuner.gallery.viewer.frame.value = scores.index(max(scores)) + 1
    assert tuner.gallery.viewer.pictures.value != first


def test_budgets_reach_the_exported_config(tuner):
    tuner.load(Config(steps=EAGER, cross_attention={"always": True}))
    tuner.wait(120)
    tuner.tabs.selected_index = 1
    tuner.wait(120)
    budget = tuner.budgets["cross_attention"]
    assert "<svg" in budget.plot.value and "too small" in tuner.budgets["projections"].text.value
    budget.smallest.click()
    config = tuner.wait(120).config
    assert (
        config.cross_attention.budget == tuner.study.workloads(config)["cross_attention"].enough > 0
        and "estimated_speedup" in config.tuned.measured
    )


def test_export_asks_before_replacing_and_loads_back(tuner, tmp_path):
    tuner.tabs.selected_index = 2
    export, path = tuner.export, tmp_path / "it's <b>.json"
    path.write_text("precious")
    export.path.value = str(path)
    export.save.click()
    assert path.read_text() == "precious" and "exists" in export.message.value
    export.replace.click()
    assert Config.load(path) == tuner.config and "it&#x27;s &lt;b&gt;" in export.details.value
    assert "--cache-backend step_cache" in export.details.value

    other = Config(steps=VelocitySkip(thresholds=(0.123456, -0.5), countdowns=(7, 1)), encoders={"budget": 77})
    other.save(path)
    export.load.click()
    assert tuner.wait(120).config.replace(tuned=None) == other
    assert tuner.controls["VelocitySkip"].recipe() == other.steps
    path.write_text("{")
    export.load.click()
    assert "cut off" in tuner.wait(120).worker.messages.value


def test_a_plan_is_exported_as_python(tuner, tmp_path):
    tuner.tabs.selected_index = 2
    export = tuner.export
    export.path.value = str(tmp_path / "fast.json")
    assert "runs a FittedPlan or a FixedMask" in export.details.value
    tuner.policy.value = "FittedPlan"
    tuner.wait(120)
    (tmp_path / "fast.py").write_text("precious")
    export.save_script.click()
    assert (tmp_path / "fast.py").read_text() == "precious" and "fast.py exists" in export.message.value
    export.replace.click()
    assert "def apply(" in (tmp_path / "fast.py").read_text(encoding="utf-8") and not (tmp_path / "fast.json").exists()
    assert "fast.apply(pipe)" in export.details.value


def test_the_frontier_joins_the_trials_that_no_faster_one_beats(wan):
    study = study_of(*wan, metrics={"error": holdover.Metric(mean_error, higher_is_better=False)})
    reference = study.evaluate(EAGER).samples[0].reference[None]
    for name, flipped_bit, seconds in [("fast", 16, 1.0), ("beaten", 32, 2.0), ("good", 4, 3.0), ("tied", 4, 4.0)]:
        study.add_outputs(name, [reference ^ flipped_bit], seconds, kind="Other")
    others = {trial.label: trial for trial in study.trials if trial.kind == "Other"}
    for metric in ("psnr", "error"):
        line = plots.frontier(list(others.values()), metric).axes[0].lines[0]
        assert list(line.get_xdata()) == [others["fast"].speedup, others["good"].speedup]


def mean_error(reference, output):
    return float(abs(reference.astype(float) - output).mean())


def drawn_text(figure):
    """The figure as SVG in which plain text stays one string, while a formula falls apart into glyphs."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def test_a_block_policy_is_calibrated_searched_and_plotted_by_work(wan):
    study = study_of(*wan, max_seeds=0)
    tuner = holdover.Tuner(study, holdover.TeaCache()).wait(60)
    polynomial = tuner.config.steps.polynomial
    tuner.controls["TeaCache"].fields["threshold"].value = 1.0
    assert tuner.wait(60).config.steps == holdover.TeaCache(threshold=1.0, polynomial=polynomial) and polynomial
    tuner.results.cost.value = "work"
    tuner.search.decibels.value = 20
    tuner.search.find.click()
    assert tuner.wait(120).trial.kind == "TeaCache" and "against work" in tuner.results.frontier.value
    assert tuner.controls["TeaCache"].recipe() == tuner.config.steps and tuner.trial.work < 4
    tuner.close()


def test_users_text_stays_text_in_plots(wan):
    pipe, call = wan
    study = study_of(pipe, {**call, "prompt": "$x^2$ <i>"}, metrics={"$y_1$ <b>": lambda a, b: 1.0})
    trial = study.evaluate(EAGER)
    study.add_outputs(r"$\nonsense$", [trial.samples[0].output[None]], 1.0)

    frontier = drawn_text(plots.frontier(study.trials, "$y_1$ <b>"))
    assert ">$y_1$ &lt;b&gt;</text>" in frontier
    assert r">$\nonsense$</text>" in frontier
    assert re.search(r">[^<]*\$x\^2\$ &lt;i&gt;[^<]*</text>", drawn_text(plots.comparison(trial)))

    tuner = Tuner(study).wait(120)
    tuner.results.metric.value = "$y_1$ <b>"
    tuner.wait(120)
    pictures = tuner.gallery.viewer.pictures.value
    assert pictures.count("$x^2$ &lt;i&gt;") == 3
    assert "<i>" not in pictures
    assert 'aria-label="$y_1$ &lt;b&gt; against' in tuner.results.frontier.value
    tuner.close()


# Closing


def open_widgets():
    return set(_instances)


def is_freed(reference):
    gc.collect()
    return reference() is None


def open_alone(start=EAGER):
    """A tuner that alone holds its study and pipeline, and a weak reference to the denoiser."""
    pipe, call = zoo.build("wan")
    return Tuner(study_of(pipe, call), start), weakref.ref(pipe.transformer)


def test_closing_leaves_no_widget_and_frees_the_pipeline():
    before = open_widgets()
    tuner, denoiser = open_alone()
    tuner.wait(120).tabs.selected_index = 1
    tuner.wait(120).controls["VelocitySkip"].add.click()
    pipe = weakref.ref(tuner.wait(120).study.pipe)
    tuner.close()
    assert open_widgets() == before
    assert is_freed(pipe) and is_freed(denoiser)  # with the tuner still here, as in a notebook's output history


def test_an_error_that_nobody_collected_does_not_hold_the_pipeline():
    tuner, denoiser = open_alone(Strided())
    failed = threading.Event()
    tuner.wait(120).worker.messages.value = ""
    tuner.worker.messages.observe(lambda _: failed.set(), "value")
    tuner.controls["Strided"].fields["fail"].value = True
    assert failed.wait(60)
    assert "ZeroDivisionError" in tuner.worker.messages.value
    tuner.close()
    assert is_freed(denoiser)


def test_replaced_widgets_do_not_pile_up(tuner):
    config = tuner.config
    count = len(open_widgets())
    tiers = tuner.controls["VelocitySkip"]
    for _ in range(3):
        tiers.add.click()
        tiers.remove.click()
        tuner.load(Config(steps=VelocitySkip(), prefix=True))
        tuner.wait(120).load(config)
        tuner.wait(120)
    assert len(open_widgets()) == count


def test_closing_waits_for_the_running_step():
    before = open_widgets()
    tuner, denoiser = open_alone()
    inside, go, ran = hold_denoiser(tuner.wait(120).study.pipe)
    tuner.search.sweep.click()
    assert inside.wait(60)
    threading.Timer(0.2, go.set).start()
    tuner.close()
    assert open_widgets() == before
    assert is_freed(denoiser)
    assert len(ran) == 1


def test_a_job_that_outlives_the_tuner_makes_no_widgets(monkeypatch):
    inside, go, threads = threading.Event(), threading.Event(), []

    def stall_before_the_controls_are_made(cosines):
        threads.append(threading.current_thread())
        inside.set()
        go.wait(60)
        return -3.0, 0.0

    monkeypatch.setattr(actions, "threshold_range", stall_before_the_controls_are_made)
    monkeypatch.setattr(worker, "CLOSE_TIMEOUT", 0.01)
    before = open_widgets()
    tuner, denoiser = open_alone()
    assert inside.wait(60)
    tuner.close()
    assert open_widgets() == before
    go.set()
    threads[0].join(60)
    assert open_widgets() == before
    assert is_freed(denoiser)


def test_a_callback_on_the_worker_may_close_the_tuner():
    before = open_widgets()
    tuner, denoiser = open_alone()
    closed, threads = threading.Event(), []

    def close(_):
        threads.append(threading.current_thread())
        tuner.close()
        closed.set()

    tuner.wait(120).results.summary.observe(close, "value")
    tuner.controls["VelocitySkip"].tiers[0].countdown.value = 1
    assert closed.wait(60)
    threads[0].join(60)
    assert open_widgets() == before
    assert is_freed(denoiser)


def test_a_closed_tuner_says_so(tuner):
    countdown = tuner.controls["VelocitySkip"].tiers[0].countdown
    tuner.close()
    tuner.close()
    uses = [
        tuner.wait,
        lambda: tuner.trial,
        lambda: tuner.config,
        lambda: tuner.load(Config()),
        lambda: setattr(countdown, "value", 1),
    ]
    for use in uses:
        with pytest.raises(RuntimeError, match="This tuner is closed"):
            use()
    assert repr(tuner) == "Tuner(closed)"
    assert not hasattr(tuner, "misspelt")


def test_closing_spares_the_widgets_of_the_user_and_of_another_tuner(tuner):
    button, layout = ipywidgets.Button(), ipywidgets.Layout()
    before = open_widgets()
    other = Tuner(tuner.study).wait(120)
    other.children += (button,)
    other.search.sweep.layout = layout
    other.close()
    assert open_widgets() == before
    tuner.controls["VelocitySkip"].tiers[0].countdown.value = 3
    assert tuner.wait(120).config.steps.countdowns == (3,)


# Policies that cannot be offered


class EveryOther:
    def computes(self, run):
        return run.step % 2 == 0


@pytest.fixture
def define():
    """Defines a policy with some fields, for this test only."""
    before = dict(StepPolicy.kinds)

    def define(name, validators=None, **fields):
        return create_model(name, __base__=(EveryOther, StepPolicy), __validators__=validators, **fields)

    yield define
    StepPolicy.kinds.clear()
    StepPolicy.kinds.update(before)


def refuse(self):
    raise RuntimeError("no <luck>")


def test_a_broken_policy_is_the_only_one_unavailable(wan, define):
    study = study_of(*wan)
    before = open_widgets()
    healthy = Tuner(study, EAGER).wait(120)
    offered, count = healthy.policy.options, len(open_widgets())
    assert healthy.picker.problems.layout.display == "none"
    healthy.close()

    reasons = {
        define("Validator", {"check": model_validator(mode="after")(refuse)}): "RuntimeError: no &lt;luck&gt;",
        define("Factory", x=(int, Field(default_factory=lambda: 1 / 0))): "ZeroDivisionError",
        define("NoneForInt", x=(int, None)): "x: Input should be a valid integer",
        define("OutOfBounds", x=(int, Field(9, le=4))): "x: Input should be less than or equal to 4",
        define("NoRoom", x=(float, Field(1.0, ge=2, le=0))): "x: Input should be",
        define("NoOption", x=(Literal["a", "b"], "c")): "x: Input should be &#x27;a&#x27; or &#x27;b&#x27;",
        define("TooWide", first=(int, 1), x=(float, Field(0.0, ge=-1e308, le=1e308))): "OverflowError",
    }
    tuner = Tuner(study, EAGER).wait(120)
    assert tuner.policy.options == offered
    assert len(open_widgets()) == count
    tuner.policy.value = "Strided"
    assert tuner.wait(120).config.steps == Strided()
    assert tuner.picker.problems.layout.display is None
    for kind, reason in reasons.items():
        assert re.search(f"{kind.__name__} is unavailable[^<]*{reason}", tuner.picker.problems.value)
    tuner.close()
    assert open_widgets() == before


def test_bounds_that_are_open_at_one_end_get_sliders(wan, define):
    kind = define("Open", a=(conint(ge=1), 2), b=(confloat(gt=0), 0.5), c=(float, Field(1.0, ge=0, le=math.inf)))
    tuner = Tuner(study_of(*wan), kind()).wait(120)
    ranges = [(slider.min, slider.max) for slider in tuner.controls["Open"].fields.values()]
    assert ranges == [(1, 8), (0.01, 2), (0, 4)]
    tuner.close()


def test_a_trial_of_a_broken_policy_is_still_shown(wan, define):
    kind = define("NoneForInt", x=(int, None))
    study = study_of(*wan)
    study.evaluate(kind())
    tuner = Tuner(study).wait(120)
    assert tuner.policy.value == tuner.trial.kind == "NoneForInt"
    assert "NoneForInt has no controls" in tuner.picker.problems.value
    count = len(open_widgets())

    tuner.load(Config(steps=kind(x=3)))
    assert tuner.wait(120).controls["NoneForInt"].fields["x"].value == 3
    assert tuner.picker.problems.value == ""

    tuner.results.trials.index = 0
    assert tuner.wait(120).config.steps == kind()
    assert len(open_widgets()) == count
    tuner.close()

"""The tuner in a real JupyterLab, 1100 pixels wide. Set HOLDOVER_SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import holdover
import lab

pytestmark = pytest.mark.skipif(lab.CHROMIUM is None, reason="no Chromium on PATH or in HOLDOVER_CHROMIUM")
expect.set_options(timeout=180_000)

OPEN = """import gc, weakref, holdover, numpy
from ipywidgets.widgets.widget import _instances
pipe, calls = holdover.load("demo", num_inference_steps=20)
study = holdover.Study(pipe, calls[:3])
before = set(_instances)  # loading leaves a progress bar
(tuner := holdover.Tuner(study))"""
MEANWHILE = """output = numpy.rint(holdover.run(pipe, calls[1]).frames * 255)
print("uncached:", numpy.array_equal(output, study.references[1].output()))"""
KEEP = 'numpy.save("shown.npy", tuner.trial.samples[0].output); print("kept")'
CLOSE = """denoiser = weakref.ref(pipe.transformer)
tuner.close()
del tuner, study, pipe
gc.collect()
print("left:", len(set(_instances) ^ before), "widgets and", denoiser())"""
APPLY = """import holdover, numpy
pipe, calls = holdover.load("demo", num_inference_steps=20)
with holdover.attach(pipe, holdover.Config.load("tuned.json")):
    assert numpy.array_equal(numpy.rint(holdover.run(pipe, calls[1]).frames[0] * 255), numpy.load("shown.npy"))"""

SMALL = f"""import pathlib, sys
sys.path.append({str(Path(__file__).parent)!r})
import holdover, stages, zoo
from pydantic import Field
model, call = zoo.build("wan")
stages.hold_at(model, pathlib.Path("hold").read_text)
study = holdover.Study(model, [{{**call, "seed": seed}} for seed in range(4)], fit=1, max_seeds=0)"""
OWN = """class Own(holdover.StepPolicy):
    stride: int = Field(2, ge=1, le=4)
    {field}
    def computes(self, run):
        return {rule}
print("defined")"""
SHOW = '(tuner := holdover.Tuner(study, holdover.Config(cross_attention={"always": True})))'

UNEXPLAINED = """node => [...node.querySelectorAll("select, input, button.jupyter-button, .slider")]
  .map(control => control.closest(".jupyter-widgets"))
  .filter(row => ![row, ...row.querySelectorAll("*")].some(part => part.title.length > 12))
  .map(row => row.className + row.innerText)"""


class Widget:
    """The tuner on a page."""

    def __init__(self, page):
        self.page = page
        self.root = page.locator(".holdover-tuner")
        self.status = self.root.get_by_role("status")
        self.picture = self.root.locator("img[alt^=Cached]")
        self.plot = self.root.locator("svg[aria-label*=trials]")
        self.summary = self.root.locator(".widget-html", has_text="Scored on")

    def shows(self, text):
        expect(self.root).to_contain_text(text)

    def settled(self, text):
        self.shows(text)
        self.shows("(timed)")
        expect(self.status).to_have_text("Ready.")
        expect(self.summary).not_to_have_class(re.compile("stale"))

    def look(self, name):
        assert self.root.evaluate("node => node.scrollWidth <= node.clientWidth + 1")
        assert not self.root.locator("[title=null]").count()
        assert self.root.evaluate(UNEXPLAINED) == []
        if folder := os.environ.get("HOLDOVER_SCREENSHOTS"):
            self.root.screenshot(path=Path(folder, f"{name}.png"))

    def press(self, text):
        self.root.get_by_role("button", name=text, exact=True).click()

    def open(self, tab):
        self.root.get_by_role("tab", name=tab).click()

    def choose(self, label, option):
        self.root.get_by_label(label, exact=True).select_option(option)

    @property
    def readout(self):
        """Of the first slider."""
        return self.root.locator(".widget-readout").first

    def slide_to(self, value):
        self.readout.fill(str(value))
        self.readout.press("Enter")

    def cancel_at(self, stage):
        expect(self.status).to_contain_text(stage)
        self.press("Cancel")
        expect(self.status).to_have_text("Cancelled.")


def test_from_a_slider_to_another_process(tmp_path):
    with lab.notebook(tmp_path, [OPEN, MEANWHILE, KEEP, CLOSE]) as page:
        tuner = Widget(page)
        lab.run_cell(page, 0)
        tuner.settled("in 16 denoiser calls")
        before = tuner.picture.get_attribute("src"), tuner.plot.inner_html()
        handle = tuner.root.locator(".noUi-handle").first
        slider, plot = handle.bounding_box(), tuner.plot.bounding_box()
        assert slider["x"] < plot["x"] and plot["y"] < slider["y"] < plot["y"] + plot["height"]
        handle.focus()
        for key in ["ArrowRight", "ArrowLeft"] * 13 + ["ArrowLeft"]:
            page.keyboard.press(key)
        tuner.settled("in 12 denoiser calls")
        assert tuner.picture.get_attribute("src") != before[0] and tuner.plot.inner_html() != before[1]

        frame = tuner.picture.get_attribute("src")
        tuner.root.locator(".widget-play button").first.click()
        expect(tuner.picture).not_to_have_attribute("src", frame)
        tuner.root.locator(".widget-play button").nth(1).click()

        tuner.press("Sweep")
        expect(tuner.status).to_contain_text("Fitting")
        lab.run_cell(page, 1)
        expect(lab.output(page, 1)).to_contain_text("uncached: True")
        tuner.cancel_at("")
        tuner.shows("in 12 denoiser calls")
        tuner.look("steps-light")

        tuner.open("Export")
        tuner.press("Export")
        tuner.shows("Saved FittedPlan(3 of 20 steps)")
        tuner.press("Export")
        tuner.shows("tuned.json exists")
        tuner.look("export-light")
        lab.run_cell(page, 2)
        expect(lab.output(page, 2)).to_contain_text("kept")

        tuner.open("Budgets")
        expect(tuner.root.locator("svg[aria-label^=Encoder]")).to_be_visible()
        tuner.look("budgets-light")

        lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        tuner.open("Steps")
        tuner.choose("Policy", "VelocitySkip")
        expect(tuner.root.get_by_label("Trial", exact=True)).to_contain_text("VelocitySkip")
        tuner.settled("Threshold")
        tuner.look("steps-dark")

        lab.run_cell(page, 3)
        expect(lab.output(page, 3)).to_contain_text("left: 0 widgets and None")
        expect(tuner.root).to_have_count(0)

    assert holdover.Config.load(tmp_path / "tuned.json").tuned.measured["steps"] == 3
    subprocess.run([sys.executable, "-c", APPLY], cwd=tmp_path, check=True)


def cancelled_references(tuner, hold):
    hold("references")
    lab.run_cell(tuner.page, 2)
    tuner.cancel_at("references")
    hold("")
    tuner.press("Continue")
    tuner.settled("2 of 8 steps")


def cancelled_fit(tuner, hold):
    thumbnails = tuner.root.locator(".widget-toggle-button")
    thumbnails.last.click()
    expect(tuner.picture).to_have_attribute("alt", f"Cached: {thumbnails.last.get_attribute('title')}")
    hold("Fitting")
    tuner.slide_to(5)
    tuner.shows("Draft")
    expect(tuner.summary).to_have_class(re.compile("stale"))
    tuner.press("Worst")
    expect(tuner.picture).to_have_attribute("alt", f"Cached: {thumbnails.first.get_attribute('title')}")
    tuner.shows("Draft")
    tuner.look("draft")
    tuner.cancel_at("Fitting")
    hold("")
    expect(tuner.readout).to_have_text("2")
    expect(tuner.root).not_to_contain_text("Draft")


def cancelled_recording(tuner, hold):
    tuner.open("Budgets")
    tuner.shows("of lookups hit")
    tuner.open("Steps")
    tuner.choose("Policy", "FixedMask")
    tuner.root.get_by_label("Target", exact=True).select_option("Step budget")
    tuner.press("Find best")
    tuner.settled("Met: at most 2 steps")
    expect(tuner.root.get_by_label("Policy")).to_have_value("FixedMask")
    hold("Recording")
    tuner.open("Budgets")
    tuner.cancel_at("Recording")
    hold("")
    tuner.shows("recorded under other steps")
    tuner.look("budgets-stale")
    tuner.press("Record")
    expect(tuner.root).not_to_contain_text("recorded under other steps")
    expect(tuner.status).to_have_text("Ready.")


def pasted_code(tuner, hold):
    page = tuner.page
    tuner.open("Export")
    tuner.press("Load")
    tuner.shows("There is no file “tuned.json”.")
    lab.run_cell(page, 3, 'print("on display:", tuner.wait().config.steps)')
    expect(lab.output(page, 3)).to_contain_text("on display: FixedMask")
    tuner.press("Export")
    tuner.shows("tuned.json holds this config")
    lab.run_cell(page, 3, tuner.root.locator("pre").first.inner_text())
    expect(lab.output(page, 3)).to_contain_text("2 steps computed, 6 skipped")
    tuner.open("Steps")


def edited_policy(tuner, hold):
    page = tuner.page
    tuner.choose("Policy", "Own")
    tuner.settled("4 of 8 steps")
    lab.run_cell(page, 1, OWN.format(field="spare: bool = False", rule="1 / (3 - run.step % self.stride) > 0.4"))
    tuner.shows("older code of Own")
    tuner.look("older-code")
    tuner.slide_to(3)
    tuner.settled("6 of 8 steps")
    tuner.slide_to(4)
    tuner.shows("Own.computes failed at step 3, in line 5")
    expect(tuner.readout).to_have_text("3")
    trials = tuner.root.get_by_label("Trial", exact=True)
    trials.select_option(trials.locator("option", has_text="older code").first.get_attribute("value"))
    tuner.shows("older code of Own")
    expect(tuner.readout).to_have_text("2")


def cell_run_again(tuner, hold):
    page = tuner.page
    tuner.choose("Policy", "FittedPlan")
    tuner.settled("2 of 8 steps")
    hold("Fitting")
    tuner.press("Sweep")
    expect(tuner.status).to_contain_text("Fitting")
    lab.run_cell(page, 3, "tuner.wait();")
    expect(lab.output(page, 3).get_by_role("status")).to_contain_text("Fitting")
    lab.command(page, "notebook:interrupt-kernel")
    expect(tuner.status).to_have_text("Cancelled.")
    tuner.press("Sweep")
    expect(tuner.status).to_contain_text("Fitting")
    lab.run_cell(page, 2, SHOW + ".wait()")
    expect(tuner.status).to_have_text("Ready.")


def reloaded_page(tuner, hold):
    page = tuner.page
    lab.run_cell(page, 3, "study.fit(7); print('fitted')")
    expect(lab.output(page, 3)).to_contain_text("fitted")
    lab.command(page, "notebook:restart-kernel")
    page.get_by_role("button", name="Confirm Kernel Restart").click()
    expect(tuner.root).to_have_class(re.compile("disconnected"))
    assert "not running" in tuner.root.evaluate("node => getComputedStyle(node, '::before').content")
    tuner.look("restarted")
    page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    expect(page.get_by_text("These controls are not running")).to_be_visible()
    expect(page.get_by_text("model not found").first).to_be_attached()
    assert not any(error.is_visible() for error in page.get_by_text("model not found").all())


def test_nothing_stale_passes_for_current(tmp_path):
    hold = (tmp_path / "hold").write_text
    hold("")
    own = OWN.format(field="", rule="run.step % self.stride == 0")
    with lab.notebook(tmp_path, [SMALL, own, SHOW, ""]) as page:
        lab.run_cell(page, 0)
        lab.run_cell(page, 1)
        expect(lab.output(page, 1)).to_contain_text("defined")
        kinds = [cancelled_references, cancelled_fit, cancelled_recording, pasted_code, edited_policy, cell_run_again]
        for kind in [*kinds, reloaded_page]:
            kind(Widget(page), hold)

"""A study's files: what is damaged is computed again, and nothing is lost or left behind."""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import holdover
import zoo
from conftest import EAGER, count_calls, render, study_of
from holdover import FixedMask
from holdover.exact.disk import Disk
from holdover.study import progress


def zero_data(path):
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(data[:header] + bytes(len(data) - header))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[random.Random(path.name).randrange(len(data))] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "zeroed": zero_data,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "deleted": Path.unlink,
    "a flipped bit": flip_a_bit,
}


KINDS = ["reference", "output", "result", "plan", "look"]
# Every kind meets every damage, and each of them meets an open and a reopened study.
DAMAGED = [(kind, damage, bool((i + j) % 2)) for i, kind in enumerate(KINDS) for j, damage in enumerate(DAMAGE)]


@pytest.mark.parametrize(("kind", "damage", "reopen"), DAMAGED)
def test_damaged_files_are_computed_again(sd, tmp_path, plain_baseline, kind, damage, reopen):
    study = study_of(*sd, folder=tmp_path, memory_limit=0)
    first = study.tune(steps=3)
    expected = (first.scores(), first.samples[0].output, first.samples[0].reference)
    for path in tmp_path.glob(f"{kind}-*"):
        DAMAGE[damage](path)
    if reopen:
        study = study_of(*sd, folder=tmp_path)
        (first,) = study.prepare().trials
    for trial in (first, study.tune(steps=3)):
        assert trial.scores() == expected[0]
        assert np.array_equal(trial.samples[0].output, expected[1])
        assert np.array_equal(trial.samples[0].reference, expected[2])
    fresh = study_of(*sd)
    assert study.tune(steps=4).scores() == fresh.tune(steps=4).scores()


def test_the_whole_folder_is_deleted_while_the_study_is_open(sd, tmp_path):
    study = study_of(*sd, folder=tmp_path / "study")
    scores = study.evaluate(EAGER).scores()
    shutil.rmtree(tmp_path / "study")
    assert study.evaluate(EAGER).scores() == scores
    assert [trial.scores() for trial in study_of(*sd, folder=tmp_path / "study").prepare().trials] == [scores]


def test_every_kind_of_trial_is_there_after_reopening(sd, tmp_path):
    pipe, call = sd
    call["callback_on_step_end"] = lambda *_: {}

    class Gone(holdover.StepPolicy):
        def computes(self, run):
            return run.step == 4

    study = study_of(pipe, call, folder=tmp_path)
    study.evaluate(Gone())
    study.add_outputs("Another tool", [render(pipe, call, seed=1, num_inference_steps=3)], 0.5, kind="Peer")
    study.fewer_steps(4, scheduler=zoo.d.EulerDiscreteScheduler())
    study.tune(steps=3)
    del holdover.StepPolicy.kinds["Gone"]
    files = set(tmp_path.iterdir())
    trials = study_of(pipe, call, folder=tmp_path).prepare().trials
    assert [(t.kind, t.scores(), t.seconds, t.ssim) for t in trials] == [
        (t.kind, t.scores(), t.seconds, t.ssim) for t in study.trials
    ]
    assert [trial.outdated for trial in trials] == [True, False, False, False]
    assert trials[0].label == "Gone() (older code)" and "older code" in trials[0].notes[0]
    assert {path.name.partition("-")[0] for path in set(tmp_path.iterdir()) - files} <= {"look"}


def test_added_outputs_that_are_lost_are_reported(sd, tmp_path):
    study_of(*sd, folder=tmp_path).add_outputs("Another tool", [render(*sd)], 0.5)
    next(tmp_path.glob("output-*")).unlink()
    with pytest.warns(UserWarning, match="outputs of “Another tool” are lost"):
        assert not study_of(*sd, folder=tmp_path).prepare().trials


def test_a_picture_from_a_study_cannot_be_edited_in_it(sd):
    with pytest.raises(ValueError, match="read-only"):
        study_of(*sd).references[0].output().fill(0)


KILLED = """
import os, signal, sys, zoo
from conftest import EAGER, study_of
study = study_of(*zoo.build("sd"), folder=sys.argv[1], memory_limit=0)
study.evaluate(EAGER, timed=False)
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
study.fewer_steps(3, respace=False)
"""


def test_what_a_killed_study_left_is_removed_by_the_next(sd, tmp_path, monkeypatch):
    temporary, folder = tmp_path / "tmp", tmp_path / "study"
    (temporary / "holdover-notebooks").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    alive = study_of(*sd, memory_limit=0).prepare()
    kept = set(temporary.glob("holdover-*"))
    environment = {**os.environ, "TMPDIR": str(temporary)}
    status = subprocess.call([sys.executable, "-c", KILLED, folder], cwd=Path(__file__).parent, env=environment)
    (left,) = set(temporary.glob("holdover-*")) - kept
    assert status == -signal.SIGKILL and list(left.rglob("*.safetensors")) and list(folder.glob(".*.partial"))
    study_of(*sd, folder=folder).fewer_steps(3, respace=False)
    assert not left.exists() and not list(folder.glob(".*.partial"))
    assert all(path.exists() for path in kept) and alive.references[0].output().any()


def test_spilling_does_not_list_the_folder_each_time(sd, monkeypatch):
    listed, listing = [], Disk.listing
    monkeypatch.setattr(Disk, "listing", lambda *args: listed.append(1) or listing(*args))
    counts = []
    for seeds in (2, 8):
        listed.clear()
        study_of(*sd, seeds, memory_limit=0).evaluate(EAGER, timed=False)
        counts.append(len(listed))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(5))
def test_two_writers_keep_a_folder_within_its_budget(seed, tmp_path):
    rng = random.Random(seed)
    disks = [Disk(tmp_path, ".entry", budget=5000) for _ in range(2)]
    for turn in range(60):
        entry = {"data": torch.full([rng.randint(1, 300)], float(turn))}
        disk = disks[0] if rng.random() < 0.7 else disks[1]
        disk.keep([(str(turn), entry)])
        assert disk.held <= 5000 and torch.equal(disks[0].get(str(turn))["data"], entry["data"])
    assert disks[0].held > 3500


def test_a_sweep_has_one_time_limit(sd, monkeypatch):
    pipe, call = sd
    study = study_of(pipe, call).prepare()
    ran = count_calls(pipe.unet)
    monkeypatch.setattr(progress, "now", lambda: len(ran))
    study.time_limit = 20
    masks = [FixedMask(mask=f"R{n:07b}".replace("0", "S").replace("1", "R")) for n in range(60)]
    with pytest.raises(TimeoutError, match="20 s"):
        list(study.sweep(masks))
    assert len(ran) == 21 and 5 < len(study.trials) < 30


def test_two_studies_in_one_folder_may_use_one_label(sd, tmp_path):
    pipe, call = sd
    prompts = [{**call, "prompt": prompt} for prompt in ("a cat", "the dog")]
    added = [study_of(pipe, each, folder=tmp_path).add_outputs("Tool", [render(*sd)], 1.0) for each in prompts]
    for each, trial in zip(prompts, added, strict=True):
        assert [again.psnr for again in study_of(pipe, each, folder=tmp_path).prepare().trials] == [trial.psnr]

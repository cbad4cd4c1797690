"""Files of older format versions open whole."""

import errno
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import holdover
from conftest import EVERYTHING, cached, count_calls, render, same
from saved import make
from test_folders import zero_data

TESTS = Path(__file__).parent
SAVED = TESTS / "saved"
COMMITS = {"v1": "06e1eb9", "v2": "a2dd82e"}


def made_on_such_a_machine(kept):
    facts = json.loads((kept / "facts.json").read_text())
    alike = (facts["torch"], facts["cpu"]) == (torch.__version__, torch.backends.cpu.get_cpu_capability())
    return alike and same(render(*make.pipeline()), load_file(kept / "outputs.safetensors")["uncached"].numpy())


def made_again(version, folder):
    archive = ["git", "archive", "-o", folder / "old.tar", COMMITS[version]]
    if not shutil.which("git") or subprocess.call(archive, cwd=TESTS.parent):
        pytest.skip("the saved files come from another kind of machine, and there is no git history to make them from")
    shutil.unpack_archive(folder / "old.tar", folder)
    paths = [str(folder / "toolkit"), str(folder / "tests")]
    code = f"import runpy, sys; sys.path[:0] = {paths!r}; runpy.run_path({make.__file__!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", code, folder / version], check=True)
    return folder / version


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Keys cover the machine and torch's version, so elsewhere the old code saves the files again."""

    @functools.cache
    def of(version):
        kept = SAVED / version
        return kept if made_on_such_a_machine(kept) else made_again(version, tmp_path_factory.mktemp(version))

    return of


@pytest.fixture
def v1(originals, tmp_path):
    return Path(shutil.copytree(originals("v1"), tmp_path / "v1"))


@pytest.fixture(params=COMMITS)
def older(request, originals, tmp_path):
    return Path(shutil.copytree(originals(request.param), tmp_path / request.param))


@pytest.mark.parametrize("name", ["config-v1.json", "v1/plan.json", "v1/one-frame.json", "v2/plan.json"])
def test_a_config_keeps_every_field(name):
    assert json.loads(holdover.Config.load(SAVED / name).to_json()) == json.loads((SAVED / name).read_text())


def test_a_plan_gives_the_same_picture_and_keeps_to_its_schedule(older):
    config = holdover.Config.load(older / "plan.json")
    output, report = cached(*make.pipeline(), config)
    assert same(output, load_file(older / "outputs.safetensors")["planned"].numpy())
    assert report.steps_skipped == 5 and not report.notes
    with pytest.raises(holdover.Mismatch, match="9 steps, not 8"):
        cached(*make.pipeline(), config.replace(on_mismatch="error"), num_inference_steps=9)


def test_a_study_keeps_its_references_plans_and_trials(older):
    pipe, call = make.pipeline()
    ran = count_calls(pipe.transformer)
    study = make.study(pipe, call, older / "study").prepare()
    facts = json.loads((older / "facts.json").read_text())
    assert {trial.label: trial.scores() for trial in study.trials} == facts["trials"]
    assert study.has_plan(3)
    config = study.tune(steps=3).config
    assert config.steps.plans == holdover.Config.load(older / "plan.json").steps.plans
    assert all(0.5 < trial.ssim < 1 for trial in study.trials)
    assert len(ran) < 8  # less than one of its three references
    assert cached(pipe, call, config, num_inference_steps=9)[1].steps_computed == 3


def test_a_version_2_plan_is_exported_without_its_check_of_the_weights(tmp_path):
    with pytest.warns(UserWarning, match="will not notice other weights"):
        holdover.Config.load(SAVED / "v2/plan.json").to_diffusers(tmp_path / "older.py")
    assert "weights=''" in (tmp_path / "older.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("damage", [zero_data, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")])
@pytest.mark.parametrize("kind", ["reference", "output"])
def test_damage_is_found_without_checksums(v1, kind, damage):
    expected = {
        trial.label: trial.ssim
        for trial in make.study(*make.pipeline(), shutil.copytree(v1 / "study", v1 / "whole")).prepare().trials
    }
    for path in sorted((v1 / "study").glob(f"{kind}-*"))[:2]:
        damage(path)
    study = make.study(*make.pipeline(), v1 / "study").prepare()
    assert {trial.label: trial.ssim for trial in study.trials} == expected


def test_files_are_not_used_for_a_model_that_their_keys_cannot_tell_apart(v1):
    pipe, call = make.pipeline()
    pipe.text_encoder.layers[0].self_attn.scaling *= 500
    output, report = cached(pipe, call, holdover.Config(prefix={**make.PREFIX, "disk": str(v1 / "prefix")}))
    assert report.caches["prefix"].hits == 0 and np.allclose(output, render(pipe, call), atol=1e-5)
    with pytest.warns(UserWarning, match="changed"):
        assert make.study(pipe, call, v1 / "study").evaluate(holdover.Config()).psnr == 100
    assert len(make.study(*make.pipeline(), v1 / "study").prepare().trials) == 3


def test_files_from_an_older_torch_open_give_right_results_and_are_kept(tmp_path):
    kept = shutil.copytree(SAVED / "v1", tmp_path / "v1")
    before = set(kept.rglob("*.safetensors"))
    pipe, call = make.pipeline()
    output, report = cached(pipe, call, holdover.Config.load(kept / "plan.json"))
    assert report.steps_skipped == 5 and not report.notes
    assert np.allclose(output, load_file(kept / "outputs.safetensors")["planned"].numpy(), atol=1e-3)
    with holdover.attach(pipe, EVERYTHING) as cache:
        cache.load_projections(kept / "table.safetensors")
        output = render(pipe, call)
    assert same(output, render(pipe, call))
    with pytest.warns(UserWarning, match="computed afresh"):
        assert make.study(pipe, call, kept / "study").evaluate(holdover.Config()).psnr == 100
    assert before <= set(kept.rglob("*.safetensors"))


def test_a_projection_table_hits(v1):
    pipe, call = make.pipeline()
    with holdover.attach(pipe, EVERYTHING) as cache:
        cache.load_projections(v1 / "table.safetensors")
        output = render(pipe, call)
    report = cache.report().caches["projections"]
    assert (report.hits, report.misses, report.reasons) == (8, 0, [])
    assert same(output, render(pipe, call))


def test_prefix_blocks_hit(v1):
    pipe, call = make.pipeline()
    output, report = cached(pipe, call, holdover.Config(prefix={**make.PREFIX, "disk": str(v1 / "prefix")}))
    assert report.caches["prefix"].extra["hits_by_tier"] == {"disk": 2}
    assert np.allclose(output, render(pipe, call), atol=1e-4)


def test_a_study_that_cannot_be_written_to(v1, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("holdover.exact.disk.write_bytes", refuse)
    study = make.study(*make.pipeline(), v1 / "study")
    assert len(study.prepare().trials) == 3 and study.tune(steps=3).ssim > 0.5

"""Notebooks on checkpoints, the demo and the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import holdover
import zoo
from conftest import cached, count_calls, render
from holdover import cli
from holdover.models.prompts import read_prompts

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("notebook", "name"), [("03", "wan"), ("04", "qwen_image"), ("04", "flux"), ("05", "sana")])
def test_a_notebook_runs_on_a_checkpoint_in_a_folder(notebook, name, tmp_path):
    pipe, small = zoo.build(name, **({"encoders": True} if name == "flux" else {}))
    pipe.save_pretrained(tmp_path)
    small = {key: value for key, value in small.items() if key not in ("prompt", "seed", "output_type")}
    settings = f"MODEL, OPTIONS = {str(tmp_path)!r}, {small!r}"
    twice = ["--twice"] if name == "flux" else []  # its cells change the model
    command = [sys.executable, ROOT / "benchmarks/notebooks.py", notebook, "--set", settings, *twice]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_demo_follows_its_prompt_and_a_plan_from_two_chunks_serves_five(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "data/training"), *sys.path])
    import clips

    pipe, calls = holdover.demo()
    assert type(pipe).__name__ == "HeliosPipeline" and len(calls) >= 8
    call = {**calls[1], "seed": 77, "num_frames": 20}
    plain = render(pipe, call)
    assert clips.prompt(clips.read(torch.from_numpy(plain[0, :8]))) == call["prompt"]
    output, report = cached(pipe, call, holdover.preset("demo"))
    assert [mask.count("R") for mask in report.masks] == [8] * 5 and not report.notes
    assert -10 * np.log10(np.square(output - plain).mean()) > 30


@pytest.mark.parametrize(
    "saved", [b"a\xc2\xa0cat\na dog", b"\xef\xbb\xbfa cat\r\n\r\n a dog \r\n", b"\n\na cat\ra dog\r"]
)
def test_prompts_as_editors_save_them(saved, tmp_path):
    (tmp_path / "p.txt").write_bytes(saved)
    assert read_prompts(tmp_path / "p.txt") == ["a cat", "a dog"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("p.txt", "a cat".encode("utf-16")),
        ("p.txt", "a cat".encode("utf-16-le")),
        ("p.txt", b"caf\xe9"),
        ("p.txt", b"{\\rtf1 a cat}"),
        ("p.txt", b'["a cat"]'),
        ("p.csv", b"prompt,seed\na cat,1"),
        ("p.txt", b" \n"),
    ],
)
def test_other_files_are_told_what_is_expected(name, saved, tmp_path, capsys):
    (tmp_path / name).write_bytes(saved)
    assert cli.main(["tune", "demo", "--prompts", str(tmp_path / name), "--psnr", "30"]) == 1
    assert "Expected plain text with one prompt a line" in capsys.readouterr().err


def test_tune_resumes_and_leaves_a_study_for_the_tuner(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    zoo.build("sd")[0].save_pretrained("model")
    Path("prompts.txt").write_text("a cat\na dog\na cat\n")
    command = ["tune", "model", "--prompts", "prompts.txt", "--set", "num_inference_steps=8", "--out", "tuned.json"]
    assert cli.main([*command, "--psnr", "25"]) == 0
    first = holdover.Config.load("tuned.json")
    assert first.tuned.measured["psnr_mean"] >= 25 and str(tmp_path) not in first.to_json()
    assert cli.main([*command, "--psnr", "25"]) == 0 and holdover.Config.load("tuned.json") == first

    study = holdover.open_study("tuned.study", progress=False)
    ran = count_calls(study.pipe.unet)
    assert study.prepare().trials and len(ran) == 1  # the step that checks the pipeline
    assert holdover.Tuner(study).wait(120).config.steps == first.steps

    assert cli.main([*command, "--psnr", "100"]) == cli.UNREACHED and "No setting tried" in capsys.readouterr().out
    Path("tuned.json").write_text("edited by hand")
    assert cli.main([*command, "--steps", "3"]) == 1 and Path("tuned.json").read_text() == "edited by hand"
    assert cli.main(["tune", "./nowhere", "--steps", "3", "--out", "other.json"]) == 1
    assert 'not "demo", a diffusers folder or a hub name' in capsys.readouterr().err


def test_the_command_line_searches_a_block_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zoo.build("ddim")[0].save_pretrained("model")
    assert cli.main(["tune", "model", "--set", "num_inference_steps=4", "--steps", "3", "--policy", "teacache"]) == 0
    config = holdover.Config.load("tuned.json")
    assert config.steps.polynomial and config.tuned.measured["work"] <= 3


def test_a_token_is_never_saved_with_a_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["tune", "demo", "--steps", "3", "--set", "token=secret"]) == 1
    assert "environment" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_another_job_does_not_replace_a_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        zoo.build("ddim")[0].save_pretrained(name)
    options = ["--set", "num_inference_steps=4", "--steps", "2"]
    assert cli.main(["tune", "first", *options]) == 0
    saved = [Path(name).read_bytes() for name in ("tuned.json", "tuned.study/job.json")]
    for refused in (["second"], ["first", "--set", "eta=0.5"], ["second", "--out", "b.json", "--study", "tuned.study"]):
        assert cli.main(["tune", *refused, *options]) == 1 and "--force" in capsys.readouterr().err
    assert [Path(name).read_bytes() for name in ("tuned.json", "tuned.study/job.json")] == saved
    assert cli.main(["tune", "second", *options, "--force"]) == 0
    assert holdover.Config.load("tuned.json").tuned.model == "second"


def test_notebooks_are_copied_without_replacing_any(tmp_path):
    names = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
    (tmp_path / names[0]).write_text("mine")
    assert cli.main(["notebooks", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == names and (tmp_path / names[0]).read_text() == "mine"

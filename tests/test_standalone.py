"""`Config.to_diffusers`: the same pictures and guards from one file, without Holdover."""

import ast
import inspect
import subprocess
import sys

import numpy as np
import pytest

import alone_program
import holdover
import zoo
from conftest import EAGER, cached, render, same, study_of
from holdover import Config, FixedMask, cli

NEEDED_BY_DIFFUSERS = {"PIL", "diffusers", "numpy", "safetensors", "torch"}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """For each pipeline, what `attach` gives and what the exported file gives in another process."""
    folder = tmp_path_factory.mktemp("exported")
    attached = {}
    for name in zoo.BUILDERS:
        pipe, call = zoo.build(name)
        config = study_of(pipe, call).tune(steps=4).config
        config.to_diffusers(folder / f"plan_{name}.py")
        attached[name] = [cached(pipe, call, config, **each)[0] for each in ({}, alone_program.other_steps(name))]
    done = subprocess.run([sys.executable, alone_program.__file__, folder, *attached], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name: (ours, dict(np.load(folder / f"{name}.npz"))) for name, ours in attached.items()}


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_the_file_gives_what_attach_gives_and_can_be_undone(outputs, name):
    (tuned, other), alone = outputs[name]
    assert same(alone["eager"], tuned) and same(alone["other"], other)
    assert name not in alone_program.COMPILED or np.allclose(alone["compiled"], tuned, atol=1e-4)
    assert same(alone["after"], alone["before"]) and not same(alone["before"], tuned)


@pytest.mark.parametrize("policy", [lambda study: study.fit(3), lambda study: FixedMask.even(3, 8)])
def test_it_imports_only_what_diffusers_brings_and_defines_all_that_it_uses(sd, export, policy):
    exported = export(Config(steps=policy(study_of(*sd))))
    tree = ast.parse(inspect.getsource(exported))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names <= NEEDED_BY_DIFFUSERS
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821,F811", exported.__file__]
    assert subprocess.run(check, check=False).returncode == 0


@pytest.mark.parametrize(
    ("change", "arguments", "words"),
    [
        (None, {"eta": 1.0}, "adds noise"),
        (None, {"guidance_scale": 1.0}, "other guidance"),
        (None, {"guidance_scale": 9.0}, "unmeasured"),
        (None, {"height": 80, "width": 80}, "times larger"),
        (None, {"callback_on_step_end": lambda *args: {"latents": args[-1]["latents"] + 1}}, "callback changed"),
        (lambda pipe: pipe.unet.conv_in.weight.data.mul_(2), {}, "other weights"),
    ],
)
def test_it_has_the_same_guards(sd, export, change, arguments, words):
    pipe, call = sd
    config = study_of(pipe, call).tune(steps=3).config
    if change:
        change(pipe)
    with pytest.warns(UserWarning, match=words):
        expected, report = cached(pipe, call, config, **arguments)
    with export(config).apply(pipe) as applied, pytest.warns(UserWarning, match=words):
        assert same(render(pipe, call, **arguments), expected)
    assert (applied.notes, applied.masks) == (report.last_call.notes, report.masks)
    if "callback" not in words:
        strict = export(config.replace(on_mismatch="error"))
        with strict.apply(pipe), pytest.raises(strict.Mismatch, match=words):
            render(pipe, call, **arguments)


def test_files_and_attach_replace_each_other_and_a_study_sees_past_them(sd, export):
    pipe, call = sd
    plain, kind = render(pipe, call, seed=1), type(pipe)
    masks = ["RSSSRSSS", "RRSRSRSR"]
    first, second = (export(Config(steps=FixedMask(mask=mask)), mask.lower()) for mask in masks)
    expected = cached(pipe, call, FixedMask(mask=masks[1]))[0]
    cache = holdover.attach(pipe, Config(steps=EAGER))
    first.apply(pipe)
    second.apply(pipe)
    assert same(render(pipe, call), expected) and cache.report().calls == 0
    assert same(study_of(pipe, call).references[1].output()[:, 0], np.rint(plain * 255))
    assert cached(pipe, call, EAGER)[1].masks == ["RRSSRSSR"]
    second.remove(pipe)
    assert type(pipe) is kind and same(render(pipe, call, seed=1), plain)


def test_it_holds_no_prompt_and_text_stays_text(sd, export):
    pipe, call = sd
    config = study_of(pipe, {**call, "prompt": "a secret cat"}).tune(steps=3).config
    name = '"""\n\'\\{x} private.txt \u2028 é'
    config = config.replace(tuned=config.tuned.model_copy(update={"model": name, "measured": {name: 1.0}}))
    exported = export(config)
    assert (exported.tuned_on().model, exported.tuned_on().measured) == (name, {name: 1.0})
    assert "secret" not in inspect.getsource(exported)


@pytest.mark.parametrize(
    ("steps", "name", "cause"),
    [
        (None, "a.py", "no step policy"),
        (EAGER, "a.py", "a VelocitySkip"),
        (FixedMask(mask="RS"), "my-plan.py", "could not import"),
        (FixedMask(mask="RS"), "plan.json", "could not import"),
        (FixedMask(mask="RS"), "torch.py", "hide the library"),
        (FixedMask(mask="RS"), "mine.py", "exists"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(tmp_path, steps, name, cause):
    (tmp_path / "mine.py").write_text("precious")
    with pytest.raises((ValueError, FileExistsError), match=cause):
        Config(steps=steps).to_diffusers(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_the_command_line(tmp_path, capsys):
    Config(steps=FixedMask(mask="RSSR")).save(tmp_path / "tuned.json")
    command = ["export", str(tmp_path / "tuned.json"), str(tmp_path / "fast.py")]
    assert [cli.main(command), cli.main(command), cli.main([*command, "--force"])] == [0, 1, 0]
    printed = capsys.readouterr()
    assert "import fast; fast.apply(pipe)" in printed.out and "--force" in printed.err
    assert "'RSSR'" in (tmp_path / "fast.py").read_text(encoding="utf-8")

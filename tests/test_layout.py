"""The folders show the subsystems, imports point one way, and the libraries' private names sit in one module."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import holdover
import zoo
from conftest import EVERYTHING, cached, render, same, study_of
from holdover.pipeline import private

PACKAGE = Path(holdover.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
# A part may import itself, and the parts in the layers before its own.
LAYERS = [
    {"files", "markup", "notebook", "notes", "settings"},
    {"pipeline"},
    {"exact"},
    {"prefix", "steps"},
    {"blocks", "standalone"},
    {"config", "report"},
    {"engine"},
    {"runtime"},
    {"study", "models"},
    {"plots", "jobs"},
    {"ui", "cli"},
]


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported_parts(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "holdover":
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_one_way():
    level = {part: at for at, layer in enumerate(LAYERS) for part in layer}
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in SOURCES}
    assert set(parts.values()) == set(level)
    edges = {(part, other) for path, part in parts.items() for other in imported_parts(path) if other != part}
    assert ("study", "engine") in edges
    assert [(part, other) for part, other in edges if level.get(other, len(LAYERS)) >= level[part]] == []


def test_attaching_imports_nothing_of_studies_or_widgets():
    code = "import sys, holdover; holdover.attach; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "holdover.runtime" in loaded
    assert not {"holdover.study", "holdover.models", "ipywidgets", "matplotlib"} & set(loaded)


def private_names(path):
    """Attributes, imports and text that name something private which is not the package's own."""
    every = list(nodes(path))
    fragments = {part for node in every if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in every:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in fragments:
            yield node.value


def test_private_names_of_the_libraries_are_in_one_module():
    text = "\n".join(path.read_text(encoding="utf-8") for path in SOURCES if path.name != "private.py")
    ours = {*re.findall(r"(?:def |class |self\.|^ *)(_\w+)(?=\(|:| =)", text, re.MULTILINE), "_holdover"}
    ours |= {
        "_asdict",
        "_replace",
        "_class_name",
        "_name_or_path",
        "_bytes",
    }  # of named tuples, model_index.json and reports
    found = {
        path.name: set(filter(re.compile(r"_[A-Za-z]\w*").fullmatch, private_names(path))) - ours for path in SOURCES
    }
    assert "_hf_hook" in found.pop("private.py")
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize("name", private.PROBES)
def test_each_private_name_still_means_what_it_did(name):
    assert private.PROBES[name][1]()


def test_private_names_that_only_a_real_object_shows(wan):
    pipe, _ = wan
    pipe.set_progress_bar_config(desc="mine")
    with private.no_progress_bar(pipe):
        assert pipe.progress_bar(total=1).disable
    with pipe.progress_bar(total=1) as bar:
        assert bar.desc == "mine"
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    flow.set_shift(2.0)
    flow.set_timesteps(4)
    flow.step(torch.ones(1), flow.timesteps[0], torch.ones(1))
    private.count_step(flow)
    assert (private.shift(flow), flow.step_index) == (2.0, 2)
    assert private.attention_implementation(zoo.gemma()) in ("eager", "sdpa")
    pipe.transformer.set_attention_backend("native")
    assert private.attention_backend(pipe.transformer.blocks[0].attn1.processor) == "native"
    assert private.model_config(pipe.vae) is pipe.vae.config
    inner, in_place, patched = (torch.nn.Identity() for _ in range(3))
    wrapper = torch.compile(inner, backend="eager")
    in_place.compile(backend="eager")
    patched.forward = torch.compile(patched.forward, backend="eager")
    assert private.unwrap(wrapper) is inner
    assert list(map(private.is_compiled, [inner, wrapper, in_place, patched])) == [False, True, True, True]
    pipe.vae.clear_cache()
    assert {name for name in private.BOOKKEEPING if "conv" in name or "feat" in name} <= vars(pipe.vae).keys()


@pytest.fixture
def without(monkeypatch):
    def remove(name):
        monkeypatch.setitem(private.PROBES, name, (private.PROBES[name][0], lambda: torch.renamed))
        private.missing.cache_clear()

    yield remove
    private.missing.cache_clear()


def test_without_a_private_name_the_features_step_aside(wan, without):
    plan = study_of(*wan).fit(3)
    without("_hf_hook")
    with pytest.warns(UserWarning, match="computed in full.*`_hf_hook`"):
        output, report = cached(*wan, EVERYTHING.replace(steps=plan))
    assert same(output, render(*wan))
    assert all(each.hits == 0 and "`_hf_hook`" in each.reasons[0] for each in report.caches.values())
    with pytest.raises(holdover.UnsupportedPipeline, match="`_hf_hook`"):
        study_of(*wan)


def test_without_seals_offloaded_weights_are_read_again(without):
    from holdover.exact.checksums import sealed_copy

    without("torch._lazy_clone")
    assert not private.is_copy_on_write(sealed_copy(torch.ones(3), torch.device("cpu")))


def test_a_scheduler_that_counts_its_steps_otherwise_does_not_idle():
    scheduler = diffusers.EulerDiscreteScheduler()
    assert private.can_count_step(scheduler)
    renamed = type("Renamed", (), {"step_index": 0})
    assert not private.can_count_step(renamed())

"""Saving the config on display, and loading one back."""

import os
from html import escape
from pathlib import Path

import ipywidgets as w

from holdover import markup
from holdover.config import Config
from holdover.plots.caches import TITLES
from holdover.standalone.script import check_exportable
from holdover.study.study import Study
from holdover.ui.actions import Actions
from holdover.ui.snippets import Snippets
from holdover.ui.state import Exported, State, caches_of
from holdover.ui.widgets import set_visible

_ALONE = "The file needs only torch and diffusers. It has no exact caches."


def _code(text: str) -> str:
    style = "background:var(--jp-layout-color2,#eee);padding:8px;line-height:1.4;white-space:pre-wrap;margin:0 0 8px"
    return f'<pre style="{style};font-family:var(--jp-code-font-family,monospace)">{escape(text)}</pre>'


def _steps_in(config: Config) -> str:
    return str(config.steps or "the exact caches")


def _settings_table(config: Config) -> str:
    rows = [("Steps", config.steps or "all computed")]
    for name, title in TITLES.items():
        cache = getattr(config, name)
        rows.append((title, "off" if cache is None else markup.size(cache.budget)))
    return markup.table(rows)


def _exportable(state: State) -> Config:
    config = state.config
    if state.why_stale is not None:
        raise ValueError(f"{state.why_stale} Run the setting again before you export it.")
    return config


def _config_path(typed: Path) -> Path:
    return typed.with_suffix(".json") if typed.suffix == ".py" else typed


def _script_path(typed: Path) -> Path:
    return typed.parent / f"{typed.stem}.py"


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def _file_note(state: State, path: Path, button: str) -> str:
    """Whether the file that some code reads holds what is on display."""
    known = state.exported.get(path)
    if known is None or known.stamp != _stamp(path):
        return markup.notes([f"Press “{button}” to write {path} before you run this."], "info")
    held = known.config
    if held.steps != state.config.steps:
        return markup.notes([f"{path} holds an earlier config, with {_steps_in(held)}. Press “{button}” again."])
    if path.suffix != ".py" and caches_of(held) != state.caches:
        return markup.notes([f"{path} holds other budgets or caches. Press “{button}” again."])
    return markup.notes([f"{path} holds this config."], "success")


def _stand_alone(state: State, snippets: Snippets) -> str:
    path = _script_path(state.path)
    try:
        check_exportable(state.config.steps)
        code = snippets.alone(path)
    except ValueError as refusal:
        return markup.hint(str(refusal))
    return markup.hint(_ALONE) + _file_note(state, path, "Export as Python") + _code(code)


def _server_options(config: Config) -> str:
    try:
        export = config.to_vllm_omni()
    except ValueError as refusal:
        return markup.hint(str(refusal))
    return markup.hint(export.note) + _code(export.command_line)


class ExportTab:
    def __init__(self, actions: Actions, study: Study) -> None:
        self._actions = actions
        self._screen = screen = actions.screen
        self._study = study
        self._asked_for = Path()  # the file that the user was last asked about replacing
        widgets = screen.widgets

        self.path = widgets.make(
            w.Text,
            str(screen.state.path),
            description="File",
            tooltip="Where to save or load, from the notebook's folder",
            style={"description_width": "initial"},
            layout={"flex": "1", "min_width": "0"},
        )
        self.save = widgets.make(
            w.Button,
            description="Export",
            tooltip="Save the config on display as JSON",
            button_style="primary",
            layout={"width": "90px"},
        )
        self.save_script = widgets.make(
            w.Button, description="Export as Python", tooltip="One file that runs a plan or mask without Holdover"
        )
        self.load = widgets.make(
            w.Button, description="Load", tooltip="Put this file's settings on the sliders", layout={"width": "90px"}
        )
        self.message = widgets.make(w.HTML)
        self.replace = widgets.make(
            w.Button, description="Replace the file", tooltip="What it holds now is lost", button_style="warning"
        )
        self.details = widgets.make(w.HTML)
        file_row = widgets.make(w.HBox, [self.path, self.save, self.save_script, self.load])
        message_row = widgets.make(w.HBox, [self.message, self.replace], layout={"align_items": "center"})
        self.view = widgets.make(w.VBox, [file_row, message_row, self.details])
        self._say(None)

        screen.on_click(self.save, lambda: self._save(_config_path(self._typed())))
        screen.on_click(self.save_script, lambda: self._save(_script_path(self._typed())))
        screen.on_click(self.replace, lambda: self._save(self._asked_for, replace=True))
        screen.on_click(self.load, self._load)
        screen.on_move(self.path, self._path_typed)

    def _typed(self) -> Path:
        if not self.path.value.strip():
            raise ValueError("Type a file's name first, such as tuned.json.")
        return self._screen.state.path

    def _path_typed(self, text: str) -> None:
        self._say(None)
        self._screen.change(path=Path(os.path.expanduser(text.strip() or State.path)))

    def _say(self, text: str | None, is_question: bool = False) -> None:
        self.message.value = markup.notes([text] if text else [], "warn" if is_question else "success")
        set_visible(self.replace, is_question)

    def _begin(self) -> None:
        self._say(None)
        self._actions.worker.clear_messages()

    def _note_file(self, path: Path, config: Config) -> None:
        self._screen.change(exported={**self._screen.state.exported, path: Exported(config, _stamp(path))})

    def _save(self, path: Path, replace: bool = False) -> None:
        self._begin()
        self._actions.look_around()
        config = _exportable(self._screen.state)
        if path.is_file() and not replace:
            self._asked_for = path
            self._say(f"{path} exists. Replace it, or type another name.", is_question=True)
            return
        if path.suffix == ".py":
            config.to_diffusers(path, overwrite=replace)
        else:
            config.save(path)
        self._note_file(path, config)
        self._say(f"Saved {_steps_in(config)} to {path}.")

    def _load(self) -> None:
        self._begin()
        path = self._typed()
        if path.suffix == ".py":
            raise ValueError("A Python file is never run to load it. Type the name of a config, such as tuned.json.")
        config = Config.load(path)
        self._actions.load(config)
        self._note_file(path, config)
        self._say(f"Loaded {_steps_in(config)} from {path}.")

    def draw(self, state: State) -> None:
        if state.tab != "Export":
            self._say(None)
            return
        for button in (self.save, self.save_script):
            button.disabled = state.is_stale or not state.has_config
        try:
            config = _exportable(state)
        except ValueError as not_ready:
            self.details.value = markup.notes([str(not_ready)], "info")
            return
        assert state.scored is not None
        snippets = Snippets(self._study, state.scored.sample.result.reference.call)
        path = _config_path(state.path)
        sections = {
            "In Python": _file_note(state, path, "Export") + _code(snippets.with_holdover(path)),
            "Without Holdover": _stand_alone(state, snippets),
            "In vLLM-Omni": _server_options(config),
        }
        headed = [f"<b>{title}</b>{section}" for title, section in sections.items()]
        self.details.value = _settings_table(config) + "".join(headed)

"""Saving the config on display, and loading one back."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path

import ipywidgets as w
from traitlets import Bunch

from holdover import markup
from holdover.config import Config
from holdover.standalone.script import check_exportable, module_name
from holdover.ui.budgets_tab import TITLES, budgets_of
from holdover.ui.widgets import WidgetGroup, set_visible

_SNIPPET = """import holdover

with holdover.attach(pipe, holdover.Config.load({path!r})) as cache:
    output = pipe(...)
cache.report()"""
_ALONE = """import {name}

{name}.apply(pipe)  # {name}.remove(pipe) undoes it
output = pipe(...)"""


def _code(text: str) -> str:
    style = "background:var(--jp-layout-color2,#eee);padding:8px;line-height:1.4;white-space:pre-wrap;margin:0 0 8px"
    return f'<pre style="{style};font-family:var(--jp-code-font-family,monospace)">{escape(text)}</pre>'


def _settings_table(config: Config) -> str:
    rows = [("Steps", config.steps or "all computed")]
    for name, budget in budgets_of(config).items():
        rows.append((TITLES[name], markup.size(budget)))
    return markup.table(rows)


def _stand_alone(config: Config, path: Path) -> str:
    try:
        check_exportable(config.steps)
        name = module_name(path)
    except ValueError as refusal:
        return markup.notes([str(refusal)], "info")
    note = f"“Export as Python” writes {path.name}, which needs only torch and diffusers. It has no exact caches."
    return _code(_ALONE.format(name=name)) + markup.notes([note], "info")


def _server_options(config: Config) -> str:
    try:
        export = config.to_vllm_omni()
    except ValueError as refusal:
        return markup.notes([str(refusal)], "info")
    return _code(export.command_line) + markup.notes([export.note], "info")


class ExportTab:
    def __init__(
        self,
        widgets: WidgetGroup,
        get_config: Callable[[], Config],
        set_config: Callable[[Config], None],
        showing_errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._get_config = get_config
        self._set_config = set_config
        self._showing_errors = showing_errors
        self._asked_for = Path()  # the file that the user was last asked about replacing

        self.path = widgets.make(
            w.Text, "tuned.json", description="File", style={"description_width": "initial"}, layout={"flex": "1"}
        )
        self.save = widgets.make(w.Button, description="Export", button_style="primary")
        self.save_script = widgets.make(
            w.Button, description="Export as Python", tooltip="One file that runs the plan without Holdover"
        )
        self.load = widgets.make(w.Button, description="Load", tooltip="Put this file's settings on the sliders")
        self.message = widgets.make(w.HTML)
        self.replace = widgets.make(
            w.Button, description="Replace the file", button_style="warning", layout={"display": "none"}
        )
        self.details = widgets.make(w.HTML)
        file_row = widgets.make(w.HBox, [self.path, self.save, self.save_script, self.load])
        message_row = widgets.make(w.HBox, [self.message, self.replace])
        self.view = widgets.make(w.VBox, [file_row, message_row, self.details])

        self.save.on_click(lambda _: self._save(Path(self.path.value)))
        self.save_script.on_click(lambda _: self._save(self._script_path))
        self.replace.on_click(lambda _: self._save(self._asked_for, replace=True))
        self.load.on_click(lambda _: self._load())
        self.path.observe(self._path_typed, "value")

    @property
    def _script_path(self) -> Path:
        path = Path(self.path.value)
        return path.parent / f"{path.stem}.py"

    def _path_typed(self, _: Bunch) -> None:
        self._clear_message()
        self.refresh()

    def _clear_message(self) -> None:
        self.message.value = ""
        set_visible(self.replace, False)

    def _say(self, text: str) -> None:
        self.message.value = markup.notes([text], "success")

    def _ask_to_replace(self, path: Path) -> None:
        self._asked_for = path
        self.message.value = markup.notes([f"{path} exists. Replace it, or type another name."], "warn")
        set_visible(self.replace, True)

    def _save(self, path: Path, replace: bool = False) -> None:
        self._clear_message()
        with self._showing_errors():
            config = self._get_config()
            if path.expanduser().is_file() and not replace:
                self._ask_to_replace(path)
                return
            if path.suffix == ".py":
                config.to_diffusers(path, overwrite=replace)
            else:
                config.save(path)
            self._say(f"Saved {config.steps or 'the exact caches'} to {path}.")

    def _load(self) -> None:
        self._clear_message()
        with self._showing_errors():
            self._set_config(Config.load(self.path.value))
            self._say(f"Loaded {self.path.value}.")

    def refresh(self) -> None:
        try:
            config = self._get_config()
        except ValueError as not_ready:
            self.details.value = markup.notes([str(not_ready)], "info")
            return
        sections = {
            "In Python": _code(_SNIPPET.format(path=re.sub(r"\.py$", ".json", self.path.value))),
            "Without Holdover": _stand_alone(config, self._script_path),
            "In vLLM-Omni": _server_options(config),
        }
        headed = [f"<b>{title}</b>{section}" for title, section in sections.items()]
        self.details.value = _settings_table(config) + "".join(headed)

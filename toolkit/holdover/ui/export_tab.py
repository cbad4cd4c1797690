"""Saving the config on display, and loading one back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path

import ipywidgets as w
from traitlets import Bunch

from holdover import markup
from holdover.config import Config
from holdover.ui.budgets_tab import TITLES, budgets_of
from holdover.ui.widgets import WidgetGroup, set_visible

_SNIPPET = """import holdover

with holdover.attach(pipe, holdover.Config.load({path!r})) as cache:
    output = pipe(...)
cache.report()"""


def _code(text: str) -> str:
    style = "background:var(--jp-layout-color2,#eee);padding:8px;line-height:1.4;white-space:pre-wrap;margin:0 0 8px"
    return f'<pre style="{style};font-family:var(--jp-code-font-family,monospace)">{escape(text)}</pre>'


def _settings_table(config: Config) -> str:
    rows = [("Steps", config.steps or "all computed")]
    for name, budget in budgets_of(config).items():
        rows.append((TITLES[name], markup.size(budget)))
    return markup.table(rows)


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

        self.path = widgets.make(
            w.Text, "tuned.json", description="File", style={"description_width": "initial"}, layout={"flex": "1"}
        )
        self.save = widgets.make(w.Button, description="Export", button_style="primary")
        self.load = widgets.make(w.Button, description="Load", tooltip="Put this file's settings on the sliders")
        self.message = widgets.make(w.HTML)
        self.replace = widgets.make(
            w.Button, description="Replace the file", button_style="warning", layout={"display": "none"}
        )
        self.details = widgets.make(w.HTML)
        file_row = widgets.make(w.HBox, [self.path, self.save, self.load])
        message_row = widgets.make(w.HBox, [self.message, self.replace])
        self.view = widgets.make(w.VBox, [file_row, message_row, self.details])

        self.save.on_click(lambda _: self._save(replace=False))
        self.replace.on_click(lambda _: self._save(replace=True))
        self.load.on_click(lambda _: self._load())
        self.path.observe(self._path_typed, "value")

    def _path_typed(self, _: Bunch) -> None:
        self._clear_message()
        self.refresh()

    def _clear_message(self) -> None:
        self.message.value = ""
        set_visible(self.replace, False)

    def _say(self, text: str) -> None:
        self.message.value = markup.notes([text], "success")

    def _ask_to_replace(self) -> None:
        self.message.value = markup.notes([f"{self.path.value} exists. Replace it, or type another name."], "warn")
        set_visible(self.replace, True)

    def _save(self, replace: bool) -> None:
        self._clear_message()
        with self._showing_errors():
            config = self._get_config()
            path = Path(self.path.value).expanduser()
            if path.is_file() and not replace:
                self._ask_to_replace()
                return
            config.save(path)
            self._say(f"Saved {config.steps or 'the exact caches'} to {self.path.value}.")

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
        table = _settings_table(config)
        snippet = _code(_SNIPPET.format(path=self.path.value))
        server = _server_options(config)
        self.details.value = f"{table}<b>In Python</b>{snippet}<b>In vLLM-Omni</b>{server}"

"""Saving the config on display, and loading one back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path

import ipywidgets as w

from holdover import markup
from holdover.config import Config
from holdover.ui.budgets_tab import TITLES

_SNIPPET = """import holdover

with holdover.attach(pipe, holdover.Config.load({path!r})) as cache:
    output = pipe(...)
cache.report()"""


def _code(text: str) -> str:
    style = "background:var(--jp-layout-color2,#eee);padding:8px;line-height:1.4;white-space:pre-wrap;margin:0 0 8px"
    return f'<pre style="{style};font-family:var(--jp-code-font-family,monospace)">{escape(text)}</pre>'


class ExportTab:
    def __init__(
        self,
        config: Callable[[], Config],
        load: Callable[[Config], None],
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._config, self._guard = config, guard
        self.path = w.Text(
            "tuned.json", description="File", style={"description_width": "initial"}, layout={"flex": "1"}
        )
        self.save = w.Button(description="Export", button_style="primary")
        self.load = w.Button(description="Load", tooltip="Put this file's settings on the sliders")
        self.replace = w.Button(description="Replace the file", button_style="warning", layout={"display": "none"})
        self.message, self.details = w.HTML(), w.HTML()
        self.view = w.VBox(
            [w.HBox([self.path, self.save, self.load]), w.HBox([self.message, self.replace]), self.details]
        )
        self.save.on_click(lambda _: self._save(replace=False))
        self.replace.on_click(lambda _: self._save(replace=True))
        self.load.on_click(lambda _: self._load(load))
        self.path.observe(lambda _: (self._say(""), self.refresh()), "value")

    def _say(self, text: str, asking: bool = False) -> None:
        self.message.value = markup.notes([text] if text else [], "warn" if asking else "success")
        self.replace.layout.display = None if asking else "none"

    def _save(self, replace: bool) -> None:
        self._say("")
        with self._guard():
            config, path = self._config(), Path(self.path.value).expanduser()
            if path.is_file() and not replace:
                self._say(f"{self.path.value} exists. Replace it, or type another name.", asking=True)
                return
            config.save(path)
            self._say(f"Saved {config.steps or 'the exact caches'} to {self.path.value}.")

    def _load(self, load: Callable[[Config], None]) -> None:
        self._say("")
        with self._guard():
            load(Config.load(self.path.value))
            self._say(f"Loaded {self.path.value}.")

    def refresh(self) -> None:
        try:
            config = self._config()
        except ValueError as nothing:
            self.details.value = markup.notes([str(nothing)], "info")
            return
        try:
            export = config.to_vllm_omni()
            server = _code(export.command_line) + markup.notes([export.note], "info")
        except ValueError as refusal:
            server = markup.notes([str(refusal)], "info")
        rows = [("Steps", config.steps or "all computed")]
        rows += [(title, markup.size(part.budget)) for name, title in TITLES.items() if (part := getattr(config, name))]
        snippet = _code(_SNIPPET.format(path=self.path.value))
        self.details.value = f"{markup.table(rows)}<b>In Python</b>{snippet}<b>In vLLM-Omni</b>{server}"

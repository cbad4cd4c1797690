"""A line that says what is out of date, beside the button that mends it."""

from collections.abc import Callable

import ipywidgets as w

from holdover import markup
from holdover.ui.recipes import Foreign
from holdover.ui.screen import Screen
from holdover.ui.state import State
from holdover.ui.widgets import set_visible

Notice = tuple[str, str]  # the text, and the button's label if there is a remedy


def result_notice(state: State) -> Notice | None:
    if state.is_working:
        return None
    if state.trial is None:
        return "Nothing has been scored yet. The work that was finished is kept.", "Continue"
    if state.why_stale is not None:
        return state.why_stale, "" if isinstance(state.setting, Foreign) else "Run again"
    if state.has_other_caches:
        return "The speed-up was measured with other budgets or caches. The quality holds.", "Time it"
    if not state.trial.timed and state.trial.candidate is not None:
        return "The speed-up is an estimate from the count of denoiser calls.", "Time it"
    return None


def recording_notice(state: State) -> Notice | None:
    if state.is_recording_current:
        return None
    if state.is_working:
        return "The curves below will follow once the work above is done.", ""
    if state.is_stale:
        return "The lookups can be recorded once there is a current result.", ""
    if state.recording is None:
        return "The lookups have not been recorded yet.", "Record"
    return "These figures were recorded under other steps or caches.", "Record"


class Banner:
    def __init__(self, screen: Screen, notice: Callable[[State], Notice | None], mend: Callable[[], None]) -> None:
        self._notice = notice
        widgets = screen.widgets
        self.text = widgets.make(w.HTML, layout={"flex": "1", "min_width": "0"})
        self.button = widgets.make(
            w.Button, tooltip="Bring this up to date", button_style="warning", layout={"width": "90px", "flex": "none"}
        )
        self.view = widgets.make(w.HBox, [self.text, self.button], layout={"align_items": "center"})
        screen.on_click(self.button, mend)

    def draw(self, state: State) -> None:
        text, label = self._notice(state) or ("", "")
        self.text.value = markup.notes([text] if text else [])
        self.button.description = label
        set_visible(self.button, bool(label))
        set_visible(self.view, bool(text))

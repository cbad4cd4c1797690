"""The little that the package needs to know of the notebook that it may be running in."""

import sys
from typing import Any

# Once a widget's kernel has gone, JupyterLab shows "model not found" in its place: an output with no element inside.
_TIDYING = """<style class="holdover-tidy">
.jp-OutputArea:has(.holdover-tidy) .jp-OutputArea-child:has(> .jupyter-widgets):not(:has(> .jupyter-widgets > *)) {
  display: none;
}
.jp-OutputArea:not(:has(.holdover-tuner)) .holdover-ended { display: block !important; }
</style>"""


def shell() -> Any:
    """IPython's shell if this is a notebook's kernel, or else None."""
    found = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return found if hasattr(found, "kernel") else None


def show_html(html: str, **options: Any) -> Any:
    from IPython.display import display

    return display({"text/html": html}, raw=True, **options)


def hide_dead_widgets(instead: str = "") -> None:
    """In this cell's output, such as the libraries' progress bars. `instead` shows where no tuner is running."""
    if shell() is not None:
        note = f'<div class="holdover-ended" style="display:none">{instead}</div>' if instead else ""
        show_html(_TIDYING + note)

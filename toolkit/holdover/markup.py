"""Small HTML pieces for objects that display themselves. Everything passed in is escaped."""

from collections.abc import Iterable, Sequence
from html import escape


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def shorten(text: str, width: int) -> str:
    """Also of a script without spaces, of which `textwrap` would keep nothing."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 1].rstrip()}…"


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if amount < 1024:
            digits = 3 if amount < 999 else 4
            return f"{amount:.{digits}g} {unit}"
        amount /= 1024
    return f"{amount:.3g} GiB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        opening = f'<{tag} style="text-align:left;padding:2px 16px 2px 4px;overflow-wrap:break-word">'
        return "<tr>" + "".join(f"{opening}{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    head = f"<thead>{row(header, 'th')}</thead>" if header else ""
    body = "".join(row(cells, "td") for cells in rows)
    return f'<table style="margin:4px 0;table-layout:auto;line-height:1.4">{head}<tbody>{body}</tbody></table>'


def notes(lines: Iterable[str], kind: str = "warn") -> str:
    style = f"border-left:3px solid var(--jp-{kind}-color1,#d9822b);padding:2px 8px;margin:3px 0;line-height:1.4"
    return "".join(f'<div style="{style};white-space:pre-wrap">{escape(line)}</div>' for line in lines)


def hint(text: str) -> str:
    return f'<div style="color:var(--jp-ui-font-color2);line-height:1.35;margin:2px 0 6px">{escape(text)}</div>'


def progress(share: float | None, text: str) -> str:
    """A bar beside a line of text. Without a share it shows only that work is going on."""
    value = "" if share is None else f' value="{share:.3f}"'
    line = (
        f'<span role="status" style="white-space:nowrap;overflow:hidden;text-overflow:ellipsis">{escape(text)}</span>'
    )
    bar = f'<progress{value} style="flex:none;width:140px"></progress>'
    return f'<div style="display:flex;align-items:center;gap:10px">{bar}{line}</div>'


def strip(mask: str) -> str:
    """A row of steps: filled where computed, hollow where skipped."""
    cells = mask.replace("R", "●").replace("P", "◐").replace("S", "·")
    style = "font-family:monospace;line-height:1.3;overflow-wrap:anywhere"
    return f'<div style="{style}" title="● computed, ◐ in part, · skipped">{cells}</div>'

"""Keeping the libraries' logs readable while a study makes the same call many times."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LIBRARIES = ("diffusers", "transformers")
_MODULAR = "diffusers.modular_pipelines.modular_pipeline"


class LibraryLogs:
    """Lets each message through once, such as that a prompt was truncated."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()

    @contextmanager
    def filtered(self) -> Iterator[None]:
        thread = threading.get_ident()
        latest: logging.LogRecord | None = None  # that was let through, which every handler is then to get

        def is_wanted(record: logging.LogRecord) -> bool:
            nonlocal latest
            if record.thread != thread or record is latest:
                return True
            if record.name == _MODULAR and record.levelno >= logging.ERROR:
                return False  # each block logs the traceback of an error on its way out, even of a time limit
            text = str(record.msg), str(record.args)
            if text in self._seen:
                return False
            self._seen.add(text)
            latest = record
            return True

        with ExitStack() as stack:
            for name in _LIBRARIES:
                for handler in logging.getLogger(name).handlers:
                    handler.addFilter(is_wanted)
                    stack.callback(handler.removeFilter, is_wanted)
            yield

"""Holding a tuner at one stage of its work, so that a test can act in the middle of it."""

import time

from conftest import as_watcher
from holdover.study import progress


def hold_at(pipe, stage):
    """The denoiser waits for as long as `stage()` gives some words of the tuner's status. Cancel still works."""

    def hook(*_):
        worker = progress.current()
        while worker.is_in_background and (words := stage()) and words in worker.status.value:
            worker.check()
            worker.do_chores()
            time.sleep(0.02)

    pipe.transformer.register_forward_pre_hook(as_watcher(hook))


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never came"
        time.sleep(0.02)

"""Adding up stretches of device time without making the device wait."""

import time
from typing import Any

import torch

from holdover.pipeline.devices import synchronize
from holdover.pipeline.hooks import Args, Forward, Kwargs


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._seconds = 0.0
        self.count = 0

    def _event(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _now(self) -> float:
        synchronize(self._device)
        return time.perf_counter()

    def time(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self.count += 1
        if self._device.type == "cuda":
            first = self._event()
            output = forward(*args, **kwargs)
            self._events.append((first, self._event()))
        else:
            start = self._now()
            output = forward(*args, **kwargs)
            self._seconds += self._now() - start
        return output

    def total(self) -> float:
        """Once the device has finished."""
        return self._seconds + sum(first.elapsed_time(last) for first, last in self._events) / 1000

"""Loading layer by layer, while the layers that have arrived compute."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from holdover.pipeline.values import tensors


class LoadError(RuntimeError):
    """A layer did not arrive: its load failed or was cancelled."""


@dataclass
class LayerTimes:
    """Seconds since the load began."""

    started: float | None = None
    loaded: float | None = None
    needed: float | None = None  # when it was first waited for
    received: float | None = None  # when that wait ended


class LayerLoad:
    """Calls `load(0)`, `load(1)`, ... on a worker thread, which on CUDA copies on a side stream.

    A layer's future resolves only after that layer's own event, so a copy that failed or is still in flight never
    counts as done, and the waiting thread never blocks in a synchronisation that ignores its timeout.
    """

    def __init__(self, load: Callable[[int], Any], layers: int, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.times = [LayerTimes() for _ in range(layers)]
        self.callback_errors: list[Exception] = []
        self._origin = time.perf_counter()
        self._stream = None
        if self.device.type == "cuda":
            self._stream = torch.cuda.Stream(self.device)
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        worker = ThreadPoolExecutor(1, thread_name_prefix="holdover-load")
        self._futures = [worker.submit(self._load, load, layer) for layer in range(layers)]
        worker.shutdown(wait=False)

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _load(self, load: Callable[[int], Any], layer: int) -> Any:
        self.times[layer].started = self._now()
        on_stream = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with torch.no_grad(), on_stream:
            value = load(layer)
            if self._stream is not None:
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        self.times[layer].loaded = self._now()
        return value

    def _future(self, layer: int) -> Future[Any]:
        if not 0 <= layer < len(self._futures):
            raise IndexError(f"There is no layer {layer}: this load has {len(self._futures)}.")
        return self._futures[layer]

    def wait(self, layer: int, timeout: float | None = None) -> Any:
        """The layer's value. Raises `TimeoutError` after `timeout` seconds, or `LoadError`."""
        future = self._future(layer)
        times = self.times[layer]
        if times.needed is None:
            times.needed = self._now()
        try:
            error = future.exception(timeout)
        except CancelledError:
            raise LoadError(f"the load of layer {layer} was cancelled") from None
        except TimeoutError:
            raise TimeoutError(f"layer {layer} did not load within {timeout:g} s") from None
        if error is not None:
            raise LoadError(f"layer {layer} failed to load: {error}") from error
        if times.received is None:
            times.received = self._now()
        if self._stream is not None:
            for tensor in tensors(future.result()):
                if tensor.is_cuda:  # allocated on the side stream, which could otherwise reuse it too early
                    tensor.record_stream(torch.cuda.current_stream(self.device))
        return future.result()

    def wait_all(self, timeout: float | None = None) -> list[Any]:
        """Every layer's value, within one `timeout` for them all."""
        layers = range(len(self._futures))
        if timeout is None:
            return [self.wait(layer) for layer in layers]
        end = self._now() + timeout
        return [self.wait(layer, max(0.0, end - self._now())) for layer in layers]

    def when_done(self, callback: Callable[[LoadError | None], object], layer: int | None = None) -> None:
        """Call `callback(error)` once a layer, or by default every layer, has arrived or failed.

        It runs at once if that has happened, and never under a lock. What it raises goes to `callback_errors`.
        """
        watched = self._futures if layer is None else [self._future(layer)]
        if watched:
            watched[-1].add_done_callback(lambda _: self._notify(callback, watched))
        else:
            self._notify(callback, watched)

    def _notify(self, callback: Callable[[LoadError | None], object], watched: list[Future[Any]]) -> None:
        causes = (future.exception() if future.done() and not future.cancelled() else "cancelled" for future in watched)
        cause = next((cause for cause in causes if cause is not None), None)
        try:
            callback(None if cause is None else LoadError(f"the load did not finish: {cause}"))
        except Exception as error:
            self.callback_errors.append(error)

    def cancel(self) -> None:
        """Drop the layers that have not started."""
        for future in self._futures:
            future.cancel()

    @property
    def hidden(self) -> float:
        """The share of the load time that nobody spent waiting."""
        loading = sum(t.loaded - t.started for t in self.times if t.loaded is not None and t.started is not None)
        waiting = sum(t.received - t.needed for t in self.times if t.received is not None and t.needed is not None)
        return max(0.0, 1 - waiting / loading) if loading else 0.0

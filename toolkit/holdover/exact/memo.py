"""The one memoiser: recall a result by its key, or compute it and keep it if it would come out the same again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from holdover.exact.keys import Unkeyable
from holdover.pipeline.devices import random_state, timed

RANDOM = "a module draws random numbers, as dropout does in training mode"


class Recalled(NamedTuple):
    output: Any
    hit: bool = False
    repeatable: bool = True  # whether the key decides the output
    size: int = 0  # where it was computed
    seconds: float = 0.0  # likewise


class Memo:
    """Subclasses say where results are kept."""

    def __init__(self) -> None:
        self.hits = 0
        self.misses = 0
        self.reasons: dict[str, None] = {}

    def step_aside(self, reason: object) -> None:
        self.reasons[str(reason)] = None

    def fetch(self, key: bytes) -> Any:
        """A copy of the result, so that the caller cannot spoil it, or None."""
        raise NotImplementedError

    def keep(self, key: bytes, output: Any) -> int:
        """Keep a copy of the result if there is room, and return its size."""
        raise NotImplementedError

    def recall(
        self,
        key: bytes,
        work: Callable[[], Any],
        device: torch.device,
        check: Callable[[], None] = lambda: None,
        profile: bool = False,
    ) -> Recalled:
        """`check` runs after a miss, and raises `Unkeyable` if the work did more than give its result."""
        output = self.fetch(key)
        if output is not None:
            self.hits += 1
            return Recalled(output, hit=True)
        self.misses += 1
        random = random_state(device)
        output, seconds = timed(work, device if profile else None)
        try:
            if random != random_state(device):
                raise Unkeyable(RANDOM)
            check()
        except Unkeyable as reason:
            self.step_aside(reason)
            return Recalled(output, repeatable=False)
        return Recalled(output, size=self.keep(key, output), seconds=seconds)

"""Running a little of a reference again, to see whether the pipeline still gives it."""

import enum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from holdover.engine import UNCACHED, Engine
from holdover.exact.keys import content, digest
from holdover.steps.basis import Basis
from holdover.steps.mask import FixedMask
from holdover.steps.policy import Trajectory
from holdover.steps.request import Request
from holdover.study.metrics import pixels
from holdover.study.recording import gram, without_blanks
from holdover.study.references import Reference
from holdover.study.runner import Runner, stop

_SUM_ORDER = 1e-10  # float64 sums of the same products differ by no more


class Depth(enum.IntEnum):
    FIRST_STEP = enum.auto()  # the encoders, one step and the solver
    DECODE = enum.auto()  # also the first step of each later trajectory, and the decoder
    SPOTS = enum.auto()  # also a middle step and the last
    WHOLE = enum.auto()


class Replay(NamedTuple):
    matches: bool
    digest: bytes  # of all that was compared
    first: Tensor | None  # the latent after the first step
    bases: list[Basis]


class _Replayed(Trajectory):
    """Computes the `checked` steps, each from the recorded latent, and ends on the recorded result."""

    is_fixed = True

    def __init__(self, session: "_Session", index: int, checked: set[int], steps: int) -> None:
        super().__init__(FixedMask(mask="".join("R" if step in checked else "S" for step in range(steps))), steps)
        self._session = session
        self._index = index
        self._checked = checked

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        session = self._session
        if self.step - 1 in self._checked:
            session.compare(self._index, self.step - 1, self.velocities[-1][:, : latent.shape[1]], stepped)
        if not session.is_comparable(self._index, stepped):
            return stepped
        if self.step in self._checked or self.step == session.reference.trajectories[self._index].steps:
            # In the pipeline's own memory layout, which chooses its kernels.
            return torch.empty_like(stepped).copy_(session.reference.latent(self._index, self.step))
        return stepped


class _Session:
    def __init__(self, reference: Reference, depth: Depth) -> None:
        self.reference = reference
        self.depth = depth
        self.matches = True
        self.seen: list[bytes] = []
        self.first: Tensor | None = None
        self.bases: list[Basis] = []
        self._comparable: dict[int, bool] = {}
        self._started = 0

    def start(self, request: Request) -> Trajectory:
        index = self._started
        self._started += 1
        if self.reference.record.basis is None:
            self.bases.append(request.basis)
        recorded = self.reference.trajectories[index : index + 1]
        checked = {0}
        if not recorded or recorded[0].schedule.compare(request.schedule)[0]:
            self._comparable[index] = False
        elif index == 0 and self.depth >= Depth.SPOTS:
            checked |= {recorded[0].steps // 2, recorded[0].steps - 1}
        return _Replayed(self, index, checked, len(request.schedule.timesteps))

    def is_comparable(self, index: int, latent: Tensor) -> bool:
        if index not in self._comparable:
            self._comparable[index] = self.reference.latent(index, 0).shape == latent.shape
        return self._comparable[index]

    def _has_recorded_velocity(self, index: int, step: int, velocity: Tensor) -> bool:
        """Velocities are not kept, but their products with themselves and the latents are."""
        reference = self.reference
        at = torch.tensor([step, reference.trajectories[index].steps + 1 + step])
        blank = [] if reference.record.migrated else reference.blank
        products = gram([without_blanks(each, blank) for each in (reference.latent(index, step), velocity.cpu())])
        return torch.allclose(products, reference.gram(index)[at[:, None], at], 0, _SUM_ORDER * float(products.max()))

    def compare(self, index: int, step: int, velocity: Tensor, stepped: Tensor) -> None:
        self.seen.append(content(velocity))
        self.matches &= self.is_comparable(index, stepped) and self._has_recorded_velocity(index, step, velocity)
        if self.first is None:
            self.first = stepped.to("cpu", copy=True)
            self.matches = self.matches and torch.equal(self.first, self.reference.latent(0, 1))
            if self.depth is Depth.FIRST_STEP or not self.matches:
                stop(self.reference.call)


def replay(runner: Runner, reference: Reference, depth: Depth) -> Replay:
    """A reference whose loop could not be followed has no steps to check, and is run whole."""
    session = _Session(reference, depth)
    is_whole = depth is Depth.WHOLE or not reference.trajectories
    start = None if is_whole else session.start
    with np.errstate(invalid="ignore"):
        done = runner.execute(reference.call, Engine(UNCACHED, measuring=True), start=start)
    if done.output is not None:
        output = pixels(done.output)[0]
        session.seen.append(digest(output))
        session.matches &= np.array_equal(output, reference.folder.tensor(reference.name, "output"))
    return Replay(session.matches, digest(session.seen), session.first, session.bases)


def has_recorded_latents(reference: Reference) -> bool:
    """For version 1 files, which have no checksums: each latent's mean square is in the Gram matrix."""
    for index, trajectory in enumerate(reference.trajectories):
        products = reference.gram(index)
        squares = torch.cat([gram([reference.latent(index, step)])[0] for step in range(trajectory.steps + 1)])
        if not (squares.any() and torch.allclose(products, products.T, _SUM_ORDER, _SUM_ORDER)):
            return False
        if not torch.allclose(squares, products.diagonal()[: len(squares)], _SUM_ORDER, 0):
            return False
    return True

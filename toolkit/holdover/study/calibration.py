"""Letting a policy fit some of its own fields to the calls to fit on."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from holdover.config import Config
from holdover.steps.policy import Rows, StepPolicy, Trajectory, is_built_in
from holdover.steps.request import Request
from holdover.study.calls import Call
from holdover.study.folder import Folder
from holdover.study.ranks import Dealer, Reach
from holdover.study.records import Measurements
from holdover.study.references import Reference
from holdover.study.runner import Runner, Share


def can_calibrate(policy: object) -> bool:
    return isinstance(policy, StepPolicy) and type(policy).calibrate is not StepPolicy.calibrate


def awaits_calibration(policy: StepPolicy | None) -> bool:
    return policy is not None and can_calibrate(policy) and any(value is None for _, value in policy)


class Calibrator:
    def __init__(self, runner: Runner, folder: Folder, dealer: Dealer) -> None:
        self._runner = runner
        self._folder = folder
        self._dealer = dealer

    def _measure(self, policy: StepPolicy, reference: Reference, reach: Reach) -> Measurements:
        rows: Rows = []

        def start(request: Request) -> Trajectory:
            run = policy.start(len(request.schedule.timesteps), request)
            run.rows = rows
            return run

        def observe(latent: Tensor, steps: int) -> None:
            reach(steps / reference.record.steps)
            reference.stop_before_decoding(latent, steps)

        engine = self._runner.untimed_engine(Config(steps=policy))
        ask = policy.opening if policy.may_open else None
        self._runner.execute(reference.call, engine, share=Share.IF_EXACT, start=start, ask=ask, observe=observe)
        return Measurements(rows=[row for row in rows if np.isfinite(row).all()])

    def calibrated[Policy: StepPolicy](self, policy: Policy, references: Sequence[Reference]) -> Policy:
        """What a built-in policy measures does not depend on its fields, and is kept."""
        name = type(policy).__name__
        by_call = {reference.call: reference for reference in references}
        is_kept = is_built_in(type(policy))

        def known(call: Call) -> Measurements | None:
            return self._folder.record(f"measured-{name}-{by_call[call].name}", Measurements) if is_kept else None

        def work(call: Call, reach: Reach) -> Measurements:
            measured = self._measure(policy, by_call[call], reach)
            if is_kept:
                self._folder.put(f"measured-{name}-{by_call[call].name}", measured)
            return measured

        measured = self._dealer.each(list(by_call), f"Calibrating {name}", Measurements, known, work)
        rows = [row for each in measured for row in each.rows]
        if not rows:
            raise ValueError(f"{name} cannot be calibrated: no step after the first gave finite measurements.")
        if len(set(map(len, rows))) > 1:
            raise ValueError(f"{name}.measure must return the same count of numbers at every step.")
        fields = policy.calibrate(np.array(rows))
        if not isinstance(fields, Mapping):
            raise TypeError(f"{name}.calibrate must return a dict of new values for fields, got {fields!r:.80}.")
        return policy.replace(**{key: np.asarray(value).tolist() for key, value in fields.items()})

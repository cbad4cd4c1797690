"""Starting a policy on a request, or saying why it was not started or is unmeasured there."""

import warnings

from holdover.notes import Kind, Mismatch, Note, computed_in_full
from holdover.pipeline.parts import model_name
from holdover.steps.basis import Basis
from holdover.steps.opening import Ask
from holdover.steps.policy import StepPolicy, Trajectory
from holdover.steps.request import Prelude, Request
from holdover.steps.trust import check_trusted
from holdover.steps.tuned import Tuned

_ADVICE = "To speed up such calls, add one to the study and tune again"


def _differences(basis: Basis, request: Request, run: Trajectory) -> dict[str, str]:
    found = basis.differences(request.basis, any_schedule=run.has_own_levels)
    if isinstance(basis, Tuned) and not (basis.weights and request.basis.weights):
        name = model_name(request.facts.survey.pipe)
        if name and basis.model and name.rpartition("/")[2] != basis.model.rpartition("/")[2]:
            found["model"] = f"model {name}, tuned on {basis.model}"
    return found


class Guard:
    """Watches over one call. If it is `strict`, what it would note of a request is a `Mismatch` instead.

    `warned` holds the topics that earlier calls have warned of. A study has none, as it measures what is unmeasured.
    """

    def __init__(self, policy: StepPolicy | None, tuned: Tuned | None, strict: bool, warned: set[str] | None) -> None:
        self.notes: list[Note] = []
        self._policy = policy
        self._tuned = tuned
        self._strict = strict
        self._warned = warned

    def note(self, *notes: Note) -> None:
        for note in notes:
            is_outside_again = note.kind is Kind.OUTSIDE and any(each.kind is Kind.OUTSIDE for each in self.notes)
            if is_outside_again or note in self.notes:
                continue
            self.notes.append(note)
            topic = note.topic or note.text
            if self._warned is not None and topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(f"Holdover: {note.text}", stacklevel=2)

    def _start_if_trusted(self, policy: StepPolicy, request: Request) -> Trajectory:
        run = policy.start(len(request.schedule.timesteps), request)
        if not isinstance(run, Trajectory):
            raise TypeError(f"{type(policy).__name__}.start must return a Trajectory, got {run!r:.80}.")
        if self._tuned is not None and run.rewrites_latents and run.basis is None:  # a plan of version 1
            check_trusted(self._tuned, request.basis)
        return run

    def _check_measured(self, run: Trajectory, request: Request) -> None:
        basis = self._tuned or run.basis  # a measurement under other conditions than the fit's vouches for them
        differences = {} if basis is None else _differences(basis, request, run)
        if not differences:
            return
        text = f"Outside the tuned conditions, so the quality is unmeasured: {'; '.join(differences.values())}."
        if self._strict:
            raise Mismatch(text)
        self.note(Note(Kind.OUTSIDE, text, topic=" ".join(differences)))

    @property
    def opening(self) -> Ask | None:
        return self._opening if self._policy is not None and self._policy.may_open else None

    def _opening(self, request: Request) -> Prelude | None:
        assert self._policy is not None
        try:
            return self._policy.opening(request)
        except Mismatch:
            return None

    def start(self, request: Request) -> Trajectory | None:
        """None computes the trajectory in full."""
        assert self._policy is not None
        try:
            run = self._start_if_trusted(self._policy, request)
        except Mismatch as reason:
            if self._strict:
                raise
            self.note(computed_in_full(Kind.MISMATCH, f"{reason}. {_ADVICE}"))
            return None
        if self._warned is not None:
            self._check_measured(run, request)
        return run

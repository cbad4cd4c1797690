"""Deciding whether the pipeline still gives its saved references."""

import itertools
from collections.abc import Iterator

from holdover.pipeline.parts import denoisers
from holdover.pipeline.ranks import any_rank, parallel_groups
from holdover.study.references import Reference, with_basis, with_samples
from holdover.study.replay import Depth, Replay, has_recorded_latents, replay
from holdover.study.runner import Runner

_ABOVE_NOISE = 4  # times the difference between two runs of a pipeline that does not repeat itself


def _differs_beyond_noise(reference: Reference, one: Replay, other: Replay) -> bool:
    if one.first is None or other.first is None:
        return False
    recorded = reference.latent(0, 1)
    if one.first.shape != recorded.shape:
        return True
    error = (one.first.float() - recorded.float()).norm()
    noise = (one.first.float() - other.first.float()).norm()
    return not error <= _ABOVE_NOISE * noise


def _telling_first(references: list[Reference]) -> list[Reference]:
    """A blank picture stays blank under many changes."""
    return sorted(references, key=lambda reference: all(reference.blank))


class Checks:
    """The more reason there is to suspect a change, the more is replayed."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._turns = itertools.count()
        self._harmless: set[bytes] = set()  # replays that differ from a reference which a whole run then gave

    def on_any_rank(self, flag: bool) -> bool:
        """The ranks of a parallel denoiser must all make the same runs."""
        return any_rank(flag, parallel_groups(denoisers(self._runner.pipe).values()), self._runner.device)

    def _gives_whole(self, reference: Reference) -> bool:
        return not self.on_any_rank(not replay(self._runner, reference, Depth.WHOLE).matches)

    def _excuses(self, reference: Reference, depth: Depth, found: Replay, looks_the_same: bool) -> bool:
        """Whether a replay differs only because the pipeline does not repeat itself, or cannot be replayed in part."""
        again = replay(self._runner, reference, depth)
        if self.on_any_rank(_differs_beyond_noise(reference, found, again)):
            return False
        if self.on_any_rank(found.digest != again.digest):  # bits cannot tell, so its looks must
            return looks_the_same
        if not self._gives_whole(reference):
            return False
        self._harmless.add(found.digest)
        return True

    def _replay_if_it_holds(self, reference: Reference, depth: Depth, looks_the_same: bool) -> Replay | None:
        in_part = min(depth, Depth.SPOTS)
        found = replay(self._runner, reference, in_part)
        if self.on_any_rank(not found.matches and found.digest not in self._harmless):
            holds = self._excuses(reference, in_part, found, looks_the_same)
        else:
            was_whole = not reference.trajectories
            holds = depth is not Depth.WHOLE or was_whole or self._gives_whole(reference)
        return found if holds else None

    def hold_in_part(self, references: list[Reference]) -> bool:
        """For a pipeline that looks as it did. The references take turns.

        Library code keeps its state where a look sees it. The user's may keep it anywhere, and act at any step.
        """
        with_callbacks = [reference for reference in references if reference.call.opaque]
        chosen = _telling_first(with_callbacks or references)
        reference = chosen[next(self._turns) % len(chosen)]
        depth = Depth.FIRST_STEP if self._runner.is_pure(reference.call) else Depth.SPOTS
        return self._replay_if_it_holds(reference, depth, looks_the_same=True) is not None

    def hold_after_drift(self, references: list[Reference]) -> bool:
        """For a pipeline that has changed a little since the last run."""
        return all(self._replay_if_it_holds(each, Depth.SPOTS, True) for each in _telling_first(references)[:1])

    def _thorough_depths(self, references: list[Reference]) -> Iterator[tuple[Reference, Depth]]:
        """One whole reference for each schedule and callback. A change may touch only some prompts, so start all."""
        kinds = set()
        for reference in _telling_first(references):
            kind = (reference.call.group, *map(id, reference.call.opaque.values()))
            yield reference, Depth.FIRST_STEP if kind in kinds else Depth.WHOLE
            kinds.add(kind)

    def hold_thoroughly(self, references: list[Reference]) -> bool:
        """For a pipeline that looks different."""
        return all(self._replay_if_it_holds(each, depth, False) for each, depth in self._thorough_depths(references))

    def migrate(self, old: list[Reference]) -> bool:
        """Complete the version 1 references that a replay shows to be right, and say whether any of the sound ones is.

        The rest are run again.
        """
        sound = list(filter(has_recorded_latents, old))
        any_holds = not sound
        for reference in sound:
            found = self._replay_if_it_holds(reference, Depth.DECODE if any_holds else Depth.SPOTS, True)
            if found is None:
                continue
            any_holds = True
            record = with_basis(reference.record, self._runner, found.bases).model_copy(update={"migrated": True})
            output = reference.folder.tensor(reference.name, "output").numpy()
            noise = reference.latent(0, 0) if reference.trajectories else None
            reference.folder.note(reference.name, with_samples(record, reference.call, output, noise))
        return any_holds

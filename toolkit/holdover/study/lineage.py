"""Finding the saved work that the pipeline, as it stands now, would give again.

A lineage is the references, plans and trials of one pipeline. It is named after the model's key, which misses some
changes, so several lineages may share a key and a replay tells them apart. The more reason there is to suspect a
change, the more is replayed.
"""

import enum
import functools
import itertools
from collections.abc import Sequence

from holdover.exact.keys import digest
from holdover.pipeline.hooks import locked
from holdover.pipeline.parts import denoisers
from holdover.pipeline.ranks import any_rank, parallel_groups
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.folder import Folder
from holdover.study.look import Glance, Look, model_key
from holdover.study.ranks import Dealer
from holdover.study.references import Reference, References, with_basis, with_samples
from holdover.study.replay import Depth, Replay, has_recorded_latents, replay
from holdover.study.runner import Runner

CHANGED = "The model, its options, its scheduler or the device changed, so references are computed afresh."
_ABOVE_NOISE = 4  # times the difference between two runs of a pipeline that does not repeat itself


class PipelineChanged(RuntimeError):
    """The pipeline changed in the middle of a study's work."""


class _Verdict(enum.IntEnum):
    EMPTY = enum.auto()
    UNKNOWN = enum.auto()  # it has references, but none of these calls
    HOLDS = enum.auto()
    DIFFERS = enum.auto()


class Lineage:
    def __init__(
        self, runner: Runner, folder: Folder, references: References, dealer: Dealer, calls: Sequence[Call]
    ) -> None:
        self.name = ""
        self._runner = runner
        self._folder = folder
        self._references = references
        self._dealer = dealer
        self._calls = calls
        self._key = ""
        self._glance: list[object] = []
        self._has_drifted = False  # since the pipeline was last checked
        self._is_checking = False
        self._turn = itertools.count()
        self._known_looks: set[str] = set()  # beyond those in the folder
        self._harmless: set[bytes] = set()  # replays that differ from a reference which a whole run then gave
        runner.after_run = self._check_after_run

    def _look(self) -> str:
        with locked(self._runner.pipe):
            return Look(self._runner.pipe, [call.opaque for call in self._calls if call.opaque]).digest()

    def _any_rank(self, flag: bool) -> bool:
        """The ranks of a parallel denoiser must make the same runs."""
        return any_rank(flag, parallel_groups(denoisers(self._runner.pipe).values()), self._runner.device)

    def _differs_beyond_noise(self, reference: Reference, one: Replay, other: Replay) -> bool:
        if one.first is None or other.first is None:
            return False
        recorded = reference.latent(0, 1)
        if one.first.shape != recorded.shape:
            return True
        error = (one.first.float() - recorded.float()).norm()
        noise = (one.first.float() - other.first.float()).norm()
        return not error <= _ABOVE_NOISE * noise

    def _holds(self, reference: Reference, depth: Depth, looks_the_same: bool) -> Replay | None:
        """The replay, if the pipeline still gives the reference."""
        part = min(depth, Depth.SPOTS)
        first = replay(self._runner, reference, part)
        agrees = not self._any_rank(not first.matches and first.digest not in self._harmless)
        if agrees and (depth < Depth.WHOLE or not reference.trajectories):
            return first
        if not agrees:
            second = replay(self._runner, reference, part)
            if self._any_rank(self._differs_beyond_noise(reference, first, second)):
                return None
            if self._any_rank(first.digest != second.digest):  # it does not repeat itself, so bits cannot tell
                return first if looks_the_same else None
        if self._any_rank(not replay(self._runner, reference, Depth.WHOLE).matches):
            return None
        self._harmless.add(first.digest)
        return first

    def _migrate(self, old: list[Reference]) -> bool:
        """Give version 1 references what they lack, where a replay shows them to be right. The rest are run again."""
        sound = list(filter(has_recorded_latents, old))
        any_holds = not sound
        for reference in sound:
            found = self._holds(reference, Depth.DECODE if any_holds else Depth.SPOTS, looks_the_same=True)
            if found is None:
                continue
            any_holds = True
            tensors = self._folder.tensors(reference.name)
            record = with_basis(reference.record, self._runner, found.bases).model_copy(update={"migrated": True})
            record = with_samples(record, reference.call, tensors["output"].numpy(), tensors.get("0.0"))
            self._folder.put(reference.name, record, tensors)
        return any_holds

    def _representatives(self, saved: list[Reference]) -> list[Reference]:
        """One reference for each schedule and set of callbacks, and not a blank one where there is a choice."""
        chosen: dict[object, Reference] = {}
        for reference in sorted(saved, key=lambda each: all(each.blank)):
            call = reference.call
            chosen.setdefault((call.group, tuple(map(id, call.opaque.values()))), reference)
        return list(chosen.values())

    def _saved(self, name: str) -> list[Reference]:
        found = [self._references.saved(name, call) for call in self._calls if self._dealer.owns(call)]
        return [reference for reference in found if reference is not None]

    def _judge(self, name: str, look: str, probe: bool) -> _Verdict:
        marker = f"look-{name}-{look}"
        looks_the_same = not self._any_rank(marker not in self._known_looks and marker not in self._folder)
        saved = self._saved(name)
        current = [reference for reference in saved if reference.record.basis is not None]
        if not saved:
            is_empty = looks_the_same or not self._folder.names(f"reference-{name}-")
            return _Verdict.EMPTY if is_empty else _Verdict.UNKNOWN
        if not current:
            return _Verdict.HOLDS if self._migrate(saved) else _Verdict.DIFFERS
        checks = [(reference, Depth.WHOLE) for reference in self._representatives(current)]
        if looks_the_same:
            checks = self._light_checks(current) if probe else []
        if not all(self._holds(reference, depth, looks_the_same) for reference, depth in checks):
            return _Verdict.DIFFERS
        self._migrate([reference for reference in saved if reference.record.basis is None])
        return _Verdict.HOLDS

    def _light_checks(self, saved: list[Reference]) -> list[tuple[Reference, Depth]]:
        """Library code keeps its state where a look sees it. The user's may keep it anywhere, and act at any step."""
        representatives = self._representatives(saved)
        by_callbacks = {tuple(map(id, each.call.opaque.values())): each for each in representatives if each.call.opaque}
        chosen = list(by_callbacks.values()) or [representatives[next(self._turn) % len(representatives)]]
        return [(each, Depth.FIRST_STEP if self._runner.is_pure(each.call) else Depth.SPOTS) for each in chosen]

    def _find(self, key: str, look: str, probe: bool) -> tuple[str, bool]:
        """The first lineage that holds or is free, and whether another was found to differ."""
        numbered = (digest(key, number).hex()[:16] for number in itertools.count(1))
        present = [self.name] if key == self._key else []
        tried: set[str] = set()
        any_differs = False
        for name in itertools.chain(present, [key], numbered):
            if name in tried:
                continue
            tried.add(name)
            verdict = max(
                self._dealer.ranks.gather(functools.partial(self._judge, name, look, probe or name != self.name))
            )
            if verdict in (_Verdict.EMPTY, _Verdict.HOLDS):
                return name, any_differs and verdict == _Verdict.EMPTY
            any_differs |= verdict == _Verdict.DIFFERS
        raise AssertionError

    def settle(self, probe: bool) -> bool:
        """Set `name` for the pipeline as it is now, and say whether it changed. Without `probe`, trust its looks."""
        runner = self._runner
        runner.survey()
        key = model_key(runner.pipe)
        look = self._look()
        self._is_checking = True
        try:
            name, is_new_variant = self._find(key, look, probe)
        finally:
            self._is_checking = False
        has_changed = name != self.name
        if has_changed:
            filed = self._folder.names("reference-")
            is_new_model = bool(filed) and not any(name in each or key in each for each in filed)
            had_references = bool(self.name) and any(self.name in each for each in filed)
            if had_references or is_new_variant or is_new_model:
                progress.current().warn(CHANGED)
            runner.forget_shared_work()
            self._references.cool_down()
        self.name = name
        self._key = key
        self._has_drifted = False
        self._glance = Glance(runner.pipe).words
        self._save_look(look)
        return has_changed

    def _save_look(self, look: str) -> None:
        marker = f"look-{self.name}-{look}"
        if marker not in self._known_looks and marker not in self._folder:
            self._folder.put(marker)

    def note_first_runs(self) -> None:
        """After new references: a pipeline's first calls leave traces in it, which are no change."""
        self._save_look(self._look())
        self._has_drifted = False

    def note_own_runs(self) -> None:
        """After any work: neither is what the user's code counted or collected meanwhile."""
        if self.name and not self._has_drifted and not all(map(self._runner.is_pure, self._calls)):
            self._known_looks.add(f"look-{self.name}-{self._look()}")

    def _check_after_run(self) -> None:
        """Another cell or a callback may edit the pipeline, and the run must not then be filed under the old name."""
        if self._is_checking or not self.name:
            return
        runner = self._runner
        glance = Glance(runner.pipe).words
        if not self._any_rank(glance != self._glance):
            return
        self._glance = glance
        self._has_drifted = True
        runner.survey()
        self._is_checking = True
        try:
            is_same = not self._any_rank(model_key(runner.pipe) != self._key)
            checked = self._representatives(self._saved(self.name))[:1]
            is_same = is_same and all(self._holds(reference, Depth.SPOTS, True) for reference in checked)
        finally:
            self._is_checking = False
        if not is_same:
            runner.forget_shared_work()
            raise PipelineChanged("The pipeline changed while the study was working. Start the step again.")

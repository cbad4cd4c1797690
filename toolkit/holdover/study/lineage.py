"""Finding the saved work that the pipeline, as it stands now, would give again.

A lineage is the references, plans and trials of one pipeline. It is named after the model's key, which misses some
changes, so several lineages may share a key, and replays tell them apart.
"""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from holdover.exact.keys import digest
from holdover.pipeline.hooks import locked
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.checks import Checks
from holdover.study.folder import Folder
from holdover.study.look import Glance, Look, ModelKey, model_key
from holdover.study.ranks import Dealer
from holdover.study.references import Reference, References
from holdover.study.runner import Runner

CHANGED = (
    "The model, its options, its scheduler, the device or torch's version changed, so references are computed afresh."
)


class PipelineChanged(RuntimeError):
    """The pipeline changed in the middle of a study's work."""


class _Verdict(enum.IntEnum):
    """Of several ranks' verdicts, the last in this order stands."""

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
        self._checks = Checks(runner)
        self._key = ModelKey("", b"")
        self._glance: list[object] = []
        self._restless: set[int] = set()  # places in a glance that change with no effect, such as a counter
        self._has_drifted = False  # since the pipeline was last checked
        self._is_checking = False
        self._known_looks: set[str] = set()  # beyond those in the folder
        runner.after_run = self._check_after_run

    def _look(self) -> str:
        with locked(self._runner.pipe):
            return Look(self._runner.pipe, [call.opaque for call in self._calls if call.opaque]).digest()

    def _knows(self, name: str, look: str) -> bool:
        marker = f"look-{name}-{look}"
        return marker in self._known_looks or marker in self._folder

    def _save_look(self, look: str) -> None:
        if not self._knows(self.name, look):
            self._folder.note(f"look-{self.name}-{look}")

    def _saved(self, name: str) -> list[Reference]:
        found = [self._references.saved(name, call) for call in self._calls if self._dealer.owns(call)]
        return [reference for reference in found if reference is not None]

    @contextmanager
    def _checking(self) -> Iterator[None]:
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False

    def _judge(self, name: str, look: str, probe: bool) -> _Verdict:
        checks = self._checks
        looks_the_same = not checks.on_any_rank(not self._knows(name, look))
        saved = self._saved(name)
        if not saved:
            is_free = looks_the_same or not self._folder.names(f"reference-{name}-")
            return _Verdict.EMPTY if is_free else _Verdict.UNKNOWN
        old = [reference for reference in saved if reference.record.basis is None]
        current = [reference for reference in saved if reference.record.basis is not None]
        if not current:
            holds = checks.migrate(old)
        elif looks_the_same:
            holds = not probe or checks.hold_in_part(current)
        else:
            holds = checks.hold_thoroughly(current)
        if holds and current:
            checks.migrate(old)
        return _Verdict.HOLDS if holds else _Verdict.DIFFERS

    def _names(self, key: ModelKey) -> Iterator[str]:
        """The lineages to try. Options that differ from the present one's may have no effect, so that goes first."""
        present = self.name if key.weights == self._key.weights else None
        if present:
            yield present
        numbered = (digest(key.name, number).hex()[:16] for number in itertools.count(1))
        yield from (name for name in itertools.chain([key.name], numbered) if name != present)

    def _find(self, key: ModelKey, look: str, probe: bool) -> tuple[str, bool]:
        """The first lineage that holds or is free, and whether it is new because another differs."""
        names = self._names(key)
        any_differs = False
        while True:
            name = next(names)
            judge = functools.partial(self._judge, name, look, probe or name != self.name)
            verdict = max(self._dealer.ranks.gather(judge))
            is_anothers = name == self.name and key.name != self._key.name  # if it is empty, for lack of a check
            if verdict == _Verdict.HOLDS or (verdict == _Verdict.EMPTY and not is_anothers):
                return name, any_differs and verdict == _Verdict.EMPTY
            any_differs |= verdict == _Verdict.DIFFERS

    def _loses_references(self, name: str, key: ModelKey) -> bool:
        filed = self._folder.names("reference-")
        if self.name:
            return any(self.name in each for each in filed)
        return bool(filed) and not any(name in each or key.name in each for each in filed)

    def settle(self, probe: bool) -> bool:
        """Set `name` for the pipeline as it is now, and say whether it changed. Without `probe`, trust its looks."""
        runner = self._runner
        runner.survey()
        key = model_key(runner.pipe)
        look = self._look()
        with self._checking():
            name, is_new_variant = self._find(key, look, probe)
        has_changed = name != self.name
        if has_changed:
            if is_new_variant or self._loses_references(name, key):
                progress.current().warn(CHANGED)
            runner.forget_shared_work()
            self._references.cool_down()
            self._restless.clear()
        self.name = name
        self._key = key
        self._has_drifted = False
        self._glance = Glance(runner.pipe).words
        self._save_look(look)
        return has_changed

    def note_first_runs(self) -> None:
        """After new references: a pipeline's first calls leave traces in it, which are no change."""
        self._save_look(self._look())
        self._has_drifted = False

    def note_own_runs(self) -> None:
        """After any work: neither is what the user's code counted or collected meanwhile."""
        if self.name and not self._has_drifted and not all(map(self._runner.is_pure, self._calls)):
            self._known_looks.add(f"look-{self.name}-{self._look()}")

    def _changes(self, glance: list[object]) -> set[int]:
        pairs = itertools.zip_longest(glance, self._glance)
        return {at for at, (now, before) in enumerate(pairs) if now is not before and now != before}

    def looks_the_same(self) -> bool:
        return self._changes(Glance(self._runner.pipe).words) <= self._restless

    def _check_after_run(self) -> None:
        """Another cell or a callback may edit the pipeline, and the run must not then be filed under the old name."""
        if self._is_checking or not self.name:
            return
        runner = self._runner
        checks = self._checks
        glance = Glance(runner.pipe).words
        changed = self._changes(glance)
        if not checks.on_any_rank(bool(changed - self._restless)):
            return
        is_comparable = len(glance) == len(self._glance)
        self._glance = glance
        self._has_drifted = True
        runner.survey()
        with self._checking():
            has_other_weights = checks.on_any_rank(model_key(runner.pipe).weights != self._key.weights)
            is_harmless = not has_other_weights and checks.hold_after_drift(self._saved(self.name))
        if not is_harmless:
            runner.forget_shared_work()
            raise PipelineChanged("The pipeline changed while the study was working. Start the step again.")
        if not is_comparable:
            self._restless.clear()
        elif runner.has_users_code:
            self._restless |= changed

"""A study's trials: made, kept in order, saved, and brought back."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence

from holdover.config import Config, Tuned
from holdover.exact.keys import digest
from holdover.study import progress
from holdover.study.calls import Call, reseeded
from holdover.study.folder import Folder
from holdover.study.metrics import Metric
from holdover.study.records import TrialRecord
from holdover.study.references import Reference, References
from holdover.study.scoring import Candidate, Result, Scored, Scorer, is_against
from holdover.study.split import NothingToScore, Split
from holdover.study.trial import FEWER_STEPS, Trial

_OLDER_CODE = " (older code)"


def _names(candidate: Candidate) -> tuple[str, str]:
    """A trial's label and kind."""
    policy = candidate.config.steps
    if candidate.fewer_steps is not None:
        solver = "" if candidate.scheduler is None else f" of {type(candidate.scheduler).__name__}"
        if candidate.spacing is not None:
            solver = f" of {candidate.spacing}"
        return f"Uncached, {candidate.fewer_steps} steps{solver}", FEWER_STEPS
    if policy is None:
        return "Exact caches only", "Exact caches"
    return str(policy), type(policy).__name__


def _behaviour(trial: Trial) -> str:
    return digest([(result.record.output, result.masks) for result in trial.results]).hex()[:16]


def _as_outdated(trial: Trial) -> Trial:
    return dataclasses.replace(trial, label=trial.label + _OLDER_CODE, candidate=None, outdated=True)


def _keys(calls: Sequence[Call]) -> set[str]:
    return {call.key for call in calls}


class Ledger:
    """The trials of one lineage."""

    def __init__(
        self,
        lineage: str,
        split: Split,
        origin: Tuned,
        references: References,
        scorer: Scorer,
        folder: Folder,
        metrics: dict[str, Metric],
    ) -> None:
        self.trials: dict[str, Trial] = {}
        self.split = split
        self.origin = origin
        self._prefix = f"trial-{lineage}-"
        self._lineage = lineage
        self._references = references
        self._scorer = scorer
        self._folder = folder
        self._metrics = metrics

    def _trial(self, label: str, kind: str, candidate: Candidate | None, results: list[Result], timed: bool) -> Trial:
        return Trial(label, kind, candidate, results, timed, self._metrics, self.origin, remarks=self.split.remarks)

    def score(self, candidate: Candidate, scored: list[Scored], timed: bool) -> Trial:
        """A trial that is not entered."""
        label, kind = _names(candidate)
        # Untimed runs leave out all caches but the encoders', which is right only for the bit-identical ones.
        timed = timed or candidate.config.prefix is not None
        results = self._scorer.results(candidate, scored, timed, f"{'Timing' if timed else 'Scoring'} {label}")
        return self._trial(label, kind, candidate, results, timed)

    def _unseen(self, candidate: Candidate, split: Split | None = None) -> list[Scored]:
        return (split or self.split).unseen(getattr(candidate.config.steps, "fitted_on", ()))

    def _score_unseen(self, candidate: Candidate, timed: bool, added: Sequence[Call] = ()) -> Trial:
        """Added seeds are never timed. They repeat a prompt, which the exact caches would make look fast."""
        trial = self.score(candidate, self._unseen(candidate), timed)
        if not added:
            return trial
        split = self.split.with_added(self._references.get(self._lineage, added))
        scored = []
        with contextlib.suppress(NothingToScore):  # every seed gives the same picture
            scored = [each for each in self._unseen(candidate, split) if each.reference.call.added]
        results = [*trial.results, *self.score(candidate, scored, timed=False).results]
        return dataclasses.replace(trial, results=results, added_calls=tuple(added), remarks=split.remarks)

    def _enter(self, key: str, trial: Trial) -> Trial:
        candidate = trial.candidate
        record = TrialRecord(
            config=None,
            fewer_steps=None,
            timed=trial.timed,
            calls=[call.key for call in (*(each.reference.call for each in trial.test_results), *trial.added_calls)],
            label=trial.label,
            kind=trial.kind,
        )
        if candidate is None or candidate.has_own_code or candidate.scheduler is not None:
            results = {result.reference.call.key: result.record for result in trial.results}
            record = record.model_copy(
                update={"results": results, "own_policy": bool(candidate and candidate.has_own_code)}
            )
        else:
            baseline = {"fewer_steps": candidate.fewer_steps, "spacing": candidate.spacing}
            record = record.model_copy(update={"config": candidate.config.to_json(), **baseline})
        if self._folder.record(self._prefix + key, TrialRecord) != record:
            self._folder.put(self._prefix + key, record)
        self.trials[key] = trial
        return trial

    def measure(self, candidate: Candidate, timed: bool, added: Sequence[Call] | None = None) -> Trial:
        """The trial on the test calls and just the `added` seeds, or by default all that it has been scored on."""
        if candidate.has_own_code:
            return self._measure_own_code(candidate, timed)
        if (fuller := self._with_idle_caches(candidate)) is not None:
            return self.measure(fuller, timed, added).without_idle_caches()
        entered = self._measure_at_least(candidate, timed, added or ())
        if added is None or _keys(added) == _keys(entered.added_calls):
            return entered
        return self._score_unseen(candidate, entered.timed, added)

    def _with_idle_caches(self, candidate: Candidate) -> Candidate | None:
        """An entered one that this is the same as, but for exact caches that did nothing. `tune` leaves those out."""
        if candidate.key in self.trials or candidate.config.steps is None:
            return None
        for trial in self.trials.values():
            if trial.candidate is not None and trial.policy == candidate.config.steps:
                idle = trial.without_idle_caches().left_out
                if idle and trial.candidate.config.replace(**dict.fromkeys(idle)) == candidate.config:
                    return trial.candidate
        return None

    def _measure_at_least(self, candidate: Candidate, timed: bool, added: Sequence[Call]) -> Trial:
        """An entered trial only ever gains seeds and a timing."""
        known = self.trials.get(candidate.key)
        if known is None or known.candidate is None:
            return self._enter(candidate.key, self._score_unseen(candidate, timed, added))
        every = {call.key: call for call in (*known.added_calls, *added)}
        if len(every) > len(known.added_calls) or (timed and not known.timed):
            return self._enter(candidate.key, self._score_unseen(candidate, timed or known.timed, [*every.values()]))
        if known.candidate != candidate:  # the same steps, which may know more of what they were fitted on
            self.trials[candidate.key] = self._score_unseen(candidate, known.timed, known.added_calls)
        return self.trials[candidate.key]

    def _outdate(self, candidate: Candidate, key: str) -> None:
        """Mark the earlier trials of a policy that has been redefined, or that now behaves otherwise."""
        kind = _names(candidate)[1]
        earlier = {name: trial.candidate for name, trial in self.trials.items() if trial.kind == kind}
        own = {name: each for name, each in earlier.items() if each is not None and each.has_own_code}
        behaves_otherwise = any(each.key == candidate.key and name != key for name, each in own.items())
        for name, each in own.items():
            is_redefined = type(each.config.steps) is not type(candidate.config.steps)
            if behaves_otherwise or is_redefined:
                self.trials[name] = _as_outdated(self.trials[name])

    def _measure_own_code(self, candidate: Candidate, timed: bool) -> Trial:
        """It is run every time, and filed by what it did."""
        trial = self._score_unseen(candidate, timed)
        key = f"{candidate.key}-{_behaviour(trial)}"
        self._outdate(candidate, key)
        known = self.trials.get(key)
        has_timing_to_keep = known is not None and known.timed and not known.outdated and not trial.timed
        return self.trials[key] if has_timing_to_keep else self._enter(key, trial)

    def add(self, label: str, kind: str, outputs: dict[str, object], seconds: float) -> Trial:
        """Enter another tool's outputs, by call."""
        results = [
            Result(reference, rows, self._scorer.given(reference, outputs[reference.call.key], seconds))
            for reference, rows in self.split.unseen()
        ]
        key = f"added-{digest(label, sorted(outputs)).hex()[:16]}"  # another study may use the label on other calls
        return self._enter(key, self._trial(label, kind, None, results, timed=True))

    def _restore_results(self, key: str, record: TrialRecord) -> None:
        scored = self.split.unseen()
        if any(reference.call.key not in record.results for reference, _ in scored):
            return
        results = [Result(reference, rows, record.results[reference.call.key]) for reference, rows in scored]
        trial = self._trial(record.label, record.kind, None, results, bool(record.timed))
        if self._is_whole(trial):
            self.trials[key] = _as_outdated(trial) if record.own_policy else trial
        else:
            self._give_up(key, trial)

    def _added_in(self, record: TrialRecord) -> list[Call]:
        """The seeds that a saved trial added to the present test calls."""
        keys = set(record.calls)
        runs = [itertools.takewhile(lambda call: call.key in keys, reseeded([each.call])) for each in self.split.test]
        return sorted(itertools.chain(*runs), key=lambda call: call.added)

    def _restore_config(self, key: str, record: TrialRecord) -> None:
        try:
            candidate = Candidate(Config.from_json(record.config or ""), record.fewer_steps, spacing=record.spacing)
        except ValueError:  # a version 1 file has no checksum to show its damage
            return
        references = [each.reference for each in self._unseen(candidate)]
        was_scored = {reference.call.key for reference in references} <= set(record.calls)
        for timed in (True, False):
            is_saved = all(self._scorer.has_run(candidate, reference, timed) for reference in references)
            if is_saved or (was_scored and timed == record.timed):
                self.trials[key] = self._score_unseen(candidate, timed, self._added_in(record))
                return

    def restore(self) -> None:
        """Bring back the saved trials that cover the present test calls. What is missing of them is run again."""
        for name in self._folder.names(self._prefix):
            key = name.removeprefix(self._prefix)
            record = self._folder.record(name, TrialRecord)
            if record is None or key in self.trials:
                continue
            try:
                if record.config is None:
                    self._restore_results(key, record)
                else:
                    self._restore_config(key, record)
            except NothingToScore:
                continue

    def _is_whole(self, trial: Trial, added: Sequence[Reference] = ()) -> bool:
        present = {reference.call.key: reference for reference in (*self.split.test, *added)}
        return all(
            result.record.output in self._folder and is_against(result.record, present[result.reference.call.key])
            for result in trial.results
        )

    def _give_up(self, key: str, trial: Trial) -> None:
        progress.current().warn(f"The outputs of “{trial.label}” are lost, and cannot be made again. Score it anew.")
        self.trials.pop(key, None)
        self._folder.discard(self._prefix + key)

    def repair(self) -> None:
        """Run again whatever has lost an output or its reference."""
        calls = {call.key: call for trial in self.trials.values() for call in trial.added_calls}
        added = self._references.get(self._lineage, [*calls.values()])
        for key, trial in list(self.trials.items()):
            if self._is_whole(trial, added):
                continue
            if trial.candidate is None:
                self._give_up(key, trial)
            else:
                del self.trials[key]
                self.measure(trial.candidate, trial.timed, trial.added_calls)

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
from holdover.study.naming import Name, distinct_label, name_of
from holdover.study.records import TrialRecord
from holdover.study.references import Reference, References
from holdover.study.revision import running
from holdover.study.scoring import Candidate, Result, Scored, Scorer, is_against
from holdover.study.split import NothingToScore, Split
from holdover.study.trial import Trial

_OLDER_CODE = " (older code)"


def _behaviour(trial: Trial) -> str:
    return digest([(result.record.output, result.masks) for result in trial.test_results]).hex()[:16]


def _as_outdated(trial: Trial) -> Trial:
    return dataclasses.replace(trial, label=trial.label + _OLDER_CODE, candidate=None, revision=None)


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

    def _trial(self, name: Name, candidate: Candidate | None, results: list[Result], timed: bool) -> Trial:
        label, kind, settings = name
        remarks = self.split.remarks
        return Trial(
            label, kind, candidate, results, timed, self._metrics, self.origin, remarks=remarks, settings=settings
        )

    def listed(self) -> list[Trial]:
        """The trials, once those whose policy has been edited are marked."""
        for key, trial in list(self.trials.items()):
            if trial.candidate is not None and trial.outdated:
                self._list(key, _as_outdated(trial))
        return list(self.trials.values())

    def _list(self, key: str, trial: Trial) -> Trial:
        """Put a trial among the others, under a label of its own."""
        taken = {other.label: other.candidate for name, other in list(self.trials.items()) if name != key}
        known = self.trials.get(key)
        is_same_age = known is not None and (known.revision is None) == (trial.revision is None)
        keeps_label = known is not None and is_same_age and known.label.startswith(trial.label)
        label = (
            known.label if known is not None and keeps_label else distinct_label(trial.label, trial.candidate, taken)
        )
        self.trials[key] = trial if label == trial.label else dataclasses.replace(trial, label=label)
        return self.trials[key]

    def score(self, candidate: Candidate, scored: list[Scored], timed: bool, afresh: bool = False) -> Trial:
        """A trial that is not entered. With `afresh`, no saved result is used."""
        name = name_of(candidate)
        # Untimed runs leave out all caches but the encoders', which is right only for the bit-identical ones.
        timed = timed or candidate.config.prefix is not None or candidate.peer is not None
        doing = f"{'Timing' if timed else 'Scoring'} {name.label}"
        with running(candidate.config.steps) as revision:
            results = self._scorer.results(candidate, scored, timed, doing, afresh)
        return dataclasses.replace(self._trial(name, candidate, results, timed), revision=revision)

    def _unseen(self, candidate: Candidate, split: Split | None = None) -> list[Scored]:
        return (split or self.split).unseen(getattr(candidate.config.steps, "fitted_on", ()))

    def _score_unseen(
        self, candidate: Candidate, timed: bool, added: Sequence[Call] = (), afresh: bool = False
    ) -> Trial:
        """Added seeds are never timed. They repeat a prompt, which the exact caches would make look fast."""
        trial = self.score(candidate, self._unseen(candidate), timed, afresh)
        if not added:
            return trial
        split = self.split.with_added(self._references.get(self._lineage, added))
        scored = []
        with contextlib.suppress(NothingToScore):  # every seed gives the same picture
            scored = [each for each in self._unseen(candidate, split) if each.reference.call.added]
        results = [*trial.results, *self.score(candidate, scored, timed=False, afresh=afresh).results]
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
            settings=trial.settings,
        )
        if candidate is None or candidate.has_own_code or candidate.scheduler is not None:
            results = {result.reference.call.key: result.record for result in trial.results}
            own_policy = candidate is not None and candidate.has_own_code and candidate.peer is None
            record = record.model_copy(update={"results": results, "own_policy": own_policy})
        else:
            baseline = {"fewer_steps": candidate.fewer_steps, "spacing": candidate.spacing}
            record = record.model_copy(update={"config": candidate.config.to_json(), **baseline})
        if self._folder.record(self._prefix + key, TrialRecord) != record:
            self._folder.put(self._prefix + key, record)
        return self._list(key, trial)

    def measure(self, candidate: Candidate, timed: bool, added: Sequence[Call] | None = None) -> Trial:
        """The trial on the test calls and just the `added` seeds, or by default all that it has been scored on."""
        if candidate.has_own_code:
            return self._measure_own_code(candidate, timed, added or ())
        if (fuller := self._with_idle_caches(candidate)) is not None:
            return self.measure(fuller, timed, added).without_idle_caches()
        entered = self._measure_at_least(candidate, timed, added or ())
        if added is None or _keys(added) == _keys(entered.added_calls):
            return entered
        return dataclasses.replace(self._score_unseen(candidate, entered.timed, added), label=entered.label)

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
            self._list(candidate.key, self._score_unseen(candidate, known.timed, known.added_calls))
        return self.trials[candidate.key]

    def _outdate(self, candidate: Candidate, key: str) -> None:
        """Mark the earlier trials of a policy that has been redefined, or that now behaves otherwise."""
        kind = name_of(candidate).kind
        earlier = {name: trial.candidate for name, trial in self.trials.items() if trial.kind == kind}
        own = {name: each for name, each in earlier.items() if each is not None and each.has_own_code}
        behaves_otherwise = any(each.key == candidate.key and name != key for name, each in own.items())
        for name, each in own.items():
            is_redefined = type(each.config.steps) is not type(candidate.config.steps)
            if behaves_otherwise or is_redefined:
                self._list(name, _as_outdated(self.trials[name]))

    def _measure_own_code(self, candidate: Candidate, timed: bool, added: Sequence[Call]) -> Trial:
        """It is run every time, and filed by what it did."""
        trial = self._score_unseen(candidate, timed, added)
        key = f"{candidate.key}-{_behaviour(trial)}"
        if candidate.peer is None:  # two of those may differ in what no label shows
            self._outdate(candidate, key)
        known = self.trials.get(key)
        if known is not None and known.timed and not known.outdated and not trial.timed:  # its timing is kept
            if _keys(added) == _keys(known.added_calls):
                return known
            seeds = trial.results[len(trial.test_results) :]
            trial = dataclasses.replace(trial, results=[*known.test_results, *seeds], timed=True)
        return self._enter(key, trial)

    def add(self, label: str, kind: str, outputs: dict[str, object], seconds: float, work: float | None) -> Trial:
        """Enter another tool's outputs, by call."""
        results = [
            Result(reference, rows, self._scorer.given(reference, outputs[reference.call.key], seconds, work))
            for reference, rows in self.split.unseen()
        ]
        key = f"added-{digest(label, sorted(outputs)).hex()[:16]}"  # another study may use the label on other calls
        return self._enter(key, self._trial(Name(label, kind, {}), None, results, timed=True))

    def key_of(self, trial: Trial | str) -> str:
        """Of the entered trial with this label, or that this one is a copy of."""
        label = trial.label if isinstance(trial, Trial) else trial
        for key, entered in self.trials.items():
            if entered.label == label and (isinstance(trial, str) or entered.candidate == trial.candidate):
                return key
        raise ValueError(f"“{label}” is not among the study's trials.")

    def drop(self, key: str) -> None:
        trial = self.trials.pop(key)
        self._folder.discard(self._prefix + key)
        if trial.candidate is not None:
            self._scorer.forget(trial.candidate, [result.reference for result in trial.results])

    def run_again(self, key: str) -> Trial:
        """Timed. The earlier trial stays until this one is whole."""
        trial = self.trials[key]
        if trial.candidate is None:
            raise ValueError(f"The study has only the outputs of “{trial.label}”. Evaluate or add it again.")
        if trial.candidate.has_own_code:
            return self._measure_own_code(trial.candidate, True, trial.added_calls)
        return self._enter(key, self._score_unseen(trial.candidate, True, trial.added_calls, afresh=True))

    def _restore_results(self, key: str, record: TrialRecord) -> None:
        scored = self.split.unseen()
        if any(reference.call.key not in record.results for reference, _ in scored):
            return
        results = [Result(reference, rows, record.results[reference.call.key]) for reference, rows in scored]
        trial = self._trial(Name(record.label, record.kind, record.settings), None, results, bool(record.timed))
        if self._is_whole(trial):
            self._list(key, _as_outdated(trial) if record.own_policy else trial)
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
                self._list(key, self._score_unseen(candidate, timed, self._added_in(record)))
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

"""A study's references, as those that plans are fitted on and those that trials are scored on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from holdover import markup
from holdover.steps.basis import Basis
from holdover.study.references import Reference
from holdover.study.samples import marks_of, new_rows
from holdover.study.scoring import Scored


class NothingToScore(ValueError):
    """Every test sample is blank, or was fitted on."""


def _counted(references: Iterable[Reference], seen: set[str]) -> list[Scored]:
    scored = [Scored(reference, new_rows(reference.record.samples, seen)) for reference in references]
    return [each for each in scored if each.rows]


def _placeholders(references: Iterable[Reference]) -> set[str]:
    """The pictures that came from more than one noise, as when a safety checker puts one of its own in their place."""
    sources = defaultdict(set)
    for reference in references:
        call = reference.call
        for row, sample in enumerate(reference.record.samples if call.takes_seeds else ()):
            sources[sample.marks[0]].add((call.seed, row))
    return {picture for picture, noises in sources.items() if len(noises) > 1}


class Split:
    """`model` is the pipeline as it stands, before any request."""

    def __init__(self, fit: Sequence[Reference], test: Sequence[Reference], model: Basis) -> None:
        self.fit = list(fit)
        self.test = list(test)
        self._model = model
        self._placeholders = _placeholders([*fit, *test])
        self.remarks = self._remarks()

    def with_added(self, added: Sequence[Reference]) -> "Split":
        return Split(self.fit, [*self.test, *added], self._model)

    def _seen_by(self, references: Iterable[Reference]) -> set[str]:
        return self._placeholders | {mark for reference in references for mark in marks_of(reference.record.samples)}

    def _blanks(self, references: Iterable[Reference]) -> int:
        samples = [sample for reference in references for sample in reference.record.samples]
        return sum(sample.blank or sample.marks[0] in self._placeholders for sample in samples)

    def _remarks(self) -> tuple[str, ...]:
        blank = self._blanks([*self.fit, *self.test])
        shown = sum(len(reference.record.samples) for reference in self.test) - self._blanks(self.test)
        repeated = shown - sum(len(each.rows) for each in _counted(self.test, self._seen_by(self.fit)))
        remarks = []
        if blank:
            pictures = markup.count(blank, "blank picture")
            remarks.append(f"Left out of fits and scores: {pictures}, as from a safety checker.")
        if repeated:
            remarks.append(f"Left out of scores: {markup.count(repeated, 'repeat')} of a sample in another call.")
        return tuple(remarks)

    def calibration(self) -> list[Scored]:
        """What a fit or a search may look at."""
        scored = _counted(self.fit, set(self._placeholders))
        if not scored:
            raise ValueError(
                "Every picture to fit on is blank, as from a safety checker. Choose other calls with fit=."
            )
        return scored

    def unseen(self, fitted_on: Sequence[str] = ()) -> list[Scored]:
        """What may be scored, for a policy that may have been fitted on other calls and samples than this study's."""
        seen = self._seen_by(self.fit)
        if not _counted(self.test, set(seen)):
            raise NothingToScore(
                f"No picture is left to score on. {' '.join(self.remarks)} Add other prompts or seeds."
            )
        also_fitted = [reference for reference in self.test if reference.call.key in fitted_on]
        scored = _counted(self.test, seen | self._seen_by(also_fitted) | set(fitted_on))
        if not scored:
            raise NothingToScore("This plan was fitted on all of the study's test calls. Score it on other seeds.")
        return scored

    def basis(self, references: Iterable[Reference]) -> Basis:
        bases = [reference.record.basis for reference in references if not all(reference.blank)]
        return self._model.joined(basis for basis in bases if basis is not None)

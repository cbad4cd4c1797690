"""What a study holds: its calls and references, which are checked before any work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from pydantic import TypeAdapter, ValidationError

from holdover import markup
from holdover.files import PathLike
from holdover.pipeline.parts import UnsupportedPipeline, check_pipeline
from holdover.pipeline.private import Pipeline
from holdover.settings import GIB, Bytes, explain
from holdover.study import progress, targets
from holdover.study.calls import Call, CallSpec, parse_calls, split, step_count
from holdover.study.gauges import new_bar
from holdover.study.ledger import Ledger
from holdover.study.metrics import Metric, Metrics, all_metrics
from holdover.study.progress import Turns
from holdover.study.ranks import Ranks
from holdover.study.records import TrajectoryRecord
from holdover.study.references import Reference
from holdover.study.trial import Trial
from holdover.study.workbench import Check, Workbench, cost


def _memory(limit: int | str) -> int:
    try:
        return TypeAdapter(Bytes).validate_python(limit)
    except ValidationError as error:
        raise ValueError(f"memory_limit: {explain(error)}") from None


class StudyBase:
    def __init__(
        self,
        pipe: Pipeline,
        calls: CallSpec | Iterable[CallSpec],
        *,
        fit: int | Sequence[int] | None = None,
        metrics: Metrics | None = None,
        folder: PathLike | None = None,
        memory_limit: int | str = 2 * GIB,
        time_limit: float | None = None,
        max_seeds: int | None = None,
        progress: bool = True,
        distributed: bool = True,
    ) -> None:
        check_pipeline(pipe)
        if getattr(pipe, "vae", ...) is None:
            raise UnsupportedPipeline("A study scores pictures, and this pipeline has no VAE to decode them with.")
        self.time_limit = time_limit
        self.max_seeds = targets.check_seeds(max_seeds)
        self._pipe = pipe
        self._shows_progress = progress
        self._calls, self._fitted = split(pipe, parse_calls(pipe, calls), fit)
        self._metrics = all_metrics({} if metrics is None else metrics)
        memory = _memory(memory_limit)
        self._bench = Workbench(pipe, self.fit_calls, self.test_calls, self._metrics, folder, memory, distributed)
        self._bench.on_damage(self._repair)
        self._turns = Turns()
        self._depth = 0

    @property
    def pipe(self) -> Pipeline:
        return self._pipe

    @property
    def calls(self) -> list[Call]:
        return list(self._calls)

    @property
    def fit_calls(self) -> list[Call]:
        return [self._calls[index] for index in self._fitted]

    @property
    def test_calls(self) -> list[Call]:
        return [call for index, call in enumerate(self._calls) if index not in self._fitted]

    @property
    def metrics(self) -> dict[str, Metric]:
        return self._metrics

    @property
    def ranks(self) -> Ranks:
        return self._bench.ranks

    @property
    def shows_progress(self) -> bool:
        return self._shows_progress and not self.ranks.rank

    def _limit(self, seconds: float | None = None) -> progress.TimeLimit | None:
        return progress.time_limit(self.time_limit if seconds is None else seconds)

    @contextmanager
    def _working(
        self, limit: progress.TimeLimit | None, probe: bool = True, check: Check | None = None
    ) -> Iterator[None]:
        monitor = new_bar() if self.shows_progress else progress.Monitor()
        with progress.watching(monitor, limit), self._turns.taken():
            is_outermost = not self._depth
            self._depth += 1
            try:
                if is_outermost:
                    self._bench.update(probe, check)
                yield
            finally:
                self._depth -= 1
                if is_outermost:
                    self._bench.lineage.note_own_runs()

    def working(self, time_limit: float | None = None) -> AbstractContextManager[None]:
        """Hold the study for several calls, which then share one time limit and one check of the pipeline."""
        return self._working(self._limit(time_limit))

    def _repair(self) -> None:
        with self.working():
            self._bench.complete()

    def prepare(self) -> Self:
        """Run the references now, instead of when they are first needed."""
        with self.working():
            return self

    @property
    def _ledger(self) -> Ledger:
        if self._bench.ledger is None:
            self.prepare()
        assert self._bench.ledger is not None
        return self._bench.ledger

    def _known_references(self) -> list[Reference]:
        by_call = {each.call: each for each in [*self._ledger.split.fit, *self._ledger.split.test]}
        return [by_call[call] for call in self._calls]

    @property
    def references(self) -> list[Reference]:
        """One for each of `calls`."""
        if not self._depth:  # work that is under way, perhaps a tuner's, has checked them and may take long
            self.prepare()
        return self._known_references()

    @property
    def trials(self) -> list[Trial]:
        ledger = self._bench.ledger
        return [] if ledger is None else ledger.listed()

    def stands_by(self, trial: Trial) -> bool:
        """Whether the pipeline still looks as it did for a trial. This runs nothing, so it may doubt without cause."""
        lineage = self._bench.lineage
        if lineage.name not in trial.results[0].reference.name:
            return False
        return bool(self._depth) or lineage.looks_the_same()  # work that is under way has its own checks

    def _trajectories(self) -> list[TrajectoryRecord]:
        return [trajectory for reference in self._known_references() for trajectory in reference.trajectories]

    @property
    def steps(self) -> int:
        """The steps in the longest uncached trajectory."""
        return max((trajectory.steps for trajectory in self._trajectories()), default=1)

    @property
    def chunked(self) -> bool:
        """Whether a call goes over a schedule more than once, as for each chunk of a video."""
        return any(trajectory.later for trajectory in self._trajectories())

    @property
    def can_plan(self) -> bool:
        """False where the denoiser predicts for several streams, which other policies skip together."""
        return not any(reference.has_several_streams for reference in self._known_references())

    @property
    def cosines(self) -> list[float]:
        """Every cosine between the velocities of neighbouring steps in the references."""
        return [cosine for trajectory in self._trajectories() for cosine in trajectory.cosines]

    @property
    def can_shorten(self) -> bool:
        """Whether `fewer_steps` can be tried: the calls have a step count, and do not fix their own timesteps."""
        return all(step_count(self.pipe, call) for call in self.test_calls)

    def __repr__(self) -> str:
        calls = f"{markup.count(len(self.fit_calls), 'call')} to fit on, {len(self.test_calls)} to score on"
        return f"Study of {type(self.pipe).__name__}: {calls}, {markup.count(len(self.trials), 'trial')}"

    def _repr_html_(self) -> str:
        rows = [(at, "fit" if at in self._fitted else "score", call) for at, call in enumerate(self._calls[:50])]
        page = f"<b>{self!r}</b>{markup.table(rows, ['Call', 'Used to', ''])}"
        ledger = self._bench.ledger
        if ledger is not None:
            outlook = cost(ledger.split.fit[0], len(self._calls), len(self._fitted))
            page += f"<div>{outlook}</div>{markup.notes(ledger.split.remarks)}"
        return f"<div>{page}</div>"

"""Whether what `tune` reports holds on new requests, and how well a call's own estimate ranks them.

Every plan of the demo is first scored on a pool of samples. Each study then draws its own from the pool and runs the
package's search on their scores, so that hundreds of studies take seconds. The pool is kept in --out.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

import holdover
from common import machine, table
from holdover.files import write_text
from holdover.study.confirm import Confirmation, Finding
from holdover.study.evidence import Evidence
from holdover.study.fit.estimator import fit_estimator, regress_scores
from holdover.study.search import halved, plan_walk
from holdover.study.targets import Floor, Mean, Quality
from subjects import other_sentences

PROMPTS = 48
SEEDS = 9
BATCH = 16
LONGEST = 11
COUNTS = sorted({(count, later) for count in range(2, LONGEST + 1) for later in (count, halved(count))})
TESTED = 8  # prompts, as in a study of the demo's twelve calls
FRESH = 200
STUDIES = 200
Counts = tuple[int, int]


class Pool(NamedTuple):
    """By plan, seed and prompt."""

    scores: dict[Counts, np.ndarray]
    features: dict[Counts, np.ndarray]


def _score_batches(paths: list[Path]) -> None:
    pipe, stock = holdover.demo()
    used = {call["prompt"] for call in stock}
    prompts = [prompt for prompt in other_sentences(stock) if prompt not in used][:PROMPTS]
    fitted = holdover.Study(pipe, stock, progress=False)
    plans = [fitted.fit(*counts) for counts in COUNTS]
    for number, (path, start) in enumerate(zip(paths, itertools.cycle(range(0, PROMPTS, BATCH)))):
        if not path.exists():
            batch = {**stock[0], "prompt": prompts[start : start + BATCH], "seed": 1000 + number}
            trials = holdover.Study(pipe, [stock[0], batch], fit=[0], progress=False).sweep(plans)
            write_text(path, json.dumps([[trial.scores(), trial.results[0].record.features] for trial in trials]))


def load_pool(folder: Path) -> Pool:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"batch-{number:03d}.json" for number in range(SEEDS * PROMPTS // BATCH)]
    if not all(path.exists() for path in paths):
        _score_batches(paths)
    batches = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    pool = Pool({}, {})
    for counts, rows in zip(COUNTS, zip(*batches, strict=True), strict=True):
        pool.scores[counts] = np.reshape([scores for scores, _ in rows], (SEEDS, PROMPTS))
        pool.features[counts] = np.reshape([features for _, features in rows], (SEEDS, PROMPTS, -1))
    return pool


class Draw:
    """One study's samples in the order that it would add them, and fresh ones of other prompts."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        prompts = random.permutation(PROMPTS)
        own = np.array([*itertools.product(random.permutation(SEEDS), prompts[:TESTED])])
        others = random.permutation([*itertools.product(range(SEEDS), prompts[TESTED:])])
        self._own = own
        self.fresh = tuple(others[:FRESH].T)

    def own(self, added: int) -> tuple[np.ndarray, ...]:
        return tuple(self._own[: TESTED + added].T)


class Outcome(NamedTuple):
    reached: bool
    holds: bool
    cost: float  # over that of the cheapest plan that holds
    seeds: int


def _outcomes(pool: Pool, target: Quality, draw: Draw) -> tuple[Outcome, Outcome]:
    """Of the search, and of taking the cheapest plan whose first scores meet the target."""

    def evidence(counts: Counts, at: tuple[np.ndarray, ...]) -> Evidence:
        return Evidence(pool.scores[counts][at], at[1].tolist())

    def score(counts: Counts, seeds: int) -> Finding:
        return Finding(sum(counts), evidence(counts, draw.own(seeds)), seeds)

    holding = [counts for counts in COUNTS if target.is_likely(evidence(counts, draw.fresh))]

    def outcome(counts: Counts, reached: bool, seeds: int) -> Outcome:
        return Outcome(reached, counts in holding, sum(counts) / min(map(sum, holding), default=np.nan), seeds)

    search = Confirmation(target, score, TESTED, target.most_seeds)
    search.run(plan_walk(LONGEST + 1, chunked=True))
    _, found, seeds = search.findings[search.best()]
    assert found is not None
    seeming = [counts for counts in COUNTS if target.is_likely(evidence(counts, draw.own(0)))]
    naive = min(seeming or COUNTS[-1:], key=sum)
    return outcome(search.best(), target.is_sure(found), seeds), outcome(naive, bool(seeming), 0)


def _held(outcomes: tuple[Outcome, ...]) -> str:
    return f"{fmean(each.holds for each in outcomes if each.reached):.0%}"


def target_rows(pool: Pool) -> Iterator[list[str]]:
    for target in [Mean(30), Mean(35), Mean(40), Floor(25, 0.9), Floor(30, 0.9), Floor(35, 0.9), Floor(30, 0.8)]:
        ours, naive = zip(*(_outcomes(pool, target, Draw(seed)) for seed in range(STUDIES)), strict=True)
        costs = np.array([each.cost for each in ours if each.reached])
        yield [
            str(target),
            f"{fmean(each.reached for each in ours):.0%}",
            _held(ours),
            f"{np.nanmean(costs):.2f}",
            f"{np.mean(costs <= 1.25):.0%}",
            f"{fmean(each.seeds for each in ours):.0f}",
            _held(naive),
        ]


def demo_estimates(pool: Pool) -> Iterator[list[object]]:
    for steps, samples in itertools.product((4, 8), (24, 72)):
        scores = pool.scores[steps, steps]
        features = pool.features[steps, steps]
        found = []
        given = []
        for draw in map(Draw, range(STUDIES)):
            own = draw.own(samples - TESTED)
            weights = regress_scores(features[own], scores[own]).weights
            found.append(stats.spearmanr(features[draw.fresh] @ weights, scores[draw.fresh]).statistic)
            given.append(fit_estimator(features[own], scores[own]) is not None)
        yield ["Demo Helios", steps, samples, f"{fmean(found):.2f}", f"{fmean(given):.0%}"]


def cifar_estimates(folder: Path) -> Iterator[list[object]]:
    """One study, in which each sample is left out in turn."""
    pipe, _ = holdover.load("google/ddpm-cifar10-32")
    calls = [{"batch_size": 8, "seed": seed, "num_inference_steps": 25} for seed in range(14)]
    study = holdover.Study(pipe, calls, fit=1, folder=folder, progress=False)
    for steps in (4, 6):
        trial = study.evaluate(study.fit(steps), timed=False)
        features = np.concatenate([result.record.features for result in trial.results])
        found = regress_scores(features, np.array(trial.scores())).correlation
        yield ["CIFAR-10", steps, len(features), f"{found:.2f}", "yes" if trial.estimator else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("targets"), help="default: %(default)s")
    folder = parser.parse_args().out
    pool = load_pool(folder)
    print(machine())
    costs = ["Steps over hindsight's", "At most 1.25", "Seeds added"]
    table(["Target", "Reached", "Of those, held", *costs, "Held, by first scores alone"], target_rows(pool))
    estimates = itertools.chain(demo_estimates(pool), cifar_estimates(folder / "cifar"))
    table(["Model", "Steps", "Samples", "Rank correlation", "Studies that give an estimate"], estimates)


if __name__ == "__main__":
    main()

"""The comparison's tables and figure, from the scores in data/comparison.json. Nothing is measured.

To publish a new run of compare.py, copy its comparison.json there, and run this with --write.
"""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from holdover import plots
from holdover.files import replacing, write_text
from holdover.study.standings import LEVELS, Point, at_cost, at_quality

ROOT = Path(__file__).parents[1]
SCORES = ROOT / "data/comparison.json"
FIGURE = ROOT / "docs/comparison.png"
BEGIN = "<!-- begin: python benchmarks/tables.py --write -->"
END = "<!-- end: python benchmarks/tables.py --write -->"

OURS = "Holdover"
SOLVERS = ("Fewer steps", "Fewer steps, multistep")  # every other peer is a cache
TITLES = {"demo": "Demo Helios", "ddpm-cifar10-32": "CIFAR-10"}
README_LEVEL = 35
MISSING = "-"


class Result(TypedDict):
    """What compare.py saves for one method on one model."""

    points: list[Point]
    machine: str
    screened: NotRequired[int]  # how many settings were tried
    minutes: NotRequired[float]  # of training, for each plan
    why: NotRequired[str]  # the reason that there are no points
    fit_in_uncached_calls: NotRequired[dict[str, float]]  # by the plan's steps


Methods = dict[str, Result]  # by method
Results = dict[str, Methods]  # by model
Standings = dict[str, dict[str, float]]  # what `at_quality` gives, by method


def saved_results() -> Results:
    return json.loads(SCORES.read_text(encoding="utf-8"))


def title(model: str) -> str:
    return TITLES.get(model, model)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table, or nothing if it has no rows."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if not lines:
        return ""
    heading = f"| {' | '.join(header)} |"
    rule = "|" + "---|" * len(header)
    return "\n".join([heading, rule, *lines])


def standings_at(methods: Methods, level: float) -> Standings:
    """The figures of the methods that reach a mean PSNR, least work first."""
    found = {name: at_quality(result["points"], level) for name, result in methods.items()}
    reached = {name: figures for name, figures in found.items() if figures is not None}
    return dict(sorted(reached.items(), key=lambda item: item[1]["steps"]))


def leanest(standings: Standings, among: Iterable[str]) -> str:
    return min(among, key=lambda name: standings[name]["steps"])


def peers(standings: Standings) -> list[str]:
    return [name for name in standings if name != OURS]


def caches(standings: Standings) -> list[str]:
    return [name for name in peers(standings) if name not in SOLVERS]


def work_ratio(standings: Standings, among: Iterable[str]) -> float:
    """The least work among some methods, over Holdover's."""
    best = leanest(standings, among)
    return standings[best]["steps"] / standings[OURS]["steps"]


def cell(standings: Standings, name: str, figure: str, unit: str = "") -> str:
    if name not in standings:
        return MISSING
    return f"{standings[name][figure]:.1f}{unit}"


def methods_table(model: str, methods: Methods) -> str:
    """Each method's work and wall-clock speed-up at each level."""
    levels = [standings_at(methods, level) for level in LEVELS]

    def work_from_the_top(name: str) -> list[float]:
        return [standings[name]["steps"] if name in standings else math.inf for standings in reversed(levels)]

    scored = [name for name, result in methods.items() if result["points"]]
    rows = []
    for name in sorted(scored, key=work_from_the_top):
        label = f"**{name}**" if name == OURS else name
        work = [cell(standings, name, "steps") for standings in levels]
        speedups = [cell(standings, name, "speedup", "x") for standings in levels]
        rows.append([label, *work, *speedups])
    work_headings = [f"Work, {level} dB" for level in LEVELS]
    speedup_headings = [f"Speed-up, {level} dB" for level in LEVELS]
    return markdown([title(model), *work_headings, *speedup_headings], rows)


def best_peer_column(methods: Methods, level: float) -> dict[str, str]:
    """Holdover against the peer that needs the least work, by row. It is empty unless both reach the level."""
    standings = standings_at(methods, level)
    rivals = peers(standings)
    if OURS not in standings or not rivals:
        return {}
    best = leanest(standings, rivals)
    ours = standings[OURS]
    peer = standings[best]
    at_peers_work = at_cost(methods[OURS]["points"], peer["steps"])
    fastest = max(standings[name]["speedup"] for name in rivals)
    other_caches = caches(standings)
    cache_ratio = f"{work_ratio(standings, other_caches):.2f}x" if other_caches else MISSING
    column = {
        "Best peer": best,
        "**Its work over Holdover's**": f"{work_ratio(standings, rivals):.2f}x",
        "Best other cache's work over Holdover's": cache_ratio,
        "Fastest peer's time over Holdover's": f"{ours['speedup'] / fastest:.2f}x",
    }
    for tail, label in {"p10": "10th percentile", "worst": "Worst sample"}.items():
        column[f"{label}: best peer"] = f"{peer[tail]:.1f}"
        column[f"{label}: Holdover, same mean"] = f"{ours[tail]:.1f}"
        column[f"{label}: Holdover, same work"] = f"{at_peers_work[tail]:.1f}"
    return column


def best_peer_table(results: Results) -> str:
    columns = {}
    for model, methods in results.items():
        for level in LEVELS:
            column = best_peer_column(methods, level)
            if column:
                columns[f"{title(model)}, {level} dB"] = column
    labels = next(iter(columns.values()), {})
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    return markdown(["Against the best peer", *columns], rows)


def fit_table(results: Results) -> str:
    """What a fit costs, by the plan's steps."""
    costs = {}
    for model, methods in results.items():
        if OURS in methods:
            costs[model] = methods[OURS].get("fit_in_uncached_calls", {})
    counts = sorted({count for by_count in costs.values() for count in by_count}, key=int)
    rows = []
    for model, by_count in costs.items():
        cells = [f"{by_count[count]:.1f}" if count in by_count else MISSING for count in counts]
        rows.append([title(model), *cells])
    return markdown(["A fit's time in uncached calls", *(f"{count} steps" for count in counts)], rows)


def comparison_tables(results: Results) -> str:
    """The tables of the benchmarks page, which compare.py also prints after a run."""
    tables = [methods_table(model, methods) for model, methods in results.items()]
    tables += [best_peer_table(results), fit_table(results)]
    return "\n\n".join(table for table in tables if table)


def readme_results(results: Results) -> str:
    """The range of the ratio of work over all models and levels, and a table of one level."""
    ratios = []
    rows = []
    for model, methods in results.items():
        by_level = {level: standings_at(methods, level) for level in LEVELS}
        ratios += [work_ratio(standings, peers(standings)) for standings in by_level.values()]
        standings = by_level[README_LEVEL]
        shown = [OURS, leanest(standings, standings.keys() & SOLVERS), leanest(standings, caches(standings))]
        work = [cell(standings, name, "steps") for name in shown]
        ratio = work_ratio(standings, peers(standings))
        rows.append([title(model), *work, f"**{ratio:.1f}x**"])
    headline = (
        f"A fitted plan needs **{min(ratios):.1f} to {max(ratios):.1f} times less denoiser work** than the best "
        f"alternative, at a mean PSNR of {min(LEVELS)} to {max(LEVELS)} dB\nagainst the uncached output."
    )
    header = [
        f"Steps' work at {README_LEVEL} dB",
        OURS,
        "Best solver with fewer steps",
        "Best other cache",
        "Best alternative over Holdover",
    ]
    return f"{headline}\n\n{markdown(header, rows)}"


def generated_blocks(results: Results) -> dict[Path, str]:
    """What belongs between the markers of each page."""
    return {
        ROOT / "README.md": readme_results(results),
        ROOT / "docs/benchmarks.md": comparison_tables(results),
    }


def with_block(page: Path, block: str) -> str:
    """The page's text, with `block` in place of what stands between its markers."""
    text = page.read_text(encoding="utf-8")
    before, _, rest = text.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the line {BEGIN}, and below it {END}.")
    return f"{before}{BEGIN}\n\n{block}\n\n{END}{after}"


def write_docs(results: Results) -> None:
    for page, block in generated_blocks(results).items():
        write_text(page, with_block(page, block))
    titled = {title(model): methods for model, methods in results.items()}
    figure = plots.standings(titled, cost="steps")
    with replacing(FIGURE) as partial:
        figure.savefig(partial, format="png", facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="update the README, the benchmarks page and the figure")
    args = parser.parse_args()
    results = saved_results()
    if args.write:
        write_docs(results)
    else:
        print(*generated_blocks(results).values(), sep="\n\n")


if __name__ == "__main__":
    main()

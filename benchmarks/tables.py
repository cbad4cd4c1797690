"""The comparison's tables and figure, from the scores in data/comparison.json. Nothing is measured.

To publish a new run of compare.py, copy its comparison.json there, and run this with --write.
"""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from holdover import plots
from holdover.files import replacing, write_text
from holdover.study.contests import (
    OURS,
    TRAINED,
    Contest,
    Methods,
    Results,
    Standings,
    contests,
    leanest,
    peers,
    standings_at,
)
from holdover.study.standings import LEVELS, at_cost

ROOT = Path(__file__).parents[1]
SCORES = ROOT / "data/comparison.json"
FIGURE = ROOT / "docs/comparison.png"
BEGIN = "<!-- begin: python benchmarks/tables.py --write -->"
END = "<!-- end: python benchmarks/tables.py --write -->"

SOLVERS = ("Fewer steps", "Fewer steps, multistep")  # every other peer is a cache
TITLES = {"demo": "Demo Helios", "ddpm-cifar10-32": "CIFAR-10", "small-sd": "Small SD", "small-flux": "Small Flux"}
README_LEVEL = 35
MISSING = "-"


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


def caches(standings: Standings) -> list[str]:
    return [name for name in peers(standings) if name not in SOLVERS]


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
        label = f"**{name}**" if name in (OURS, TRAINED) else name
        work = [cell(standings, name, "steps") for standings in levels]
        speedups = [cell(standings, name, "speedup", "x") for standings in levels]
        calls = len(methods[name]["points"][0]["psnr"])
        rows.append([label, str(calls), *work, *speedups])
    work_headings = [f"Work, {level} dB" for level in LEVELS]
    speedup_headings = [f"Speed-up, {level} dB" for level in LEVELS]
    return markdown([title(model), "Calls", *work_headings, *speedup_headings], rows)


def name_of(contest: Contest) -> str:
    return f"{title(contest.model)}, {contest.level} dB"


def ratios(contest: Contest) -> list[str]:
    """Of work, with its interval, and of time."""
    standings = contest.standings
    low, high = contest.interval()
    fastest = max(standings[name]["speedup"] for name in peers(standings))
    work = f"**{contest.ratio:.2f}x** ({low:.2f} to {high:.2f})"
    return [work, f"{standings[contest.ours]['speedup'] / fastest:.2f}x"]


def best_peer_table(results: Results) -> str:
    trained = {name_of(contest): contest for contest in contests(results, TRAINED)}
    rows = []
    for contest in contests(results, OURS):
        with_training = [MISSING] * 3
        if name_of(contest) in trained:
            with_training = [*ratios(trained[name_of(contest)]), f"{contest.methods[TRAINED]['minutes']:g}"]
        rows.append([name_of(contest), contest.peer, *ratios(contest), *with_training])
    header = ["Its work over a plan's", "Time", "Over a trained plan's", "Time", "Minutes of training"]
    return markdown(["Against the best peer", "Best peer", *header], rows)


def tails_table(results: Results) -> str:
    rows = []
    for contest in contests(results, OURS):
        _, _, methods, standings, ours, peer = contest
        at_peers_work = at_cost(methods[ours]["points"], standings[peer]["steps"])
        columns = (standings[peer], standings[ours], at_peers_work)
        rows.append([name_of(contest), *(f"{each['p10']:.1f}, {each['worst']:.1f}" for each in columns)])
    return markdown(["10th percentile, and worst sample", "Best peer", "Plan, same mean", "Plan, same work"], rows)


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
    tables += [best_peer_table(results), tails_table(results), fit_table(results)]
    return "\n\n".join(table for table in tables if table)


def ratio_range(results: Results, ours: str) -> str:
    every = [each.ratio for each in contests(results, ours)]
    return f"{min(every):.2f} to {max(every):.2f}"


def readme_results(results: Results) -> str:
    """The range of the ratio of work over all models and levels, and a table of one level."""
    rows = []
    for model, methods in results.items():
        standings = standings_at(methods, README_LEVEL)
        shown = [OURS, TRAINED, leanest(standings, standings.keys() & SOLVERS), leanest(standings, caches(standings))]
        rows.append([title(model), *(cell(standings, name, "steps") for name in shown)])
    headline = (
        f"A fitted plan needs **{ratio_range(results, OURS)} times less denoiser work** than the best alternative, "
        f"at a mean PSNR of {min(LEVELS)} to {max(LEVELS)} dB\nagainst the uncached output. "
        f"A trained plan needs **{ratio_range(results, TRAINED)} times less**."
    )
    header = [f"Steps' work at {README_LEVEL} dB", "Plan", "Trained plan", "Best re-spaced solver", "Best other cache"]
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

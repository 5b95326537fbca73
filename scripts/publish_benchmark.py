"""Redraw the speed figures and the chart of README.md and docs/performance.md from one benchmark run.

    python scripts/publish_benchmark.py runs/benchmark/results.json

A run with the suites of `--headline` gives the regions named `speed`, and the chart. A run with `--suite learning`
gives the one named `learning`. The results are kept in benchmarks/published, and a test holds the pages equal to them.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(PROJECT / "benchmarks"))

from speed.peers import SAMPLE_FACTORY, SB3, SBX  # noqa: E402
from speed.showing import mark, number, ratio_value, spread, write_chart  # noqa: E402
from speed.tables import LIMIT, OURS  # noqa: E402

README, PERFORMANCE, CHART = "README.md", "docs/performance.md", "docs/pictures/speed.png"
PEERS = (SB3.name, SBX.name, SAMPLE_FACTORY.name)
PUBLISHED = "benchmarks/published"


def readme_speed(results: dict) -> list[str]:
    rows, races = [], tables_of(results, "mlp", "pong")
    for table in races:
        to_fastest = table["ratios"][0]["value"]
        medians = (median(table, name) if name in table["contenders"] else "" for name in (OURS, *PEERS))
        rows.append([table["title"], *medians, f"{to_fastest:.1f}×"])
    [first] = tables_of(results, "first_result")
    warm, cold, _ = first["contenders"]
    return [
        f"These are environment steps a second while training, on {machine(results)}. Each library has the same "
        "environments, network, batch and epochs, and each peer has the settings that suit it best.",
        grid(["Work", OURS, *PEERS, "Against the fastest peer"], rows),
        f"`cartpole.yaml` solves CartPole {median(first, warm)} s after the command starts. The first run on a machine "
        f"takes {median(first, cold)} s, since it compiles the kernels meanwhile.",
        f"All are medians from one run of the benchmark. [Performance]({PERFORMANCE}) has the ranges, the method and "
        "the time to win at Pong.",
    ]


def performance_speed(results: dict) -> list[str]:
    races, every = tables_of(results, "mlp", "pong"), tables_of(results, *REGIONS["speed"].suites)
    limits = [[table["title"], *map(number, table["contenders"][LIMIT]["details"].values())] for table in races]
    return [
        origin(results),
        f"![Bars of training speed on CartPole, Hopper and Pong, for simmaster and its peers](../{CHART})",
        side_by_side("Steps a second at equal work", races),
        side_by_side("Peak MiB in those runs", races, lambda row: number(row["peak_mib"]) if row["peak_mib"] else ""),
        grid(["The limit's parts", "The environment, µs a step", "Arithmetic, µs a step", "GFLOP/s a core"], limits),
        side_by_side("Steps a second", tables_of(results, "features")),
        side_by_side("Seconds", tables_of(results, "first_result")),
        side_by_side("Steps a second", tables_of(results, "slow_envs")),
        side_by_side("MiB, with one simulator process", tables_of(results, "ram")),
        ratios(every),
        *remarks(every),
    ]


def performance_learning(results: dict) -> list[str]:
    [table] = tables_of(results, "learning")
    rows = [
        [
            name,
            ", ".join(map(number, row["values"])),
            *map(number, [row["median"], row["details"]["steps"], row["details"]["steps_a_second"]]),
        ]
        for name, row in table["contenders"].items()
    ]
    head = ["To +18", "Seconds, for each seed", "Median seconds", "Median steps", "Median steps a second"]
    return [origin(results), grid(head, rows), ratios([table]), *remarks([table])]


class Region(NamedTuple):
    """The suites that a region needs, and for each page the function that gives its paragraphs."""

    suites: tuple[str, ...]
    pages: dict[str, Callable[[dict], list[str]]]


REGIONS = {
    "speed": Region(
        ("mlp", "pong", "features", "first_result", "slow_envs", "ram"),
        {README: readme_speed, PERFORMANCE: performance_speed},
    ),
    "learning": Region(("learning",), {PERFORMANCE: performance_learning}),
}


def tables_of(results: dict, *suites: str) -> list[dict]:
    return [table for table in results["tables"] if table["suite"] in suites]


def median(table: dict, name: str) -> str:
    return number(table["contenders"][name]["median"])


def rounds(table: dict) -> int:
    return len(table["contenders"][OURS]["values"])


def machine(results: dict) -> str:
    return f"{results['cores']} CPU cores ({results['cpu']})"


def origin(results: dict) -> str:
    return f'From one run of `make bench ARGS="{results["options"]}"` on {machine(results)}, on {results["date"]}.'


def grid(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def with_range(row: dict) -> str:
    return f"{number(row['median'])} {spread(row)}".strip()


def side_by_side(corner: str, tables: Sequence[dict], cell: Callable[[dict], str] = with_range) -> str:
    """Lay out a row for each table, and a column for each contender that has something to show."""
    cells = [{name: cell(row) for name, row in table["contenders"].items()} for table in tables]
    names = sorted(dict.fromkeys(name for row in cells for name in row if row[name]), key=lambda name: name == LIMIT)
    rows = [[table["title"], *(row.get(name, "") for name in names)] for table, row in zip(tables, cells, strict=True)]
    return grid([corner, *names], rows)


def ratios(tables: Sequence[dict]) -> str:
    def verdict(ratio: dict) -> str:
        return "" if ratio["is_met"] is None else f"{mark(ratio)}: {'met' if ratio['is_met'] else '**missed**'}"

    rows = [
        [table["title"], each["name"], ratio_value(each), verdict(each)] for table in tables for each in table["ratios"]
    ]
    return grid(["Work", "Comparison", "Result", "Mark"], rows)


def remarks(tables: Sequence[dict]) -> list[str]:
    lines = [f"- {table['title']}: {remark}" for table in tables for remark in table["remarks"]]
    return ["\n".join(lines)] if lines else []


def redrawn(project: Path, name: str, results: dict) -> dict[Path, str]:
    """Return the text of each page with the region of that name drawn from these results."""
    pages = {}
    for page, draw in REGIONS[name].pages.items():
        opening, closing = (
            f"<!-- scripts/publish_benchmark.py writes this region: {name} -->",
            f"<!-- end of {name} -->",
        )
        before, _, rest = (project / page).read_text().partition(opening)
        _, is_marked, after = rest.partition(closing)
        if not is_marked:
            sys.exit(f"{page} has no region from {opening} to {closing}")
        pages[project / page] = before + "\n\n".join([opening, *draw(results), closing]) + after
    return pages


def publish(project: Path, results: dict) -> None:
    """Redraw every region for which the results have all the suites, or exit with the reason why there is none."""
    names = [name for name, region in REGIONS.items() if set(region.suites) <= set(results["finished_suites"])]
    if not names:
        sys.exit("These results give no region. Run the benchmark to its end with --headline, or --suite learning.")
    for table in (table for name in names for table in tables_of(results, *REGIONS[name].suites)):
        if not (table["ratios"] and all(row["values"] for row in table["contenders"].values())):
            sys.exit(f"{table['title']} lacks a contender. Install the peers, and run it in a clone with its history.")
    (project / PUBLISHED).mkdir(parents=True, exist_ok=True)
    for name in names:
        for path, text in redrawn(project, name, results).items():
            path.write_text(text)
        (project / PUBLISHED / f"{name}.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        print(f"Redrew {name} in {' and '.join(REGIONS[name].pages)}")
    if "speed" in names:
        write_chart([without_limit(table) for table in tables_of(results, "mlp", "pong")], project / CHART)


def without_limit(table: dict) -> dict:
    return table | {"contenders": {name: row for name, row in table["contenders"].items() if name != LIMIT}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a run's results.json")
    path = parser.parse_args().results
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    publish(PROJECT, results)


if __name__ == "__main__":
    main()

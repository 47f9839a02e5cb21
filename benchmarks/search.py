"""`search` against the papers' selectors, by test accuracy and scoring tokens.

`measure` resumes, and keeps each cell's logs and figures in --dir. `report` prints the table and
draws the plot from those figures.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

from lm_eval_icl_select import CompareSpec, ModelSpec, ScoreSpec, compare
from lm_eval_icl_select.backends.loading import load_model, with_defaults

MODELS = {"GPT-2": "gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
CELLS = ("GPT-2,trec", "GPT-2,sst2", "GPT-2,agnews", "SmolLM2,trec", "SmolLM2,sst2")
PAPERS = ("influence", "datamodel", "best_set")
IN_ORDER = "best_set, order kept"
SEEDS, TEST_ROWS, SUBSETS = 3, 200, 240
# Okabe and Ito's colours, with a marker each for those who cannot tell them apart.
STYLES = {
    "search": ("#0072B2", "o"),
    "influence": ("#D55E00", "s"),
    "datamodel": ("#009E73", "^"),
    "best_set": ("#CC79A7", "D"),
    IN_ORDER: ("#000000", "*"),
}


@dataclass(frozen=True)
class Point:
    selector: str
    share: int
    """The papers' budget is divided by this number."""
    tokens: list[int]
    accuracies: list[float]
    gains: list[dict[str, float | None]]
    """Each search's diagnostics, which hold its estimated gain."""


def measure(cell: str, folder: Path) -> Iterator[Point]:
    model, template = cell.split(",")
    lm = load_model(with_defaults(ModelSpec("hf", {"pretrained": MODELS[model]})))
    sizes = ScoreSpec(f"icl_{template}", num_fewshot=8, pool=64, dev=48, dir=folder / "papers")

    def run(spec: ScoreSpec, share: int, seeds: int, **metadata: str) -> dict[str, Point]:
        options = {"icl_balance": False, **metadata}  # The authors' code: the plain top k.
        done = compare(lm, CompareSpec(spec, seeds=seeds, limit=TEST_ROWS, metadata=options))
        if done.failures:
            raise SystemExit(done.failures[0].message)
        diagnostics = [
            dict(stored.scores.diagnostics)
            for stored in done.scores
            if stored.scores.selector == "search"
        ]
        return {
            row.selector: Point(
                row.selector, share, [row.scoring_tokens], [*row.by_seed.values()], diagnostics
            )
            for row in done.leaderboard.rows
            if ("order" in row.variant) == bool(metadata)
        }

    whole = run(replace(sizes, selectors=PAPERS, subsets=SUBSETS), 1, SEEDS)
    yield from whole.values()
    best_set = replace(sizes, selectors="best_set", subsets=SUBSETS)
    yield replace(run(best_set, 1, 1, icl_order="ranked")["best_set"], selector=IN_ORDER)
    reduced = run(replace(sizes, selectors=PAPERS, subsets=SUBSETS // 5), 5, SEEDS)
    yield from (reduced[name] for name in PAPERS)

    for share in (20, 10, 5):
        # In a folder of its own, so that it starts from an empty log.
        spec = replace(sizes, selectors="search", dir=folder / "search", subsets=SUBSETS // share)
        spec = replace(spec, budget=whole["influence"].tokens[0] // share)
        runs = [
            run(replace(spec, search_seed=seed), share, 1)["search"] for seed in range(1, SEEDS + 1)
        ]
        yield Point(
            "search",
            share,
            [point.tokens[0] for point in runs],
            [point.accuracies[0] for point in runs],
            [point.gains[0] for point in runs],
        )


def _table_sort_key(point: Point) -> tuple[bool, bool, int, bool, str]:
    name = point.selector
    return name != "search", name == "random", point.share, name != IN_ORDER, name


def print_table(cells: dict[str, list[Point]]) -> None:
    def line(*words: object) -> None:
        print(f"| {' | '.join(map(str, words))} |")

    def find(cell: str, selector: str, share: int) -> Point:
        return next(
            point for point in cells[cell] if (point.selector, point.share) == (selector, share)
        )

    line("Selector", "Budget", *(cell.replace(",", ", ") for cell in cells), "Mean")
    line("---", *["--:"] * (len(cells) + 2))
    for first in sorted(next(iter(cells.values())), key=_table_sort_key):
        means = [100 * fmean(find(cell, first.selector, first.share).accuracies) for cell in cells]
        budget = "0" if first.selector == "random" else f"1/{first.share}".removesuffix("/1")
        line(first.selector, budget, *(f"{mean:.1f}" for mean in (*means, fmean(means))))

    print()
    line("Cell", "Tokens of influence", "Most by search", "Test, by seed", "Stated gain, by seed")
    line("---", *["--:"] * 4)
    for cell in cells:
        search = find(cell, "search", 5)
        stated = (
            "{:+.0f} ({:+.0f} to {:+.0f})".format(
                *(100 * (gain[key] or 0) for key in ("gain", "gain_low", "gain_high"))
            )
            for gain in search.gains
        )
        line(
            cell.replace(",", ", "),
            f"{find(cell, 'influence', 1).tokens[0]:,}",
            f"{max(search.tokens):,}",
            ", ".join(f"{100 * accuracy:.1f}" for accuracy in search.accuracies),
            ", ".join(stated),
        )


def plot(cells: dict[str, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    *panels, key = figure.subplots(2, 3).flat
    for panel, (cell, points) in zip(panels, cells.items(), strict=False):
        for selector, (colour, marker) in STYLES.items():
            curve = sorted(
                (point for point in points if point.selector == selector),
                key=lambda point: -point.share,
            )
            tokens = [fmean(point.tokens) / 1000 for point in curve]
            accuracies = [[100 * value for value in point.accuracies] for point in curve]
            panel.plot(
                tokens, [*map(fmean, accuracies)], color=colour, marker=marker, label=selector
            )
            panel.vlines(
                tokens, [*map(min, accuracies)], [*map(max, accuracies)], colour, alpha=0.4
            )
        random = next(point for point in points if point.selector == "random")
        panel.axhline(100 * fmean(random.accuracies), color="grey", linestyle="--", label="random")
        panel.set(title=cell.replace(",", ", "), xscale="log", xlim=(8, 1100))
        panel.set(xlabel="Scoring tokens (thousands)", ylabel="Test accuracy (%)")
        panel.set_xticks([10, 30, 100, 300, 1000], labels=["10", "30", "100", "300", "1,000"])
    key.axis("off")
    key.legend(
        *panels[0].get_legend_handles_labels(), loc="center", title="Mean and range of 3 seeds"
    )
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "report"))
    parser.add_argument("--cells", nargs="+", default=CELLS, choices=CELLS)
    parser.add_argument("--dir", type=Path, default=Path("search_benchmark"))
    parser.add_argument("--plot", type=Path, default=Path("search.png"))
    flags = parser.parse_args(argv)
    files = {cell: flags.dir / cell / "points.json" for cell in flags.cells}
    if flags.step == "measure":
        for cell, file in files.items():
            file.write_text(json.dumps([asdict(point) for point in measure(cell, file.parent)]))
        return
    cells = {
        cell: [Point(**fields) for fields in json.loads(file.read_text())]
        for cell, file in files.items()
    }
    print_table(cells)
    plot(cells, flags.plot)


if __name__ == "__main__":
    main()

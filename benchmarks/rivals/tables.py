"""The benchmark's tables: the README's, every cell, the mean differences, and `auto`'s regret."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from rivals.data import DATA_SETS
from rivals.methods import FEW_ROWS, METHODS, Cell
from rivals.plan import DEVELOPMENT_SETS, SMALL, STRATEGIES

Result = dict[str, Any]
Results = dict[Cell, dict[str, Result]]
_CONTRASTS = [
    ("search", "dspy"),
    ("search, half the tokens", "dspy"),
    ("search, acc_calibrated", "dspy, fitted"),
    ("search, acc_calibrated", "random, fitted"),
]
# The methods in each of the README's tables, by the number of labelled rows.
_HEADLINES = {
    None: ["auto", "knn", "knn, neighbours' vote", "bm25", "search", "random, fitted", "random"],
    FEW_ROWS: [
        *("search", "dspy", "search, acc_calibrated", "dspy, fitted", "random, fitted"),
        *("knn", "random", "zero-shot"),
    ],
}


def as_markdown(results: Results) -> str:
    settings = dict.fromkeys((cell.model, cell.labelled) for cell in results)
    tables = [_cells(results, *setting) for setting in settings]
    headlines = [_headline(results, labelled) for labelled in _HEADLINES]
    return "\n\n".join([*headlines, *tables, _contrasts(results), _auto(results)])


def _headline(results: Results, labelled: int | None) -> str:
    """Return a table of the README. Its tokens are means over the multiple-choice data sets."""
    cells = {name: results.get(Cell(SMALL, name, 1, labelled), {}) for name in DATA_SETS}
    multiple_choice = [cells[name] for name, data in DATA_SETS.items() if not data.max_gen_toks]

    def row(name: str) -> list[str]:
        accuracies = (_accuracy(cell[name]) if name in cell else "" for cell in cells.values())
        selection, query = (
            fmean(cell[name][tokens] for cell in multiple_choice)
            for tokens in ("selection_tokens", "query_tokens")
        )
        return [name, *accuracies, _thousands(selection), f"{query:.0f}"]

    names = [name for name in _HEADLINES[labelled] if all(name in cell for cell in multiple_choice)]
    return _table(["Method", *cells, "Tokens to select", "Tokens per query"], map(row, names))


def _cells(results: Results, model: str, labelled: int | None) -> str:
    cells = _in_order(cell for cell in results if (cell.model, cell.labelled) == (model, labelled))
    rows = [
        [name, *(_entry(results[cell].get(name)) for cell in cells)]
        for name in METHODS
        if any(name in results[cell] for cell in cells)
    ]
    title = f"{model}, {labelled or 'all'} labelled rows: accuracy (selection, query tokens)"
    headings = ["Method", *(_heading(cell, results[cell]) for cell in cells)]
    return f"{title}\n\n{_table(headings, rows)}"


def _heading(cell: Cell, methods: dict[str, Result]) -> str:
    return f"{cell.data_set}{_mark(methods.get('random', {}))}, pool {cell.pool}"


def _mark(result: Result) -> str:
    return "†" if result.get("is_collapsed") else ""


def _entry(result: Result | None) -> str:
    if result is None:
        return ""
    costs = f"{_thousands(result['selection_tokens'])}, {result['query_tokens']:.0f}"
    return f"{_accuracy(result)} ({costs})"


def _accuracy(result: Result) -> str:
    return f"{100 * result['accuracy']:.1f}{_mark(result)}"


def _thousands(tokens: float) -> str:
    return f"{tokens / 1000:.0f}k" if tokens else "0"


def _contrasts(results: Results) -> str:
    """Return each mean difference over the cells with few rows, with its standard error."""
    held_out = [name for name in DATA_SETS if name not in DEVELOPMENT_SETS]

    def mean(ours: str, rival: str, data_sets: Iterable[str]) -> str:
        differences = [
            100 * (methods[ours]["accuracy"] - methods[rival]["accuracy"])
            for cell, methods in results.items()
            if cell.labelled and cell.data_set in data_sets and methods.keys() >= {ours, rival}
        ]
        if (count := len(differences)) < 2:
            return ""
        return f"{_mean_and_error(differences)}, {count} cells"

    groups = DEVELOPMENT_SETS, held_out, DATA_SETS
    rows = [
        [f"{ours} minus {rival}", *(mean(ours, rival, group) for group in groups)]
        for ours, rival in _CONTRASTS
    ]
    return _table(["Mean (standard error)", "Development sets", "Held-out sets", "All"], rows)


def _auto(results: Results) -> str:
    """Return how `auto` compares with the best of the strategies that it chooses among."""
    rows, over_best, over_random = [], [], []
    for cell in _in_order(results):
        if (methods := results[cell]).keys() >= {"auto", "random", *STRATEGIES}:
            accuracy = {name: 100 * result["accuracy"] for name, result in methods.items()}
            best = max(STRATEGIES, key=accuracy.__getitem__)
            over_best.append(accuracy["auto"] - accuracy[best])
            over_random.append(accuracy["auto"] - accuracy["random"])
            differences = f"{over_best[-1]:+.1f}", f"{over_random[-1]:+.1f}"
            rows.append([_heading(cell, methods), methods["auto"]["strategy"], best, *differences])
    if len(rows) > 1:
        means = _mean_and_error(over_best), _mean_and_error(over_random)
        rows.append(["Mean (standard error)", "", "", *means])
    return _table(["Cell", "auto chose", "Best", "auto minus best", "auto minus random"], rows)


def _in_order(cells: Iterable[Cell]) -> list[Cell]:
    return sorted(cells, key=lambda cell: (list(DATA_SETS).index(cell.data_set), cell.pool))


def _mean_and_error(differences: Sequence[float]) -> str:
    return f"{fmean(differences):+.1f} ({stdev(differences) / len(differences) ** 0.5:.1f})"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignments = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *rows))

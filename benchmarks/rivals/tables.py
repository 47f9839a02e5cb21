"""The benchmark's tables: one for each model and number of labelled rows, and the paired means."""

from __future__ import annotations

from statistics import fmean, stdev
from typing import Any

from rivals.methods import METHODS, Cell

Results = dict[Cell, dict[str, dict[str, Any]]]
_CONTRASTS = [
    ("search", "dspy"),
    ("search, half the tokens", "dspy"),
    ("search, acc_calibrated", "dspy, fitted"),
    ("search, acc_calibrated", "random, fitted"),
]


def as_markdown(results: Results) -> str:
    settings = dict.fromkeys((cell.model, cell.labelled) for cell in results)
    tables = [_table(results, *setting) for setting in settings]
    return "\n\n".join([*tables, _contrasts(results)])


def _table(results: Results, model: str, labelled: int | None) -> str:
    cells = sorted(cell for cell in results if (cell.model, cell.labelled) == (model, labelled))
    lines = [
        f"{model}, {labelled or 'all'} labelled rows: accuracy (selection, query tokens)\n",
        _line("Method", *(f"{cell.data_set}, pool {cell.pool}" for cell in cells)),
        _line("---", *["--:"] * len(cells)),
    ]
    for name in METHODS:
        if any(name in results[cell] for cell in cells):
            lines.append(_line(name, *(_entry(results[cell].get(name)) for cell in cells)))
    return "\n".join(lines)


def _entry(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    mark = "†" if result.get("is_collapsed") else ""
    costs = f"{result['selection_tokens'] / 1000:.0f}k, {result['query_tokens']:.0f}"
    chosen = f", {result['strategy']}" if result.get("strategy") else ""
    return f"{100 * result['accuracy']:.1f}{mark} ({costs}){chosen}"


def _contrasts(results: Results) -> str:
    """Return each mean difference over the cells with few rows, and its standard error."""
    lines = [_line("Difference", "Cells", "Mean", "Standard error"), _line("---", *["--:"] * 3)]
    for ours, rival in _CONTRASTS:
        differences = [
            100 * (methods[ours]["accuracy"] - methods[rival]["accuracy"])
            for cell, methods in results.items()
            if cell.labelled and methods.keys() >= {ours, rival}
        ]
        if (count := len(differences)) > 1:
            figures = f"{fmean(differences):+.1f}", f"{stdev(differences) / count**0.5:.1f}"
            lines.append(_line(f"{ours} minus {rival}", str(count), *figures))
    return "\n".join(lines)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"

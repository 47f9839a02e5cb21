"""Print what a score file says."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from itertools import count

from rich.table import Table

from lm_eval_icl_select.analysis.score_notes import coverage, stated_gain, warnings_about
from lm_eval_icl_select.analysis.text import printable
from lm_eval_icl_select.cli.terminal import new_table, show_table
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.score_file import ScoredExample, ScoreFile, StoredScores

_EXAMPLES_SHOWN = 5


def show_scores(stored: StoredScores) -> None:
    scores = stored.scores
    print(f"\n{scores.task}, {scores.model}, k={scores.num_fewshot}: {coverage(scores)}")
    for warning in warnings_about(scores):
        print(f"  {warning}")
    if scores.is_search:
        show_table(_picks(scores, "Place", count(1)))
        print(textwrap.fill(stated_gain(scores), 100))
    else:
        for name, value in scores.diagnostics.items():
            shown = "none" if value is None else f"{value:.3g}"
            print(f"  {name.replace('_', ' ').capitalize()}: {shown}")
        if any(one.answer is None for one in scores.examples[: scores.num_fewshot]):
            print(f"\nLabel these {scores.num_fewshot} rows, and any others as a test set:")
            show_table(_picks(scores, "Where", (one.place or "" for one in scores.examples)))
        elif scores.made.scored:
            show_table(_best_and_worst(scores))
    print(f"Scores: {stored.path}")


def _picks(scores: ScoreFile, header: str, places: Iterable[object]) -> Table:
    table = _text_table(header)
    for place, example in zip(places, scores.examples[: scores.num_fewshot], strict=False):
        table.add_row(str(place), printable(example.answer or ""), printable(example.text))
    return table


def _text_table(*headers: str) -> Table:
    table = new_table(*headers, "Answer", "Text")
    table.expand = True
    table.columns[-1].ratio = 1
    table.columns[-2].max_width = 16
    return table


def _best_and_worst(scores: ScoreFile) -> Table:
    best_first = ranked(scores.examples, SELECTORS[scores.selector].higher_is_better)
    scored = best_first[: scores.made.scored]
    half = min(_EXAMPLES_SHOWN, (len(scored) + 1) // 2)
    pluralize = ["Error", "Count"] if scores.made.subsets else []
    table = _text_table("", str(scores.score_name).capitalize(), *pluralize)

    def cells(example: ScoredExample) -> list[str]:
        error = "" if example.stderr is None else f"±{example.stderr:.3f}"
        extra = [error, str(example.count)] if pluralize else []
        return [
            f"{example.score:.4f}",
            *extra,
            printable(example.answer or ""),
            printable(example.text),
        ]

    for title, examples in (("Best", scored[:half]), ("Worst", scored[half:][::-1][:half])):
        for place, example in enumerate(examples):
            table.add_row("" if place else title, *cells(example))
    return table

"""Print what a score file says."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping
from itertools import count

from rich.table import Table

from lm_eval_icl_select.cli.terminal import new_table, one_line, show_table
from lm_eval_icl_select.scores import ScoredExample, ScoreFile, StoredScores
from lm_eval_icl_select.selection import ranked
from lm_eval_icl_select.selectors import SELECTORS

_EXAMPLES_SHOWN = 5


def show_scores(stored: StoredScores) -> None:
    scores = stored.scores
    print(f"\n{scores.task}, {scores.model}, k={scores.num_fewshot}: {_coverage(scores)}")
    for warning in _warnings(scores):
        print(f"  {warning}")
    if scores.selector == "search":
        show_table(_picks(scores, "Place", count(1)))
        print(textwrap.fill(_gain(scores.diagnostics, scores.made.metric), 100))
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


def is_usable(scores: ScoreFile) -> bool:
    return scores.score_name is None or scores.made.scored >= scores.num_fewshot


def _coverage(scores: ScoreFile) -> str:
    made = scores.made
    if scores.score_name is None:
        return f"a pool of {made.pool}, with nothing to measure."
    if scores.selector == "search":
        tried, borrowed = (scores.diagnostics[f"prompts_{name}"] for name in ("tried", "from_log"))
        reused = (
            f" {borrowed} of them, and their tokens, come from an earlier run." if borrowed else ""
        )
        return f"the best of {tried} prompts, for {made.tokens:,} tokens.{reused}"
    text = f"{made.scored} of {made.pool} examples scored for {made.tokens:,} tokens."
    if made.subsets:
        text += (
            f"\n  {made.subsets} subsets on {made.dev} dev rows, a coverage of "
            f"{made.coverage:.1f} subsets per example."
        )
    return text


def _warnings(scores: ScoreFile) -> list[str]:
    made, warnings = scores.made, []
    if not made.complete and scores.selector == "search":
        warnings.append("The search could go on: it resumes with a larger --budget or --subsets.")
    elif not made.complete:
        warnings.append("The budget ended this run early. More, or no --budget, extends it.")
    if made.shortened_prompts:
        warnings.append(f"{made.shortened_prompts:,} prompts lost examples to fit the window.")
    if not is_usable(scores):
        warnings.append(f"Too few to pick {scores.num_fewshot}: raise --subsets or --budget.")
    values = {example.score for example in scores.examples} - {None}
    if len(values) == 1 < made.scored:
        warnings.append("All scores are equal, so the picks are arbitrary. Try a larger --dev.")
    return warnings


def _gain(figures: Mapping[str, float | None], metric: str | None) -> str:
    rows = figures["held_aside_rows"] or 0
    if "gain" not in figures:
        remedy = "Pass a --dev of 4 or more." if rows < 2 else "The same command goes on to do so."
        return f"Its gain over random examples has not been measured. {remedy}"
    is_share = metric is None or metric.startswith(("acc", "exact_match"))
    scale, style, unit = (100, ".1f", "points") if is_share else (1, ".3g", f"in {metric}")
    found, random, gain, low, high = (
        scale * (figures[name] or 0)
        for name in ("held_aside_found", "held_aside_random", "gain", "gain_low", "gain_high")
    )
    verdict = (
        "" if low > 0 else " That is no evidence of a gain. A larger --dev narrows the interval."
    )
    return (
        f"Expected gain over random examples: {gain:+{style}} {unit} (95% interval "
        f"{low:+{style}} to {high:+{style}}), from {found:{style}} against {random:{style}} on "
        f"{rows} dev rows that did not guide the search.{verdict}"
    )


def _picks(scores: ScoreFile, header: str, places: Iterable[object]) -> Table:
    table = _text_table(header)
    for place, example in zip(places, scores.examples[: scores.num_fewshot], strict=False):
        table.add_row(str(place), one_line(example.answer or ""), one_line(example.text))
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
    counted = ["Error", "Count"] if scores.made.subsets else []
    table = _text_table("", str(scores.score_name).capitalize(), *counted)

    def cells(example: ScoredExample) -> list[str]:
        error = "" if example.stderr is None else f"±{example.stderr:.3f}"
        extra = [error, str(example.count)] if counted else []
        return [
            f"{example.score:.4f}",
            *extra,
            one_line(example.answer or ""),
            one_line(example.text),
        ]

    for title, examples in (("Best", scored[:half]), ("Worst", scored[half:][::-1][:half])):
        for place, example in enumerate(examples):
            table.add_row("" if place else title, *cells(example))
    return table

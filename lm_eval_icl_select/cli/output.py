"""What the commands print."""

from __future__ import annotations

import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lm_eval_icl_select.analysis.tables import legend, text_tables
from lm_eval_icl_select.collect.cost import Cost
from lm_eval_icl_select.commands.compare import Comparison
from lm_eval_icl_select.commands.contest import Failure
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.scores import ScoredExample, ScoreFile, StoredScores
from lm_eval_icl_select.selection import ranked
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.shell import ModelSpec, as_argument, chat_flags, command

_EXAMPLES_SHOWN = 5


def show_scores(stored: StoredScores) -> None:
    scores = stored.scores
    print(f"\n{scores.task}, {scores.model}, k={scores.num_fewshot}: {_coverage(scores)}")
    for warning in _warnings(scores):
        print(f"  {warning}")
    if scores.selector == "search":
        _show(_prompt(scores))
        print(textwrap.fill(_gain(scores.diagnostics), 100))
    else:
        for name, value in scores.diagnostics.items():
            shown = "none" if value is None else f"{value:.3g}"
            print(f"  {name.replace('_', ' ').capitalize()}: {shown}")
        if scores.made.scored:
            _show(_best_and_worst(scores))
    print(f"Scores: {stored.path}")


def show_next_command(
    model: ModelSpec,
    spec: ScoreSpec,
    written: Sequence[StoredScores],
    passed_on: Mapping[str, object],
) -> None:
    tasks = [stored.scores.task for stored in written if _usable(stored.scores)]
    if not tasks:
        return
    flags = {
        "tasks": ",".join(tasks),
        "include_path": spec.include_path,
        "num_fewshot": spec.num_fewshot,
        **chat_flags(spec.apply_chat_template, spec.fewshot_as_multiturn, spec.system_instruction),
        "metadata": spec.dir and as_argument({"icl_dir": spec.dir}),
        **passed_on,
    }
    if model.model == "hf":
        print("\nTo evaluate (--model hf-shared gives the same numbers sooner), run:")
    else:
        print("\nTo evaluate, run:")
    print(command("lm_eval", model, flags))


def show_costs(costs: Sequence[Cost], budget: str | int | None) -> None:
    table = _table("Run", "To measure", "Done before", "Tokens", "Estimated time")
    for cost in costs:
        left = cost.steps - cost.logged
        plural = "" if left == 1 else "es" if cost.unit.endswith(("ch", "ss")) else "s"
        steps = f"{left:,} {cost.unit}{plural}"
        table.add_row(cost.run, steps, f"{cost.logged:,}", f"{cost.tokens:,}", _time(cost.seconds))
    if len(costs) != 1:
        tokens, seconds = sum(one.tokens for one in costs), sum(one.seconds for one in costs)
        table.add_row("Total", "", "", f"{tokens:,}", _time(seconds))
    _show(table)
    if budget:
        print(f"That is the cost with no budget. Scoring stops when it reaches --budget {budget}.")
    print("Estimated from a sample of the prompts. Nothing was written.")


def show_comparison(comparison: Comparison) -> None:
    board = comparison.leaderboard
    for title, headers, rows in text_tables(board):
        print(f"\n{_line(title)}")
        table = _table(*headers)
        for column in table.columns[1:]:
            column.justify = "right"
        for row in rows:
            table.add_row(*map(_line, row))
        _show(table)
    if board.rows:
        print("\n".join(textwrap.fill(note, 100, subsequent_indent="  ") for note in legend(board)))
        print(f"\nSaved as {', '.join(map(str, comparison.files))}")


def show_failures(failures: Sequence[Failure]) -> None:
    sys.stdout.flush()
    tasks_by_cause = defaultdict(list)
    for failure in failures:
        tasks_by_cause[failure.message].append(failure.where)
    for message, tasks in tasks_by_cause.items():
        print(f"\nError in {', '.join(tasks)}: {message}", file=sys.stderr)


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
    if not _usable(scores):
        warnings.append(f"Too few to pick {scores.num_fewshot}: raise --subsets or --budget.")
    values = {example.score for example in scores.examples} - {None}
    if len(values) == 1 < made.scored:
        warnings.append("All scores are equal, so the picks are arbitrary. Try a larger --dev.")
    return warnings


def _usable(scores: ScoreFile) -> bool:
    return scores.score_name is None or scores.made.scored >= scores.num_fewshot


def _gain(figures: Mapping[str, float | None]) -> str:
    rows = figures["held_aside_rows"] or 0
    if "gain" not in figures:
        remedy = "Pass a --dev of 4 or more." if rows < 2 else "The same command goes on to do so."
        return f"Its gain over random examples has not been measured. {remedy}"
    found, random, gain, low, high = (
        100 * (figures[name] or 0)
        for name in ("held_aside_found", "held_aside_random", "gain", "gain_low", "gain_high")
    )
    verdict = (
        "" if low > 0 else " That is no evidence of a gain. A larger --dev narrows the interval."
    )
    return (
        f"Expected gain over random examples: {gain:+.1f} points (95% interval {low:+.1f} to "
        f"{high:+.1f}), from {found:.1f} against {random:.1f} on {rows} dev rows that did not "
        f"guide the search.{verdict}"
    )


def _prompt(scores: ScoreFile) -> Table:
    table = _text_table("Place")
    for place, example in enumerate(scores.examples[: scores.num_fewshot], 1):
        table.add_row(str(place), _line(example.answer or ""), _line(example.text))
    return table


def _text_table(*headers: str) -> Table:
    table = _table(*headers, "Answer", "Text")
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
        return [f"{example.score:.4f}", *extra, _line(example.answer or ""), _line(example.text)]

    for title, examples in (("Best", scored[:half]), ("Worst", scored[half:][::-1][:half])):
        for place, example in enumerate(examples):
            table.add_row("" if place else title, *cells(example))
    return table


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, no_wrap=True)
    return table


def _show(table: Table) -> None:
    # The cells hold users' data, where `[red]` and `:smile:` are only text.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 100
    console.print(table)


def _line(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def _time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

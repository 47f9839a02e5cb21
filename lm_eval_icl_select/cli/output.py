"""Terminal output for cost estimates, leaderboards, studies and failures."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis import leaderboard_tables, study_tables
from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.cli.terminal import new_table, show_notes, show_table, show_text_table

if TYPE_CHECKING:
    from lm_eval_icl_select.commands.compare import Comparison
    from lm_eval_icl_select.commands.study import Study
    from lm_eval_icl_select.evaluation.comparison import Failure
    from lm_eval_icl_select.scoring.cost import Cost

_EXAMPLES_SHOWN = 10
_MAX_POSITIONS_SHOWN = 8


def show_costs(costs: Sequence[Cost], budget: str | int | None) -> None:
    """Print the table of `--dry_run`: the remaining cost of each run."""
    table = new_table("Run", "Remaining", "Already done", "Requests", "Tokens", "Estimated time")
    for cost in costs:
        remaining = pluralize(cost.steps - cost.logged, cost.unit)
        if cost.is_approximate and cost.steps > cost.logged:
            remaining = f"about {remaining}"
        table.add_row(cost.run, remaining, f"{cost.logged:,}", *_usage_cells([cost]))
    if len(costs) != 1:
        table.add_row("Total", "", "", *_usage_cells(costs))
    show_table(table)
    if budget:
        print(f"This is the cost without a budget. Scoring will stop at --budget {budget}.")
    if any(cost.seconds is None for cost in costs):
        print("The time is unknown because a dry run sends no requests to a server.")
    print("Estimated from a sample of the prompts. Nothing was written.")


def show_comparison(comparison: Comparison) -> None:
    """Print the leaderboard, its footnotes and the files that were written."""
    board = comparison.leaderboard
    for table in leaderboard_tables.text_tables(board):
        show_text_table(table)
    if board.rows:
        show_notes(leaderboard_tables.footnotes(board.rows, board.left_out))
        print(f"\nSaved as {', '.join(map(str, comparison.files))}")
    if comparison.report:
        print(f"Report: {comparison.report}")


def show_study(study: Study) -> None:
    """Print a study's tables, its footnotes and the files that were written."""
    data = study.data
    show_text_table(study_tables.points_table(data))
    if data.findings:
        show_text_table(study_tables.findings_table(data))
    if data.examples and data.num_fewshot[0] <= _MAX_POSITIONS_SHOWN:
        show_text_table(study_tables.examples_table(data, _EXAMPLES_SHOWN))
    show_notes([*data.notes, *study_tables.footnotes([data])])
    print("\nSaved as", *study.files, sep="\n  ")


def show_failures(failures: Sequence[Failure]) -> int:
    """Print each distinct error once, with the tasks that it stopped. Returns the exit code."""
    sys.stdout.flush()
    tasks_by_cause = defaultdict(list)
    for failure in failures:
        tasks_by_cause[failure.message].append(failure.where)
    for message, tasks in tasks_by_cause.items():
        print(f"\nError in {', '.join(tasks)}: {message}", file=sys.stderr)
    return 1 if failures else 0


def _usage_cells(costs: Sequence[Cost]) -> list[str]:
    """Return the total requests, tokens and time of `costs`."""
    requests, tokens = sum(cost.requests for cost in costs), sum(cost.tokens for cost in costs)
    times = [cost.seconds for cost in costs if cost.seconds is not None]
    time = _duration(sum(times)) if len(times) == len(costs) else "unknown"
    return [f"{requests:,}", f"{tokens:,}", time]


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

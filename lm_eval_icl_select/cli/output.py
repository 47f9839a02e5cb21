"""Print costs, leaderboards, studies and failures."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence

from lm_eval_icl_select.analysis.leaderboard_tables import legend, text_tables
from lm_eval_icl_select.analysis.study_tables import (
    STUDY_LEGEND,
    examples_table,
    findings_table,
    points_table,
)
from lm_eval_icl_select.cli.terminal import new_table, show_notes, show_table, show_text_table
from lm_eval_icl_select.commands.compare import Comparison
from lm_eval_icl_select.commands.study import Study
from lm_eval_icl_select.evaluation.comparison import Failure
from lm_eval_icl_select.scoring.cost import Cost

_EXAMPLES_SHOWN = 10
_MOST_POSITIONS_SHOWN = 8


def show_costs(costs: Sequence[Cost], budget: str | int | None) -> None:
    table = new_table("Run", "To measure", "Done before", "Requests", "Tokens", "Estimated time")
    for cost in costs:
        left = cost.steps - cost.logged
        plural = "" if left == 1 else "es" if cost.unit.endswith(("ch", "ss")) else "s"
        table.add_row(
            cost.run, f"{left:,} {cost.unit}{plural}", f"{cost.logged:,}", *_usage([cost])
        )
    if len(costs) != 1:
        table.add_row("Total", "", "", *_usage(costs))
    show_table(table)
    if budget:
        print(f"That is the cost with no budget. Scoring stops when it reaches --budget {budget}.")
    if any(cost.seconds is None for cost in costs):
        print("The server was sent no request, so its time is unknown.")
    print("Estimated from a sample of the prompts. Nothing was written.")


def _usage(costs: Sequence[Cost]) -> list[str]:
    requests, tokens = sum(cost.requests for cost in costs), sum(cost.tokens for cost in costs)
    times = [cost.seconds for cost in costs if cost.seconds is not None]
    time = _time(sum(times)) if len(times) == len(costs) else "unknown"
    return [f"{requests:,}", f"{tokens:,}", time]


def show_comparison(comparison: Comparison) -> None:
    board = comparison.leaderboard
    for table in text_tables(board):
        show_text_table(table)
    if board.rows:
        show_notes(legend(board))
        print(f"\nSaved as {', '.join(map(str, comparison.files))}")
    if comparison.report:
        print(f"Report: {comparison.report}")


def show_study(study: Study) -> None:
    show_text_table(points_table(study.data))
    if study.data.findings:
        show_text_table(findings_table(study.data))
    if study.data.examples and study.data.num_fewshot[0] <= _MOST_POSITIONS_SHOWN:
        show_text_table(examples_table(study.data, _EXAMPLES_SHOWN))
    show_notes([*study.data.notes, STUDY_LEGEND])
    print("\nSaved as", *study.files, sep="\n  ")


def show_failures(failures: Sequence[Failure]) -> None:
    sys.stdout.flush()
    tasks_by_cause = defaultdict(list)
    for failure in failures:
        tasks_by_cause[failure.message].append(failure.where)
    for message, tasks in tasks_by_cause.items():
        print(f"\nError in {', '.join(tasks)}: {message}", file=sys.stderr)


def _time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

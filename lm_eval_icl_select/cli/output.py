"""Terminal output for leaderboards, studies and failures."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis import leaderboard_tables, study_tables
from lm_eval_icl_select.cli.terminal import show_notes, show_text_table

if TYPE_CHECKING:
    from lm_eval_icl_select.commands.compare import Comparison
    from lm_eval_icl_select.commands.study import Study
    from lm_eval_icl_select.evaluation.compared_tasks import Failure

_EXAMPLES_SHOWN = 10
_MAX_POSITIONS_SHOWN = 8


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

"""The table of costs that `--dry_run` prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.cli.terminal import new_table, show_table

if TYPE_CHECKING:
    from lm_eval_icl_select.scoring.cost import Cost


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

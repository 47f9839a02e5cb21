"""The table of costs that `--dry_run` prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.cli.terminal import new_table, show_table
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.scoring.budget import Budget

if TYPE_CHECKING:
    from lm_eval_icl_select.scoring.cost import Cost


def show_costs(costs: Sequence[Cost], budget: str | int | None) -> None:
    """Print the tables of `--dry_run`: the remaining cost of each run, and what a cap allows."""
    is_metered = any(cost.is_metered for cost in costs)
    is_capped = any(cost.within_budget for cost in costs)
    if is_capped:
        print("Without a budget:")
    _show_table(costs, is_metered)
    if is_capped:
        print(f"With --budget {budget}:")
        _show_table([cost.within_budget or cost for cost in costs], is_metered)
    elif budget and not Budget.starting_now(budget).is_cap:
        print(f"This is the cost without a budget. Scoring will stop at --budget {budget}.")
    if is_metered:
        print("Input tokens are an estimate. Output tokens assume the longest answers allowed.")
    if any(cost.seconds is None for cost in costs):
        print("The time is unknown because a dry run sends no requests to a server.")
    print("Estimated from a sample of the prompts. Nothing was written.")


def _show_table(costs: Sequence[Cost], is_metered: bool) -> None:
    headers = ["Input tokens", "Output tokens"] if is_metered else ["Tokens"]
    is_timed = not is_metered or all(cost.seconds is not None for cost in costs)
    if is_timed:
        headers.append("Estimated time")

    def cells(rows: Sequence[Cost]) -> list[str]:
        usage = Usage.total(cost.usage for cost in rows)
        tokens = [usage.input_tokens, usage.output_tokens] if is_metered else [usage.tokens]
        times = [cost.seconds for cost in rows if cost.seconds is not None]
        time = _duration(sum(times)) if len(times) == len(rows) else "unknown"
        return [f"{count:,}" for count in (usage.requests, *tokens)] + ([time] if is_timed else [])

    # A run's long name wraps, so that no number is cut off.
    table = new_table("Run", "Remaining", "Already done", "Requests", *headers, wrapped_columns=1)
    for cost in costs:
        remaining = pluralize(cost.steps - cost.logged, cost.unit)
        if cost.is_approximate and cost.steps > cost.logged:
            remaining = f"about {remaining}"
        table.add_row(cost.run, remaining, f"{cost.logged:,}", *cells([cost]))
    if len(costs) != 1:
        table.add_row("Total", "", "", *cells(costs))
    show_table(table)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

"""Dividing a budget among recognising the model, the runs of scoring, and evaluation.

A budget of requests covers all that a command sends, and so does a budget of tokens on a metered
backend. A budget of time, or of tokens on a local model, covers only the runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.runs import Run


def budget_for_scoring(
    budget: Budget, loaded: LoadedModel, runs: Collection[Run], evaluation: Usage
) -> Budget:
    """Return what is left of `budget` after setting aside room for the quoted `evaluation`.

    Raises:
        BudgetError: That would not cover recognising the model and the first steps of each run.
    """
    if not loaded.caps_whole_command:
        return budget
    with loaded.errors():
        minimums = [run.minimum for run in runs]

    def likely(quote: Usage) -> Usage:
        """Judge by the estimate, or by the replies so far if those cost more."""
        return max(quote.room(), quote.room(loaded.recognition_usage), key=budget.amount)

    def parts(room: Callable[[Usage], Usage]) -> dict[str, int]:
        least = max((budget.amount(room(quote)) for quote in minimums), default=0)
        return {
            "to recognise the model": budget.amount(loaded.recognition_allowance),
            "for the shortest scoring": least * len(runs),  # The runs get equal shares.
            "for the evaluations": budget.amount(room(evaluation)),
        }

    needs = parts(likely)
    if (needed := sum(needs.values())) > min(budget.tokens, budget.requests):
        listed = ", ".join(f"{amount:,} {name}" for name, amount in needs.items() if amount)
        enough = max(sum(parts(Usage.upper_bound).values()), needed)
        raise BudgetError(
            f"--budget {loaded.scoring.budget} is too small. This command needs "
            f"{'about ' if enough > needed else ''}{needed:,} {budget.unit}: {listed}. Give "
            f"--budget {budget.flag(enough)}, which is sure to be enough, or a smaller "
            f"{'--limit or --seeds' if evaluation.requests else '--dev'}."
        )
    return budget.after(likely(evaluation))


def budget_for_runs(budget: Budget, loaded: LoadedModel, runs: Collection[Run]) -> Budget:
    """Return the part of a scoring budget that the runs share."""
    budget = budget_for_scoring(budget, loaded, runs, Usage())
    return budget.after(loaded.recognition_allowance) if loaded.caps_whole_command else budget

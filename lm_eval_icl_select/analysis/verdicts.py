"""The two verdicts on a difference, in words: first on the prompt, and then on the method."""

from __future__ import annotations

from collections.abc import Sequence

from lm_eval_icl_select.analysis.leaderboard_row import LeaderboardRow
from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.text import Scale, pluralize

_MIN_ROWS_FOR_DECIMAL = 1000


def prompt_verdict(row: LeaderboardRow) -> str:
    """Return whether the tested prompt is `better`, `worse`, `unclear` or `untested`."""
    return _verdict(row, row.prompt_p_value, row.prompt_significant)


def method_verdict(row: LeaderboardRow) -> str:
    """Return the same for the prompts that selecting again would give."""
    return _verdict(row, row.p_value, row.significant)


def candidates(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Return the compared rows that a user might adopt. `random` counts only if it is alone."""
    compared = [row for row in rows if row.difference is not None and not is_negative(row.selector)]
    return [row for row in compared if row.name != "random"] or compared


def leading_row(rows: Sequence[LeaderboardRow]) -> LeaderboardRow | None:
    """Return the best candidate whose prompt beats the baseline, or else the top scorer.

    A plain task is what the user has already, so it leads only if nothing was selected.
    """
    best_first = [row for row in candidates(rows) if not row.is_plain] or candidates(rows)
    better = [row for row in best_first if prompt_verdict(row) == "better"]
    return next(iter(better or best_first), None)


def answers(row: LeaderboardRow, baseline: str) -> list[str]:
    """Return the questions about a row that was compared with `baseline`, each with its answer."""
    assert row.difference_interval
    gain = f"{gain_text(row)} (95% CI {interval_text(row, row.difference_interval, '+')})"
    low, high = row.difference_interval
    among = f" among {pluralize(row.comparisons, 'comparison')}" if low * high > 0 else ""
    prompt = {
        "better": f"Yes: {gain}.",
        "worse": f"No, it is worse: {gain}.",
        "unclear": f"Unclear: {gain} could be chance{among}.",
        "untested": f"Untested: {gain}, but a test against random needs two seeds.",
    }[prompt_verdict(row)]
    subject = f"the prompt of {row.name}" if row.is_plain else f"the {row.name} prompt"
    questions = [f"Is {subject} better than {baseline}? {prompt}"]
    if row.selects:
        method = _method_answer(row)
        questions.append(f"Would selecting again with {row.name} beat {baseline}? {method}")
    return questions


def gain_text(row: LeaderboardRow) -> str:
    """Format the difference from the baseline, as in `+2.5 points`."""
    unit = " points" if row.is_share_right else ""
    return Scale(row.is_share_right).number(row.difference or 0, "+") + unit


def interval_text(row: LeaderboardRow, bounds: tuple[float, float], sign: str = "") -> str:
    """Format one of the row's intervals. Many test rows make it narrow, so it gets a decimal."""
    decimals = 1 if row.test_rows >= _MIN_ROWS_FOR_DECIMAL else 0
    return Scale(row.is_share_right).interval(bounds, sign, decimals)


def _method_answer(row: LeaderboardRow) -> str:
    verdict = method_verdict(row)
    if verdict == "unclear" and prompt_verdict(row) == "better":
        return "Unclear: this pick of examples may be lucky. --vary_score_seed tests the method."
    return {
        "better": "Yes.",
        "worse": "No, it would be worse.",
        "unclear": "Unclear.",
        "untested": "Untested: that needs two seeds of random.",
    }[verdict]


def _verdict(row: LeaderboardRow, p_value: float | None, is_significant: bool) -> str:
    if p_value is None:
        return "untested"
    if not is_significant:
        return "unclear"
    return "better" if row.gain > 0 else "worse"

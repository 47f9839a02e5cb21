"""Checking that the `icl_` options of an evaluation can apply to its task and selector."""

from __future__ import annotations

from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection import picking


def check_options(task: FewShotTask, options: Options, k: int | None) -> int | None:
    """Raise for options that cannot apply. Return the requested k, which a pattern may imply."""
    if options.pattern or options.icl_balance or options.icl_order:
        require_fixed_shots(task, "icl_order, icl_balance or a label pattern")
    by_label = options.pattern or options.icl_balance or options.icl_order == "probe"
    if by_label and not task.has_labels:
        raise UsageError(
            f"The questions of {task.name} share no list of choices, so it has no labels to "
            "balance, arrange or probe. Leave out icl_balance, icl_order=probe and any pattern."
        )
    if (options.icl_calibrate or options.icl_order == "probe") and not task.has_choices:
        raise UsageError(
            f"{task.name} is not multiple-choice, so it has no probabilities to calibrate "
            "or probe. Leave out icl_calibrate and icl_order=probe."
        )
    if options.icl_calibrate in ("batch", "fitted") and not task.can_fit_calibration:
        raise UsageError(
            f"icl_calibrate={options.icl_calibrate} needs a task whose rows each have one correct "
            f"label from the same list, and {task.name} is not one. Use icl_calibrate=contextual."
        )
    if options.icl_labels == "random" and not task.shows_choices:
        raise UsageError(
            f"The examples of {task.name} do not end in one of several choices, so they "
            "cannot be given random labels. Leave out icl_labels."
        )
    if options.pattern and k not in (None, len(options.pattern)):
        raise UsageError(
            f"The pattern in icl_labels has {len(options.pattern)} labels, but --num_fewshot is "
            f"{k}. Leave out --num_fewshot."
        )
    return len(picking.as_labels(options.pattern, task.splits.labels or ())) or k


def require_fixed_shots(task: FewShotTask, action: str) -> None:
    """Refuse a per-query selector for an `action` that needs one prompt for all queries."""
    if task.selector.is_per_query:
        raise UsageError(
            f"{task.name} selects examples for each query, and {action} needs one fixed set of "
            "examples. Use a selector such as search for that. lm_eval and icl-select compare "
            "evaluate this one as it is."
        )

"""Calibrating a selection: which rows the calibration is fitted on, and the calibrators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.options import CalibrationMethod
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import DrawnRows
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.calibration import CalibrationSet, contextual_calibrators
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import draw_rows
from lm_eval_icl_select.search.problem import search_queries
from lm_eval_icl_select.selection import advice
from lm_eval_icl_select.selection.result import Selection


def calibration_rows(task: FewShotTask, method: CalibrationMethod, drawn: DrawnRows) -> list[Row]:
    """Return the dev and pool rows that a `batch` or `fitted` calibration may be fitted on."""
    pool = drawn.pool if task.splits.pool_can_be_queries else []
    if not drawn.dev:
        return pool
    return drawn.dev if method == "batch" else search_queries(pool, drawn.dev)


def calibration_set(builder: PromptBuilder, selection: Selection) -> CalibrationSet | None:
    """Return the prompts to fit the selection's calibration on, or None if it needs no fit.

    The pool and the dev set are drawn as scoring drew them, so that all selectors of a comparison
    are calibrated on the same rows. A row that is one of the fixed examples is left out.
    """
    method, task = selection.calibration, selection.task
    if method is None or method == "contextual":
        return None
    if selection.calibration_set is None:
        selection.calibration_set = _draw_set(replace(builder, task=task), selection, method)
    return selection.calibration_set


def _draw_set(
    builder: PromptBuilder, selection: Selection, method: CalibrationMethod
) -> CalibrationSet:
    task = selection.task
    (pool, dev), seed = task.splits.sizes, DEFAULT_SCORE_SEED
    if selection.source:
        made = selection.source.scores.made
        pool, dev, seed = made.pool_flag, made.dev_flag or 0, made.score_seed
    fixed = {row.example.id for row in selection.shots}
    candidates = calibration_rows(task, method, draw_rows(builder, pool, dev, seed, True))
    rows = [row for row in candidates if row.example.id not in fixed]
    if len(rows) < 2:
        raise UsageError(
            f"{task.name} has too few rows outside the prompt to fit icl_calibrate={method} on. "
            f"{advice.how_to_get_dev_rows(task)} icl_calibrate=contextual needs none."
        )
    shots = [prompt.shots for prompt in selection.for_dev_rows().prompts(builder, rows)]
    return CalibrationSet(builder, method, list(zip(shots, rows, strict=True)))


def calibrators(
    builder: PromptBuilder, selection: Selection, prompts: Sequence[tuple[Sequence[Row], Row]]
) -> list[Calibrator]:
    """Return the calibrator of each test prompt, which is given as its examples and its query."""
    if fit_set := calibration_set(builder, selection):
        return [fit_set.calibrator] * len(prompts)
    return contextual_calibrators(builder, prompts)

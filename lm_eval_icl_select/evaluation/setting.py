"""The test rows, the metric and the variant name of an evaluation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.analysis.metrics import Metric, Probability
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import rows_after_limit
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.plan import ScoringJob


def evaluated_rows(
    task: FewShotTask, limit: float | None, member: FewShotTask | None = None
) -> Sequence[Row]:
    """Return the test rows that `--limit` keeps. For a pooled group, they are those of `member`."""
    member = member or task
    rows = task.test_rows_by_member[member.template.title]
    return rows[: rows_after_limit(limit, len(member.test_docs))]


def hash_of_columns(rows: Iterable[Row]) -> str:
    """Hash every column of the rows, since a task's own metric may read any of them."""
    return digest([{**row, LOCATION_COLUMN: None} for row in rows])


def reported_metric(
    task: FewShotTask, scored_by: str | None, rows: Sequence[Row], calibrated: bool = False
) -> Metric:
    """Return the metric to report on the test rows.

    It is accuracy for calibrated answers. Otherwise it is the metric of scoring, or the task's
    default if that was `probability` or `acc_calibrated`, which would be fitted on these rows.
    """
    if calibrated:
        return Metric([row.example for row in rows])
    return task.metric(
        None if scored_by in (Probability.name, CALIBRATED_ACCURACY) else scored_by, rows
    )


def variant_name(job: ScoringJob, options: Options) -> str:
    """Return the non-default settings in words, such as "chat, calibrate". The text is hashed."""
    task, words = job.task, []
    if job.spec.metric and task.metric(job.spec.metric, []).name != task.metric(None, []).name:
        words.append(f"scored by {job.spec.metric}")
    if task.members:
        words.append("pooled")
    if options.icl_scores:
        words.append("pinned")
    if task.set_aside:
        words.append(f"{task.set_aside} test rows set aside")
    words += format_in_words(job.loaded.format)
    for key, value in options.non_default().items():
        name, text = key.removeprefix("icl_"), "/".join(value) if isinstance(value, list) else value
        words.append(name if value is True else f"{name}={text}")
    return ", ".join(words)


def format_in_words(format: PromptFormat) -> list[str]:
    """Return the parts of a variant name that the chat flags add."""
    words = []
    if format.chat_template:
        words.append("chat" if format.fewshot_as_multiturn else "single-turn chat")
    if format.system_instruction:
        words.append(f"instruction {digest(format.system_instruction)[:6]}")
    return words

"""Measuring a prompt's label bias: on content-free inputs, or on rows that are not test rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.backends.requests import request_loglikelihoods
from lm_eval_icl_select.core.options import CalibrationMethod
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import RowError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask

CONTENT_FREE_INPUTS = ("", "N/A", "[MASK]")


@dataclass(frozen=True)
class CalibrationSet:
    """The prompts on which a `batch` or `fitted` calibration is fitted."""

    builder: PromptBuilder
    method: CalibrationMethod
    prompts: Sequence[tuple[Sequence[Row], Row]]
    """Each prompt's examples and its query."""

    @cached_property
    def calibrator(self) -> Calibrator:
        """The calibrator, fitted to the model's answers. The first use sends the prompts."""
        builder = self.builder
        with builder.backend.caching_tokens():
            requests = [builder.build(shots, query).choices for shots, query in self.prompts]
            answers = request_loglikelihoods(builder.lm, requests)
        if self.method == "batch":
            return Calibrator.batch(answers)
        return Calibrator.fitted(answers, [query.example.label or 0 for _, query in self.prompts])

    @cached_property
    def hash(self) -> str:
        """A hash of everything in this set that the fit depends on."""
        shot_text = self.builder.task.shot_text
        prompts = [
            [[shot_text(row) for row in shots], query.key, query.example.label]
            for shots, query in self.prompts
        ]
        return digest([self.method, prompts])


def content_free_rows(task: FewShotTask, rows: Sequence[Row]) -> list[Row]:
    """Return a row with each content-free input, for each distinct list of choices in `rows`."""
    blanks = []
    for row in {row.example.choices: row for row in rows}.values():
        inputs = [column for column in row if _is_input(task, row, column)]
        if not inputs:
            raise UsageError(
                f"{task.name} has no input that can be blanked while its choices stay, so "
                "its bias cannot be measured. maxig and search work, and so does leaving out "
                "icl_calibrate."
            )
        blanks += [_blanked(task, row, inputs, text) for text in CONTENT_FREE_INPUTS]
    return blanks


def _is_input(task: FewShotTask, row: Row, column: str) -> bool:
    """Return whether blanking the column changes the question and keeps the choices.

    This is found by trial, because a template may be a function.
    """
    try:
        examples = [_blanked(task, row, [column], text).example for text in CONTENT_FREE_INPUTS]
    except RowError:
        return False
    keeps_choices = all(example.choices == row.example.choices for example in examples)
    return keeps_choices and any(example.text != row.example.text for example in examples)


def _blanked(task: FewShotTask, row: Row, columns: Sequence[str], text: str) -> Row:
    def blank(value: object) -> object:
        if isinstance(value, list):
            return [blank(item) for item in value]
        return text if isinstance(value, str) else value

    return Row({**row, **{column: blank(row[column]) for column in columns}}, task.to_example)


def contextual_calibrators(
    builder: PromptBuilder, prompts: Sequence[tuple[Sequence[Row], Row]]
) -> list[Calibrator]:
    """Return a calibrator for each prompt, given as the examples that it shows and its query.

    Prompts with the same examples and the same choices share one, so the model is asked once.
    """
    keys = [(*map(id, shots), query.example.choices) for shots, query in prompts]
    distinct = dict(zip(keys, prompts, strict=True))
    with builder.backend.caching_tokens():
        requests = [
            builder.build(shots, blank).choices
            for shots, query in distinct.values()
            for blank in content_free_rows(builder.task, [query])
        ]
        answers = iter(request_loglikelihoods(builder.lm, requests))
    count = len(CONTENT_FREE_INPUTS)
    calibrators = {key: Calibrator.contextual(list(islice(answers, count))) for key in distinct}
    return [calibrators[key] for key in keys]

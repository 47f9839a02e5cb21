"""A row's input without the template's own words, which is the text that retrieval compares.

It is always a part of what the model is shown, so it cannot give away a label.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from lm_eval.utils import env as jinja_environment

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, Example
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.retrieval.inputs import input_text, without_literal_text


def shot_examples(task: FewShotTask, rows: Sequence[Row]) -> list[Example]:
    """Return the example of each pool row, with its `input` set."""
    return _with_inputs(task, rows, uses_fewshot_template=not task.splits.pool_can_be_queries)


def query_examples(task: FewShotTask, rows: Sequence[Row]) -> list[Example]:
    """Return each question as a `ShotPolicy` sees it: with its `input`, and without its answer."""
    examples = _with_inputs(task, rows, uses_fewshot_template=False)
    return [without_answer(task, example) for example in examples]


def without_answer(task: FewShotTask, example: Example) -> Example:
    """Return a copy with no label. A task with no choices keeps its target as the only choice."""
    choices = example.choices if task.config.doc_to_choice is not None else ()
    return replace(example, choices=choices, label=None)


def _with_inputs(
    task: FewShotTask, rows: Sequence[Row], uses_fewshot_template: bool
) -> list[Example]:
    read, examples = _input_reader(task, uses_fewshot_template), []
    for row in rows:
        text = input_text(read(row), without_answer(task, row.example).choices)
        examples.append(replace(row.example, input=text))
    return examples


def _input_reader(task: FewShotTask, uses_fewshot_template: bool) -> Callable[[Row], str]:
    template = (task.fewshot_config if uses_fewshot_template else task.config).doc_to_text
    if task.choices_are_contexts or template in task.lm_eval_task.features:
        return lambda row: row.example.text
    if isinstance(template, str):
        return without_literal_text(jinja_environment, template).render
    # A function's own words are taken to be those that start or end a whole sample of rows.
    drawn = task.splits.draw(*task.splits.sizes, DEFAULT_SCORE_SEED, task.draws_by_label)
    sample = drawn.pool if uses_fewshot_template else drawn.dev or drawn.pool
    texts = [row.example.text.split() for row in sample] if len(sample) > 1 else []
    start = " ".join(os.path.commonprefix(texts))  # noqa: RUF071
    end = " ".join(os.path.commonprefix([text[::-1] for text in texts])[::-1])  # noqa: RUF071
    return lambda row: " ".join(row.example.text.split()).removeprefix(start).removesuffix(end)

"""Evaluate through the harness, so that the numbers are those that `lm_eval` prints."""

from __future__ import annotations

import io
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import lm_eval

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.backends.loading import seed_sampling
from lm_eval_icl_select.harness.selecting import CALIBRATED
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selection.options import Options


class Outcome(NamedTuple):
    example_ids: list[str]
    predictions: list[int]
    """Empty if the task has no choices."""
    shares: list[float]
    """Their mean is the metric."""
    shortened_prompts: int
    responses: list[Any]
    """What the backend gave, by row, request and repeat."""


def evaluate(
    builder: PromptBuilder, k: int, seed: int, options: Options, rows: int, metric: Metric
) -> Outcome:
    """The prompter's task and model, on the first `rows` test rows."""
    task, format = builder.task, builder.format
    task.options = options
    task.set_config("num_fewshot", k)
    task.set_fewshot_seed(seed)
    if task.OUTPUT_TYPE == "generate_until":
        seed_sampling(seed)
    # The harness draws three progress bars each time, and has no switch for them.
    with redirect_stderr(io.StringIO()):
        output = lm_eval.evaluate(
            lm=builder.lm,
            task_dict={"tasks": {task.task_name: task}},
            limit=rows,
            bootstrap_iters=0,
            system_instruction=format.system_instruction,
            apply_chat_template=format.chat_template is not None,
            fewshot_as_multiturn=format.fewshot_as_multiturn,
            confirm_run_unsafe_code=True,  # Planning the job has asked for that.
        )
    _, _, filter = metric.name.partition(",")
    samples = [
        one for one in output["samples"][task.task_name] if one["filter"] == (filter or "none")
    ]
    results = [{name: sample[name] for name in sample["metrics"]} for sample in samples]
    items = [one[CALIBRATED] if options.icl_calibrate else metric.item_in(one) for one in results]
    record = output["configs"][task.task_name]["icl_select"]
    return Outcome(
        record["example_ids"],
        [task.prediction(one["doc"], one["filtered_resps"]) for one in samples if task.has_choices],
        metric.row_values(items),
        record["shortened_prompts"],
        [sample["resps"] for sample in samples],
    )

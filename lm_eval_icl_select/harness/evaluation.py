"""Evaluate through the harness, so that the numbers are those that `lm_eval` prints."""

from __future__ import annotations

import io
from contextlib import redirect_stderr
from typing import NamedTuple

import lm_eval

from lm_eval_icl_select.harness.options import Options
from lm_eval_icl_select.harness.prompts import Prompter


class Outcome(NamedTuple):
    example_ids: list[str]
    predictions: list[int]
    right: list[bool]


def evaluate(prompter: Prompter, k: int, seed: int, options: Options, rows: int) -> Outcome:
    """The prompter's task and model, on the first `rows` test rows."""
    task, format = prompter.task, prompter.format
    task.options = options
    task.set_config("num_fewshot", k)
    task.set_fewshot_seed(seed)
    # The harness draws three progress bars each time, and has no switch for them.
    with redirect_stderr(io.StringIO()):
        output = lm_eval.evaluate(
            lm=prompter.lm,
            task_dict={"tasks": {task.task_name: task}},
            limit=rows,
            bootstrap_iters=0,
            system_instruction=format.system_instruction,
            apply_chat_template=format.chat_template is not None,
            fewshot_as_multiturn=format.fewshot_as_multiturn,
        )
    samples = output["samples"][task.task_name]
    return Outcome(
        output["configs"][task.task_name]["icl_select"]["example_ids"],
        [task.prediction(sample["doc"], sample["filtered_resps"]) for sample in samples],
        [bool(sample[options.metric]) for sample in samples],
    )

"""What an export learns from the model or its score file: the chat roles, the fit and the bias."""

from __future__ import annotations

import json

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.backends import system_role
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selection.calibration import calibrators
from lm_eval_icl_select.selection.result import Selection

NO_SYSTEM_MESSAGE = (
    "This model's chat template takes no system message, so the examples were measured "
    "without the description and the system instruction. They are left out here too."
)


def count_shortened(builder: PromptBuilder, selection: Selection) -> int:
    """Count the test prompts that lose examples to the context window.

    With no model, the score file answers, and the count says only whether there are any.
    """
    test, k = builder.task.splits.test, selection.k
    builder.task.test_docs  # noqa: B018 (It raises if there is no test row.)
    scores = selection.source.scores if selection.source else None
    if builder.lm is not None:
        if builder.backend.token_limit is None:
            return 0
        with builder.backend.caching_tokens():
            return sum(bool(prompt.dropped) for prompt in selection.prompts(builder, test))
    if scores and scores.made.runs and k > scores.num_fewshot:
        raise UsageError(
            f"{builder.task.name} was scored at k={scores.num_fewshot}, so only the model "
            f"can tell whether {k} examples fit its context window. Name it with --model_args."
        )
    if scores and scores.made.fits_test is not None and k <= scores.num_fewshot:
        return int(not scores.made.fits_test)
    logger.info("To check that every test prompt fits the context window, give --model_args.")
    return int(bool(scores and scores.made.shortened_prompts))


def measure_calibrator(builder: PromptBuilder, selection: Selection) -> Calibrator | None:
    """Measure the selection's one calibrator, or return None if it has no calibration."""
    if selection.calibration is None:
        return None
    if builder.lm is None:
        raise UsageError(
            f"The {selection.calibration} calibration of {builder.task.name} is measured with the "
            "model. Name it with --model_args."
        )
    # `lm_eval` makes its content-free inputs from the last test row.
    prompt = selection.shots, builder.task.splits.test[-1]
    with as_model_error("Cannot measure the calibration", "Check the task and the model.", {}):
        return calibrators(builder, selection, [prompt])[0]


def was_shown_system_message(
    builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> bool:
    """Whether the chat template kept the system message when the examples were scored."""
    if builder.format.chat_template is None:
        return True
    if builder.lm is not None:
        return system_role.shows_system_message(builder.lm.apply_chat_template)
    if model and model.model == "hf":
        is_shown = system_role.tokenizer_shows_system_message(model.model_args, builder.format)
        if is_shown is not None:
            return is_shown
    scores = selection.source.scores if selection.source else None
    if scores and scores.prompt and scores.prompt_format == builder.format:
        return any(message["role"] == "system" for message in json.loads(scores.prompt))
    raise UsageError(
        "Only the model can tell whether its chat template takes a system message. Name it with "
        "--model_args, and give the chat flags that it was scored with."
    )

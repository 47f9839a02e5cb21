"""DSPy's `BootstrapFewShotWithRandomSearch`, run on this package's prompts and scorer.

DSPy decides which prompts to try and which to keep. It uses all the labelled rows both as examples
and for validation, which is its default. Its tokens are counted as if it shared each prompt's
prefix across rows, as this package does.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step


def select_with_dspy(builder: PromptBuilder, rows: Sequence[Row], k: int) -> tuple[list[Row], int]:
    """Return the examples that DSPy selects from the labelled rows, and the tokens that it took."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # So that the import fetches nothing.
    import dspy

    scorer = PromptScorer(builder, rows, rows, keeps_responses=True)
    metric = builder.task.metric(None, rows)
    answered: dict[tuple[int, ...], dict[int, bool]] = defaultdict(dict)

    def is_correct(shots: tuple[int, ...], query: int) -> bool:
        if query not in answered[shots]:
            # Validation will ask for every row, and one call is faster.
            queries = [query] if dspy.settings.get("is_teacher") else range(len(rows))
            items = metric.items(scorer.measure(Step(shots, queries)))
            answered[shots] |= zip(queries, map(bool, items), strict=True)
        return answered[shots][query]

    class Predictor(dspy.Predict):
        def forward(self, **inputs: Any) -> Any:
            shots = tuple(demo.index for demo in self.demos)
            prediction = dspy.Prediction(correct=is_correct(shots, inputs["index"]))
            if dspy.settings.trace is not None:
                dspy.settings.trace.append((self, inputs, prediction))
            return prediction

    optimiser = dspy.BootstrapFewShotWithRandomSearch(
        metric=lambda example, prediction, trace=None: prediction.correct,
        teacher_settings={"is_teacher": True},
        max_labeled_demos=k,
        num_threads=1,
        max_errors=1,
    )
    examples = [dspy.Example(index=i, correct=True).with_inputs("index") for i in range(len(rows))]
    program = optimiser.compile(Predictor("index -> correct"), trainset=examples)
    tokens = sum(scorer.tokens(Step(shots, list(asked))) for shots, asked in answered.items())
    return [rows[demo.index] for demo in program.demos], tokens

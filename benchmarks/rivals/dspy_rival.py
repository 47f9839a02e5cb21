"""DSPy's `BootstrapFewShotWithRandomSearch`, run on this package's prompts and scorer.

DSPy decides which prompts to try and which to keep. It uses all the labelled rows both as examples
and for validation, which is its default. Its tokens are counted as if it shared each prompt's
prefix across rows, as this package does.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.problem import Shots


def select_with_dspy(
    builder: PromptBuilder, rows: Sequence[Row], k: int, cache: MutableMapping[str, dict[int, bool]]
) -> tuple[list[Row], int]:
    """Return the examples that DSPy selects from the labelled rows, and the tokens that it took.

    `cache` holds which rows each prompt gets correct. A stored one lets a stopped run resume.
    """
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # So that the import fetches nothing.
    import dspy

    scorer = PromptScorer(builder, rows, rows, keeps_responses=True)
    metric = builder.task.metric(None, rows)
    asked: dict[Shots, set[int]] = defaultdict(set)
    # The teacher asks row by row until a few are correct, which soon happens if there are choices.
    max_single_calls = 1 if builder.task.generates else 8

    def is_correct(shots: Shots, query: int) -> bool:
        asked[shots].add(query)
        if query not in (answers := cache.get(str(shots), {})):
            # One call for all rows is faster than many. Only the rows that DSPy asks for count.
            is_single = dspy.settings.get("is_teacher") and len(asked[shots]) <= max_single_calls
            queries = [query] if is_single else range(len(rows))
            items = metric.items(scorer.measure(Step(shots, queries)))
            answers = cache[str(shots)] = answers | dict(
                zip(queries, map(bool, items), strict=True)
            )
        return answers[query]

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
    tokens = sum(scorer.tokens(Step(shots, list(queries))) for shots, queries in asked.items())
    return [rows[demo.index] for demo in program.demos], tokens

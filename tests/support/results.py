"""Made-up results, for the leaderboard."""

from datetime import datetime, timezone

from lm_eval_icl_select.storage.result_file import Evaluation, Result, Setting


def result_of(selector, correct, model="m", template="t", predictions=None, varied=False, minute=0):
    """`correct` has a line for each seed and a column for each test row."""
    rows = len(correct[0])
    evaluations = {
        seed: Evaluation(
            scores="",
            scoring_tokens=1234,
            scoring_complete=True,
            example_ids=[],
            predictions=predictions[seed] if predictions else [0, 1] * (rows // 2),
            correct="".join("01"[int(outcome)] for outcome in line),
        )
        for seed, line in enumerate(correct)
    }
    setting = Setting(
        model_key=model,
        template=template,
        num_fewshot=4,
        variant="",
        metric="acc",
        test_rows=rows,
        varies_score_seed=varied,
        details={},
    )
    return Result(
        format=1,
        task=f"{template}_{selector}",
        selector=selector,
        model=model,
        setting=setting,
        updated=datetime(2020, 1, 1, 0, minute, tzinfo=timezone.utc),
        seeds=list(evaluations),
        evaluations=evaluations,
    )


def with_accuracy(tenths, seeds=2):
    return [[index < tenths for index in range(10)]] * seeds

"""Made-up results, for the leaderboard."""

from datetime import datetime, timezone

from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.result_file import Evaluation, GroupRecord, Result, Setting


def result_of(
    selector,
    correct,
    model="m",
    template="t",
    predictions=None,
    varied=False,
    minute=0,
    k=4,
    variant="",
    **fields,
):
    """`correct` has a line for each seed and a column for each test row. `fields` are Result's."""
    rows = len(correct[0])
    evaluations = {
        seed: Evaluation(
            scores="",
            scoring_tokens=1234,
            scoring_complete=True,
            example_ids=[],
            predictions=predictions[seed] if predictions else ([0, 1] * rows)[:rows],
            correct="".join("01"[int(outcome)] for outcome in line),
        )
        for seed, line in enumerate(correct)
    }
    setting = Setting(
        model_key=model,
        template=template,
        num_fewshot=k,
        variant=variant,
        metric="acc",
        test_rows=rows,
        varies_score_seed=varied,
        details={},
    )
    return Result(
        format=1,
        selector=selector,
        model=model,
        setting=setting,
        updated=datetime(2020, 1, 1, 0, minute, tzinfo=timezone.utc),
        seeds=list(evaluations),
        evaluations=evaluations,
        **{"task": task_name(template, selector)} | fields,
    )


def group_of(selector, by_member, group="g", weight_by_size=True, ks=None, **fields):
    """Return the result of each member. `by_member` maps a member's name to its `correct`."""
    record = GroupRecord(
        name=group if selector == "plain" else f"{group}+{selector}",
        members=[f"{member}+" for member in by_member],
        weight_by_size=weight_by_size,
        test_rows={f"{member}+": len(correct[0]) for member, correct in by_member.items()},
    )
    results = []
    for member, correct in by_member.items():
        own = {"task": member} if selector == "plain" else {}
        own |= {"k": ks[member]} if ks else {}
        results.append(
            result_of(selector, correct, template=f"{member}+", group=record, **own | fields)
        )
    return results


def with_accuracy(tenths, seeds=2):
    return [[index < tenths for index in range(10)]] * seeds

"""Simulate groups of tasks, to check the intervals and verdicts of their aggregate, and its speed.

A row is correct if a sum of normal effects is positive: the task's, the row's, the examples' and
noise. The true accuracy of any prompt is therefore a value of the normal distribution function.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import datetime, timezone

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from lm_eval_icl_select.analysis.leaderboard import build_leaderboard
from lm_eval_icl_select.analysis.leaderboard_tables import as_csv, as_markdown
from lm_eval_icl_select.storage.result_file import Evaluation, GroupRecord, Result, Setting

NOISE_SD = 0.5
"""How much a row's difficulty changes with the prompt. Rows themselves differ by 1."""
PICK_SD = 0.2
"""The effect of the examples, which moves a task's accuracy by about 7 points."""


@dataclass(frozen=True)
class Group:
    sizes: tuple[int, ...]
    weight_by_size: bool = True
    seeds: int = 7
    pooled: bool = False
    """All tasks share their examples, and so the examples' effect."""

    def results(
        self, selector: str, correct: list[NDArray[np.bool_]], model: str = "m"
    ) -> list[Result]:
        """Return the results for `correct`, which has a [seeds, rows] table for each task."""
        members = [f"task{index}+" for index in range(len(self.sizes))]
        record = GroupRecord(
            name=f"group+{selector}", members=members, weight_by_size=self.weight_by_size
        )
        return [
            _result(selector, model, member, record, table)
            for member, table in zip(members, correct, strict=True)
        ]

    def trial(self, random: np.random.Generator) -> tuple[bool, ...]:
        """Compare one lucky or unlucky pick of a useless selector with `random`."""
        count = len(self.sizes)
        levels = random.normal(0.3, 0.5, count)
        effects = random.normal(0, PICK_SD, (1 + self.seeds, 1 if self.pooled else count))
        means, ours, theirs = levels + effects, [], []
        for task, size in enumerate(self.sizes):
            noise = random.normal(size=size) + random.normal(0, NOISE_SD, (len(means), size))
            correct = means[:, [task]] + noise > 0
            ours.append(correct[[0] * self.seeds])
            theirs.append(correct[1:])
        board = build_leaderboard(self.results("search", ours) + self.results("random", theirs))
        rows = {row.selector: row for row in board.rows if row.group_tasks}
        weights = self.sizes if self.weight_by_size else None
        prompt = np.average(ndtr(means[0] / np.hypot(1, NOISE_SD)), weights=weights)
        baseline = np.average(ndtr(levels / np.sqrt(1 + NOISE_SD**2 + PICK_SD**2)), weights=weights)
        search, gain = rows["search"], prompt - baseline
        assert search.difference_interval
        return (
            search.interval[0] <= prompt <= search.interval[1],
            rows["random"].interval[0] <= baseline <= rows["random"].interval[1],
            search.difference_interval[0] <= gain <= search.difference_interval[1],
            search.significant,
        )


def _result(
    selector: str, model: str, member: str, record: GroupRecord, correct: NDArray[np.bool_]
) -> Result:
    evaluations = {
        seed: Evaluation(
            scores="",
            scoring_tokens=0,
            scoring_complete=True,
            example_ids=[],
            predictions=line.tolist(),
            correct=(line + ord("0")).tobytes().decode(),
        )
        for seed, line in enumerate(correct.astype(np.uint8))
    }
    setting = Setting(
        model_key=model,
        template=member,
        num_fewshot=5,
        variant="",
        metric="acc",
        test_rows=correct.shape[1],
        varies_score_seed=False,
        details={},
    )
    return Result(
        format=1,
        task=member + selector,
        selector=selector,
        model=model,
        setting=setting,
        updated=datetime.now(timezone.utc),
        seeds=list(evaluations),
        evaluations=evaluations,
        group=record,
    )


def seconds_at_mmlu_size() -> float:
    """Time the leaderboard and its three files for 57 tasks, 3 selectors, 20 models and 7 seeds."""
    random, group, results = np.random.default_rng(0), Group((246,) * 57), []
    for model in range(20):
        for selector, accuracy in (("random", 0.5), ("search", 0.52), ("bm25", 0.55)):
            correct = [random.random((7, size)) < accuracy for size in group.sizes]
            results += group.results(selector, correct, f"step{model}")
    start = time.process_time()
    board = build_leaderboard(results)
    _ = board.model_dump_json(), as_markdown(board), as_csv(board)
    return time.process_time() - start


UNEVEN = (10, 20, 50, 100, 500)
CASES = {
    "One task of 200 rows": Group((200,)),
    "5 tasks of 10 to 500 rows": Group(UNEVEN),
    "The same, weighted equally": Group(UNEVEN, weight_by_size=False),
    "The same, with 3 seeds": Group(UNEVEN, weight_by_size=False, seeds=3),
    "5 tasks, pooled": Group(UNEVEN, pooled=True),
    "20 tasks of 5 rows": Group((5,) * 20),
    "20 tasks of 1 row": Group((1,) * 20),
}

if __name__ == "__main__":
    print("| Case | Prompt | `random` | Difference | False claims |\n|---|--:|--:|--:|--:|")
    for name, case in CASES.items():
        generator = np.random.default_rng(0)
        rates = np.mean([case.trial(generator) for _ in range(1000)], axis=0)
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
    print(f"\nThe leaderboard at the size of MMLU: {seconds_at_mmlu_size():.1f} s")

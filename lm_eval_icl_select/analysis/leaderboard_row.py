"""One row of the leaderboard, and the figures in it that need no other row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.entries import Entry
from lm_eval_icl_select.analysis.uncertainty import MeanEstimate, seed_means
from lm_eval_icl_select.storage.result_file import PLAIN, Evaluation

COLLAPSE_THRESHOLD = 0.9
"""A seed has collapsed if at least this fraction of its predictions are the same label."""
ZERO_SHOT = "zero-shot"
"""The name of the prompt with no examples, which every selector gives at k=0."""


class LeaderboardRow(BaseModel):
    """One selector's or plain task's result. The field names are the JSON keys and CSV columns."""

    model: str
    task: str
    template: str
    selector: str
    num_fewshot: int
    variant: str
    metric: str
    higher_is_better: bool
    is_share_right: bool
    """Whether each test row is correct or incorrect, so that the metric is a fraction of rows."""
    test_rows: int
    by_seed: dict[int, float]
    mean: float
    interval: tuple[float, float]
    difference: float | None = None
    """The mean minus that of the baseline, on the same test rows and seeds."""
    difference_interval: tuple[float, float] | None = None
    p_value: float | None = None
    """Holm-corrected p-value for the null hypothesis that the selector equals the baseline."""
    prompt_p_value: float | None = None
    """The same for the particular examples that were selected, ignoring selection variance."""
    significant: bool = False
    prompt_significant: bool = False
    mean_rank: float | None = None
    scoring_tokens: int
    scoring_complete: bool
    one_label_seeds: int
    """The number of seeds at which the predictions collapsed to a single label."""
    one_label: bool
    """Whether the predictions collapsed at half of the seeds or more."""
    rank: float | None = None
    """The rank within the table, best first. Ties share the mean of their ranks."""
    comparisons: int = 0
    """The number of comparisons that the table's p-values are corrected for."""
    shortened_prompts: int | None = None
    """Test prompts that lost examples to fit the context window, at the seed with the most."""
    query_tokens: float | None = None
    """The mean number of prompt tokens that the model computed for a test row."""
    retrieval_pool: int | None = None
    """For a retrieval selector, the number of rows that it retrieved from."""
    encoder: str | None = None
    """The name of the selector's encoder, if it has one."""
    neighbour_vote: float | None = None
    """For a retrieval selector, the accuracy of the retrieved examples' majority vote."""
    baseline: str | None = None
    """The `name` of the row that this table's differences are measured from."""
    baseline_missing: bool = False
    """Whether the table lacks the baseline that was asked for."""
    test_set: str = ""
    """A hash of the test rows."""
    strategy: str | None = None
    """For `auto`, what it chose, if that is the same for every task and seed."""
    own_num_fewshot: int | None = None
    """For a plain task, the number of examples in its prompts, if that is not `num_fewshot`."""
    min_num_fewshot: int | None = None
    """For an aggregate of tasks that differ in k, the smallest. `shots` is then the largest."""
    group: str | None = None
    """For a member of a group, the group's name."""
    named_through: str | None = None
    """For a member of a group, the group as the command named it, such as `mmlu+search`."""
    group_tasks: int | None = None
    """For a group's aggregate, the number of tasks."""
    weight_by_size: bool | None = None
    """For a group's aggregate, whether each task is weighted by its test rows."""
    is_defined_by_group: bool | None = None
    """For a group's aggregate, whether `lm_eval` prints it too."""

    @property
    def name(self) -> str:
        """The name within the table: the selector, a plain task's own name, or `zero-shot`."""
        if self.is_plain:
            return self.task
        return self.selector if self.num_fewshot else ZERO_SHOT

    @property
    def is_plain(self) -> bool:
        return self.selector == PLAIN

    @property
    def selects(self) -> bool:
        """Whether a method picked the examples, so that it might pick others another time."""
        return self.num_fewshot > 0 and self.selector not in (PLAIN, "random")

    @property
    def shots(self) -> int:
        """The number of examples in the prompts."""
        return self.num_fewshot if self.own_num_fewshot is None else self.own_num_fewshot

    @property
    def signed_mean(self) -> float:
        """The mean, negated if lower is better, so that higher is always better."""
        return self.mean if self.higher_is_better else -self.mean

    @property
    def gain(self) -> float:
        """The difference from the baseline, negated if lower is better."""
        return (self.difference or 0) * (1 if self.higher_is_better else -1)

    @property
    def table(self) -> tuple[str, str, int, str]:
        """The key of the row's table."""
        return self.model, self.template, self.num_fewshot, self.variant

    @property
    def series(self) -> tuple[str, ...]:
        """The key of the tables that differ only in k."""
        return self.model, self.template, self.variant, self.metric, self.test_set


def summarise(entry: Entry, model: str, is_binary: bool) -> LeaderboardRow:
    """Return the entry's row, with no rank and no difference from a baseline."""
    result, group, weights, by_seed = entry.latest, entry.group, entry.weights, entry.evaluations
    settings = [member.setting for member in entry.results]
    sizes = [setting.test_rows for setting in settings]
    k = max(setting.num_fewshot for setting in settings)
    shots = {
        member.setting.num_fewshot if member.own_num_fewshot is None else member.own_num_fewshot
        for member in entry.results
    }
    mean = MeanEstimate.of_tasks(entry.outcomes, weights, is_binary)
    means = seed_means(entry.outcomes, weights).ravel().tolist()
    collapsed = sum(_most_common_count(runs) >= COLLAPSE_THRESHOLD * sum(sizes) for runs in by_seed)
    shortened = [
        sum(run.shortened_prompts or 0 for run in runs)
        for runs in by_seed
        if all(run.shortened_prompts is not None for run in runs)
    ]
    strategies = {run.strategy for run in chain(*by_seed)}
    is_pooled = "pooled" in result.setting.variant.split(", ")
    pool = _mean_if_known([[run.retrieval_pool for run in by_seed[0]]], sizes)
    return LeaderboardRow(
        model=model,
        task=entry.task,
        template=entry.template,
        selector=result.selector,
        num_fewshot=k,
        variant=result.setting.variant,
        metric=result.setting.metric,
        higher_is_better=result.higher_is_better,
        is_share_right=is_binary,
        test_rows=sum(sizes),
        by_seed=dict(zip(entry.seeds, means, strict=True)),
        mean=mean.value,
        interval=mean.interval(lowest=0),
        scoring_tokens=round(fmean(_scoring_tokens(runs, is_pooled) for runs in by_seed)),
        scoring_complete=all(run.scoring_complete for run in chain(*by_seed)),
        one_label_seeds=collapsed,
        one_label=2 * collapsed >= len(by_seed),
        shortened_prompts=max(shortened, default=None),
        query_tokens=_mean_if_known(
            [[run.query_tokens for run in runs] for runs in by_seed], sizes
        ),
        retrieval_pool=None if pool is None else round(pool),
        encoder=by_seed[0][0].encoder,
        strategy=strategies.pop() if len(strategies) == 1 else None,
        neighbour_vote=_mean_if_known(
            [[run.neighbour_vote for run in runs] for runs in by_seed], weights
        ),
        test_set=digest([(setting.details.get("test"), setting.test_rows) for setting in settings]),
        own_num_fewshot=None if max(shots) == k else max(shots),
        min_num_fewshot=min(shots) if len(shots) > 1 else None,
        named_through=result.group.name if result.group and not group else None,
        group_tasks=len(sizes) if group else None,
        weight_by_size=group.weight_by_size if group else None,
        is_defined_by_group=group.is_defined_by_group if group else None,
    )


def zero_shot_row(rows: Sequence[LeaderboardRow]) -> LeaderboardRow | None:
    """Return the row that stands for the prompt with no examples, if `rows` has one."""
    return min((row for row in rows if row.shots == 0), key=preference, default=None)


def preference(row: LeaderboardRow) -> tuple[bool, bool, bool, str]:
    """Order rows that answer to one name: `random`, selectors, the harness's own task, the rest."""
    return row.is_plain, row.selector != "random", row.template != f"{row.task}+", row.task


def _most_common_count(runs: Sequence[Evaluation]) -> int:
    return max(Counter(chain(*(run.predictions for run in runs))).values(), default=0)


def _scoring_tokens(runs: Sequence[Evaluation], is_pooled: bool) -> int:
    """Return the cost of scoring all the tasks. Pooled tasks share a file, which counts once."""
    counted = {run.scores: run for run in runs}.values() if is_pooled else runs
    return sum(run.scoring_tokens for run in counted)


def _mean_if_known(
    by_seed: Sequence[Sequence[float | None]], weights: Sequence[float]
) -> float | None:
    """Return the weighted mean over the tasks, averaged over the seeds at which all are known."""
    known = [values for values in by_seed if None not in values]
    return float(np.mean(np.array(known) @ weights) / sum(weights)) if known else None

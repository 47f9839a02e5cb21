"""A study that tries prompts on the test rows, over several seeds, and compares them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.analysis.uncertainty import MeanEstimate, Table, between_seeds, paired
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.evaluation.setting import metric_on_test
from lm_eval_icl_select.selection.order_probing import best_orders, orders_to_probe
from lm_eval_icl_select.storage.study_file import Finding, Point, StudyResults
from lm_eval_icl_select.studies.context import StudyContext


@dataclass(frozen=True, eq=False)
class Arm:
    series: str
    level: str
    prompts: Sequence[Sequence[Row]]
    """One for each seed."""
    x: float | None = None
    text: str | None = None
    calibrated: bool = False
    probes: CachedEvaluator | None = None
    """Where each prompt's orders are tried, to keep the one with the most even predictions."""


class Contrast(NamedTuple):
    """The mean of some arms, less the mean of others."""

    name: str
    arms: Sequence[Arm]
    baseline: Sequence[Arm]
    selection_variance: float = 0.0
    """How much the picks may owe to chance, in variances between the seeds of `chance`."""
    chance: Sequence[Arm] = ()


def versus_random(
    name: str, arms: Sequence[Arm], random: Sequence[Arm], picks: int = 1
) -> Contrast:
    """A useless selector's mean over `picks` prompts varies as that of so many random ones."""
    return Contrast(name, arms, random, 1 / picks, random)


@dataclass(frozen=True)
class Experiment:
    context: StudyContext
    level_name: str
    arms: Sequence[Arm]
    contrasts: Sequence[Contrast]
    x_name: str | None = None
    notes: Sequence[str] = field(default=())

    def work(self) -> Iterator[tuple[CachedEvaluator, list[PromptSpec]]]:
        """All that may be asked. Any order of a prompt costs the same, so none is probed here."""
        for evaluator, arms in self._to_probe().items():
            yield (
                evaluator,
                [
                    PromptSpec(order)
                    for orders in starmap(orders_to_probe, self._seeded(arms))
                    for order in orders
                ],
            )
        asks = [
            PromptSpec(shots[::-1] if arm.probes else shots, seed=seed)
            for arm in self.arms
            for shots, seed in zip(arm.prompts, self.context.seeds, strict=True)
        ]
        yield self.context.test, asks

    def run(self) -> StudyResults:
        context, prompts, metric = self.context, self._probed_prompts(), self._metric()
        asks = [
            PromptSpec(shots, arm.calibrated, seed)
            for arm in self.arms
            for shots, seed in zip(prompts[arm], context.seeds, strict=True)
        ]
        outcomes, shortened = [], 0
        for answer in context.test.answers(asks):
            outcomes.append(np.array(metric.row_values(metric.items(answer))))
            shortened += sum(shown < len(answer.shots) for shown in answer.shown)
        whole = np.reshape(outcomes, (len(self.arms), len(context.seeds), -1))
        tables = dict(zip(self.arms, whole, strict=True))
        is_share_right = metric.is_binary(np.unique(whole))
        return StudyResults(
            level_name=self.level_name,
            x_name=self.x_name,
            value_name=metric.heading,
            is_share_right=is_share_right,
            num_fewshot=sorted({len(ask.shots) for ask in asks}),
            rows=len(context.test.rows),
            split="test",
            seeds=context.seeds,
            points=[self._point(arm, prompts[arm], tables[arm], is_share_right) for arm in tables],
            findings=[_finding(contrast, tables, is_share_right) for contrast in self.contrasts],
            notes=[
                *self.notes,
                *[f"{shortened:,} prompts lost examples to fit the window."] * bool(shortened),
            ],
        )

    def _metric(self) -> Metric:
        rows = self.context.test.rows
        if any(arm.calibrated for arm in self.arms):
            return Metric([row.example for row in rows])
        return metric_on_test(
            self.context.random_job.task, self.context.random_job.spec.metric, rows
        )

    def _to_probe(self) -> dict[CachedEvaluator, list[Arm]]:
        evaluators = dict.fromkeys(arm.probes for arm in self.arms if arm.probes)
        return {
            evaluator: [arm for arm in self.arms if arm.probes is evaluator]
            for evaluator in evaluators
        }

    def _seeded(self, arms: Sequence[Arm]) -> list[tuple[Sequence[Row], int]]:
        return [pair for arm in arms for pair in zip(arm.prompts, self.context.seeds, strict=True)]

    def _probed_prompts(self) -> dict[Arm, Sequence[Sequence[Row]]]:
        prompts = {arm: arm.prompts for arm in self.arms}
        for evaluator, arms in self._to_probe().items():
            best = iter(best_orders(self._seeded(arms), partial(_loglikelihoods, evaluator)))
            prompts |= {arm: [next(best) for _ in self.context.seeds] for arm in arms}
        return prompts

    def _point(
        self, arm: Arm, prompts: Sequence[Sequence[Row]], table: Table, is_share_right: bool
    ) -> Point:
        mean, seeds = MeanEstimate.of(table, is_share_right), self.context.seeds
        return Point(
            series=arm.series,
            level=arm.level,
            x=arm.x,
            mean=mean.value,
            interval=mean.interval(lowest=0),
            by_seed=dict(zip(seeds, table.mean(axis=1).tolist(), strict=True)),
            example_ids={
                seed: [row.example.id for row in shots]
                for seed, shots in zip(seeds, prompts, strict=True)
            },
            text=arm.text,
        )


def _loglikelihoods(evaluator: CachedEvaluator, orders: list[list[Row]]) -> list[list[list[float]]]:
    return [answer.values for answer in evaluator.answers([PromptSpec(order) for order in orders])]


def _finding(contrast: Contrast, tables: dict[Arm, Table], is_share_right: bool) -> Finding:
    def mean_of(arms: Sequence[Arm]) -> Table:
        return np.asarray(np.mean([tables[arm] for arm in arms], axis=0))

    selection_variance = (
        contrast.selection_variance
        and contrast.selection_variance * between_seeds(mean_of(contrast.chance))
    )
    difference = paired(
        mean_of(contrast.arms), mean_of(contrast.baseline), selection_variance, is_share_right
    )
    return Finding(
        name=contrast.name,
        difference=difference.mean.value,
        interval=difference.mean.interval(lowest=-1),
        p_value=difference.p_value,
        prompt_p_value=difference.prompt_p_value,
    )

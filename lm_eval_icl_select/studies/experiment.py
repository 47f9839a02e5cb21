"""`Experiment`: a study that evaluates prompts on the test rows and compares them over seeds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lm_eval_icl_select.analysis.uncertainty import MeanEstimate, Table, between_seeds, paired
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.evaluation.setting import reported_metric
from lm_eval_icl_select.selection.order_probing import best_orders, orders_to_probe
from lm_eval_icl_select.storage.study_file import Finding, Point, StudyResults
from lm_eval_icl_select.studies.context import StudyContext


@dataclass(frozen=True, eq=False)
class Arm:
    """One condition of an experiment, which becomes one point in its figure."""

    series: str
    """The name of the selector."""
    level: str
    """The value of what the study varies, such as the quintile."""
    prompts: Sequence[Sequence[Row]]
    """The examples to show at each seed."""
    x: float | None = None
    """The level as a number, for a figure with a numeric axis."""
    text: str | None = None
    """The example itself, for an arm that tests a single one."""
    calibrated: bool = False
    probes: CachedEvaluator | None = None
    """For order probing, the evaluator that finds each prompt's most balanced order."""


class Contrast(NamedTuple):
    """A statistical comparison: the mean of `arms` minus the mean of `baseline`."""

    name: str
    arms: Sequence[Arm]
    baseline: Sequence[Arm]
    selection_variance: float = 0.0
    """The variance due to which examples were picked, as a multiple of that of `chance`."""
    chance: Sequence[Arm] = ()
    """Arms of random examples, whose variance between seeds is the unit of the above."""


def versus_random(
    name: str, arms: Sequence[Arm], random: Sequence[Arm], picks: int = 1
) -> Contrast:
    """Return a contrast of `arms`, which hold `picks` selected prompts, with random examples.

    Under the null hypothesis, their mean varies as the mean of `picks` random prompts does.
    """
    return Contrast(name, arms, random, 1 / picks, random)


def random_arm(context: StudyContext, k: int) -> Arm:
    """Return the baseline arm, which has k random examples at each seed."""
    return Arm("random", "", context.random.prompts(k, context.seeds))


@dataclass(frozen=True)
class Experiment:
    """A study that evaluates its arms on the test rows, and tests its contrasts."""

    context: StudyContext
    level_name: str
    """The heading for the arms' levels."""
    arms: Sequence[Arm]
    contrasts: Sequence[Contrast]
    x_name: str | None = None
    """The label of the numeric axis, if the figure has one."""
    notes: Sequence[str] = ()

    def work(self) -> dict[CachedEvaluator, list[PromptSpec]]:
        """Return the prompts that `run` may evaluate, by evaluator, for a cost estimate.

        All orders of a prompt cost the same, so the reversed one stands in for the probed one.
        """
        probed: dict[CachedEvaluator, list[PromptSpec]] = defaultdict(list)
        tested = []
        for arm in self.arms:
            for shots, seed in zip(arm.prompts, self.context.seeds, strict=True):
                if arm.probes:
                    probed[arm.probes] += map(PromptSpec, orders_to_probe(shots, seed))
                tested.append(PromptSpec(shots[::-1] if arm.probes else shots, seed=seed))
        return {**probed, self.context.test: tested}

    def run(self) -> StudyResults:
        """Evaluate every arm, and compute the contrasts."""
        context, prompts = self.context, {arm: self._ordered_prompts(arm) for arm in self.arms}
        calibrate = any(arm.calibrated for arm in self.arms)
        metric = reported_metric(context.task, context.scoring.metric, context.test.rows, calibrate)
        specs = [
            PromptSpec(shots, arm.calibrated, seed)
            for arm in self.arms
            for shots, seed in zip(prompts[arm], context.seeds, strict=True)
        ]
        outcomes, shortened = [], 0
        for answer in context.test.answers(specs):
            outcomes.append(np.array(metric.row_values(metric.items(answer))))
            shortened += sum(shown < len(answer.shots) for shown in answer.shown)
        values = np.reshape(outcomes, (len(self.arms), len(context.seeds), -1))
        tables = dict(zip(self.arms, values, strict=True))
        is_binary = metric.is_binary(np.unique(values))
        notes = list(self.notes)
        if shortened:
            notes.append(f"{shortened:,} prompts lost examples to fit the context window.")
        return StudyResults(
            level_name=self.level_name,
            x_name=self.x_name,
            value_name=metric.heading,
            is_share_right=is_binary,
            num_fewshot=sorted({len(spec.shots) for spec in specs}),
            rows=len(context.test.rows),
            split="test",
            seeds=context.seeds,
            points=[self._point(arm, prompts[arm], tables[arm], is_binary) for arm in tables],
            findings=[_finding(contrast, tables, is_binary) for contrast in self.contrasts],
            notes=notes,
        )

    def _ordered_prompts(self, arm: Arm) -> Sequence[Sequence[Row]]:
        """Return the arm's prompts, each in its best order if the arm uses order probing."""
        if arm.probes is None:
            return arm.prompts
        seeded = list(zip(arm.prompts, self.context.seeds, strict=True))
        return best_orders(seeded, partial(_loglikelihoods, arm.probes))

    def _point(
        self, arm: Arm, prompts: Sequence[Sequence[Row]], table: Table, is_binary: bool
    ) -> Point:
        mean, seeds = MeanEstimate.of(table, is_binary), self.context.seeds
        ids = [[row.example.id for row in shots] for shots in prompts]
        return Point(
            series=arm.series,
            level=arm.level,
            x=arm.x,
            mean=mean.value,
            interval=mean.interval(lowest=0),
            by_seed=dict(zip(seeds, table.mean(axis=1).tolist(), strict=True)),
            example_ids=dict(zip(seeds, ids, strict=True)),
            text=arm.text,
        )


def _loglikelihoods(evaluator: CachedEvaluator, orders: list[list[Row]]) -> list[list[list[float]]]:
    return [answer.values for answer in evaluator.answers([PromptSpec(order) for order in orders])]


def _finding(contrast: Contrast, tables: dict[Arm, Table], is_binary: bool) -> Finding:
    def mean_of(arms: Sequence[Arm]) -> Table:
        return np.asarray(np.mean([tables[arm] for arm in arms], axis=0))

    variance = contrast.selection_variance
    if variance:
        variance *= between_seeds(mean_of(contrast.chance))
    difference = paired(mean_of(contrast.arms), mean_of(contrast.baseline), variance, is_binary)
    return Finding(
        name=contrast.name,
        difference=difference.mean.value,
        interval=difference.mean.interval(lowest=-1),
        p_value=difference.p_value,
        prompt_p_value=difference.prompt_p_value,
    )

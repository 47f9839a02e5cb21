"""The position study from Nguyen and Wong 2023, section 4.5. It needs no scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.position import PositionDesign, PositionTrend
from lm_eval_icl_select.core.specs import StudySpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.selection.picking import shuffled
from lm_eval_icl_select.storage.study_file import Finding, Point, PositionedExample, StudyResults
from lm_eval_icl_select.studies.context import StudyContext

_POSITIONS = 4
_EXAMPLES = 100


@dataclass(frozen=True)
class PositionStudy:
    """A study that shows each example at each position, and measures its influence on dev rows."""

    context: StudyContext
    examples: Sequence[Row]
    layout: PositionDesign
    dev: CachedEvaluator

    def work(self) -> dict[CachedEvaluator, list[PromptSpec]]:
        """Return the prompts that `run` evaluates, by evaluator."""
        prompts = ([self.examples[index] for index in indices] for indices in self.layout.prompts())
        return {self.dev: [PromptSpec(shots) for shots in prompts]}

    def run(self) -> StudyResults:
        """Evaluate the prompts, and compute each position's influence and label bias."""
        task, k = self.context.task, self.layout.positions.shape[1]
        metric = task.metric(self.context.scoring.metric, self.dev.rows)
        items, predictions, fits = [], [], np.ones(len(self.dev.rows), dtype=bool)
        for answer in self.dev.answers(self.work()[self.dev]):
            items.append(metric.items(answer))
            predictions.append([np.argmax(values) if values else 0 for values in answer.values])
            fits &= np.array(answer.shown) == k
        # A prompt that lost its last example would credit a position that it did not have.
        if not len(kept := np.flatnonzero(fits)):
            raise WindowError(
                f"No dev row of {self.context.title} had room for every prompt of {k} examples. "
                "Pass a smaller --num_fewshot."
            )
        values = [metric.aggregate([row_items[row] for row in kept]) for row_items in items]
        influence = self.layout.influence(metric.sign * np.array(values))
        trends = {"size of influence": influence}
        if task.has_choices and task.shows_choices and (labels := task.splits.labels):
            kept_predictions = np.array(predictions)[:, kept]
            counts = [np.bincount(row, minlength=len(labels)) for row in kept_predictions]
            example_labels = np.array([row.example.label for row in self.examples])
            frequencies = np.divide(counts, len(kept))
            trends["pull to its label"] = self.layout.label_bias(frequencies, example_labels)
        is_binary = metric.is_binary(value for per_prompt in items for value in per_prompt)
        notes = [
            f"{len(self.examples)} examples in {len(items):,} prompts. The sizes include noise."
        ]
        if lost := len(self.dev.rows) - len(kept):
            notes.append(f"{lost} dev rows are left out, since some of their prompts did not fit.")
        return StudyResults(
            level_name="Position",
            value_name="Effect" if is_binary else f"Effect on {metric.name}",
            is_share_right=is_binary,
            num_fewshot=[k],
            rows=len(kept),
            split="dev",
            seeds=[],
            points=[point for name, trend in trends.items() for point in _points(name, trend)],
            findings=[_finding(name, trend) for name, trend in trends.items()],
            examples=list(map(_positioned, self.examples, influence.by_example.tolist())),
            notes=notes,
        )


def position(context: StudyContext) -> PositionStudy:
    """Plan the position study on a random sample of the labelled pool."""
    k = context.resolve_k(_POSITIONS)
    rows, seed = context.random_job.planner.rows, context.scoring.seed_of_scoring
    labelled = [row for row in rows.pool if row.example.label is not None]
    examples = shuffled(labelled, seed)[: context.spec.count or _EXAMPLES]
    if k < 2 or len(examples) < 2 * k or not rows.dev:
        raise UsageError(
            f"position needs a --num_fewshot of 2 or more, twice as many labelled examples, and "
            f"dev rows. It has {k}, {len(examples)} and {len(rows.dev)}. Change --num_fewshot, "
            "--pool or --count."
        )
    if context.spec.limit is not None or context.spec.seeds != StudySpec.seeds:
        logger.info("position takes no --limit or seeds. --dev and --count set its size.")
    layout = PositionDesign.draw(len(examples), k, seed)
    used = examples[: len(examples) // k * k]
    return PositionStudy(context, used, layout, context.evaluator("dev", rows.dev))


def _positioned(row: Row, influences: list[float]) -> PositionedExample:
    example = row.example
    return PositionedExample(
        id=example.id, text=example.text, answer=example.answer, influences=influences
    )


def _points(name: str, trend: PositionTrend) -> Iterator[Point]:
    for level, (mean, width) in enumerate(zip(trend.means, trend.half_widths, strict=True), 1):
        yield Point(series=name, level=str(level), mean=mean, interval=(mean - width, mean + width))


def _finding(name: str, trend: PositionTrend) -> Finding:
    return Finding(
        name=f"{name}: last vs first",
        difference=trend.difference,
        interval=(trend.difference - trend.half_width, trend.difference + trend.half_width),
        p_value=trend.p_value,
        prompt_p_value=trend.p_value,
    )

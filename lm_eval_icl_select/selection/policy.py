"""Turning a score file and the options into the `ShotPolicy` of one evaluation.

Start at `select`. It finds the score file, settles k and ranks the pool. It then either picks one
fixed set of examples, or passes the ranking to the selector's per-query policy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.requests import request_loglikelihoods
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, LOCATION_COLUMN, Example
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import draw_rows, report_reduction, resolve_num_fewshot
from lm_eval_icl_select.selection import advice, picking
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.order_probing import best_orders
from lm_eval_icl_select.selectors.base import FixedShots, ShotPolicy
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores


@dataclass(frozen=True)
class Selection:
    """The few-shot examples of one evaluation: its policy, and where they came from."""

    task: FewShotTask
    policy: ShotPolicy
    k: int
    pool: Mapping[str, Row]
    """The rows that the policy may choose from, by example id, with the labels to show."""
    source: StoredScores | None = None
    repeats_of_test: int | None = None
    """How many duplicates of test rows were left out of the pool and the dev set."""

    @property
    def shots(self) -> list[Row]:
        """The examples that every query gets. Empty if each query gets examples of its own."""
        shots = self.policy.shots if isinstance(self.policy, FixedShots) else ()
        return [self.pool[example.id] for example in shots]

    def shots_for(self, query: Row) -> list[Row]:
        """Return the examples for one query. The policy is not shown the query's answer."""
        # A task with no choices keeps its target as the only choice.
        choices = query.example.choices if self.task.config.doc_to_choice is not None else ()
        examples = self.policy.shots_for(Example(query.example.text, choices, None))
        if len(examples) > self.k or any(example.id not in self.pool for example in examples):
            raise UsageError(
                f"The policy of {self.task.template.selector} must return at most {self.k} "
                "examples, all from the pool. Report this to its authors."
            )
        return [self.pool[example.id] for example in examples]

    def record(self) -> dict[str, Any]:
        """Return what lm-eval's results keep about the selection."""
        source = self.source
        return {
            "example_ids": [row.example.id for row in self.shots],
            "example_answers": [row.example.answer for row in self.shots],
            "score_file": str(source.path) if source else None,
            "score_file_sha256": source.sha256 if source else None,
            "scored_model": str(source.scores.identity) if source else None,
            "repeats_of_test_left_out": self.repeats_of_test,
            "scored_num_fewshot": source.scores.num_fewshot if source else None,
            "scored_pool": source.scores.made.pool if source else None,
            "scored_dev": source.scores.made.dev if source else None,
            "scored_tokens": source.scores.made.tokens if source else None,
        }


def check_options(task: FewShotTask, options: Options, k: int | None) -> int | None:
    """Raise for options that cannot apply. Return the requested k, which a pattern may imply."""
    if options.pattern or options.icl_balance or options.icl_order:
        require_fixed_shots(task, "icl_order, icl_balance or a label pattern")
    by_label = options.pattern or options.icl_balance or options.icl_order == "probe"
    if by_label and not task.has_labels:
        raise UsageError(
            f"The questions of {task.name} share no list of choices, so it has no labels to "
            "balance, arrange or probe. Leave out icl_balance, icl_order=probe and any pattern."
        )
    if (options.icl_calibrate or options.icl_order == "probe") and not task.has_choices:
        raise UsageError(
            f"{task.name} is not multiple-choice, so it has no probabilities to calibrate "
            "or probe. Leave out icl_calibrate and icl_order=probe."
        )
    if options.icl_labels == "random" and not task.shows_choices:
        raise UsageError(
            f"The examples of {task.name} do not end in one of several choices, so they "
            "cannot be given random labels. Leave out icl_labels."
        )
    if options.pattern and k not in (None, len(options.pattern)):
        raise UsageError(
            f"The pattern in icl_labels has {len(options.pattern)} labels, but --num_fewshot is "
            f"{k}. Leave out --num_fewshot."
        )
    return len(picking.as_labels(options.pattern, task.splits.labels or ())) or k


def require_fixed_shots(task: FewShotTask, action: str) -> None:
    """Refuse a per-query selector for an `action` that needs one prompt for all queries."""
    if task.selector.policy:
        raise UsageError(
            f"{task.name} selects examples for each query, and {action} needs one fixed set of "
            "examples. Evaluate it with lm_eval or icl-select compare, with no such option."
        )


def select(lookup: ScoreLookup, seed: int, needs_labels: bool = True) -> Selection:
    """Find the score file, and select the examples for the few-shot seed."""
    if lookup.explicit_k == 0:
        return Selection(lookup.builder.task, FixedShots([]), 0, {})
    return select_from(lookup, lookup.find(), seed, needs_labels)


def select_from(
    lookup: ScoreLookup, stored: StoredScores | None, seed: int, needs_labels: bool = True
) -> Selection:
    """Select the examples by the scores in `stored`, which is None if the selector needs none."""
    builder, task = lookup.builder, lookup.builder.task
    scores = stored.scores if stored else None
    if stored:
        rows, duplicates = lookup.rows(stored), stored.scores.made.repeats_of_test
        details = task.name, stored.path, stored.scores.summary
        logger.info("%s: using %s (%s)", *details, extra={"for_lm_eval": True})
    else:
        pool_size = task.splits.sizes.pool
        drawn = draw_rows(builder, pool_size, 0, DEFAULT_SCORE_SEED, task.draws_by_label)
        rows, duplicates = {row.example.id: row for row in drawn.pool}, drawn.repeats_of_test

    k = resolve_num_fewshot(builder, lookup.explicit_k, (scores or task.template).num_fewshot)
    if scores:
        _log_caveats(lookup, scores, k)
    if task.selector.policy:
        ranking = _ranking(lookup, scores, rows, k, seed)
        labelled = [example for example in ranking if example.label is not None]
        policy = task.selector.policy(labelled, k, seed)
        usable = _apply_icl_labels(lookup, [rows[example.id] for example in labelled], seed)
    else:
        usable = pick_shots(lookup, scores, rows, k, seed, needs_labels)
        if lookup.options.icl_order == "probe":
            usable = _best_order(builder, usable, seed, probe_rows(task, scores, rows))
        policy = FixedShots([row.example for row in usable])
    return Selection(task, policy, k, {row.example.id: row for row in usable}, stored, duplicates)


def pick_shots(
    lookup: ScoreLookup,
    scores: ScoreFile | None,
    rows: Mapping[str, Row],
    k: int,
    seed: int,
    needs_labels: bool = True,
) -> list[Row]:
    """Return the k examples in prompt order, without calling the model or probing orders.

    `rows` is the pool, by example id. If `needs_labels`, an unlabelled pick is an error.
    """
    picked = _pick(lookup, _ranking(lookup, scores, rows, k, seed), k, seed)
    shots = [rows[example.id] for example in picked]
    if needs_labels:
        require_labels(lookup.builder.task, shots)
    return _apply_icl_labels(lookup, shots, seed)


def with_random_labels(shots: Sequence[Row], seed: int) -> list[Row]:
    """Return the rows, each labelled with a random choice, which may be the correct one."""

    def random_label(example: Example) -> int:
        return Random(f"label {seed} {example.id}").randrange(len(example.choices))

    return [row.relabelled(random_label(row.example)) for row in shots]


def _apply_icl_labels(lookup: ScoreLookup, shots: list[Row], seed: int) -> list[Row]:
    return with_random_labels(shots, seed) if lookup.options.icl_labels == "random" else shots


def _best_order(builder: PromptBuilder, shots: list[Row], seed: int, dev: list[Row]) -> list[Row]:
    def measure(orders: list[list[Row]]) -> Iterator[list[list[float]]]:
        for order in tqdm(orders, desc="Probing orders", unit="order", leave=False):
            with builder.backend.caching_tokens():
                yield request_loglikelihoods(
                    builder.lm, [builder.build(order, row).choices for row in dev]
                )

    return best_orders([(shots, seed)], measure)[0] if len(shots) > 1 else shots


def probe_rows(task: FewShotTask, scores: ScoreFile | None, rows: Mapping[str, Row]) -> list[Row]:
    """Return the dev rows on which order probing compares orders. `rows` is the pool."""
    size = scores.made.dev if scores else task.splits.sizes.dev
    score_seed = scores.made.score_seed if scores else DEFAULT_SCORE_SEED
    if probes := task.splits.draw_dev(size, score_seed, list(rows.values())):
        return probes
    raise UsageError(f"{task.name} has no dev rows to probe on. {advice.how_to_get_dev_rows(task)}")


def require_labels(task: FewShotTask, shots: Sequence[Row]) -> None:
    """Raise a `UsageError` that lists the picked rows that have no label, if there are any."""
    lines = ""
    for row in shots:
        if row.example.label is None:
            # Rows from a file that `icl-select init` read know where they are in it.
            location = f"{row[LOCATION_COLUMN]}: " if LOCATION_COLUMN in row else ""
            lines += f"\n  {location}{row.example.text[:120]!r}"
    if lines:
        raise UsageError(
            f"{task.name} picked rows that have no label yet. Fill in their labels and run "
            f"the same command again. There is no need to score again.{lines}"
        )


def _ranking(
    lookup: ScoreLookup, scores: ScoreFile | None, rows: Mapping[str, Row], k: int, seed: int
) -> list[Example]:
    """Return the examples that can be picked, best first. Raises if there are fewer than k."""
    selector = lookup.builder.task.selector
    if not (scores and selector.score):
        _require_enough(lookup, scores, k, len(rows))
        pool = [row.example for row in rows.values()]
        if not lookup.builder.task.draws_by_label:
            pool = [replace(example, label=None) for example in pool]
        return [rows[example.id].example for example in picking.random_ranking(pool, k, seed)]
    if scores.ordered_set and len(scores.ordered_set) != k:
        size = len(scores.ordered_set)
        cause = f"is one whole prompt of {size} examples, so it says nothing about prompts of {k}."
        flags = _flags_for_k(lookup.builder.task, scores.made.pool, k)
        lookup.refuse(f"{scores.task} {cause}", based_on=scores, num_fewshot=k, **flags)
    order = picking.ranked(scores.examples, selector.highest_first, scores.ordered_set)
    in_set = scores.ordered_set or ()
    usable = [example for example in order if example.score is not None or example.id in in_set]
    _require_enough(lookup, scores, k, len(usable))
    return [rows[example.id].example for example in usable]


def _pick(lookup: ScoreLookup, ranking: list[Example], k: int, seed: int) -> list[Example]:
    """Take k examples from the ranking and order them, as the options ask."""
    task, options = lookup.builder.task, lookup.options
    if options.pattern:
        return picking.take_pattern(ranking, options.pattern)
    picked = picking.take_balanced(ranking, k) if options.icl_balance else ranking[:k]
    if options.icl_balance:
        counts = Counter(example.answer for example in picked)
        if max(counts.values()) > 1 + min(counts[label] for label in picked[0].choices):
            logger.warning("%s: some labels have too few examples to balance.", task.name)
    if task.selector.score and options.shuffles(task.selector.keeps_order):
        return picking.shuffled(picked, seed)
    return picked


def _log_caveats(lookup: ScoreLookup, scores: ScoreFile, k: int) -> None:
    """Tell the user if the scores were made at a reduced k, or are incomplete."""
    provenance = scores.made
    if provenance.reduced_from and lookup.explicit_k is None and k == scores.num_fewshot:
        report_reduction(lookup.builder, provenance.reduced_from, k)
    if not provenance.complete and provenance.search_seed is not None:
        logger.info("%s: this is the best prompt of a search that could go on.", scores.task)
    elif not provenance.complete:
        message = "%s: a budget stopped the scoring early, with %d of %d examples scored."
        logger.warning(message, scores.task, provenance.scored, provenance.pool)


def _require_enough(lookup: ScoreLookup, scores: ScoreFile | None, k: int, available: int) -> None:
    """Raise, with the command that scores more, if fewer than k examples are available."""
    if k <= available:
        return
    task = lookup.builder.task
    pool = scores.made.pool if scores else available
    state = "have a score" if scores and scores.score_name else "are in the pool"
    cause = f"{task.name}: {k} examples were asked for, but only {available} {state}."
    smaller = f" Pass --num_fewshot {available} or less, or score more." if available else ""
    lookup.refuse(cause + smaller, based_on=scores, **_flags_for_k(task, pool, k))


def _flags_for_k(task: FewShotTask, pool: int, k: int) -> dict[str, int | None]:
    """Return the flags to change in order to score at `k`. Raises if no pool is large enough."""
    if pool >= advice.smallest_pool(task, k):
        return {"subsets": None}
    if (larger := advice.largest_pool(task, 2 * k)) < advice.smallest_pool(task, k):
        fix = advice.how_to_fill_prompts(task, k)
        raise ScoresError(f"{task.name}: {k} examples were asked for. {fix}")
    return {"subsets": None, "pool": larger}

"""Turning a score file and the options into the `ShotPolicy` of one evaluation.

Start at `select`. It finds the score file, settles k and ranks the pool. It then either picks one
fixed set of examples, or builds the selector's per-query policy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.backends.fingerprint import public_name
from lm_eval_icl_select.backends.requests import request_loglikelihoods
from lm_eval_icl_select.core.balance import take_balanced
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, LOCATION_COLUMN, Example
from lm_eval_icl_select.core.options import CalibrationMethod, Options
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.inputs import shot_examples
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import draw_rows, report_reduction, resolve_num_fewshot
from lm_eval_icl_select.retrieval.encoder import Encoder
from lm_eval_icl_select.retrieval.stored_encoder import stored_encoder
from lm_eval_icl_select.selection import advice, picking
from lm_eval_icl_select.selection.lookup import ScoreLookup, supports_k
from lm_eval_icl_select.selection.order_probing import best_orders
from lm_eval_icl_select.selection.pooling import applicable_lookup
from lm_eval_icl_select.selection.result import Selection
from lm_eval_icl_select.selection.retrieval import (
    RetrievalIndex,
    RetrievedShots,
    check_retrieval_pool,
    retrieval_encoder,
    whole_pool,
)
from lm_eval_icl_select.selectors.base import FixedShots, ShotPolicy
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores
from lm_eval_icl_select.storage.store import Store


def select(lookup: ScoreLookup, seed: int, needs_labels: bool = True) -> Selection:
    """Find the score file, and select the examples for the few-shot seed.

    For a member of a pooled group, the selection's `task` is the group's `PooledTask`.
    """
    if lookup.explicit_k == 0:
        return zero_shot(lookup)
    lookup = applicable_lookup(lookup)
    return select_from(lookup, lookup.find(), seed, needs_labels)


def zero_shot(lookup: ScoreLookup) -> Selection:
    """Return the selection that shows no examples."""
    calibration = lookup.options.icl_calibrate
    return Selection(lookup.builder.task, FixedShots([]), 0, {}, calibration=calibration)


def select_from(
    lookup: ScoreLookup, stored: StoredScores | None, seed: int, needs_labels: bool = True
) -> Selection:
    """Select the examples by the scores in `stored`, which is None if the selector needs none."""
    builder, task, selector = lookup.builder, lookup.builder.task, lookup.builder.task.selector
    scores = stored.scores if stored else None
    if stored and selector.chooses_strategy:
        return _select_strategy(lookup, stored, seed)
    is_whole = selector.retrieves and (scores is None or scores.made.whole_pool)
    # Added or edited rows do not outdate a file that only holds the settings of a retrieval.
    rows, duplicates = _listed_pool(lookup, stored) if selector.score or not is_whole else ({}, 0)
    if stored:
        details = task.name, stored.path, stored.scores.summary
        logger.info("%s: using %s (%s)", *details, extra={"for_lm_eval": True})
    candidates = [row for row in rows.values() if row.example.label is not None]
    if is_whole:
        candidates, duplicates = whole_pool(task).pool, whole_pool(task).repeats_of_test
    default_k = (scores or task.template).num_fewshot
    if selector.retrieves:
        check_retrieval_pool(task, len(candidates), lookup.explicit_k or default_k, is_whole)
    k = resolve_num_fewshot(builder, lookup.explicit_k, default_k)
    if scores:
        _log_caveats(lookup, scores, k)

    policy: ShotPolicy
    encoder_name = scores.made.encoder if scores and not scores.strategy else None
    if selector.retriever:
        block = _fixed_block(lookup, scores, rows, k)
        encoder = _encoder(lookup, scores)
        encoder_name = public_name(encoder.name, True) if selector.uses_encoder else None
        index = RetrievalIndex.of(task, candidates, encoder)
        policy = RetrievedShots(index, k, [row.example for row in block])
        # A sampled pool may lack an example of the block.
        usable = _apply_icl_labels(lookup, [*candidates, *block], seed)
    elif selector.policy:
        ranked = _labelled_ranking(
            lookup, scores, _by_id(candidates) if is_whole else rows, k, seed
        )
        policy = selector.policy(shot_examples(task, ranked), k, seed)
        usable = _apply_icl_labels(lookup, ranked, seed)
    else:
        usable = pick_shots(lookup, scores, rows, k, seed, needs_labels)
        if lookup.options.icl_order == "probe":
            usable = _best_order(builder, usable, seed, probe_rows(task, scores, rows))
        policy = FixedShots([row.example for row in usable])
    calibration = calibration_method(lookup.options, scores.made.metric if scores else None)
    return Selection(task, policy, k, _by_id(usable), stored, duplicates, calibration, encoder_name)


def _select_strategy(lookup: ScoreLookup, stored: StoredScores, seed: int) -> Selection:
    """Select as the strategy that `auto` chose does, at the k that it won with."""
    scores, strategy = stored.scores, stored.scores.strategy
    assert strategy
    if not supports_k(scores, lookup.explicit_k):
        cause = f"{scores.task} chose {strategy}, which says nothing about k={lookup.explicit_k}."
        lookup.refuse(f"{cause} Leave out --num_fewshot.", based_on=scores)
    lookup.rows(stored)  # A change of the template or the data outdates the choice itself.
    if not strategy.num_fewshot:
        calibration = calibration_method(lookup.options, scores.made.metric)
        return replace(zero_shot(lookup), source=stored, calibration=calibration)
    builder = replace(lookup.builder, task=lookup.builder.task.with_selector(strategy.selector))
    at_k = replace(stored, scores=scores.model_copy(update={"num_fewshot": strategy.num_fewshot}))
    lookup = replace(lookup, builder=builder, explicit_k=strategy.num_fewshot)
    return replace(select_from(lookup, at_k, seed), source=stored)


def calibration_method(options: Options, scored_by: str | None) -> CalibrationMethod | None:
    """Return the calibration to apply. Examples that were selected for `fitted` get that one."""
    if "icl_calibrate" in options.model_fields_set:
        return options.icl_calibrate
    return "fitted" if scored_by == CALIBRATED_ACCURACY else None


def _listed_pool(
    lookup: ScoreLookup, stored: StoredScores | None
) -> tuple[dict[str, Row], int | None]:
    """Return the file's pool or else the default one, by id, and the test duplicates left out."""
    if stored:
        return lookup.rows(stored), stored.scores.made.repeats_of_test
    task = lookup.builder.task
    size = task.splits.sizes.pool
    drawn = draw_rows(lookup.builder, size, 0, DEFAULT_SCORE_SEED, task.draws_by_label)
    return _by_id(drawn.pool), drawn.repeats_of_test


def _by_id(rows: Sequence[Row]) -> dict[str, Row]:
    return {row.example.id: row for row in rows}


def _fixed_block(
    lookup: ScoreLookup, scores: ScoreFile | None, rows: Mapping[str, Row], k: int
) -> list[Row]:
    """Return the scored examples that come before the retrieved ones, which may be none."""
    size = lookup.builder.task.selector.block_size(k)
    return _labelled_ranking(lookup, scores, rows, k, seed=0)[:size] if size else []


def _labelled_ranking(
    lookup: ScoreLookup, scores: ScoreFile | None, rows: Mapping[str, Row], k: int, seed: int
) -> list[Row]:
    ranking = _ranking(lookup, scores, rows, k, seed)
    return [rows[example.id] for example in ranking if example.label is not None]


def _encoder(lookup: ScoreLookup, scores: ScoreFile | None) -> Encoder:
    """Return the encoder that `icl_encoder` names, or else the score file's, or the default."""
    name, store = lookup.options.icl_encoder, Store(lookup.options.icl_dir)
    if name is None and scores and scores.made.encoder:
        name = stored_encoder(store, scores)
    return retrieval_encoder(lookup.builder, name, store)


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
    picked = _pick(lookup, scores, _ranking(lookup, scores, rows, k, seed), k, seed)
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
    if not supports_k(scores, k):
        size = scores.num_fewshot
        cause = f"is one whole prompt of {size} examples, so it says nothing about prompts of {k}."
        flags = _flags_for_k(lookup.builder.task, scores.made.pool, k)
        lookup.refuse(f"{scores.task} {cause}", based_on=scores, num_fewshot=k, **flags)
    order = picking.ranked(scores.examples, selector.highest_first, scores.ordered_set)
    in_set = scores.ordered_set or ()
    usable = [example for example in order if example.score is not None or example.id in in_set]
    _require_enough(lookup, scores, selector.block_size(k), len(usable))
    return [rows[example.id].example for example in usable]


def _pick(
    lookup: ScoreLookup, scores: ScoreFile | None, ranking: list[Example], k: int, seed: int
) -> list[Example]:
    """Take k examples from the ranking and order them, as the options ask."""
    task, options = lookup.builder.task, lookup.options
    if options.pattern:
        return picking.take_pattern(ranking, options.pattern)
    is_balanced = options.icl_balance
    if is_balanced is None:
        is_balanced = scores is not None and scores.balanced
    picked = take_balanced(ranking, k) if is_balanced else ranking[:k]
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

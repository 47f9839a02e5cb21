"""How many examples fit the model's context window."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import Any, TypeVar

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.specs import rows_after_limit
from lm_eval_icl_select.data.splits import DrawnRows
from lm_eval_icl_select.errors import WindowError
from lm_eval_icl_select.prompting.builder import PromptBuilder

_SAMPLED_PROMPTS = 200
_MAX_TOO_LONG = 10  # 5%
T = TypeVar("T")


def resolve_num_fewshot(builder: PromptBuilder, explicit: int | None, default: int) -> int:
    """Return k. An `explicit` k must fit, while `default` is reduced to the largest k that does."""
    wanted = default if explicit is None else explicit
    largest = largest_fitting(builder, wanted)
    if largest == wanted:
        return wanted
    task, window = builder.task.name, builder.lm.max_length
    if largest == 0:
        raise WindowError(
            f"{task}: not even one example fits the model's {window} tokens. Use a model with a "
            "longer context window, or raise max_length in --model_args if the model allows more."
        )
    if explicit is not None:
        raise WindowError(
            f"{task}: {explicit} examples do not fit the model's {window} tokens. The largest "
            f"number that does is {largest}: pass --num_fewshot {largest}, or leave it out."
        )
    report_reduction(builder, wanted, largest)
    return largest


def largest_fitting(builder: PromptBuilder, max_k: int) -> int:
    """Return the largest number of examples, up to `max_k`, that fits the context window."""
    return _cached(_largest_fitting, builder, max_k)


def check_test_rows(builder: PromptBuilder, limit: float | None) -> None:
    """Raise for a test row that is too long by itself, before any scoring is paid for."""
    if builder.backend.token_limit is not None:
        _cached(_check_test_rows, builder, limit)


def _check_test_rows(builder: PromptBuilder, limit: float | None) -> None:
    for test in builder.task.test_rows_by_member.values():
        for doc_id, row in enumerate(test[: rows_after_limit(limit, len(test))]):
            if not builder.query_fits(row):
                raise builder.too_long_error(row, f"The test row with doc_id {doc_id}")


def _cached(function: Callable[[PromptBuilder, Any], T], builder: PromptBuilder, value: Any) -> T:
    """Return `function(builder, value)`, cached because `compare` asks for it many times."""
    tokenizer = builder.tokenizer_hash(builder.task.splits.test[:20])
    key = (function, value, tokenizer, builder.format, builder.backend.token_limit)
    return builder.task.splits.cached(key, lambda: function(builder, value))


def draw_rows(
    builder: PromptBuilder, pool: int, dev: int, seed: int, stratified: bool
) -> DrawnRows:
    """Draw the pool and the dev set, leaving out rows that are too long by themselves."""
    task, fits = builder.task, builder.query_fits
    rows = task.splits.draw(pool, dev, seed, stratified)
    if not (task.is_plus and builder.backend.token_limit):
        return rows

    kept = [row for row in rows.pool if not task.splits.pool_can_be_queries or fits(row)]
    fitting = replace(rows, pool=kept or rows.pool, dev=[*filter(fits, rows.dev)] or rows.dev)
    title = task.template.title
    if lost := len(rows.pool) + len(rows.dev) - len(fitting.pool) - len(fitting.dev):
        logger.warning("%s: left out %d rows that do not fit the context window.", title, lost)
    return fitting


def report_reduction(builder: PromptBuilder, wanted: int, k: int) -> None:
    """Warn that the default number of examples was reduced from `wanted` to `k`."""
    logger.warning(
        "%s: the default of %d examples does not fit the model's context window. Using %d, the "
        "largest number that does.",
        builder.task.template.title,
        wanted,
        k,
    )


def _largest_fitting(builder: PromptBuilder, max_k: int) -> int:
    """Return the largest k up to `max_k` at which 95% of a seeded sample of prompts fit.

    The sample is of the template's default pool and dev, whatever the flags and the selector,
    so that every command finds the same k.
    """
    if builder.backend.token_limit is None or max_k == 0:
        return max_k
    splits = builder.task.splits
    rows = draw_rows(builder, *splits.sizes, DEFAULT_SCORE_SEED, not splits.allows_unlabelled)
    queries = rows.dev or (rows.pool if splits.pool_can_be_queries else splits.test)
    pool = [row.relabelled(0) if row.example.label is None else row for row in rows.pool]
    random = Random(0)
    sampled_queries = islice(cycle(queries), _SAMPLED_PROMPTS)
    samples = [(random.sample(pool, len(pool)), query) for query in sampled_queries]

    def too_many(k: int) -> bool:
        prompts = (builder.render(list(islice(cycle(pool), k)), query) for pool, query in samples)
        failures = (prompt for prompt in prompts if not builder.fits(prompt))
        return next(islice(failures, _MAX_TOO_LONG, None), None) is not None

    # No more examples fit than tokens, which keeps an absurd k quick to refuse.
    highest = min(max_k, builder.backend.token_limit)
    return bisect_left(range(1, highest), True, key=too_many) if too_many(highest) else highest

"""The splits of a `TASK+SELECTOR` task, which keeps the plain task's test set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.data.deduplication import ContainedQuestions, duplicate_key
from lm_eval_icl_select.data.rows import Row, SplitTable, Stratum
from lm_eval_icl_select.data.splits import DrawnRows, Sizes, Splits, interleave
from lm_eval_icl_select.errors import RowError, UsageError

DEFAULT_POOL = DEFAULT_DEV = 100
# Only a sample is scanned, so that a split of millions costs little more than one of thousands.
ROWS_SCANNED = 10_000


@dataclass
class _Candidates:
    """The usable rows of one split, and why the others were skipped."""

    rows: dict[str, Row] = field(default_factory=dict)
    """The usable rows, by `duplicate_key`."""
    test_duplicates: int = 0
    first_error: RowError | None = None
    first_with_missing_value: Row | None = None


class TaskSplits(Splits):
    """The splits of a task whose test set is given. Only the pool and the dev set are drawn.

    Args:
        name: The task's name, for messages.
        k: The number of examples in a prompt. The default pool is made larger than this if
            possible.
        pool: The split to draw the pool from.
        dev: The split to draw the dev set from, or None if there is no dev set. It may be `pool`
            itself only if `pool_can_be_queries`.
        test: The test set.
        pool_can_be_queries: See `Splits`.
        takes_unlabelled: See `Splits`.
        has_choices: Whether the task is multiple-choice.
    """

    def __init__(
        self,
        name: str,
        k: int,
        pool: SplitTable,
        dev: SplitTable | None,
        test: SplitTable,
        *,
        pool_can_be_queries: bool,
        allows_unlabelled: bool,
        has_choices: bool,
    ) -> None:
        self._name, self._k = name, k
        self._pool_table, self._dev_table, self._test_table = pool, dev, test
        self.pool_can_be_queries = pool_can_be_queries
        self.allows_unlabelled = allows_unlabelled
        self._has_choices = has_choices
        self._candidate_cache: dict[tuple[SplitTable, int, int], _Candidates] = {}

    @cached_property
    def test(self) -> list[Row]:
        rows = list(self._test_table.rows(np.arange(len(self._test_table))))
        if count := sum(map(self._test_table.shows_missing_value, rows)):
            logger.warning(
                "%s: %d test rows lack a value that the template uses. They are tested as the "
                "plain task tests them. To leave them out, filter them in process_docs.",
                self._name,
                count,
            )
        return rows

    @cached_property
    def labels(self) -> tuple[str, ...] | None:  # type: ignore[override]
        rows = self._candidates(self._pool_table, DEFAULT_SCORE_SEED).rows.values()
        choices = {row.example.choices for row in (*rows, *self.test)}
        return choices.pop() if self._has_choices and len(choices) == 1 else None

    @cached_property
    def sizes(self) -> Sizes:  # type: ignore[override]
        """100 rows each. If rows are few, half each, but the pool gets more than k if it can."""
        rows = self._candidates(self._pool_table, DEFAULT_SCORE_SEED).rows
        if self.allows_unlabelled or self._dev_table is None:
            return Sizes(min(DEFAULT_POOL, len(rows)), DEFAULT_DEV)
        dev_rows = self._candidates(self._dev_table, DEFAULT_SCORE_SEED).rows
        total = len(rows.keys() | dev_rows.keys())
        pool = min(DEFAULT_POOL, len(rows), max((total + 1) // 2, self._k + 1))
        return Sizes(pool, max(min(DEFAULT_DEV, total - pool), 1))

    def draw(self, pool_size: int, dev_size: int, seed: int, stratified: bool) -> DrawnRows:
        candidates = self._candidates(self._pool_table, seed, pool_size + dev_size)
        pool = self._take([*candidates.rows.values()], pool_size, stratified, ["pool", seed])
        return DrawnRows(pool, self.draw_dev(dev_size, seed, pool), candidates.test_duplicates)

    def whole_pool(self, limit: int) -> DrawnRows:
        table = self._pool_table
        # The scan goes on from the default sample, which has been checked already.
        sample = self._candidates(table, DEFAULT_SCORE_SEED)
        candidates = replace(sample, rows=dict(sample.rows))
        for row in table.rows(table.order(["candidates", DEFAULT_SCORE_SEED])[ROWS_SCANNED:]):
            if len(candidates.rows) >= limit:
                break
            self._add_if_usable(table, row, candidates)
        labelled = [row for row in candidates.rows.values() if row.example.label is not None]
        return DrawnRows(labelled[:limit], [], candidates.test_duplicates)

    def draw_dev(self, size: int, seed: int, pool: Sequence[Row]) -> list[Row]:
        if self._dev_table is None:
            return []
        pool_keys = {duplicate_key(*self._question(row)) for row in pool}
        rows = self._candidates(self._dev_table, seed, len(pool) + size).rows
        remaining = [row for key, row in rows.items() if key not in pool_keys]
        if not self.pool_can_be_queries:
            questions = ContainedQuestions(_texts(remaining), _texts(self.test))
            examples = map(_text_with_choices, pool)
            leaked = {index for example in examples for index in questions.found_in(example)}
            remaining = [row for index, row in enumerate(remaining) if index not in leaked]
        return self._take(remaining, size, True, ["dev", seed])

    def is_in_test_set(self, row: Row) -> bool:
        has_fewshot_template = not self.pool_can_be_queries and self._pool_table.owns(row)
        return self._is_tested(row, has_fewshot_template)

    def _take(self, rows: Sequence[Row], size: int, stratified: bool, seed: object) -> list[Row]:
        """Take `size` rows from the start of `rows`, stratified by label if asked and possible."""
        groups = defaultdict(list)
        for row in rows:
            if row.example.label is not None or not stratified:
                groups[row.example.label if stratified and self.labels else None].append(row)
        strata = {label: Stratum(len(group), iter(group)) for label, group in groups.items()}
        return interleave(strata, size, excluded=[], balanced=False, seed=seed)

    def _candidates(self, table: SplitTable, seed: int, needed: int = 0) -> _Candidates:
        """Scan a seeded sample of `table`, of at least twice `needed` rows, for usable ones."""
        count = max(ROWS_SCANNED, 2 * needed)
        if (table, seed, count) not in self._candidate_cache:
            candidates = _Candidates()
            for row in table.rows(table.order(["candidates", seed])[:count]):
                self._add_if_usable(table, row, candidates)
            if table is self._pool_table:
                self._check_pool(candidates)
            self._candidate_cache[table, seed, count] = candidates
        return self._candidate_cache[table, seed, count]

    def _add_if_usable(self, table: SplitTable, row: Row, candidates: _Candidates) -> None:
        try:
            question = self._question(row)
        except RowError as error:  # Not fatal: the plain task fails only if it draws this row.
            candidates.first_error = candidates.first_error or error
            return
        if table.shows_missing_value(row):
            candidates.first_with_missing_value = candidates.first_with_missing_value or row
        elif self._is_tested(row, table is self._pool_table and not self.pool_can_be_queries):
            candidates.test_duplicates += 1
        elif row.example.label is not None or self.allows_unlabelled:
            candidates.rows.setdefault(duplicate_key(*question), row)

    def _is_tested(self, row: Row, has_fewshot_template: bool) -> bool:
        """Return whether `row` duplicates a test row.

        A row with a few-shot template of its own is worded differently from the test rows, so it
        also counts as a duplicate if it contains a test question.
        """
        if super().is_in_test_set(row):
            return True
        if not has_fewshot_template:
            return False
        return next(self._test_questions.found_in(_text_with_choices(row)), None) is not None

    def _check_pool(self, candidates: _Candidates) -> None:
        """Raise `UsageError` if there are no usable rows, or they have no answers to show."""
        if not candidates.rows:
            raise candidates.first_error or self._empty_pool_error(candidates)
        answers = {row.example.answer for row in (*candidates.rows.values(), *self.test)}
        if len(answers) == 1 and len(candidates.rows) > 1 and not self._has_choices:
            raise UsageError(
                f"{self._name} has no answers to show as examples: its doc_to_target gives "
                f"{answers.pop()!r} for every row. A task whose rows hold their answers works."
            )

    def _empty_pool_error(self, candidates: _Candidates) -> UsageError:
        if candidates.first_with_missing_value:
            return UsageError(
                f"{self._name} has no rows to take examples from: its template would show a "
                "missing value as None. Fill in the values, or write an optional column as "
                "{{column or ''}}. One such row: "
                f"{str(candidates.first_with_missing_value)[:300]}"
            )
        if candidates.test_duplicates:
            return UsageError(
                f"{self._name} has no rows to take examples from: all {candidates.test_duplicates} "
                "labelled rows of its other splits repeat a test row. Give it a split of its own."
            )
        return UsageError(
            f"{self._name} has no labelled row to take examples from: its doc_to_target must give "
            "an answer, and where there are choices one of them or its index. To select rows to "
            "label, put `icl_unlabelled: true` in the task's metadata and use cbs_maxig."
        )

    @cached_property
    def _test_questions(self) -> ContainedQuestions:
        dev = self._candidates(self._dev_table, DEFAULT_SCORE_SEED).rows if self._dev_table else {}
        return ContainedQuestions(_texts(self.test), _texts([*dev.values()]))

    def _question(self, row: Row) -> tuple[str, tuple[str, ...]]:
        """Return the input and the choices, unless `choices` only holds the row's target."""
        return row.example.text, row.example.choices if self._has_choices else ()


def _texts(rows: Sequence[Row]) -> list[str]:
    return [row.example.text for row in rows]


def _text_with_choices(row: Row) -> str:
    return "\n".join([row.example.text, *row.example.choices])

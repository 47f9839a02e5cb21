"""The statistics from which `init` chooses a new file's labels and split thresholds."""

from __future__ import annotations

import heapq
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

import numpy as np

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import normalised
from lm_eval_icl_select.own_data.data_file import SPREADSHEET_ERRORS, FileRow, as_fraction

MAX_LABELS = 200
MAX_RARE_ROWS = 2
"""A label with at most this many rows may be a typo, a footer or a free-text answer."""
_NUMBER = re.compile(r"\W{0,2}\d[\d.,/ ]*\W?")
_FREE_TEXT = (
    "The answers look like free text. Check that --label names the right column. For answers that "
    "the model must write, add --generate"
)
_MAX_TYPICAL_LABEL_LENGTH = 60
_TEST_FRACTION = 1 / 4
_MAX_TEST_ROWS = 1_000


class FreeTextError(UsageError):
    """The answers in a file look like free text and not like labels."""


class LabelStats:
    """The labels of a file and the row hashes for each, collected in one pass.

    Args:
        path: The file, for messages.
        rows: Its rows.
        choices: The labels that the user listed, if any.
        are_labels: Whether the user said that the answers are labels, however they look.
        can_be_text: Whether free text would make a task too, so that weaker signs of it count.

    Attributes:
        labels: `choices` if they were given, and otherwise the labels in the file, sorted.
        labelled: The number of rows with a label.
        unlabelled: The number of rows with an input but no label.

    Raises:
        FreeTextError: The labels look like free text.
        UsageError: A label is not in `choices`, or two labels spell one number differently.
    """

    def __init__(
        self,
        path: Path,
        rows: Iterable[FileRow],
        choices: Sequence[str] = (),
        *,
        are_labels: bool = False,
        can_be_text: bool = False,
    ) -> None:
        self._path = path
        # Both are keyed by the normalised label.
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)
        self._hashes: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.unlabelled = 0
        self._unlabelled_hashes: set[str] = set()
        self._labelled_hashes: set[str] = set()
        allowed = set(map(normalised, choices))
        error_values = SPREADSHEET_ERRORS.difference(choices)
        for row in rows:
            if not any(row.inputs):
                continue
            if not row.label or row.label in error_values:
                self.unlabelled += 1
                if choices:
                    self._unlabelled_hashes.add(row.hash)
                continue
            label = normalised(row.label)
            if choices and label not in allowed:
                raise UsageError(
                    f"In {path}, {row.location} has the label {row.label[:60]!r}, which is not "
                    "in --choices. Correct the label, or add it there."
                )
            self._spellings[label][row.label] += 1
            self._hashes[label].append(as_fraction(row.hash))
            if choices:
                self._labelled_hashes.add(row.hash)
            if len(self._hashes) > MAX_LABELS:
                cause = f"{path} has more than {MAX_LABELS} different labels by {row.location}"
                if choices or are_labels:
                    raise UsageError(
                        f"{cause}, which is the limit. To score them as free text, give only "
                        "--generate, with no --choices or --answers."
                    )
                raise FreeTextError(f"{cause}. {_FREE_TEXT}.")
        if not (choices or are_labels):
            self._check_not_free_text(can_be_text)
        self.labels = list(choices) or self._most_common_spellings()
        self.labelled = sum(map(len, self._hashes.values()))

    @classmethod
    def of_free_text(cls, path: Path, rows: Iterable[FileRow]) -> LabelStats:
        """Return the statistics of a file whose answers all count as one label."""
        return cls(path, (row._replace(label="any" if row.has_answer else "") for row in rows))

    def counts(self) -> dict[str, int]:
        """Return the number of rows for each label."""
        return {label: len(self._hashes[normalised(label)]) for label in self.labels}

    def test_below(self, test_rows: int | None) -> list[float]:
        """Return each label's hash threshold for a stratified test set of `test_rows` rows."""
        default = min(_TEST_FRACTION, _MAX_TEST_ROWS / self.labelled)
        fraction = test_rows / self.labelled if test_rows else default
        if fraction >= 1:
            raise UsageError(f"--test must be below the {self.labelled} labelled rows. Lower it.")
        thresholds = []
        for label in self.labels:
            hashes = np.unique(self._hashes[normalised(label)])
            # A label with two or more rows gets at least one in each split.
            count = min(max(round(fraction * len(hashes)), 1), len(hashes) - 1)
            # The threshold lies midway between the last test row and the first train row.
            neighbours = [0, *hashes[: count + 1]][count : count + 2] if len(hashes) else [fraction]
            thresholds.append(float(f"{np.mean(neighbours):.10g}"))
        return thresholds

    def candidates(self, pool: int, tested: Set[str] | None) -> list[str]:
        """Return the hashes of up to `pool` unlabelled rows.

        `tested` holds the hashes of a test file's rows. Without one, half the file is kept to test.
        """
        hashes = self._unlabelled_hashes - self._labelled_hashes
        if tested is not None:
            return heapq.nsmallest(pool, hashes - tested)
        max_candidates = min(len(hashes), (len(hashes) + len(self._labelled_hashes) + 1) // 2)
        return heapq.nsmallest(min(pool, max_candidates), hashes)

    def _check_not_free_text(self, can_be_text: bool) -> None:
        """Raise `FreeTextError` if most labels are rare, or are numbers with few rows each."""
        counts = [len(hashes) for hashes in self._hashes.values()]
        total, rare = sum(counts), [count for count in counts if count <= MAX_RARE_ROWS]
        # A few typos are rare labels too, but they make up a small fraction of the rows.
        is_mostly_rare = len(counts) > 10 and len(rare) > len(counts) / 2 and sum(rare) > total / 10
        numbers = sum(bool(_NUMBER.fullmatch(label)) for label in self._hashes)
        has_many_numbers = numbers > 20 and total < 10 * numbers
        if is_mostly_rare or has_many_numbers or (can_be_text and self._has_signs_of_text()):
            raise FreeTextError(
                f"{self._path} has {len(counts)} different labels in {total:,} rows. {_FREE_TEXT}. "
                "If they are classes after all, add --answers labels, or list them in --choices."
            )

    def _has_signs_of_text(self) -> bool:
        """Return whether most rows have a long answer or one of their own, or one has two lines."""
        counts = {label: len(hashes) for label, hashes in self._hashes.items()}
        unlike_labels = sum(
            count
            for label, count in counts.items()
            if count == 1 or len(label) > _MAX_TYPICAL_LABEL_LENGTH
        )
        has_lines = any("\n" in text for texts in self._spellings.values() for text in texts)
        return has_lines or 2 * unlike_labels > sum(counts.values())

    def _most_common_spellings(self) -> list[str]:
        """Return the most common spelling of each label. Refuse a pair such as 1 and 1.0."""
        labels = [
            min(counts, key=lambda text: (-counts[text], text))
            for _, counts in sorted(self._spellings.items())
        ]
        by_number = defaultdict(list)
        for label in labels:
            by_number[re.sub(r"[.,]0*$", "", normalised(label))].append(label)
        for group in by_number.values():
            if len(group) > 1:
                raise UsageError(
                    f"{self._path} has both the labels {group[0]!r} and {group[1]!r}. Spell them "
                    "the same, or if they do differ, list all the labels in --choices."
                )
        return labels

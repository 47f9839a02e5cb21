"""One pass over a new file, to settle its labels and its splits."""

from __future__ import annotations

import heapq
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.reading import normalised
from lm_eval_icl_select.own_data.source import Entry, as_fraction

MOST_LABELS = 200
_TEST_SHARE, _MOST_TEST_ROWS = 1 / 4, 1_000


@dataclass
class _Label:
    spellings: Counter[str] = field(default_factory=Counter)
    lots: array[float] = field(default_factory=lambda: array("d"))


class Survey:
    def __init__(self, path: Path, entries: Iterable[Entry], choices: Sequence[str]) -> None:
        self._path = path
        self._found: dict[str, _Label] = defaultdict(_Label)
        self.unlabelled = 0
        self._unlabelled_lots: set[str] = set()
        self._labelled_lots: set[str] = set()
        allowed = set(map(normalised, choices))
        for entry in entries:
            if not entry.label:
                self.unlabelled += 1
                self._unlabelled_lots.update([entry.lot] if choices else ())
                continue
            if choices and normalised(entry.label) not in allowed:
                raise UsageError(
                    f"In {path}, {entry.place} has the label {entry.label[:60]!r}, which is not "
                    "in --choices. Correct the label, or add it there."
                )
            label = self._found[normalised(entry.label)]
            label.spellings[entry.label] += 1
            label.lots.append(as_fraction(entry.lot))
            self._labelled_lots.update([entry.lot] if choices else ())
            if len(self._found) > MOST_LABELS:
                raise UsageError(
                    f"{path} has more than {MOST_LABELS} different labels by {entry.place}. "
                    "Check that --label names the right column."
                )
        self.labels = list(choices) or self._commonest_spellings()
        self.labelled = sum(len(label.lots) for label in self._found.values())

    def counts(self) -> dict[str, int]:
        return {label: len(self._found[normalised(label)].lots) for label in self.labels}

    def test_below(self, test_rows: int | None) -> list[float]:
        """For each label, the lot that puts its share of today's rows in the test set."""
        default = min(_TEST_SHARE, _MOST_TEST_ROWS / self.labelled)
        share = test_rows / self.labelled if test_rows else default
        if share >= 1:
            raise UsageError(f"--test must be below the {self.labelled} labelled rows. Lower it.")
        cuts = []
        for label in self.labels:
            lots = np.unique(self._found[normalised(label)].lots)
            # Each side gets a row of every label that has two.
            count = min(max(round(share * len(lots)), 1), len(lots) - 1)
            ends = [0, *lots[: count + 1]][count : count + 2] if len(lots) else [share]
            cuts.append(float(f"{np.mean(ends):.10g}"))
        return cuts

    def candidates(self, pool: int) -> list[str]:
        """Unlabelled rows. If the file has no test set yet, half of it is left for one."""
        lots = self._unlabelled_lots - self._labelled_lots
        most = min(len(lots), (len(lots) + len(self._labelled_lots) + 1) // 2)
        return heapq.nsmallest(min(pool, most), lots)

    def _commonest_spellings(self) -> list[str]:
        spelt = [
            min(label.spellings, key=lambda one: (-label.spellings[one], one))
            for _, label in sorted(self._found.items())
        ]
        alike = defaultdict(list)
        for label in spelt:
            alike[re.sub(r"[.,]0*$", "", normalised(label))].append(label)
        if twice := next((same for same in alike.values() if len(same) > 1), None):
            raise UsageError(
                f"{self._path} has both the labels {twice[0]!r} and {twice[1]!r}. Write them "
                "alike, or if they do differ, list all the labels in --choices."
            )
        return spelt

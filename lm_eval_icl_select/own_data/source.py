"""The `table` block of a task's YAML: which file, which columns, and which rows are tested."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.own_data.reading import normalised, read_columns


class Source(BaseModel, frozen=True, extra="forbid"):
    path: str
    """From the YAML's folder."""
    inputs: dict[str, str] = Field(min_length=1)
    """The file's column for each name in the template."""
    label: str
    labels: list[str]
    """As the file spells them, in the order of `doc_to_choice`."""
    seed: int
    test_below: list[float] = []
    """For each label. A row is tested if its lot is lower, whatever other rows there are."""
    candidates: list[str] | None = None
    """For unlabelled data, in its place: the lots of the rows that examples come from."""

    def is_tested(self, lot: str, label: int) -> bool:
        if label < len(self.test_below):
            return as_fraction(lot) < self.test_below[label]
        return as_fraction(lot) < sum(self.test_below) / max(len(self.test_below), 1)


class Entry(NamedTuple):
    place: str
    inputs: list[str]
    label: str
    lot: str
    """Drawn by the seed and the inputs alone, so repeats of a row share it. It must not change."""


def entries(
    path: Path, inputs: Sequence[str], label: str, seed: int, needs_label: bool
) -> Iterator[Entry]:
    """Rows with no input at all are passed over."""
    no_input = 0
    for place, (*texts, answer) in read_columns(path, [*inputs, label], optional=not needs_label):
        if any(texts):
            yield Entry(
                place, texts, answer, digest("\n".join([str(seed), *map(normalised, texts)]))
            )
        else:
            no_input += bool(answer)
    if no_input:
        logger.warning(
            "%s: %d rows have a label but no input, and are left out.", path.name, no_input
        )


def as_fraction(lot: str) -> float:
    return int(lot[:12], 16) / 16**12

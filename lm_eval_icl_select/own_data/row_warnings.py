"""Warnings about rows of a user's file that may need correcting."""

from __future__ import annotations

from collections import Counter, defaultdict
from enum import Enum
from pathlib import Path

from lm_eval_icl_select._util.log import logger

_MAX_LISTED = 20


class RowIssue(Enum):
    """A kind of problem with a row. The value is the warning's text."""

    NO_INPUT = "Rows with a label but no input are left out"
    NO_LABEL = "Rows with no label are left out"
    ERROR_LABEL = "Rows with a spreadsheet error for a label count as unlabelled"
    ERROR_KEPT = "Rows with a spreadsheet error are read unchanged, so correct or delete them"
    CONFLICT = "Texts with more than one label are not tested"
    TEST_COPY = "Rows whose text is also in the test file are not used as examples"
    NOT_A_CANDIDATE = (
        "The file counts as unlabelled, so labelled rows that are not candidates are left out. To "
        "use the labelled rows instead, delete the task's YAML and run `init` without --choices"
    )
    RARE_LABEL = (
        "Labels with only one or two rows are choices like the others. If one is a typo or a "
        "footer, correct the file, delete the task's YAML and run `init` again"
    )


class RowWarnings:
    """A count of the rows with each issue, and the locations of the first few."""

    def __init__(self) -> None:
        self._counts: Counter[RowIssue] = Counter()
        self._locations: dict[RowIssue, list[str]] = defaultdict(list)

    def add(self, issue: RowIssue, location: str) -> None:
        self._counts[issue] += 1
        if self._counts[issue] <= _MAX_LISTED:
            self._locations[issue].append(location)

    def log(self, path: Path) -> None:
        """Log one warning for each kind of issue."""
        for issue, count in self._counts.items():
            more = f"; and {count - _MAX_LISTED:,} more" if count > _MAX_LISTED else ""
            listed = "; ".join(self._locations[issue])
            logger.warning("%s: %s. Found %d: %s%s.", path.name, issue.value, count, listed, more)

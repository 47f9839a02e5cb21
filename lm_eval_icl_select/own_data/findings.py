"""Rows that the user should look at, counted by kind and named by their places in the file."""

from __future__ import annotations

from collections import Counter, defaultdict
from enum import Enum
from pathlib import Path

from lm_eval_icl_select._util.log import logger

_MAX_NAMED = 20


class Finding(Enum):
    NO_INPUT = "Rows with a label but no input are left out"
    NO_LABEL = "Rows with no label are left out"
    ERROR_LABEL = "Rows with a spreadsheet error for a label count as unlabelled"
    ERROR_KEPT = "Rows with a spreadsheet error are read as they stand, so correct or delete them"
    CONFLICT = "Texts with more than one label are not tested"
    RARE_LABEL = (
        "Labels with only one or two rows are choices like the others. If one is a typo or a "
        "footer, correct the file, delete the task's YAML and run `init` again"
    )


class Findings:
    def __init__(self) -> None:
        self._counts: Counter[Finding] = Counter()
        self._named: dict[Finding, list[str]] = defaultdict(list)

    def add(self, finding: Finding, where: str) -> None:
        self._counts[finding] += 1
        if self._counts[finding] <= _MAX_NAMED:
            self._named[finding].append(where)

    def log(self, path: Path) -> None:
        for finding, count in self._counts.items():
            more = f"; and {count - _MAX_NAMED:,} more" if count > _MAX_NAMED else ""
            named = "; ".join(self._named[finding])
            logger.warning("%s: %s. Found %d: %s%s.", path.name, finding.value, count, named, more)

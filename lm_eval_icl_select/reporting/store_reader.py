"""A reader of stored files that records a damaged file instead of failing on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.storage.run_log import RunLog, read_log
from lm_eval_icl_select.storage.store import Store

T = TypeVar("T")


class StoreReader:
    """Read access to a run directory, so that the report can show all the files that are intact.

    Attributes:
        dir: The directory as the user gave it, for use in printed commands.
        store: The directory's layout.
        problems: The error message of each file that could not be read.
    """

    def __init__(self, dir: str | Path | None) -> None:
        self.dir, self.store = dir, Store(dir)
        self.problems: list[str] = []

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Add an error that is raised inside the block to `problems`, and carry on after it."""
        try:
            yield
        except IclSelectError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))

    def from_log(self, run_id: str, read: Callable[[RunLog], T | None]) -> T | None:
        """Return `read(log)` for the log of a run, or None if the log is missing or damaged."""
        if path := self.store.find_log(run_id):
            with self.recording_errors(), read_log(path) as log:
                return None if log is None else read(log)
        return None

    def read_all(
        self, kind: Literal["scores", "results", "studies"], read: Callable[[Path], T]
    ) -> Iterator[T]:
        """Yield the content of each readable file of one kind."""
        for path in self.store.paths_of(kind):
            with self.recording_errors():
                yield read(path)

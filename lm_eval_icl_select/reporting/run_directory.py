"""Read a folder, and sort what it holds by model and template."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal, TypeVar

from lm_eval_icl_select.analysis.leaderboard import (
    Leaderboard,
    RankedResult,
    leaderboard_and_tables,
)
from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.run_log import RunLog, read_log
from lm_eval_icl_select.storage.score_file import read_scores
from lm_eval_icl_select.storage.store import Store
from lm_eval_icl_select.storage.study_file import read_study

Stored = TypeVar("Stored")


class RunDirectory:
    def __init__(self, dir: object, store: Store) -> None:
        """`dir` is as the user gave it, for commands."""
        self.dir, self.store = dir, store
        self.problems: list[str] = []
        self._cases: dict[tuple[str, str], TaskResults] = {}
        self._updated: dict[TaskResults, datetime] = {}
        self._names: dict[str, str] = {}

        files = self._read_all("scores", lambda path: read_scores(path).scores)
        for one in sorted(files, key=lambda one: one.precedence, reverse=True):
            results = self._case(
                one.identity.key, str(one.identity), one.template_name, one.created
            )
            results.scores.append(one)
        self.board: Leaderboard
        self.board, tables = leaderboard_and_tables(self._read_all("results", read_result))
        for table in sorted(tables, key=_last_update, reverse=True):
            result, setting = table[0].result, table[0].result.setting
            results = self._case(
                setting.model_key, result.model, setting.template, _last_update(table)
            )
            results.tables.append(table)
        studies = self._read_all("studies", read_study)
        for study in sorted(studies, key=lambda one: one.created, reverse=True):
            results = self._case(study.model.key, str(study.model), study.template, study.created)
            results.studies.append(study)
        self.names = model_names(self._names)
        self.all_results = sorted(self._updated, key=self._updated.__getitem__, reverse=True)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A file that cannot be read is named on the page, and the rest is still shown."""
        try:
            yield
        except IclSelectError as error:
            self.problems += [str(error)] * (str(error) not in self.problems)

    def from_log(self, run_id: str, read: Callable[[RunLog], Stored | None]) -> Stored | None:
        """None if the log is not there, or is damaged."""
        if path := self.store.find_log(run_id):
            with self.reading(), read_log(path) as log:
                return None if log is None else read(log)
        return None

    def _read_all(
        self, kind: Literal["scores", "results", "studies"], read: Callable[..., Stored]
    ) -> list[Stored]:
        found = []
        for path in self.store.paths_of(kind):
            with self.reading():
                found.append(read(path))
        return found

    def _case(self, model_key: str, model: str, template: str, time: datetime) -> TaskResults:
        self._names.setdefault(model_key, model)
        results = self._cases.setdefault(
            (model_key, template), TaskResults(self, model_key, template)
        )
        self._updated[results] = max(time, self._updated.get(results, time))
        return results


def _last_update(table: list[RankedResult]) -> datetime:
    return max(one.result.updated for one in table)

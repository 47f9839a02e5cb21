"""The contents of a run directory, grouped by model and by task template or group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from lm_eval_icl_select.analysis.leaderboard import RankedResult, leaderboard_and_tables
from lm_eval_icl_select.analysis.leaderboard_layout import shown_tables
from lm_eval_icl_select.core.identity import ModelIdentity, model_names
from lm_eval_icl_select.reporting.store_reader import StoreReader
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.flags_file import last_flags
from lm_eval_icl_select.storage.result_file import Result, read_result
from lm_eval_icl_select.storage.score_file import read_scores
from lm_eval_icl_select.storage.study_file import read_study

_MAX_MEMBER_CHAPTERS = 8


class RunDirectory:
    """All the score files, test results and studies in a run directory.

    Attributes:
        board: The leaderboard of all the test results.
        shown: The leaderboard's tables, as people see them.
        tasks: The results of each model on each template or group, the most recently updated first.
            The tasks of a group follow the rest. Those of a large group need a study to be here.
    """

    def __init__(self, reader: StoreReader, baseline: str | None = None) -> None:
        self._reader = reader
        self._tasks: dict[tuple[str, str], TaskResults] = {}
        files = [stored.scores for stored in reader.read_all("scores", read_scores)]
        files.sort(key=lambda file: file.precedence, reverse=True)
        results = list(reader.read_all("results", read_result))
        studies = sorted(
            reader.read_all("studies", read_study), key=lambda study: study.created, reverse=True
        )
        identities = [(file.identity, file.template_name) for file in files]
        names = self._model_names(
            identities + [(run.model, run.template) for run in studies], results
        )

        for file in files:
            self._results_for(
                names[file.identity.key], file.template_name, file.created
            ).scores.append(file)
        for study in studies:
            self._results_for(names[study.model.key], study.template, study.created).studies.append(
                study
            )
        self.board, tables = leaderboard_and_tables(results, baseline, names)
        self.shown = shown_tables(self.board.rows)
        self._add_tables(tables)

        sizes = Counter((task.model, task.group) for task in self._tasks.values())
        self.tasks = [
            task
            for task in self._tasks.values()
            if not task.group
            or task.studies
            or sizes[task.model, task.group] <= _MAX_MEMBER_CHAPTERS
        ]
        self.tasks.sort(key=lambda task: (not task.group, task.updated), reverse=True)

    def _results_for(self, model: str, template: str, time: datetime) -> TaskResults:
        new = TaskResults(self._reader, model, template, time)
        results = self._tasks.setdefault((model, template), new)
        results.updated = max(results.updated, time)
        return results

    def _add_tables(self, tables: Sequence[Sequence[RankedResult]]) -> None:
        """Give each shown table to its chapter. That of a group's member goes to the group's."""
        stored = {(row.table, row.task): result for table in tables for row, result in table}
        shown = [
            [RankedResult(row, stored[row.table, row.task]) for row in rows] for rows in self.shown
        ]
        for table in sorted(shown, key=_last_update, reverse=True):
            first, time = table[0].row, _last_update(table)
            if first.group is None:
                self._results_for(first.model, first.template, time).tables.append(table)
                continue
            group = self._results_for(first.model, f"{first.group}+", time)
            group.members.append([row for row, _ in table])
            if member := self._tasks.get((first.model, first.template)):
                member.group = first.group
        for task in self._tasks.values():
            if task.tables:  # It was also compared by itself, at another setting.
                task.group = None
        for missing in self.board.missing_aggregates:
            if owner := self._tasks.get((missing.model, f"{missing.group}+")):
                owner.missing.append(missing)

    def _model_names(
        self, identities: Sequence[tuple[ModelIdentity, str]], results: Sequence[Result]
    ) -> dict[str, str]:
        """Return each model's display name, from its latest result or else its stored flags."""
        names: dict[str, str] = {}
        longer_names = {}
        for identity, template in identities:
            if identity.key not in names:
                names[identity.key] = str(identity)
                if flags := last_flags(self._reader.store.flags_path(identity, template)):
                    longer_names[identity.key] = identity.longer_names(flags.model_args)
        for result in sorted(results, key=lambda result: result.updated):
            names[result.setting.model_key] = result.model
            if result.longer_names:
                longer_names[result.setting.model_key] = result.longer_names
        return model_names(names, longer_names)


def _last_update(table: Sequence[RankedResult]) -> datetime:
    """Return when the table's own rows were last evaluated. A zero-shot line has no rank."""
    return max(result.updated for row, result in table if row.rank)

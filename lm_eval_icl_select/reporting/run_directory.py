"""The contents of a run directory, grouped by model and task template."""

from __future__ import annotations

from datetime import datetime

from lm_eval_icl_select.analysis.leaderboard import RankedResult, leaderboard_and_tables
from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.reporting.store_reader import StoreReader
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.score_file import read_scores
from lm_eval_icl_select.storage.study_file import read_study


class RunDirectory:
    """All the score files, test results and studies in a run directory.

    Attributes:
        board: The leaderboard of all the test results.
        tasks: The results of each model on each template, the most recently updated first.
    """

    def __init__(self, reader: StoreReader) -> None:
        tasks: dict[tuple[str, str], TaskResults] = {}
        names: dict[str, str] = {}

        def results_for(model_key: str, model: str, template: str, time: datetime) -> TaskResults:
            names.setdefault(model_key, model)
            new = TaskResults(reader, model, template, time)
            results = tasks.setdefault((model_key, template), new)
            results.updated = max(results.updated, time)
            return results

        files = [stored.scores for stored in reader.read_all("scores", read_scores)]
        for file in sorted(files, key=lambda file: file.precedence, reverse=True):
            model = file.identity
            results_for(model.key, str(model), file.template_name, file.created).scores.append(file)
        self.board, tables = leaderboard_and_tables(list(reader.read_all("results", read_result)))
        for table in sorted(tables, key=_last_update, reverse=True):
            name, setting, time = (
                table[0].result.model,
                table[0].result.setting,
                _last_update(table),
            )
            results_for(setting.model_key, name, setting.template, time).tables.append(table)
        studies = reader.read_all("studies", read_study)
        for study in sorted(studies, key=lambda study: study.created, reverse=True):
            model = study.model
            results_for(model.key, str(model), study.template, study.created).studies.append(study)

        unique_names = model_names(names)
        for (model_key, _), results in tasks.items():
            results.model = unique_names[model_key]
        self.tasks = sorted(tasks.values(), key=lambda results: results.updated, reverse=True)


def _last_update(table: list[RankedResult]) -> datetime:
    return max(result.updated for _, result in table)

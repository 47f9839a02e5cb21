"""The report's section on studies: results of those that were run, and commands for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ge

from lm_eval_icl_select.analysis import study_tables
from lm_eval_icl_select.analysis.text import Scale
from lm_eval_icl_select.core.specs import STUDIES
from lm_eval_icl_select.reporting.charts import Chart, ChartPoint, interval_chart, line_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.study_file import StudyFile

_RANKING_STUDIES = ("quintiles", "patterns", "top")
_MAXIG_PAPER_STUDIES = ("patterns", "labels", "top", "addons")
_REQUIREMENTS = {
    "transfer": "This study needs a second model's scores in the same folder.",
    "patterns": "This study needs a task whose questions all have the same labels.",
    "labels": "This study needs a multiple-choice task.",
    "addons": "This study needs a multiple-choice task.",
}


def studies_section(results: TaskResults, all_models: Sequence[TaskResults]) -> Section:
    """Return a panel for each study. `all_models` has every model's results on this template."""
    stored = results.studies
    shown = [study for i, study in enumerate(stored) if not _is_superseded(study, stored[:i])]
    hashes = {file.selection_hash for model in all_models for file in model.scores}
    done = [_result_panel(run, hashes) for name in STUDIES for run in shown if run.name == name]
    names_run = {study.name for study in stored}
    offers = [_offer_panel(results, name) for name in STUDIES if name not in names_run]
    hint = "A study runs the model again. Add --dry_run to a command to see its cost first."
    text = [hint] if offers else []
    return Section("Studies", text, [*done, *offers], study_tables.footnotes(shown))


def study_chart(study: StudyFile) -> Chart:
    """Return a line chart of a study whose levels are numbers, and an interval chart otherwise."""
    factor, points = Scale(study.is_share_right).factor, []
    for point in study.points:
        level = point.level.replace("/", " ") if study.name == "patterns" else point.level
        interval = [factor * bound for bound in point.interval]
        points.append(ChartPoint(point.series, level, factor * point.mean, interval, point.x))
    value_name = study.value_name
    if study.is_share_right:
        value_name += " (%)" if study.selectors else " (points)"
    if study.x_name and any(point.x for point in points):
        return line_chart(study.name, points, value_name, study.x_name)
    return interval_chart(study.name, points, value_name, study.level_name)


def _is_superseded(study: StudyFile, newer_studies: Sequence[StudyFile]) -> bool:
    """Whether a newer run is at least as large. A quick trial never hides a full study."""
    sizes = (newer.size for newer in newer_studies if newer.study_key == study.study_key)
    return any(all(map(ge, size, study.size)) for size in sizes)


def _result_panel(study: StudyFile, stored_hashes: set[str]) -> Panel:
    text = [f"{study_tables.study_setting(study)}.", *study.notes]
    if not stored_hashes.issuperset(study.scores):
        text.append("This study's scores have since been replaced. Rerun it to use the new ones.")
    tables = [study_tables.findings_table(study)] if study.findings else []
    details = [study_tables.points_table(study)._replace(title="All values")]
    if study.examples:
        details.append(study_tables.examples_table(study))
    title = f"{study.name}: {STUDIES[study.name]}"
    return Panel(title, text, study_chart(study), tables, details, is_wide=True)


def _offer_panel(results: TaskResults, name: str) -> Panel:
    """Return the command for a study that has not been run, using stored scores if any suit it."""
    methods = ["cbs_maxig", "influence"] if name in _MAXIG_PAPER_STUDIES else ["influence"]
    usable = (
        file for file in results.current if not (file.ordered_set and name in _RANKING_STUDIES)
    )
    scores = results.newest(*methods) or next(usable, None)
    based_on, changes = scores or next(iter(results.current), None), {}
    if name == "quintiles" and based_on and 5 <= based_on.made.pool < 5 * based_on.num_fewshot:
        changes["num_fewshot"] = based_on.made.pool // 5  # Each quintile must fill a prompt.
    selector = scores.method if scores else "influence"
    command = results.command(f"study {name}", selector, based_on, **changes)
    return Panel(name, [f"{STUDIES[name]} {_REQUIREMENTS.get(name, '')}"], command=command)

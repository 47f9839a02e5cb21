"""The studies that have been run, and the command for each of the others."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ge

from lm_eval_icl_select.analysis.study_tables import (
    STUDY_LEGEND,
    examples_table,
    findings_table,
    points_table,
    study_setting,
)
from lm_eval_icl_select.analysis.text import Scale
from lm_eval_icl_select.core.specs import STUDIES
from lm_eval_icl_select.reporting.charts import Chart, ChartPoint, interval_chart, line_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.study_file import StudyFile

_NEED_A_RANKING = ("quintiles", "patterns", "top")
_OF_THE_MAXIG_PAPER = ("patterns", "labels", "top", "addons")
_CONDITIONS = {
    "transfer": "It needs a second model's scores in this folder.",
    "patterns": "It needs one list of labels for all questions.",
    "labels": "It needs a task with choices.",
    "addons": "It needs a task with choices.",
}


def studies(results: TaskResults) -> Section:
    shown = [
        one for at, one in enumerate(results.studies) if not _is_outdone(one, results.studies[:at])
    ]
    done = [_found(results, one) for name in STUDIES for one in shown if one.name == name]
    offers = [
        _offer(results, name) for name in STUDIES if all(x.name != name for x in results.studies)
    ]
    text = ["A study runs the model again. Add --dry_run to a command to see its cost first."]
    return Section("Studies", text * bool(offers), [*done, *offers], [STUDY_LEGEND] * bool(done))


def study_chart(study: StudyFile) -> Chart:
    factor = Scale(study.is_share_right).factor
    marks = [
        ChartPoint(
            one.series,
            one.level.replace("/", " ") if study.name == "patterns" else one.level,
            factor * one.mean,
            [factor * end for end in one.interval],
            one.x,
        )
        for one in study.points
    ]
    unit = " (%)" if study.selectors else " (points)"
    value_name = study.value_name + unit * study.is_share_right
    if study.x_name and any(mark.x for mark in marks):
        return line_chart(study.name, marks, value_name, study.x_name)
    return interval_chart(study.name, marks, value_name, study.level_name)


def _is_outdone(study: StudyFile, newer: Sequence[StudyFile]) -> bool:
    """A quick trial gives way to the full study, and not the other way round."""
    return any(
        one.study_key == study.study_key and all(map(ge, one.size, study.size)) for one in newer
    )


def _found(results: TaskResults, study: StudyFile) -> Panel:
    text = [f"{study_setting(study)}.", *study.notes]
    rivals = [one for one in results.directory.all_results if one.template == results.template]
    if not all(any(used in one.stored_hashes for one in rivals) for used in study.scores):
        text.append("Its scores have been replaced since. Run it again to study the new ones.")
    return Panel(
        f"{study.name}: {STUDIES[study.name]}",
        text,
        study_chart(study),
        [findings_table(study)] * bool(study.findings),
        details=[
            points_table(study)._replace(title="All values"),
            *[examples_table(study)] * bool(study.examples),
        ],
        is_wide=True,
    )


def _offer(results: TaskResults, name: str) -> Panel:
    methods = ["cbs_maxig"] * (name in _OF_THE_MAXIG_PAPER) + ["influence"]
    usable = (one for one in results.current if not (one.ordered_set and name in _NEED_A_RANKING))
    scores = results.newest(*methods) or next(usable, None)
    like, changes = scores or next(iter(results.current), None), {}
    if name == "quintiles" and like and 5 <= like.made.pool < 5 * like.num_fewshot:
        changes["num_fewshot"] = like.made.pool // 5
    command = results.command(
        f"study {name}", scores.method if scores else "influence", like, **changes
    )
    text = [f"{STUDIES[name]} {_CONDITIONS.get(name, '')}"]
    return Panel(name, text, command=command)

"""Planning a study by its name, and running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime, timezone

from lm_eval_icl_select._util.workers import process_count
from lm_eval_icl_select.analysis.uncertainty import holm
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import StudySpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.evaluation.setting import variant_name
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, planning_progress
from lm_eval_icl_select.selection.options import require_fixed_shots
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.study_file import FORMAT, Finding, StudyFile
from lm_eval_icl_select.studies import influences, maxig, position
from lm_eval_icl_select.studies.context import StudyContext
from lm_eval_icl_select.studies.experiment import Experiment

Design = Experiment | position.PositionStudy
"""A planned study. `work()` lists the prompts that it may evaluate, and `run()` carries it out."""

_DESIGNS: dict[str, Callable[[StudyContext], Design]] = {
    "quintiles": influences.quintiles,
    "shots": influences.shots,
    "budget": influences.budget,
    "position": position.position,
    "transfer": influences.transfer,
    "patterns": maxig.patterns,
    "labels": maxig.labels,
    "top": maxig.top,
    "addons": maxig.addons,
}


def plan_studies(
    model: Model, spec: StudySpec, dry_run: bool = False
) -> dict[StudyContext, Design]:
    """Return a context for each template, with its study planned on the scores so far."""
    if process_count() > 1:
        raise UsageError("A study runs in one process. Start it with no launcher.")
    loader = TaskLoader(spec.scoring)
    templates: dict[str, dict[str, FewShotTask]] = {}
    for name in loader.names_with("random"):
        for task in loader.load(name).tasks:
            require_fixed_shots(task, "a study")
            templates.setdefault(task.template.name, {})[task.name] = task
    every_task = [task for tasks in templates.values() for task in tasks.values()]
    loaded = LoadedModel.load(model, spec.scoring, every_task, dry_run)
    with loaded.errors("Cannot build the prompts"):
        groups = planning_progress(templates.values())
        contexts = (StudyContext(loaded, spec, list(tasks.values())) for tasks in groups)
        return {context: _DESIGNS[spec.name](context) for context in contexts}


def run_study(context: StudyContext, scored: Mapping[ScoringJob, ScoreFile]) -> StudyFile:
    """Plan the study again with the real scores of its jobs, and run it."""
    context.scored = scored
    with context.loaded.errors():
        conclusions = _DESIGNS[context.spec.name](context).run()
    findings, notes = _holm_corrected(conclusions.findings), conclusions.notes + context.notes
    return StudyFile(
        **dict(conclusions.model_copy(update={"findings": findings, "notes": notes})),
        format=FORMAT,
        name=context.spec.name,
        model=context.loaded.identity,
        template=context.template,
        selectors=sorted({point.series for point in conclusions.points if point.example_ids}),
        variant=variant_name(context.random_job, Options()),
        scores=list(context.selection_hashes),
        created=datetime.now(timezone.utc),
    )


def _holm_corrected(findings: list[Finding]) -> list[Finding]:
    """Return the findings with Holm's correction applied to their p-values."""
    for field in ("p_value", "prompt_p_value"):
        raw = [getattr(finding, field) for finding in findings]
        if None not in raw:
            pairs = zip(findings, holm(raw), strict=True)
            findings = [finding.model_copy(update={field: p}) for finding, p in pairs]
    return findings

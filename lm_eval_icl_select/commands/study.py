"""`icl-select study`: run one of the papers' experiments, and write its data and figure."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lm_eval_icl_select._util.files import check_writable, output_target, replace_file
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.analysis.study_tables import examples_as_csv, findings_as_csv, points_as_csv
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.commands.estimate import check_budget, scoring_budget
from lm_eval_icl_select.core.specs import FIGURE_FORMATS, StudySpec
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.reporting.charts import render
from lm_eval_icl_select.reporting.studies import study_chart
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import score_jobs
from lm_eval_icl_select.scoring.plan import measuring_functions
from lm_eval_icl_select.storage.store import Store, file_name
from lm_eval_icl_select.storage.study_file import StudyFile
from lm_eval_icl_select.studies.running import plan_studies, run_study

_ENDINGS = ("json", "csv", *FIGURE_FORMATS)


@dataclass(frozen=True)
class Study:
    """The result of `study` for one template."""

    data: StudyFile
    """The measured points, the statistical comparisons and the settings."""
    files: list[Path]
    """The JSON, CSV and figure files that were written."""


def study(model: Model, spec: StudySpec) -> list[Study]:
    """Run one of the papers' experiments, scoring first if it needs scores that are not stored.

    An interrupted call resumes. It changes no score file and no leaderboard.

    Args:
        model: The model to load, as a `ModelSpec`, or an lm-eval `LM` that is loaded already.
        spec: The study's name, tasks, seeds and output path.

    Returns:
        One result for each template among the tasks.

    Raises:
        UsageError: The study does not apply to a task or selector, a setting is invalid, or the
            call is under a launcher such as torchrun.
        ScoresError: A score file is out of date or was made with other settings.
        WindowError: The prompts do not fit the model's context window.
        ModelError: The model fails to load or to answer.
        StorageError: A stored file is damaged or in use, or a file cannot be written.
    """
    budget, store = Budget.starting_now(spec.scoring.budget), Store(spec.scoring.dir)
    store.check_writable()
    if spec.output_path:
        check_writable(output_target(spec.output_path, *_ENDINGS)[0])
    check_budget(model, spec)
    plan = plan_studies(model, spec)
    contexts, budget = list(plan), scoring_budget(budget, plan)
    jobs = [job for context in contexts for job in context.jobs.values()]
    workers, scored = WorkerPool(measuring_functions(jobs), contexts[0].loaded.errors), {}
    for job, outcome in score_jobs(jobs, lambda _, scores: scores, budget, workers):
        if isinstance(outcome, IclSelectError):
            raise outcome
        scored[job] = outcome
    studies = []
    for context in contexts:
        data = run_study(context, scored)
        studies.append(Study(data, _save(data, spec, store, is_only_study=len(contexts) == 1)))
    contexts[0].loaded.log_usage()
    return studies


def _save(data: StudyFile, spec: StudySpec, store: Store, is_only_study: bool) -> list[Path]:
    """Write a study's data files and figures, and return their paths."""
    stored, contents = store.study_path(data), _data_files(data)
    if spec.output_path:
        replace_file(stored, contents[".json"])
        folder, file = output_target(spec.output_path, *_ENDINGS)
        stem = folder / _output_name(data, file, is_only_study)
        formats = [file.suffix[1:].lower()] if file else []
    else:
        stem = stored.with_suffix("")
        # Redraw existing figures, which would otherwise show an earlier run.
        formats = [name for name in FIGURE_FORMATS if stored.with_suffix(f".{name}").exists()]
    for format in FIGURE_FORMATS:
        if format == spec.figures or format in formats:
            contents[f".{format}"] = render(study_chart(data), format)
    files = {stem.with_name(stem.name + ending): content for ending, content in contents.items()}
    for path, content in files.items():
        replace_file(path, content)
    return list(files)


def _output_name(data: StudyFile, file: Path | None, is_only_study: bool) -> str:
    """Return the files' stem. It names the template unless one study goes to a named file."""
    if file and is_only_study:
        return file.stem
    return f"{file.stem if file else data.name}-{file_name(data.template.removesuffix('+'))}"


def _data_files(data: StudyFile) -> dict[str, bytes]:
    """Return the content of each non-empty data file, by the ending of its name."""
    texts = {
        ".json": data.model_dump_json(indent=1) + "\n",
        ".csv": points_as_csv(data),
        "-findings.csv": findings_as_csv(data),
        "-examples.csv": examples_as_csv(data),
    }
    return {ending: text.encode() for ending, text in texts.items() if text}

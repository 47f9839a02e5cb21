"""`icl-select study`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis.study_tables import examples_as_csv, findings_as_csv, points_as_csv
from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.crew import Crew
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.files import check_writable, replace_file
from lm_eval_icl_select.jobs.plan import measuring_functions
from lm_eval_icl_select.jobs.scoring import score_jobs
from lm_eval_icl_select.reporting.charts import render
from lm_eval_icl_select.reporting.studies import study_chart
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.specs import FIGURE_FORMATS, StudySpec
from lm_eval_icl_select.store import Store, file_name
from lm_eval_icl_select.studies.running import carry_out, rehearse
from lm_eval_icl_select.study_file import StudyFile

if TYPE_CHECKING:
    from lm_eval.api.model import LM

_FILE_ENDINGS = ("json", "csv", *FIGURE_FORMATS)


@dataclass(frozen=True)
class Study:
    data: StudyFile
    files: list[Path]


def study(model: LM | ModelSpec, spec: StudySpec) -> list[Study]:
    """One for each template. It resumes, and changes no score file and no leaderboard."""
    budget, store = Budget.starting_now(spec.scoring.budget), Store(spec.scoring.dir)
    store.check_writable()
    if spec.output_path:
        check_writable(_output(spec)[0])
    labs = list(rehearse(model, spec))
    jobs = [job for lab in labs for job in lab.jobs.values()]
    crew, scored = Crew(measuring_functions(jobs), labs[0].subject.errors), {}
    for job, outcome in score_jobs(jobs, lambda scores: scores, budget, crew):
        if isinstance(outcome, IclSelectError):
            raise outcome
        scored[job] = outcome
    studies = []
    for lab in labs:
        lab.end_rehearsal(scored)
        data = carry_out(lab)
        studies.append(Study(data, list(_save(data, spec, store, is_alone=len(labs) == 1))))
    return studies


def _output(spec: StudySpec) -> tuple[Path, Path | None]:
    """As in lm-eval, `--output_path` is a folder, or else a file if it ends like one."""
    path = Path(spec.output_path or "").expanduser()
    return (path.parent, path) if path.suffix[1:] in _FILE_ENDINGS else (path, None)


def _save(data: StudyFile, spec: StudySpec, store: Store, is_alone: bool) -> Iterator[Path]:
    content, stored = (data.model_dump_json(indent=1) + "\n").encode(), store.study_path(data)
    replace_file(stored, content)
    (folder, file), template = _output(spec), file_name(data.template.removesuffix("+"))
    if not spec.output_path:
        folder, stem = stored.parent, stored.stem
    else:
        stem = file.stem if file and is_alone else f"{file.stem if file else data.name}-{template}"
    contents = {
        ".json": content,
        ".csv": points_as_csv(data).encode(),
        "-findings.csv": findings_as_csv(data).encode(),
        **({"-examples.csv": examples_as_csv(data).encode()} if data.examples else {}),
    }
    for format in FIGURE_FORMATS:
        path = folder / f"{stem}.{format}"
        # One that is there already would otherwise show an earlier run's figures.
        if format in (spec.figures, file and file.suffix[1:]) or path.exists():
            contents[f".{format}"] = render(study_chart(data), format)
    for ending, content in contents.items():
        replace_file(path := folder / f"{stem}{ending}", content)
        yield path

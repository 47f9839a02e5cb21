"""`icl-select score`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import datetime, timezone
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.loop import Progress, collect
from lm_eval_icl_select.collect.runs import Run
from lm_eval_icl_select.commands.jobs import Job, arguments_of, distinct_runs, log_path, plan_jobs
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.fingerprint import dtype_of
from lm_eval_icl_select.harness.models import backend_errors, tokeniser
from lm_eval_icl_select.harness.prompts import template_hash
from lm_eval_icl_select.runlog import RunKind, RunLog, extend_log
from lm_eval_icl_select.scores import FORMAT, Provenance, ScoredExample, ScoreFile, StoredScores
from lm_eval_icl_select.selection import ranked
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Recorded
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


class _Measured(NamedTuple):
    run: Run
    log: RunLog
    progress: Progress


def score(model: LM | ModelSpec, spec: ScoreSpec) -> list[StoredScores]:
    """Measure what the tasks' selectors need and the logs lack, and write a score file for each."""
    budget, store = Budget.starting_now(spec.budget), Store(spec.dir)
    store.check_writable()
    jobs = plan_jobs(model, spec)
    if budget.tokens < math.inf and tokeniser(jobs[0].prompter.lm) is None:
        raise UsageError("This backend cannot count tokens. Give --budget as a time, like 10min.")

    runs = distinct_runs(jobs, store)
    needs = [[log_path(job, run, store) for run in job.runs] for job in jobs]
    measured: dict[Path, _Measured] = {}
    written: dict[int, StoredScores] = {}

    def write_finished() -> None:
        for index, (job, paths) in enumerate(zip(jobs, needs, strict=True)):
            if index not in written and all(path in measured for path in paths):
                evidence = {measured[path].run.header.kind: measured[path] for path in paths}
                written[index] = store.save(_score_file(job, spec, evidence))

    with ExitStack() as stack:
        # All locks first: a clash should not appear hours into the command.
        logs = {path: stack.enter_context(extend_log(path, runs[path].header)) for path in runs}
        write_finished()
        for path, run in runs.items():
            resume = "What was measured is kept: the same command resumes."
            with backend_errors("The model failed", resume, arguments_of(model)):
                progress = collect(run, logs[path], budget.share(len(runs) - len(measured)))
            budget = budget.after(progress.tokens)
            measured[path] = _Measured(run, logs[path], progress)
            write_finished()
    return [written[index] for index in range(len(jobs))]


def _score_file(job: Job, spec: ScoreSpec, measured: Mapping[RunKind, _Measured]) -> ScoreFile:
    task = job.prompter.task
    selector = SELECTORS[task.template.selector]
    pool = [row.example for row in job.rows.pool]
    recorded = {
        kind: Recorded(run.header.queries, partial(log.first, progress.steps))
        for kind, (run, log, progress) in measured.items()
    }
    estimates = (
        selector.score(Evidence(pool, recorded)) if selector.score else [Estimate()] * len(pool)
    )
    examples = [
        ScoredExample(
            id=row.example.id,
            text=row.example.text,
            answer=row.example.answer,
            score=estimate.score,
            stderr=estimate.stderr,
            count=estimate.subsets,
            row=row.key,
        )
        for row, estimate in zip(job.rows.pool, estimates, strict=True)
    ]
    return ScoreFile(
        format=FORMAT,
        task=task.task_name,
        selector=task.template.selector,
        model=job.model.name,
        weights=job.model.weights,
        num_fewshot=job.k,
        score_name=selector.score_name,
        created=datetime.now(timezone.utc),
        prompt_format=job.prompter.format,
        template=template_hash(task, job.rows.pool),
        made=_provenance(job, spec, measured, examples),
        examples=ranked(examples, selector.highest_first),
        dev_rows={row.key: row.example.answer for row in job.rows.dev},
    )


def _provenance(
    job: Job, spec: ScoreSpec, measured: Mapping[RunKind, _Measured], examples: list[ScoredExample]
) -> Provenance:
    default_k = job.prompter.task.template.num_fewshot
    subsets = measured["subsets"].progress.steps if "subsets" in measured else None
    return Provenance(
        version=version("lm_eval_icl_select"),
        dtype=dtype_of(job.prompter.lm),
        score_seed=spec.score_seed,
        pool=len(job.rows.pool),
        dev=len(job.rows.dev),
        scored=sum(example.score is not None for example in examples),
        subsets=subsets,
        coverage=subsets and sum(example.count or 0 for example in examples) / len(examples),
        complete=all(one.progress.steps == one.run.length for one in measured.values()),
        shortened_prompts=sum(one.progress.shortened_prompts for one in measured.values()),
        reduced_from=default_k if spec.num_fewshot is None and job.k < default_k else None,
        tokens=sum(one.progress.tokens for one in measured.values()),
        runs=[one.run.header.id for one in measured.values()],
    )

"""Plan every task before any is measured, so that a mistake costs no model time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval_icl_select.collect.runs import Run, RunPlanner
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.fingerprint import identify
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.harness.models import backend_errors, load_model, with_defaults
from lm_eval_icl_select.harness.prompts import Prompter, prompt_format
from lm_eval_icl_select.harness.splits import Draw
from lm_eval_icl_select.harness.task import SelectionTask
from lm_eval_icl_select.harness.window import settle_k
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


@dataclass(frozen=True)
class Job:
    """One task, and the runs that its selector needs."""

    prompter: Prompter
    model: ModelIdentity
    rows: Draw
    k: int
    runs: list[Run]


def plan_jobs(model: LM | ModelSpec, spec: ScoreSpec) -> list[Job]:
    tasks = load_tasks(spec.task_names, spec.selector_names, spec.include_path)
    draws = [_draw(task, spec) for task in tasks]
    lm = load_model(with_defaults(model) if isinstance(model, ModelSpec) else model)
    identity = identify(lm, arguments_of(model))
    format = prompt_format(
        lm, spec.apply_chat_template, spec.fewshot_as_multiturn, spec.system_instruction
    )
    jobs = []
    with backend_errors("Cannot build the prompts", "Check --model_args.", arguments_of(model)):
        for task, rows in zip(tasks, draws, strict=True):
            prompter = Prompter(task, lm, format)
            k = settle_k(prompter, spec.num_fewshot, task.template.num_fewshot)
            _check_pool(task, rows, k)
            planner = RunPlanner(prompter, identity, rows, k, spec.score_seed, spec.subsets)
            runs = [planner.plan(kind) for kind in SELECTORS[task.template.selector].needs]
            jobs.append(Job(prompter, identity, rows, k, runs))
    return jobs


def distinct_runs(jobs: Sequence[Job], store: Store) -> dict[Path, Run]:
    """Each log once, smallest run first, so that what it leaves of a budget goes to the next."""
    runs = {log_path(job, run, store): run for job in jobs for run in job.runs}

    def prompts(run: Run) -> int:
        return len(run.queries) * (run.length if run.pool else 1)

    return dict(sorted(runs.items(), key=lambda item: prompts(item[1])))


def log_path(job: Job, run: Run, store: Store) -> Path:
    return store.log_path(job.model, job.prompter.task.template.name, run.header)


def arguments_of(model: LM | ModelSpec) -> Mapping[str, Any]:
    return model.model_args if isinstance(model, ModelSpec) else {}


def _draw(task: SelectionTask, spec: ScoreSpec) -> Draw:
    template, selector = task.template, SELECTORS[task.template.selector]
    pool = spec.pool or template.pool
    dev = (spec.dev or template.dev) if "subsets" in selector.needs else 0
    rows = task.splits.draw(pool, dev, spec.score_seed, stratified=selector.reads_labels)
    if dev and not rows.dev:
        raise UsageError(
            f"{task.task_name}: a pool of {len(rows.pool)} leaves no rows for dev. "
            "Pass a smaller --pool."
        )
    for name, wanted, found in (("pool", pool, len(rows.pool)), ("dev", dev, len(rows.dev))):
        if found < wanted:
            logger.warning(
                "%s: the %s set has %d rows, not %d: there are no more.",
                task.task_name,
                name,
                found,
                wanted,
            )
    return rows


def _check_pool(task: SelectionTask, rows: Draw, k: int) -> None:
    # A subset that holds the whole pool has nothing to be compared with.
    least = k + ("subsets" in SELECTORS[task.template.selector].needs)
    if len(rows.pool) < least:
        raise UsageError(
            f"{task.task_name}: prompts of {k} examples need a pool of at least {least}, and it "
            f"has {len(rows.pool)}. Pass a larger --pool or a smaller --num_fewshot."
        )

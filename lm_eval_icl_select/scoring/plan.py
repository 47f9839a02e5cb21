"""`ScoringJob`, and the planning of one for each task.

Every task is planned before any is measured, so that a mistake costs no model time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.memory import frozen_heap
from lm_eval_icl_select._util.workers import is_main_process
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.specs import MAX_RETRIEVAL_POOL, SIMILARITY_ENCODER, ScoreSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import DrawnRows, Sizes
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.contexts import prompt_prefix
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import check_test_rows, draw_rows, resolve_num_fewshot
from lm_eval_icl_select.retrieval.encoder import DEFAULT_RETRIEVAL_ENCODER
from lm_eval_icl_select.scoring.auto_plan import plan_auto
from lm_eval_icl_select.scoring.fixed import FixedRun
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.parallel_searches import searching_functions
from lm_eval_icl_select.scoring.planner import RunPlanner, RunRequest
from lm_eval_icl_select.scoring.runs import Run
from lm_eval_icl_select.selection import advice
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.retrieval import (
    RetrievalIndex,
    check_retrieval_pool,
    retrieval_encoder,
    whole_pool,
)
from lm_eval_icl_select.selectors.base import Need
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.store import Store

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ScoringJob:
    """The scoring of one task at one k and score seed."""

    loaded: LoadedModel
    spec: ScoreSpec
    planner: RunPlanner
    k: int
    runs: dict[Need, Run]
    """The run for each kind of evidence that the task's selector needs."""
    retrieval_pool: Sequence[Row] = ()
    """The rows that a retrieval selector draws on. Empty for other selectors."""
    is_whole_pool: bool = False
    """Whether those are all the spare rows, and not only the planner's pool."""

    @property
    def task(self) -> FewShotTask:
        return self.planner.builder.task

    @property
    def metric(self) -> Metric | None:
        """The metric that the selector ranks by, or None if it uses none."""
        return next((run.metric for run in self.runs.values() if run.metric), None)

    @property
    def logs(self) -> dict[Path, Run]:
        """The job's runs, by the path of their logs."""
        return {self.planner.log_path(run.header): run for run in self.runs.values()}

    @property
    def is_logged(self) -> bool:
        """Whether the logs are complete, so that the scores need nothing more from the model."""
        for path, run in self.logs.items():
            with read_log(path) as log:
                if log is None or log.damaged() or not run.read(log).complete:
                    return False
        return True

    @property
    def pool(self) -> dict[str, Row]:
        """The candidate examples, by id."""
        return {row.example.id: row for row in self.planner.rows.pool}

    @property
    def lookup(self) -> ScoreLookup:
        """The score lookup that `lm_eval` would do for this task with default options."""
        return self.loaded.lookup(self.task)

    def prompt_prefix(self, shots: Sequence[Row]) -> str | None:
        """Return the text that comes before the question, or None if it varies by question."""
        with self.loaded.errors("Cannot build the prompts"):
            return prompt_prefix(self.task, shots, self.loaded.format, self.loaded.lm)


def plan_jobs(model: Model, spec: ScoreSpec, dry_run: bool = False) -> list[ScoringJob]:
    """Load the tasks and the model, and plan one job for each task."""
    tasks = load_tasks(spec)
    loaded = LoadedModel.load(model, spec, tasks, dry_run)
    return [plan_job(task, loaded, spec) for task in planning_progress(tasks)]


def planning_progress(tasks: Collection[T]) -> Iterable[T]:
    """Iterate over `tasks`, with a progress bar if that takes more than two seconds."""
    return tqdm(tasks, desc="Planning", unit="task", delay=2, disable=not is_main_process())


def plan_job(
    task: FewShotTask, loaded: LoadedModel, spec: ScoreSpec, keeps_whole_pool: bool = False
) -> ScoringJob:
    """Draw the task's pool and dev set, settle k, and plan the runs that its selector needs.

    `spec.pool` narrows a retrieval pool too. `compare` sets `keeps_whole_pool` to prevent that when
    it has copied the size from a score file.
    """
    selector, store = task.selector, Store(spec.dir)
    is_whole = selector.retrieves and (spec.pool is None or keeps_whole_pool)
    with loaded.errors("Cannot build the prompts"), frozen_heap():
        _check_task(task, spec)
        builder = loaded.builder(task)
        rows = _draw(builder, spec)
        retrieval_pool: list[Row] = []
        if selector.retrieves:
            drawn = whole_pool(task) if is_whole else rows
            retrieval_pool = [row for row in drawn.pool if row.example.label is not None]
            wanted = spec.num_fewshot or task.template.num_fewshot
            check_retrieval_pool(task, len(retrieval_pool), wanted, is_whole)
        k = resolve_num_fewshot(builder, spec.num_fewshot, task.template.num_fewshot)
        _check_pool(task, rows, k if selector.chooses_strategy else selector.block_size(k))
        check_test_rows(builder, spec.limit)
        planner = RunPlanner(
            builder, loaded.identity, rows, spec.seed_of_scoring, spec.metric, store
        )
        encoder, index = encoder_name(task, spec), None
        if selector.retriever:
            embedder = retrieval_encoder(builder, encoder, store)
            index = RetrievalIndex.of(task, retrieval_pool, embedder, loaded.is_dry_run)
            index.neighbours([], k)  # Builds it, so that a bad encoder costs no model time.
        request = RunRequest(k, spec.subsets, spec.seed_of_search, encoder, spec.warm_start, index)
        if selector.chooses_strategy:
            runs = plan_auto(planner, request, spec.num_fewshot is None, is_whole)
        else:
            runs = {need: planner.plan(need, request) for need in selector.needs}
    return ScoringJob(loaded, spec, planner, k, runs, retrieval_pool, is_whole)


def plan_zero_shot(task: FewShotTask, loaded: LoadedModel, spec: ScoreSpec) -> ScoringJob:
    """Return a job with k=0, which has nothing to score. `compare` evaluates it."""
    with loaded.errors("Cannot build the prompts"):
        check_is_allowed(task, spec)
        builder, seed = loaded.builder(task), spec.seed_of_scoring
        rows = draw_rows(builder, *requested_sizes(task, spec), seed, task.draws_by_label)
        check_test_rows(builder, spec.limit)
    planner = RunPlanner(builder, loaded.identity, rows, seed, spec.metric, Store(spec.dir))
    return ScoringJob(loaded, spec, planner, 0, {})


def encoder_name(task: FewShotTask, spec: ScoreSpec) -> str | None:
    """Return the encoder that the task's selector uses, or None if it uses none."""
    if task.selector.uses_encoder:
        return spec.encoder or DEFAULT_RETRIEVAL_ENCODER
    if "embeddings" in task.selector.needs:
        return spec.encoder or SIMILARITY_ENCODER
    return None


def requested_sizes(task: FewShotTask, spec: ScoreSpec) -> Sizes:
    """Return the requested pool and dev sizes. Fewer rows are drawn if too few are usable."""
    return Sizes(spec.pool or task.splits.sizes.pool, spec.dev or task.splits.sizes.dev)


def measuring_functions(jobs: Sequence[ScoringJob]) -> dict[Hashable, Callable[..., Any]]:
    """Return the functions that measure the jobs' runs, for `WorkerPool`."""
    runs = [run for job in jobs for run in job.runs.values()]
    fixed = (run for run in runs if isinstance(run, FixedRun))
    return {**{run.header.id: run.runner.measure for run in fixed}, **searching_functions(runs)}


def distinct_runs(jobs: Sequence[ScoringJob]) -> dict[Path, Run]:
    """Return one run for each log path, in the order to carry them out.

    If several jobs share a log, the longest of their runs is kept, since it covers the others.
    Smaller runs come first, so that their unused budget goes to the larger ones. A run that reads
    another's log comes last.
    """
    logs = [pair for job in jobs for pair in job.logs.items()]
    longest = dict(sorted(logs, key=lambda pair: pair[1].prompts))
    in_order = sorted(longest.items(), key=lambda pair: (pair[1].needs_other_run, pair[1].prompts))
    return dict(in_order)


def check_is_allowed(task: FewShotTask, spec: ScoreSpec) -> None:
    """Raise if the task's metric runs code that the user has not agreed to."""
    if task.is_unsafe and not spec.confirm_run_unsafe_code:
        raise UsageError(
            f"{task.name} is marked as unsafe: its metric runs answers as code. As with "
            "lm_eval, pass --confirm_run_unsafe_code to allow that."
        )


def _check_task(task: FewShotTask, spec: ScoreSpec) -> None:
    """Raise if the task cannot be scored with its selector and these flags."""
    check_is_allowed(task, spec)
    if spec.metric:
        task.metric(spec.metric, [])  # Raises if the task has no such metric.
    if task.selector.retrieves and (spec.pool or 0) > MAX_RETRIEVAL_POOL:
        raise UsageError(
            f"Retrieval draws on at most {MAX_RETRIEVAL_POOL:,} rows. Lower or drop --pool."
        )
    if spec.warm_start and task.selector.retriever and task.selector.score:
        raise UsageError(
            f"{task.name} cannot start from subsets, which were measured with no retrieved tail. "
            "Leave out --warm_start."
        )
    if "zero_shot" not in task.selector.needs:
        return
    if not (task.has_choices and task.splits.pool_can_be_queries):
        cause = (
            "examples cannot be asked as questions" if task.has_choices else "rows have no choices"
        )
        raise UsageError(
            f"{task.name} needs each example's log-likelihoods of several choices, and "
            f"its {cause}. search, influence, datamodel, best_set and one_shot work on any task."
        )


def _draw(builder: PromptBuilder, spec: ScoreSpec) -> DrawnRows:
    """Draw the pool and the dev set, and warn if they are smaller than requested."""
    task = builder.task
    title, selector = task.template.title, task.selector
    pool, dev = requested_sizes(task, spec)
    rows = draw_rows(builder, pool, dev, spec.seed_of_scoring, task.draws_by_label)
    if not rows.pool:
        raise UsageError(
            f"{task.name} needs labelled examples, and has none. cbs_maxig and votek need no "
            "labels, and list the rows worth labelling."
        )
    if duplicates := rows.repeats_of_test:
        logger.info("%s: left out %d copies or near copies of test rows.", title, duplicates)
    if selector.uses_dev and not rows.dev:
        raise UsageError(
            f"{task.name}: a pool of {len(rows.pool)} leaves no rows for dev. "
            f"{advice.how_to_get_dev_rows(task)}"
        )
    for name, wanted, drawn in (("pool", pool, len(rows.pool)), ("dev", dev, len(rows.dev))):
        if drawn < wanted and (name == "pool" or selector.uses_dev):
            message = "%s: the %s set has %d rows, not %d, because no more are usable."
            logger.warning(message, title, name, drawn, wanted)
    return rows


def _check_pool(task: FewShotTask, rows: DrawnRows, k: int) -> None:
    minimum = advice.smallest_pool(task, k)
    if len(rows.pool) < minimum:
        raise UsageError(
            f"{task.name}: prompts of {k} examples need a pool of at least {minimum}, and it "
            f"has {len(rows.pool)}. {advice.how_to_fill_prompts(task, k)}"
        )

"""The plan of a comparison: one entry for each task and k, with a scoring job for each seed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.workers import from_main_process
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.analysis.text import join_nonempty
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, LOCATION_COLUMN
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import CompareSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import IclSelectError, UsageError
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.evaluation.score_files import ComparedSelector, compared_selectors
from lm_eval_icl_select.evaluation.setting import evaluated_rows, reported_metric, variant_name
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.prompting.objective import config_hash, metric_code_hash, samples_answers
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import draw_rows
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, plan_job, planning_progress, requested_sizes
from lm_eval_icl_select.selection.options import check_options
from lm_eval_icl_select.selection.policy import calibration_method, with_random_labels
from lm_eval_icl_select.storage.result_file import Evaluation, Result, Setting, read_result
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores


class Failure(NamedTuple):
    """An error that stopped one task, while the others continued."""

    task: str
    """The name of the task or run."""
    num_fewshot: int | None
    """The k that failed, or None if it is unknown or the error affects every k."""
    message: str
    """The cause and the next step."""

    @property
    def where(self) -> str:
        """The task and k, for a message."""
        return self.task if self.num_fewshot is None else f"{self.task} at k={self.num_fewshot}"


@dataclass(frozen=True)
class ComparisonEntry:
    """One row of the leaderboard: a task and its selector under one setting, at every seed."""

    task: FewShotTask
    setting: Setting
    options: Options
    metric: Metric
    evaluator: CachedEvaluator
    jobs: dict[int, ScoringJob]
    """The job for each evaluation seed. They share one, unless the score seed varies."""
    stored: StoredScores | None
    """The score file to test. With None, the jobs are scored first."""

    @property
    def first_job(self) -> ScoringJob:
        return next(iter(self.jobs.values()))

    @property
    def path(self) -> Path:
        """The path of the entry's result file."""
        planner = self.first_job.planner
        return planner.store.result_path(planner.model, self.task.name, self.setting)

    def result(self) -> Result | None:
        """Read the entry's result file, or return None if there is none."""
        return read_result(path) if (path := self.path).exists() else None

    def reusable(
        self, scores: Mapping[ScoringJob, ScoreFile], is_estimate: bool = False
    ) -> dict[int, Evaluation]:
        """Return, by seed, the stored evaluations of `scores` that need nothing from the model.

        No hash covers a policy's code or a retrieval pool, so a per-query selector's prompts are
        always built again, and looked up in the run log. An estimate goes by the pool's size.
        """
        result = self.result()
        if result is None or (self.task.selector.is_per_query and not is_estimate):
            return {}
        current = {job: file.selection_hash for job, file in scores.items()}
        same_code = result.setting.helpers == self.setting.helpers
        return {
            seed: evaluation
            for seed, evaluation in result.all_evaluations
            if seed in self.jobs
            and evaluation.scores == current.get(self.jobs[seed])
            and (evaluation.retrieval_pool or 0) == len(self.jobs[seed].retrieval_pool)
            and (same_code or self.evaluator.logged(self.prompt(seed, evaluation.example_ids)))
        }

    def prompt(self, seed: int, example_ids: Sequence[str]) -> PromptSpec:
        """Return the uncalibrated prompt that shows these examples at this seed."""
        shots = [self._pools[self.jobs[seed]][id] for id in example_ids]
        if self.options.icl_labels == "random":
            shots = with_random_labels(shots, seed)
        return PromptSpec(shots, seed=seed)

    @cached_property
    def _pools(self) -> dict[ScoringJob, dict[str, Row]]:
        jobs = set(self.jobs.values())
        return {job: job.lookup.rows(self.stored) if self.stored else job.pool for job in jobs}

    def distinct_seeds(self, seeds: Iterable[int]) -> list[list[int]]:
        """Group together the seeds that give the same prompt."""
        selector = self.task.selector
        keeps_order = self.setting.num_fewshot == 1 or not self.options.shuffles(
            selector.keeps_order
        )
        is_fixed = (
            (selector.retriever is not None or (selector.score is not None and keeps_order))
            and selector.policy is None
            and self.options.icl_labels != "random"
            and not self.setting.varies_score_seed
            and not samples_answers(self.task)
        )
        seeds = list(seeds)
        return [seeds] if is_fixed and seeds else [[seed] for seed in seeds]


class ComparisonPlan(NamedTuple):
    """The entries of a comparison, and the tasks that could not be planned."""

    entries: list[ComparisonEntry]
    failures: list[Failure]
    loaded: LoadedModel

    @property
    def jobs(self) -> list[ScoringJob]:
        """The jobs that need scoring."""
        entries = (entry for entry in self.entries if entry.stored is None)
        return list(dict.fromkeys(job for entry in entries for job in entry.jobs.values()))


def plan_comparison(model: Model, spec: CompareSpec, dry_run: bool = False) -> ComparisonPlan:
    """Load the tasks and the model, and plan an entry for each selector and k, and for `random`."""
    scoring, options = spec.scoring, Options.from_metadata(spec.metadata)
    if options.icl_dir or options.icl_scores:
        raise UsageError(
            "compare finds or makes its own scores. Use --dir, not icl_dir or icl_scores."
        )
    if options.icl_set_aside:
        scoring = replace(scoring, set_aside=options.icl_set_aside)
    if options.icl_encoder:
        scoring = replace(scoring, encoder=options.icl_encoder)
    load_options = options.model_dump(include={"icl_unlabelled"}, exclude_defaults=True)
    loader = TaskLoader(scoring, load_options)
    templates: dict[object, dict[str, FewShotTask]] = defaultdict(dict)
    failures = []
    for name in loader.names_with("random"):
        try:
            for task in loader.load(name).tasks:
                task.selector  # noqa: B018 (Another package's selector may fail to load.)
                templates[task.template.name, config_hash(task)][task.template.selector] = task
        except IclSelectError as error:
            failures.append(Failure(name, None, str(error)))
    every_task = [task for tasks in templates.values() for task in tasks.values()]
    loaded = LoadedModel.load(model, scoring, every_task, dry_run)
    entries = []
    for tasks, k in planning_progress(list(product(templates.values(), spec.ks))):
        try:
            k = check_options(next(iter(tasks.values())), options, k)
            spec_at_k = replace(scoring, num_fewshot=k, limit=spec.limit)
            find_selectors = partial(compared_selectors, list(tasks.values()), loaded, spec_at_k)
            selectors = from_main_process(find_selectors)
        except IclSelectError as error:
            failures += [Failure(task.name, k, str(error)) for task in tasks.values()]
            continue
        for compared in selectors:
            task = tasks[compared.selector]
            try:
                entries.append(_entry(task, loaded, spec, options, compared))
            except IclSelectError as error:
                failures.append(Failure(task.name, k, str(error)))
    # Entries with one log share its evaluator, so that the log is indexed only once.
    evaluators = {entry.evaluator.path: entry.evaluator for entry in entries}
    entries = [replace(entry, evaluator=evaluators[entry.evaluator.path]) for entry in entries]
    return ComparisonPlan(_in_separate_tables(entries), list(dict.fromkeys(failures)), loaded)


def _entry(
    task: FewShotTask,
    loaded: LoadedModel,
    spec: CompareSpec,
    options: Options,
    compared: ComparedSelector,
) -> ComparisonEntry:
    """Plan one entry: its scoring jobs, its test rows and the setting of its result."""
    scoring = compared.scoring
    check_options(task, options, scoring.num_fewshot)
    calibration = calibration_method(options, scoring.metric)
    options = options.model_copy(update={"icl_calibrate": calibration})
    score_seeds = {
        seed: seed if spec.vary_score_seed else scoring.seed_of_scoring for seed in spec.seed_values
    }
    jobs = {
        score_seed: plan_job(
            task, loaded, replace(scoring, score_seed=score_seed), compared.keeps_whole_pool
        )
        for score_seed in dict.fromkeys(score_seeds.values())
    }
    job, template = next(iter(jobs.values())), task.template
    test = evaluated_rows(task, spec.limit)
    metric = reported_metric(task, scoring.metric, test, calibration is not None)
    score_seed = DEFAULT_SCORE_SEED if spec.vary_score_seed else scoring.seed_of_scoring
    rows = task.splits.draw(*requested_sizes(task, scoring), score_seed, True)
    # A setting's hash covers the pool's rows. To share a table, all hash the pool of `random`.
    planner, is_stratified = job.planner, not task.splits.allows_unlabelled
    if task.draws_by_label != is_stratified:
        sizes = requested_sizes(task, scoring)
        drawn = draw_rows(planner.builder, *sizes, planner.score_seed, is_stratified)
        planner = replace(planner, rows=drawn)
    setting = Setting(
        model_key=loaded.identity.key,
        template=template.name,
        num_fewshot=job.k,
        variant=variant_name(job, options),
        metric=CALIBRATED_ACCURACY if options.icl_calibrate else metric.name,
        test_rows=len(test),
        varies_score_seed=spec.vary_score_seed,
        details={
            **planner.settings(test),
            "token_limit": job.planner.builder.backend.token_limit,
            "test": _whole_content(test) if task.is_plus else _content(test),
            "pool": _content(rows.pool),
            "dev": _content(rows.dev),
            "score_seed": score_seed,
            **({"metric": metric.identity} if metric.identity else {}),
            **({"samples": True} if samples_answers(task) else {}),
        },
        helpers=metric_code_hash(task),
    )
    by_seed = {seed: jobs[score_seed] for seed, score_seed in score_seeds.items()}
    stored = None if spec.vary_score_seed else compared.stored
    evaluator = CachedEvaluator(template.title, planner, test)
    return ComparisonEntry(task, setting, options, metric, evaluator, by_seed, stored)


def _in_separate_tables(entries: Sequence[ComparisonEntry]) -> list[ComparisonEntry]:
    """Drop duplicate entries, and name the sizes of those that cannot share their table."""
    distinct = {(entry.task.name, entry.setting.hash): entry for entry in entries}.values()
    tables = defaultdict(set)
    for entry in distinct:
        tables[entry.setting.table].add(entry.setting.hash)
    shared = {table for table, settings in tables.items() if len(settings) > 1}
    return [_with_sizes(entry) if entry.setting.table in shared else entry for entry in distinct]


def _with_sizes(entry: ComparisonEntry) -> ComparisonEntry:
    spec = entry.first_job.spec
    pool, dev = requested_sizes(entry.task, spec)
    variant = join_nonempty(entry.setting.variant, f"pool {pool}", f"dev {dev}")
    if spec.seed_of_scoring != DEFAULT_SCORE_SEED:
        variant += f", score seed {spec.seed_of_scoring}"
    return replace(entry, setting=entry.setting.model_copy(update={"variant": variant}))


def _content(rows: Iterable[Row]) -> str:
    """Hash the rows' inputs and labels."""
    return digest([(row.key, row.example.label) for row in rows])


def _whole_content(rows: Iterable[Row]) -> str:
    """Hash every column of the rows, since a task's own metric may read any of them."""
    return digest([{**row, LOCATION_COLUMN: None} for row in rows])

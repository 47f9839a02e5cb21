"""What a comparison is made of: one entry for each task and k, with a job for each seed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import IclSelectError, UsageError
from lm_eval_icl_select.harness.choice import check_add_ons
from lm_eval_icl_select.harness.loading import TaskLoader
from lm_eval_icl_select.harness.options import Options
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.selecting import CALIBRATED, SelectingTask
from lm_eval_icl_select.jobs.plan import Job, asked_sizes, plan_job
from lm_eval_icl_select.jobs.setting import metric_on_test, rows_on_test, variant_of
from lm_eval_icl_select.jobs.subject import Subject
from lm_eval_icl_select.metrics import Metric
from lm_eval_icl_select.pool import DEFAULT_SCORE_SEED, PLACE_COLUMN
from lm_eval_icl_select.results import Evaluation, Setting, read_result
from lm_eval_icl_select.scores import ScoreFile
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.specs import CompareSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


class Failure(NamedTuple):
    task: str
    num_fewshot: int | None
    message: str

    @property
    def where(self) -> str:
        return self.task if self.num_fewshot is None else f"{self.task} at k={self.num_fewshot}"


@dataclass(frozen=True)
class Entry:
    task: SelectingTask
    setting: Setting
    options: Options
    metric: Metric
    jobs: dict[int, Job]
    """By evaluation seed. One job serves them all, unless the score seed varies."""

    @property
    def first_job(self) -> Job:
        return next(iter(self.jobs.values()))

    def path(self, store: Store) -> Path:
        return store.result_path(self.first_job.subject.identity, self.task.task_name, self.setting)

    def stored(self, store: Store) -> dict[int, Evaluation]:
        return read_result(path).evaluations if (path := self.path(store)).exists() else {}

    def reusable(
        self, stored: Mapping[int, Evaluation], scores: Mapping[Job, ScoreFile]
    ) -> dict[int, Evaluation]:
        """The stored evaluations that were made with today's scores."""
        current = {job: one.picks_hash for job, one in scores.items()}
        return {
            seed: evaluation
            for seed, evaluation in stored.items()
            if seed in self.jobs and evaluation.scores == current.get(self.jobs[seed])
        }

    def distinct_seeds(self, seeds: Iterable[int]) -> list[list[int]]:
        """`seeds`, grouped where they give the same prompt."""
        selector = SELECTORS[self.task.template.selector]
        is_fixed = (
            (self.setting.num_fewshot == 1 or not self.options.shuffles(selector))
            and selector.score is not None
            and self.options.icl_labels != "random"
            and not self.setting.varies_score_seed
        )
        seeds = list(seeds)
        return [seeds] if is_fixed and seeds else [[seed] for seed in seeds]


class Contest(NamedTuple):
    entries: list[Entry]
    failures: list[Failure]
    subject: Subject

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for entry in self.entries for job in entry.jobs.values()))


def plan_contest(model: LM | ModelSpec, spec: CompareSpec) -> Contest:
    scoring, options = spec.scoring, Options.from_metadata(spec.metadata)
    if options.icl_dir or options.icl_scores:
        raise UsageError("compare makes its own scores. Use --dir, not icl_dir or icl_scores.")
    if options.icl_set_aside:
        scoring = replace(scoring, set_aside=options.icl_set_aside)
        spec = replace(spec, scoring=scoring)
    metadata = {
        **scoring.task_metadata,
        **options.model_dump(include={"icl_unlabelled"}, exclude_defaults=True),
    }
    loader = TaskLoader(
        scoring.task_names,
        scoring.selector_names,
        scoring.include_path,
        metadata,
        scoring.gen_kwargs,
    )
    subject = Subject.load(model, scoring)
    plan = Contest([], [], subject)
    for name in loader.names_with("random"):
        try:
            tasks = loader.load(name).tasks
        except IclSelectError as error:
            plan.failures.append(Failure(name, None, str(error)))
            continue
        for task, k in product(tasks, spec.ks):
            try:
                plan.entries.append(_entry(task, subject, spec, options, k))
            except IclSelectError as error:
                plan.failures.append(Failure(task.task_name, k, str(error)))
    return plan


def _entry(
    task: SelectingTask, subject: Subject, spec: CompareSpec, options: Options, k: int | None
) -> Entry:
    scoring = replace(spec.scoring, num_fewshot=check_add_ons(task, options, k))
    score_seeds = {
        seed: seed if spec.vary_score_seed else scoring.seed_of_scoring for seed in spec.seed_values
    }
    jobs = {
        score_seed: plan_job(task, subject, replace(scoring, score_seed=score_seed))
        for score_seed in dict.fromkeys(score_seeds.values())
    }
    job, template = next(iter(jobs.values())), task.template
    test = rows_on_test(task, spec.limit)
    metric = Metric([]) if options.icl_calibrate else metric_on_test(task, scoring.metric, [])
    score_seed = DEFAULT_SCORE_SEED if spec.vary_score_seed else scoring.seed_of_scoring
    rows = task.splits.draw(*asked_sizes(task, scoring), score_seed, True)
    setting = Setting(
        model_key=subject.identity.key,
        template=template.name,
        num_fewshot=job.k,
        variant=variant_of(job, options),
        metric=CALIBRATED if options.icl_calibrate else metric.name,
        test_rows=len(test),
        varies_score_seed=spec.vary_score_seed,
        details={
            **job.planner.settings(test),
            "token_limit": job.planner.prompter.limit,
            "test": _whole_content(test) if task.is_plus else _content(test),
            "pool": _content(rows.pool),
            "dev": _content(rows.dev),
            "score_seed": score_seed,
            **({"metric": metric.identity} if metric.identity else {}),
        },
    )
    return Entry(
        task, setting, options, metric, {seed: jobs[one] for seed, one in score_seeds.items()}
    )


def _content(rows: Iterable[Row]) -> str:
    return digest([(row.key, row.example.label) for row in rows])


def _whole_content(rows: Iterable[Row]) -> str:
    """A task's own metrics may read any column."""
    return digest([{**row, PLACE_COLUMN: None} for row in rows])

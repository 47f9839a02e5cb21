"""Run the evaluations that a comparison lacks, and save each as it ends."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool, WorkItem, is_main_process
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.errors import IclSelectError, WorkerError
from lm_eval_icl_select.evaluation.comparison import ComparisonEntry
from lm_eval_icl_select.evaluation.harness_run import evaluate
from lm_eval_icl_select.evaluation.setting import metric_on_test
from lm_eval_icl_select.prompting.objective import has_judging_code
from lm_eval_icl_select.prompting.task_metric import TaskMetric
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.selection.policy import with_random_labels
from lm_eval_icl_select.storage.result_file import FORMAT, Evaluation, Result, write_result
from lm_eval_icl_select.storage.run_log import Measurement
from lm_eval_icl_select.storage.score_file import StoredScores, write_scores
from lm_eval_icl_select.storage.store import Store


class _Sheet:
    """One entry's result file."""

    def __init__(
        self, entry: ComparisonEntry, scored: Mapping[ScoringJob, StoredScores], store: Store
    ) -> None:
        self.entry, self._scored, self._store = entry, scored, store
        current = {job: scored[job].scores for job in entry.jobs.values()}
        reusable = entry.reusable(entry.result(store), current)
        self._evaluations = {seed: self._judged(found) for seed, found in reusable.items()}
        self.missing = [seed for seed in entry.jobs if seed not in self._evaluations]

    def work_item(self, seed: int) -> WorkItem:
        return _key(self.entry), (seed, self._scored[self.entry.jobs[seed]])

    def save(self, evaluations: Mapping[int, Evaluation]) -> Result:
        """Merged with what the file holds now, since another command may be adding seeds."""
        entry, path = self.entry, self.entry.path(self._store)
        self._evaluations = {
            seed: self._with_prompt(seed, found)
            for seed, found in {**self._evaluations, **evaluations}.items()
        }
        with locked(path, wait=True):
            stored = entry.result(self._store)
            kept = stored.with_helpers(entry.setting.helpers) if stored else []
            if stored and stored.setting.helpers != entry.setting.helpers:
                kept = [(seed, self._judged(found)) for seed, found in kept]
            latest = {seed: found for seed, found in kept if seed not in entry.jobs}
            latest |= self._evaluations
            earlier = [
                (seed, found)
                for seed, found in kept
                if seed not in latest or latest[seed].scores != found.scores
            ]
            result = Result(
                format=FORMAT,
                task=entry.task.task_name,
                selector=entry.task.template.selector,
                model=str(entry.first_job.loaded.identity),
                setting=entry.setting,
                updated=datetime.now(timezone.utc),
                higher_is_better=entry.metric.higher_is_better,
                seeds=list(entry.jobs),
                evaluations=latest,
                earlier=earlier,
            )
            write_result(path, result)
        return result

    def _judged(self, evaluation: Evaluation) -> Evaluation:
        """By the task's code as it is today, which may read files that no hash covers."""
        if evaluation.responses is None:
            return evaluation
        rows = range(self.entry.setting.test_rows)
        answers = Measurement(
            shots=[],
            queries=list(rows),
            shown=[],
            values=[],
            tokens=0,
            seconds=0,
            responses=evaluation.responses,
        )
        with self.entry.first_job.loaded.errors("Cannot judge the stored answers"):
            shares = self._metric.row_values(self._metric.items(answers))
        return evaluation.model_copy(update=_outcome_fields(self._metric, shares))

    @cached_property
    def _metric(self) -> Metric:
        task = self.entry.task
        rows = task.splits.test[: self.entry.setting.test_rows]
        return metric_on_test(task, self.entry.first_job.spec.metric, rows)

    def _with_prompt(self, seed: int, evaluation: Evaluation) -> Evaluation:
        """With its prompt and the count of shortened ones, which the model is not asked for."""
        if evaluation.prompt is not None and evaluation.shortened_prompts is not None:
            return evaluation
        entry, job = self.entry, self.entry.jobs[seed]
        pool = job.lookup.rows(entry.stored) if entry.stored else job.pool
        shots = [pool[id] for id in evaluation.example_ids]
        if entry.options.icl_labels == "random":
            shots = with_random_labels(shots, seed)
        if (shortened := evaluation.shortened_prompts) is None:
            rows = entry.task.splits.test[: entry.setting.test_rows]
            shortened = sum(job.planner.builder.build(shots, row).shots < job.k for row in rows)
        changes = {"prompt": job.opening(shots), "shortened_prompts": shortened}
        return evaluation.model_copy(update=changes)


def evaluating_functions(entries: Sequence[ComparisonEntry]) -> dict[Hashable, Callable[..., Any]]:
    return {_key(entry): partial(_evaluate_seed, entry) for entry in entries}


def evaluate_entries(
    entries: Sequence[ComparisonEntry],
    scored: Mapping[ScoringJob, StoredScores],
    store: Store,
    workers: WorkerPool,
) -> Iterator[tuple[ComparisonEntry, Result | IclSelectError]]:
    """Each entry as soon as all its seeds are evaluated, or one has failed."""
    sheets, failed = [], set[_Sheet]()
    for entry in entries:
        try:
            sheet = _Sheet(entry, scored, store)
            if not sheet.missing:
                # Saved so that the leaderboard shows this command's setting and seeds.
                yield entry, _finished(sheet.save({}))
            sheets.append(sheet)
        except IclSelectError as error:
            yield entry, error
    work = (
        (sheet, seeds)
        for sheet in sheets
        for seeds in sheet.entry.distinct_seeds(sheet.missing)
        if sheet not in failed
    )
    total = sum(len(sheet.entry.jobs) for sheet in sheets)
    done = total - sum(len(sheet.missing) for sheet in sheets)
    with tqdm(desc="Evaluating", total=total, initial=done, unit="seed") as bar:
        while wave := list(islice(work, workers.size)):
            outcomes = workers.map([sheet.work_item(seeds[0]) for sheet, seeds in wave])
            for (sheet, seeds), outcome in zip(wave, outcomes, strict=True):
                try:
                    if isinstance(outcome, IclSelectError):
                        raise outcome
                    if (result := sheet.save(dict.fromkeys(seeds, outcome))).is_finished:
                        yield sheet.entry, _finished(result)
                    bar.update(len(seeds))
                except WorkerError:
                    raise
                except IclSelectError as error:
                    failed.add(sheet)
                    yield sheet.entry, error


def _finished(result: Result) -> Result:
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    if shortened := sum(evaluation.shortened_prompts or 0 for evaluation in evaluations):
        logger.warning(
            "%s: %d of %d test prompts lost whole examples to fit the model's window.",
            result.task,
            shortened,
            len(evaluations) * result.setting.test_rows,
        )
    return result


def _outcome_fields(metric: Metric, shares: list[float]) -> dict[str, Any]:
    if metric.is_binary(shares):
        return {"right": "".join(str(int(share)) for share in shares), "shares": None}
    return {"right": None, "shares": shares}


def _key(entry: ComparisonEntry) -> Hashable:
    return entry.task.task_name, entry.setting.model_dump_json()


def _evaluate_seed(entry: ComparisonEntry, seed: int, stored: StoredScores) -> Evaluation:
    job, rows = entry.jobs[seed], entry.setting.test_rows
    own = entry.task.options.model_dump(include={"icl_set_aside", "icl_unlabelled"})
    with tempfile.TemporaryDirectory() as folder:
        # Another machine may not see the first one's folder, or not yet.
        file = (
            stored
            if is_main_process()
            else write_scores(Path(folder, stored.path.name), stored.scores)
        )
        options = entry.options.model_copy(update={**own, "icl_scores": str(file.path)})
        outcome = evaluate(job.planner.builder, job.k, seed, options, rows, entry.metric)
    is_judged_by_own_code = isinstance(entry.metric, TaskMetric) and has_judging_code(entry.task)
    return Evaluation(
        scores=stored.scores.picks_hash,
        scoring_tokens=stored.scores.made.tokens,
        scoring_complete=stored.scores.made.complete,
        example_ids=outcome.example_ids,
        predictions=outcome.predictions,
        shortened_prompts=outcome.shortened_prompts,
        responses=outcome.responses if is_judged_by_own_code else None,
        **_outcome_fields(entry.metric, outcome.shares),
    )

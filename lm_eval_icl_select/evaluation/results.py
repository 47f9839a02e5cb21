"""Running the evaluations that a comparison lacks, and saving each as it ends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool, WorkItem
from lm_eval_icl_select.errors import IclSelectError, WorkerError
from lm_eval_icl_select.evaluation.comparison import ComparisonEntry
from lm_eval_icl_select.evaluation.evaluator import Answers, PromptSpec
from lm_eval_icl_select.prompting.objective import has_metric_code
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.selection.calibration import calibration_set
from lm_eval_icl_select.selection.policy import select_from
from lm_eval_icl_select.storage.result_file import FORMAT, Evaluation, Result, write_result
from lm_eval_icl_select.storage.score_file import StoredScores


class _Outcome(NamedTuple):
    """What a worker sends back for one seed."""

    example_ids: list[str]
    answers: Answers
    shortened_prompts: int
    retrieval_pool: int | None = None
    neighbour_vote: float | None = None
    encoder: str | None = None


class _ResultWriter:
    """The writer of one comparison entry's result file. `missing` lists the seeds to evaluate."""

    def __init__(self, entry: ComparisonEntry, scored: Mapping[ScoringJob, StoredScores]) -> None:
        self.entry = entry
        self._scores = {seed: scored[job] for seed, job in entry.jobs.items()}
        reusable = entry.reusable({job: scored[job].scores for job in entry.jobs.values()})
        self._evaluations = {seed: self._refreshed(seed, old) for seed, old in reusable.items()}
        self.missing = [seed for seed in entry.jobs if seed not in self._evaluations]

    def work_item(self, seed: int) -> WorkItem:
        return _key(self.entry), (seed, self._scores[seed])

    def add(self, seeds: Sequence[int], outcome: _Outcome) -> None:
        """Record the outcome of `seeds`, which all give the same prompt."""
        self.entry.evaluator.store(outcome.answers)
        self._evaluations |= dict.fromkeys(seeds, self._evaluation(seeds[0], outcome))

    def save(self) -> Result:
        """Write the result, merged with the file's content, since another command may add seeds."""
        entry, path = self.entry, self.entry.path
        with locked(path, wait=True):
            stored, kept = entry.result(), []
            # Figures from other metric code are dropped. Their answers stay in the run log.
            if stored and stored.setting.helpers == entry.setting.helpers:
                kept = stored.all_evaluations
            others = {seed: evaluation for seed, evaluation in kept if seed not in entry.jobs}
            latest = others | self._evaluations
            current = {(seed, evaluation.scores) for seed, evaluation in latest.items()}
            result = Result(
                format=FORMAT,
                task=entry.task.name,
                selector=entry.task.template.selector,
                model=str(entry.first_job.loaded.identity),
                setting=entry.setting,
                updated=datetime.now(timezone.utc),
                higher_is_better=entry.metric.higher_is_better,
                seeds=list(entry.jobs),
                evaluations=latest,
                earlier=[(seed, run) for seed, run in kept if (seed, run.scores) not in current],
            )
            write_result(path, result)
        return result

    def _refreshed(self, seed: int, stored: Evaluation) -> Evaluation:
        """Bring a stored evaluation up to date, without calling the model."""
        entry, job = self.entry, self.entry.jobs[seed]
        prompt, shortened = entry.prompt(seed, stored.example_ids), stored.shortened_prompts
        if shortened is None:
            prompts = (job.planner.builder.build(prompt.shots, row) for row in entry.evaluator.rows)
            shortened = sum(bool(test_prompt.dropped) for test_prompt in prompts)
        # A task's own metric code may read files that no hash covers, so it is run again.
        uses_task_code = has_metric_code(entry.task) and not entry.options.icl_calibrate
        if uses_task_code and (answers := entry.evaluator.logged(prompt)):
            return self._evaluation(seed, _Outcome(stored.example_ids, answers, shortened))
        prefix = stored.prompt or job.prompt_prefix(prompt.shots)
        return stored.model_copy(update={"prompt": prefix, "shortened_prompts": shortened})

    def _evaluation(self, seed: int, outcome: _Outcome) -> Evaluation:
        """Compute the metric of an outcome, and return it in its stored form."""
        entry, job, scores = self.entry, self.entry.jobs[seed], self._scores[seed].scores
        answers, bias, prefix = outcome.answers.final, outcome.answers.bias, None
        if outcome.example_ids:
            prefix = job.prompt_prefix(entry.prompt(seed, outcome.example_ids).shots)
        with job.loaded.errors("Cannot compute the metric"):
            values = entry.metric.row_values(entry.metric.items(answers))
        is_binary = entry.metric.is_binary(values)
        return Evaluation(
            scores=scores.selection_hash,
            scoring_tokens=scores.made.tokens,
            scoring_complete=scores.made.complete,
            example_ids=outcome.example_ids,
            predictions=[int(np.argmax(row)) for row in answers.values if entry.task.has_choices],
            correct="".join(str(int(value)) for value in values) if is_binary else None,
            row_values=None if is_binary else values,
            prompt=prefix,
            shortened_prompts=outcome.shortened_prompts,
            query_tokens=answers.tokens / len(answers.queries) or None,
            retrieval_pool=outcome.retrieval_pool,
            encoder=outcome.encoder,
            neighbour_vote=outcome.neighbour_vote,
            calibrator=bias.calibrator if bias else None,
        )


def evaluating_functions(entries: Sequence[ComparisonEntry]) -> dict[Hashable, Callable[..., Any]]:
    """Return the function that evaluates a seed of each entry, for `WorkerPool`."""
    return {_key(entry): partial(_evaluate_seed, entry) for entry in entries}


def evaluate_entries(
    entries: Sequence[ComparisonEntry],
    scored: Mapping[ScoringJob, StoredScores],
    workers: WorkerPool,
) -> Iterator[tuple[ComparisonEntry, Result | IclSelectError]]:
    """Yield each entry with its result or error, once all its seeds are evaluated or one fails."""
    writers, failed = [], set[_ResultWriter]()
    for entry in entries:
        try:
            writer = _ResultWriter(entry, scored)
            if not writer.missing:
                # Saved so that the leaderboard shows this command's setting and seeds.
                yield entry, _finished(writer.save())
            writers.append(writer)
        except IclSelectError as error:
            yield entry, error
    work = (
        (writer, seeds)
        for writer in writers
        for seeds in writer.entry.distinct_seeds(writer.missing)
        if writer not in failed
    )
    total = sum(len(writer.entry.jobs) for writer in writers)
    done = total - sum(len(writer.missing) for writer in writers)
    with tqdm(desc="Evaluating", total=total, initial=done, unit="seed") as bar:
        while batch := list(islice(work, workers.size)):
            outcomes = workers.map([writer.work_item(seeds[0]) for writer, seeds in batch])
            for (writer, seeds), outcome in zip(batch, outcomes, strict=True):
                try:
                    if isinstance(outcome, IclSelectError):
                        raise outcome
                    writer.add(seeds, outcome)
                    if (result := writer.save()).is_finished:
                        yield writer.entry, _finished(result)
                    bar.update(len(seeds))
                except WorkerError:
                    raise
                except IclSelectError as error:
                    failed.add(writer)
                    yield writer.entry, error


def _finished(result: Result) -> Result:
    """Return `result`, after warning of any prompts that lost examples."""
    evaluations = [result.evaluations[seed] for seed in result.seeds]
    if shortened := sum(evaluation.shortened_prompts or 0 for evaluation in evaluations):
        total = len(evaluations) * result.setting.test_rows
        message = "%s: %d of %d test prompts lost whole examples to fit the context window."
        logger.warning(message, result.task, shortened, total)
    return result


def _key(entry: ComparisonEntry) -> Hashable:
    return entry.task.name, entry.setting.model_dump_json()


def _evaluate_seed(entry: ComparisonEntry, seed: int, stored: StoredScores) -> _Outcome:
    """Select the examples as `lm_eval` would, and get the model's answers on the test rows."""
    job, rows = entry.jobs[seed], entry.evaluator.rows
    # The score file names a local encoder only by its folder's name.
    options = entry.options.model_copy(
        update={"icl_encoder": job.spec.encoder, "icl_dir": job.lookup.options.icl_dir}
    )
    lookup = replace(job.lookup, options=options, explicit_k=job.k)
    selection, builder = select_from(lookup, stored, seed), lookup.builder
    fit_set = calibration_set(builder, selection)
    prompt = PromptSpec(selection.shots, bool(selection.calibration), seed, (), fit_set)
    if entry.task.selector.is_per_query:
        by_query, shortened = [], 0
        for built in selection.prompts(builder, rows):
            by_query.append(built.shots)
            shortened += bool(built.dropped)
        answers = entry.evaluator.measure(prompt._replace(shots=(), shots_by_query=by_query))
    else:
        answers = entry.evaluator.measure(prompt)
        shortened = sum(shown < job.k for shown in answers.raw.shown)
    example_ids = [row.example.id for row in selection.shots]
    vote = selection.neighbour_vote(rows)
    return _Outcome(
        example_ids, answers, shortened, selection.retrieval_pool, vote, selection.encoder
    )

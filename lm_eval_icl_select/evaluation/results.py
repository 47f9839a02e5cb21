"""Running the evaluations that a comparison lacks, and saving each as it ends."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from tqdm import tqdm

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool, WorkItem
from lm_eval_icl_select.errors import IclSelectError, WorkerError
from lm_eval_icl_select.evaluation.entry import ComparisonEntry, Outcome
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.storage.result_file import FORMAT, PLAIN, Result, write_result
from lm_eval_icl_select.storage.score_file import StoredScores


class _ResultWriter:
    """The writer of one comparison entry's result file. `missing` lists the seeds to evaluate."""

    def __init__(self, entry: ComparisonEntry, scored: Mapping[ScoringJob, StoredScores]) -> None:
        self.entry = entry
        self._scores = {seed: scored[job] for seed, job in entry.jobs.items()}
        self._evaluations = entry.reusable({job: scored[job].scores for job in entry.jobs.values()})
        self.missing = [seed for seed in entry.seeds if seed not in self._evaluations]

    def work_item(self, seed: int) -> WorkItem:
        return _key(self.entry), (seed, self._scores.get(seed))

    def add(self, seeds: Sequence[int], outcome: Outcome) -> None:
        """Record the outcome of `seeds`, which all give the same prompt."""
        self.entry.evaluator.store(outcome.answers)
        stored = self._scores.get(seeds[0])
        evaluation = self.entry.evaluation(outcome, stored.scores if stored else None)
        self._evaluations |= dict.fromkeys(seeds, evaluation)

    def save(self) -> Result:
        """Write the result, merged with the file's content, since another command may add seeds."""
        entry, path = self.entry, self.entry.path
        with locked(path, wait=True):
            stored, kept = entry.result(), []
            # Figures from other metric code are dropped. Their answers stay in the run log.
            if stored and stored.setting.helpers == entry.setting.helpers:
                kept = stored.all_evaluations
            others = {seed: evaluation for seed, evaluation in kept if seed not in entry.seeds}
            latest = others | self._evaluations
            current = {(seed, evaluation.scores) for seed, evaluation in latest.items()}
            result = Result(
                format=FORMAT,
                task=entry.name,
                selector=entry.task.template.selector,
                model=str(entry.loaded.identity),
                setting=entry.setting,
                updated=datetime.now(timezone.utc),
                higher_is_better=entry.metric.higher_is_better,
                seeds=list(entry.seeds),
                evaluations=latest,
                earlier=[(seed, run) for seed, run in kept if (seed, run.scores) not in current],
                # Comparing one member alone does not take it out of its group's aggregate.
                group=entry.group or (stored.group if stored else None),
                own_num_fewshot=entry.own_num_fewshot,
            )
            write_result(path, result)
        return result


def evaluating_functions(entries: Sequence[ComparisonEntry]) -> dict[Hashable, Callable[..., Any]]:
    """Return the function that evaluates a seed of each entry, for `WorkerPool`."""
    return {_key(entry): entry.evaluate for entry in entries}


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
    total = sum(len(writer.entry.seeds) for writer in writers)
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
        if result.selector == PLAIN:
            message = "%s: %d of %d test prompts exceed the context window, and lm-eval cuts them."
        logger.warning(message, result.task, shortened, total)
    return result


def _key(entry: ComparisonEntry) -> Hashable:
    return entry.name, entry.setting.model_dump_json()

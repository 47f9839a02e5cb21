"""Run the evaluations that a comparison lacks, and save each as it ends."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lm_eval_icl_select.collect.crew import Crew, Piece, is_leader
from lm_eval_icl_select.errors import CrewError, IclSelectError
from lm_eval_icl_select.harness.choice import with_random_labels
from lm_eval_icl_select.harness.evaluation import evaluate
from lm_eval_icl_select.jobs.contest import Entry
from lm_eval_icl_select.jobs.plan import Job
from lm_eval_icl_select.results import FORMAT, Evaluation, Result, write_result
from lm_eval_icl_select.scores import StoredScores, write_scores
from lm_eval_icl_select.store import Store


class _Sheet:
    """One entry's result file."""

    def __init__(self, entry: Entry, scored: Mapping[Job, StoredScores], store: Store) -> None:
        self.entry, self._scored, self._path = entry, scored, entry.path(store)
        stored = entry.stored(store)
        other_seeds = {seed: one for seed, one in stored.items() if seed not in entry.jobs}
        current = {job: scored[job].scores for job in entry.jobs.values()}
        self._evaluations = other_seeds | entry.reusable(stored, current)
        self.missing = [seed for seed in entry.jobs if seed not in self._evaluations]

    def piece(self, seed: int) -> Piece:
        return _key(self.entry), (seed, self._scored[self.entry.jobs[seed]])

    def save(self, evaluations: Mapping[int, Evaluation]) -> None:
        entry = self.entry
        self._evaluations |= evaluations
        for seed in entry.jobs.keys() & self._evaluations.keys():
            if (one := self._evaluations[seed]).prompt is None:
                prompt = _prompt(entry, seed, one.example_ids)
                self._evaluations[seed] = one.model_copy(update={"prompt": prompt})
        result = Result(
            format=FORMAT,
            task=entry.task.task_name,
            selector=entry.task.template.selector,
            model=str(entry.first_job.subject.identity),
            setting=entry.setting,
            updated=datetime.now(timezone.utc),
            higher_is_better=entry.metric.higher_is_better,
            seeds=list(entry.jobs),
            evaluations=self._evaluations,
        )
        write_result(self._path, result)


def evaluating_functions(entries: Sequence[Entry]) -> dict[Hashable, Callable[..., Any]]:
    return {_key(entry): partial(_evaluate_seed, entry) for entry in entries}


def evaluate_entries(
    entries: Sequence[Entry], scored: Mapping[Job, StoredScores], store: Store, crew: Crew
) -> Iterator[tuple[Entry, IclSelectError]]:
    """Yields those that fail."""
    sheets, failed = [], set[_Sheet]()
    for entry in entries:
        try:
            sheet = _Sheet(entry, scored, store)
            if not sheet.missing:
                sheet.save({})  # So that the leaderboard shows this command's setting and seeds.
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
        while wave := list(islice(work, crew.size)):
            outcomes = crew.map([sheet.piece(seeds[0]) for sheet, seeds in wave])
            for (sheet, seeds), outcome in zip(wave, outcomes, strict=True):
                try:
                    if isinstance(outcome, IclSelectError):
                        raise outcome
                    sheet.save(dict.fromkeys(seeds, outcome))
                    bar.update(len(seeds))
                except CrewError:
                    raise
                except IclSelectError as error:
                    failed.add(sheet)
                    yield sheet.entry, error


def _prompt(entry: Entry, seed: int, example_ids: Sequence[str]) -> str | None:
    job = entry.jobs[seed]
    shots = list(map(job.pool.__getitem__, example_ids))
    if entry.options.icl_labels == "random":
        shots = with_random_labels(shots, seed)
    return job.opening(shots)


def _key(entry: Entry) -> Hashable:
    return entry.task.task_name, entry.setting.model_dump_json()


def _evaluate_seed(entry: Entry, seed: int, stored: StoredScores) -> Evaluation:
    job, rows = entry.jobs[seed], entry.setting.test_rows
    own = entry.task.options.model_dump(include={"icl_set_aside", "icl_unlabelled"})
    with tempfile.TemporaryDirectory() as folder:
        # Another machine may not see the first one's folder, or not yet.
        file = (
            stored if is_leader() else write_scores(Path(folder, stored.path.name), stored.scores)
        )
        options = entry.options.model_copy(update={**own, "icl_scores": str(file.path)})
        outcome = evaluate(job.planner.prompter, job.k, seed, options, rows, entry.metric)
    is_binary = entry.metric.is_share_right(outcome.shares)
    return Evaluation(
        scores=stored.scores.picks_hash,
        scoring_tokens=stored.scores.made.tokens,
        scoring_complete=stored.scores.made.complete,
        example_ids=outcome.example_ids,
        predictions=outcome.predictions,
        right="".join(str(int(one)) for one in outcome.shares) if is_binary else None,
        shares=None if is_binary else outcome.shares,
    )

"""`icl-select compare`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from lm_eval_icl_select.analysis.leaderboard import Leaderboard, build_leaderboard
from lm_eval_icl_select.analysis.tables import as_csv, as_markdown
from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.commands.contest import Entry, Failure, plan_contest
from lm_eval_icl_select.commands.jobs import Job
from lm_eval_icl_select.commands.score import score_jobs
from lm_eval_icl_select.commands.spec import CompareSpec
from lm_eval_icl_select.errors import IclSelectError, writing
from lm_eval_icl_select.files import replace_file
from lm_eval_icl_select.harness.evaluation import evaluate
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.results import FORMAT, Evaluation, Result, read_result, write_result
from lm_eval_icl_select.scores import StoredScores
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


@dataclass(frozen=True)
class Comparison:
    leaderboard: Leaderboard
    """Of all that the folder holds, not of this call alone."""
    files: list[Path]
    scores: list[StoredScores]
    failures: list[Failure]


def compare(model: LM | ModelSpec, spec: CompareSpec) -> Comparison:
    """Score and evaluate what is missing. A task that fails is listed, and the others go on."""
    budget, store = Budget.starting_now(spec.scoring.budget), Store(spec.scoring.dir)
    store.check_writable()
    stem = _output_stem(spec, store)
    plan = plan_contest(model, spec)
    failures: list[Failure] = []

    def fail(failure: Failure) -> None:
        failures.append(failure)
        logger.warning("%s failed. The rest go on, and the cause is given last.", failure.where)

    for failure in plan.failures:
        fail(failure)
    scored: dict[Job, StoredScores] = {}
    for job, outcome in score_jobs(plan.jobs, store, budget):
        if isinstance(outcome, IclSelectError):
            fail(Failure(job.task.task_name, job.k, str(outcome)))
        else:
            scored[job] = outcome

    ready = [entry for entry in plan.entries if scored.keys() >= set(entry.jobs.values())]
    with tqdm(desc="Evaluating", total=sum(len(one.jobs) for one in ready), unit="seed") as bar:
        for entry in ready:
            try:
                for seeds_done in _evaluate(entry, scored, store):
                    bar.update(seeds_done)
            except IclSelectError as error:
                fail(Failure(entry.task.task_name, entry.setting.num_fewshot, str(error)))

    results = []
    for path in store.result_paths():
        try:
            results.append(read_result(path))
        except IclSelectError as error:
            if all(failure.message != str(error) for failure in failures):
                fail(Failure(path.parent.name, None, str(error)))
    board = build_leaderboard(results)
    return Comparison(board, _save(board, stem), [*scored.values()], [*dict.fromkeys(failures)])


def _evaluate(entry: Entry, scored: Mapping[Job, StoredScores], store: Store) -> Iterator[int]:
    """Saves after each evaluation, and yields how many seeds that finished."""
    stored = entry.stored(store)
    evaluations = entry.reusable(stored, {job: scored[job].scores for job in entry.jobs.values()})

    other_seeds = {seed: one for seed, one in stored.items() if seed not in entry.jobs}

    def save() -> None:
        result = Result(
            format=FORMAT,
            task=entry.task.task_name,
            selector=entry.task.template.selector,
            model=str(entry.first_job.subject.identity),
            setting=entry.setting,
            updated=datetime.now(timezone.utc),
            higher_is_better=entry.metric.higher_is_better,
            seeds=list(entry.jobs),
            evaluations=other_seeds | evaluations,
        )
        write_result(entry.path(store), result)

    missing = [seed for seed in entry.jobs if seed not in evaluations]
    if not missing:
        save()  # So that the leaderboard shows this command's setting and seeds.
    yield len(entry.jobs) - len(missing)
    for seeds in entry.distinct_seeds(missing):
        evaluation = _evaluate_seed(entry, seeds[0], scored[entry.jobs[seeds[0]]])
        evaluations.update(dict.fromkeys(seeds, evaluation))
        save()
        yield len(seeds)


def _evaluate_seed(entry: Entry, seed: int, stored: StoredScores) -> Evaluation:
    job = entry.jobs[seed]
    own = entry.task.options.model_dump(include={"icl_set_aside", "icl_unlabelled"})
    options = entry.options.model_copy(update={**own, "icl_scores": str(stored.path)})
    with job.subject.errors():
        outcome = evaluate(
            job.planner.prompter, job.k, seed, options, entry.setting.test_rows, entry.metric
        )
    is_binary = entry.metric.is_mean and set(outcome.shares) <= {0, 1}
    return Evaluation(
        scores=stored.scores.picks_hash,
        scoring_tokens=stored.scores.made.tokens,
        scoring_complete=stored.scores.made.complete,
        example_ids=outcome.example_ids,
        predictions=outcome.predictions,
        right="".join(str(int(one)) for one in outcome.shares) if is_binary else None,
        shares=None if is_binary else outcome.shares,
    )


def _output_stem(spec: CompareSpec, store: Store) -> Path:
    """As in lm-eval, `--output_path` is a folder, or else a file if it ends like one."""
    path = Path(spec.output_path).expanduser() if spec.output_path else store.root
    is_file = spec.output_path and path.suffix in (".json", ".md", ".csv")
    stem = path.with_suffix("") if is_file else path / "leaderboard"
    with writing(stem.parent):
        stem.parent.mkdir(parents=True, exist_ok=True)
    return stem


def _save(board: Leaderboard, stem: Path) -> list[Path]:
    texts = {
        stem.with_name(f"{stem.name}.json"): board.model_dump_json(indent=1) + "\n",
        stem.with_name(f"{stem.name}.md"): as_markdown(board),
        stem.with_name(f"{stem.name}.csv"): as_csv(board),
    }
    for path, text in texts.items():
        replace_file(path, text.encode())
    return list(texts)

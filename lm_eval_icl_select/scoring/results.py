"""Computing a job's score file from its run logs."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from random import Random

from lm_eval_icl_select.backends.fingerprint import public_name
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.core.specs import DEFAULT_FEWSHOT_SEED
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import IclSelectError, StorageError, UsageError
from lm_eval_icl_select.prompting.builder import template_hash
from lm_eval_icl_select.prompting.objective import config_hash, metric_code_hash, objective_hash
from lm_eval_icl_select.retrieval.encoder import local_encoder_hash
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.plan import ScoringJob, encoder_name, requested_sizes
from lm_eval_icl_select.scoring.runs import RunSnapshot
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selection.policy import pick_shots
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import Estimate, Evidence, Need, Recorded, Scoring
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.score_file import FORMAT, Provenance, ScoredExample, ScoreFile

_LONGEST_ROWS_CHECKED = 100


def scores_from_logs(job: ScoringJob, budgets: Mapping[Path, Budget] | None = None) -> ScoreFile:
    """Pass the logged measurements to the job's selector, and return the score file, unsaved.

    `budgets` limits how much of each log are read, by the log's path.
    """
    name, pool = job.task.template.selector, [row.example for row in job.planner.rows.pool]
    score = SELECTORS[name].score
    snapshots, recorded = {}, {}
    with ExitStack() as stack:
        for need, run in job.runs.items():
            path = job.planner.log_path(run.header)
            if (log := stack.enter_context(read_log(path))) is None:
                raise StorageError(f"The run log {path} is gone. Run the same command again.")
            with job.loaded.errors():
                snapshot = snapshots[need] = run.limited(path, budgets or {}).read(log)
            recorded[need] = Recorded(
                run.header.queries,
                snapshot.measurements,
                run.metric,
                snapshot.history,
                snapshot.race,
            )
        try:
            evidence = Evidence(pool, recorded)
            scoring = score(evidence) if score else Scoring([Estimate()] * len(pool))
            if len(scoring.estimates) != len(pool):
                raise ValueError(
                    f"it must return one Estimate for each of the {len(pool)} examples"
                )
            scores = _score_file(job, scoring, snapshots)
        except IclSelectError:
            raise
        except Exception as error:  # The selector may come from another package.
            raise UsageError(
                f"The selector {name} failed: {type(error).__name__}: {error}\nIts runs are kept. "
                "Report this to its authors, or choose another selector."
            ) from error
        shots = _default_shots(job, scores)
        extras = {
            "made": scores.made.model_copy(update={"fits_test": _fits_test(job, shots)}),
            "prompt": job.prompt_prefix(shots) if shots else None,
            "subset_metrics": _subset_metrics(job, recorded),
            "reference": job.planner.store.reference(job.loaded.identity, job.task.template.name),
        }
    return scores.model_copy(update=extras)


def placeholder_scores(job: ScoringJob, seed: object) -> ScoreFile:
    """Return random scores, so that a study can be checked and priced before any scoring."""
    random = Random(repr(seed))
    return _score_file(job, Scoring([Estimate(random.random()) for _ in job.planner.rows.pool]), {})


def _default_shots(job: ScoringJob, scores: ScoreFile) -> list[Row] | None:
    """Return the examples that `lm_eval` shows at its default seed.

    Returns None for a per-query selector, or if the scores cannot fill a prompt of k examples.
    """
    if job.task.selector.is_per_query or scores.made.scored < job.k:
        return None
    if scores.ordered_set and len(scores.ordered_set) != job.k:
        return None
    return pick_shots(job.lookup, scores, job.pool, job.k, DEFAULT_FEWSHOT_SEED, False)


def _fits_test(job: ScoringJob, shots: Sequence[Row] | None) -> bool | None:
    """Whether the longest test prompts fit the context window, or None if that is unknown.

    It is stored so that an export can tell without loading the model.
    """
    builder = job.planner.builder
    if not shots or builder.backend.token_limit is None:
        return None
    if any(row.example.label is None for row in shots):
        return None

    def length(row: Row) -> int:
        return len(row.example.text.encode()) + max(map(len, row.example.choices))

    longest = heapq.nlargest(_LONGEST_ROWS_CHECKED, job.task.splits.test, key=length)
    return all(builder.fits(builder.render(shots, row)) for row in longest)


def _subset_metrics(job: ScoringJob, recorded: Mapping[Need, Recorded]) -> list[float] | None:
    """Return each subset's dev metric, for a task whose metric the report cannot recompute."""
    run = recorded.get("subsets")
    if run is None or not job.task.is_plus:
        return None
    values = [run.metric.overall(measurement) for measurement in run.measurements()]
    return values if all(map(math.isfinite, values)) else None


def _score_file(
    job: ScoringJob, scoring: Scoring, snapshots: Mapping[Need, RunSnapshot]
) -> ScoreFile:
    task, selector, rows = job.task, job.task.selector, job.planner.rows
    examples = [
        ScoredExample(
            id=row.example.id,
            text=row.example.text,
            answer=row.example.answer,
            score=estimate.score,
            stderr=estimate.stderr,
            count=estimate.subsets,
            row=row.key,
            place=row.get(LOCATION_COLUMN),
        )
        for row, estimate in zip(rows.pool, scoring.estimates, strict=True)
    ]
    ordered_set = [examples[index].id for index in scoring.ordered_set or ()] or None
    score_name = None if scoring.strategies and not ordered_set else selector.score_name
    if score_name and job.metric:
        score_name = score_name.replace("accuracy", job.metric.title)
    return ScoreFile(
        format=FORMAT,
        task=task.name,
        selector=task.template.selector,
        model=job.loaded.identity.name,
        weights=job.loaded.identity.weights,
        num_fewshot=job.k,
        score_name=score_name,
        created=datetime.now(timezone.utc),
        prompt_format=job.loaded.format,
        template=template_hash(task, rows.pool),
        made=_provenance(job, snapshots, examples),
        diagnostics=dict(scoring.diagnostics),
        ordered_set=ordered_set,
        examples=ranked(examples, selector.highest_first, ordered_set),
        dev_rows={row.key: row.example.answer for row in rows.dev if selector.uses_dev},
        balanced=selector.balances and task.has_labels,
        strategies=list(scoring.strategies),
    )


def _provenance(
    job: ScoringJob, snapshots: Mapping[Need, RunSnapshot], examples: list[ScoredExample]
) -> Provenance:
    """Return the record of how the scores were made."""
    default_k, rows = job.task.template.num_fewshot, job.planner.rows
    progress = {need: snapshot.progress for need, snapshot in snapshots.items()}
    usage = Usage.total(totals.usage for totals in progress.values())
    subsets = progress["subsets"].steps if "subsets" in progress else None
    requested = requested_sizes(job.task, job.spec)
    has_length = job.task.selector.has_length
    appearances = sum(example.count or 0 for example in examples)
    builder, search = job.planner.builder, snapshots.get("search")
    asks_model = bool(snapshots.keys() - {"embeddings", "pool_embeddings"})
    encoder = encoder_name(job.task, job.spec)
    texts = (example.text for example in examples)
    generation = job.task.config.generation_kwargs
    more_dev = job.task.splits.draw_dev(requested.dev + 1, job.spec.seed_of_scoring, rows.pool)
    return Provenance(
        version=version("lm_eval_icl_select"),
        dtype=backend_info(job.loaded.lm).dtype,
        encoder=public_name(encoder, True) if encoder else None,
        score_seed=job.spec.seed_of_scoring,
        pool=len(rows.pool),
        dev=len(rows.dev),
        scored=sum(example.score is not None for example in examples),
        subsets=subsets,
        coverage=appearances / len(examples) if subsets else subsets,
        complete=all(snapshot.complete for snapshot in snapshots.values()),
        shortened_prompts=sum(totals.shortened_prompts for totals in progress.values()),
        reduced_from=default_k if job.spec.num_fewshot is None and job.k < default_k else None,
        tokens=usage.tokens,
        requests=usage.requests,
        output_tokens=usage.output_tokens if asks_model and builder.backend.is_metered else None,
        estimated_requests=usage.estimated_requests or None,
        runs=[run.header.id for run in job.runs.values()],
        metric=_metric_name(job),
        objective=objective_hash(job.task, job.metric.name, generation) if job.metric else None,
        part_of=job.task.group,
        members=[member.name for member in job.task.members],
        set_aside=job.task.set_aside or None,
        repeats_of_test=rows.repeats_of_test,
        asked_pool=requested.pool,
        asked_dev=requested.dev,
        asked_subsets=job.spec.subsets if has_length and job.spec.subsets != subsets else None,
        search_seed=job.spec.seed_of_search if search else None,
        budget=_budget_flag(job, search) if search else None,
        warm_start=job.spec.warm_start if search else None,
        gen_kwargs=job.task.gen_kwargs or None,
        model_settings=builder.model_settings if asks_model else None,
        tokenisation=builder.tokenisation(texts) if asks_model else None,
        helpers=metric_code_hash(job.task) if job.metric else None,
        task_config=config_hash(job.task),
        has_spare_rows=len(more_dev) > requested.dev,
        encoder_hash=local_encoder_hash(encoder) if job.task.selector.uses_encoder else None,
        retrieval_pool=len(job.retrieval_pool) or None,
        whole_pool=job.is_whole_pool,
        chose_k=job.task.selector.chooses_strategy and job.spec.num_fewshot is None,
    )


def _budget_flag(job: ScoringJob, search: RunSnapshot) -> int | str | None:
    """Return the `--budget` that stops this search at the same round, when it runs alone."""
    if job.task.selector.chooses_strategy:  # Its searches have only a share of the budget.
        whole = Budget.starting_now(job.spec.budget)
        return whole.flag() if whole.is_cap else None
    if search.budget is None:
        return None
    budget = search.budget
    if job.loaded.caps_whole_command:
        quote = job.loaded.recognition_quotes.get(job.task.template.name, Usage())
        budget = budget.after(quote.upper_bound() * -1)
    return budget.flag()


def _metric_name(job: ScoringJob) -> str | None:
    """Return the metric's name, or None if accuracy is both the metric and the task's default."""
    if job.metric is None or job.metric.name == job.task.metric(None, []).name == "acc":
        return None
    return job.metric.name

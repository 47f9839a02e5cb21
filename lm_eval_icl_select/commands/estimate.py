"""`--dry_run`: estimate the remaining cost of a command."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.memory import frozen_heap
from lm_eval_icl_select.backends.defaults import REMOTE_BACKENDS
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import CompareSpec, ScoreSpec, StudySpec
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError, IclSelectError
from lm_eval_icl_select.evaluation.compared_tasks import Failure
from lm_eval_icl_select.evaluation.comparison import ComparisonPlan, plan_comparison
from lm_eval_icl_select.evaluation.costs import evaluation_costs
from lm_eval_icl_select.scoring.allocation import budget_for_runs, budget_for_scoring
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.cost import Cost, UsageEstimate
from lm_eval_icl_select.scoring.few_rows import warn_of_few_rows
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, distinct_runs, plan_jobs
from lm_eval_icl_select.scoring.runs import Run
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.store import Store
from lm_eval_icl_select.studies.context import StudyContext
from lm_eval_icl_select.studies.running import Design, plan_studies

Plan = ComparisonPlan | Mapping[StudyContext, Design]
"""A planned comparison or study."""


@dataclass(frozen=True)
class Forecast:
    """The result of `estimate`."""

    costs: list[Cost]
    """The remaining cost of each scoring run, and of each group of evaluations."""
    failures: list[Failure]
    """The tasks and runs of a comparison that cannot work as given."""


def estimate(model: Model, spec: ScoreSpec | CompareSpec | StudySpec) -> Forecast:
    """Estimate the tokens, requests and time that `score`, `compare` or `study` would still need.

    It writes nothing and never calls a server. A local model is timed on a few prompts. The
    estimate leaves out what is stored already. It ignores the budget, except in `within_budget`.

    Args:
        model: The model to load, as a `ModelSpec`, or an lm-eval `LM` that is loaded already.
        spec: The spec of the command to estimate.

    Returns:
        The costs. For a comparison, tasks that cannot work are listed in `failures`.

    Raises:
        UsageError: A task or setting is invalid, or the budget is too small for the command.
        ScoresError: A study needs a score file that is out of date.
        WindowError: The prompts do not fit the model's context window.
        ModelError: The model fails to load or to answer.
        StorageError: A stored file is damaged.
    """
    failures: list[Failure] = []
    plan: Plan | None = None
    if isinstance(spec, ScoreSpec):
        jobs = plan_jobs(model, spec, dry_run=True)
        loaded, evaluations = jobs[0].loaded, []
        warn_of_few_rows(jobs)
    elif isinstance(spec, StudySpec):
        plan = plan_studies(model, spec, dry_run=True)
        (loaded, jobs), evaluations = _parts(plan), _study_costs(plan)
    else:
        plan = plan_comparison(model, spec, dry_run=True)
        (loaded, jobs), evaluations = _parts(plan), evaluation_costs(plan)
        failures += plan.failures
    budget, runs = Budget.starting_now(loaded.scoring.budget), distinct_runs(jobs)
    left = budget_for_runs(scoring_budget(budget, plan) if plan else budget, loaded, runs.values())
    costs = []
    for index, (path, run) in enumerate(runs.items()):
        try:
            cost = _run_cost(path, run, loaded)
        except IclSelectError as error:
            if not isinstance(spec, CompareSpec):
                raise
            failures.append(Failure(run.name, None, str(error)))
            continue
        if budget.is_cap:
            share = left.share(len(runs) - index)
            # On an API, a budget may also lengthen a search.
            is_remote = backend_info(loaded.lm).is_remote
            capped = _run_cost(path, replace(run, budget=share), loaded) if is_remote else cost
            allowed = capped.cut_to(share)
            used = allowed.spent + allowed.usage
            left = left.after(used * min(share.times(used), 1))
            cost = replace(cost, within_budget=allowed)
        costs.append(cost)
    return Forecast([*_recognition_costs(loaded), *costs, *evaluations], failures)


def check_budget(model: Model, spec: ScoreSpec | CompareSpec | StudySpec) -> None:
    """Refuse a budget that is too small for a remote model, before planning sends it anything."""
    scoring = spec if isinstance(spec, ScoreSpec) else spec.scoring
    if isinstance(model, ModelSpec):
        is_remote = model.model in REMOTE_BACKENDS
    else:
        is_remote = backend_info(model).is_remote
    if not (is_remote and Budget.starting_now(scoring.budget).is_cap):
        return
    was_disabled, logger.disabled = logger.disabled, True
    try:
        estimate(model, spec)
    except BudgetError:
        raise
    except IclSelectError:
        pass  # The command itself reports this error, and the warnings.
    finally:
        logger.disabled = was_disabled


def scoring_budget(budget: Budget, plan: Plan) -> Budget:
    """Return the part of a comparison's or a study's budget that its scoring may use.

    If the budget covers the evaluations, room is kept for them all, stored or not. Otherwise a
    repeated command would score further, and then have new prompts to evaluate.

    Raises:
        UsageError: The budget is too small for the evaluations and the shortest scoring.
    """
    loaded, jobs = _parts(plan)
    if not loaded.caps_whole_command:
        return budget
    runs = distinct_runs(jobs).values()
    with loaded.errors():
        if isinstance(plan, ComparisonPlan):
            costs = evaluation_costs(plan, from_scratch=bool(runs))
        else:
            costs = _study_costs(plan, from_scratch=bool(runs))
    return budget_for_scoring(budget, loaded, runs, Usage.total(cost.usage for cost in costs))


def _parts(plan: Plan) -> tuple[LoadedModel, list[ScoringJob]]:
    if isinstance(plan, ComparisonPlan):
        return plan.loaded, plan.jobs
    return next(iter(plan)).loaded, [job for context in plan for job in context.jobs.values()]


def _recognition_costs(loaded: LoadedModel) -> list[Cost]:
    """Return the cost of recognising a remote model, and of storing any reference answers."""
    if not (backend_info(loaded.lm).is_remote and (quotes := loaded.recognition_quotes)):
        return []
    store = Store(loaded.scoring.dir)
    stored = [name for name in quotes if store.reference(loaded.identity, name)]
    usage = Usage.total(quote for name, quote in quotes.items() if name not in stored[1:])
    estimated = UsageEstimate(usage.tokens, None, usage.requests, usage, is_metered=True)
    return [Cost("Recognising the model", "request", usage.requests, 0, *estimated)]


def _study_costs(plan: Mapping[StudyContext, Design], from_scratch: bool = False) -> list[Cost]:
    costs: list[Cost] = []
    for context, design in plan.items():
        with context.loaded.errors():
            for evaluator, prompts in design.work().items():
                costs += evaluator.remaining_costs(prompts, from_scratch)
    return costs


def _run_cost(path: Path, run: Run, loaded: LoadedModel) -> Cost:
    with read_log(path) as log, loaded.errors(), frozen_heap():
        return run.remaining_cost(log)

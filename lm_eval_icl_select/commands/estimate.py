"""`icl-select score --dry_run`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lm_eval_icl_select.collect.budget import Budget
from lm_eval_icl_select.collect.cost import Cost, remaining_cost
from lm_eval_icl_select.collect.loop import logged_progress
from lm_eval_icl_select.commands.jobs import arguments_of, distinct_runs, plan_jobs
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.harness.models import backend_errors
from lm_eval_icl_select.runlog import read_log
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


def estimate(model: LM | ModelSpec, spec: ScoreSpec) -> list[Cost]:
    """What each run of `score` would still cost with no budget. Times the model, writes nothing."""
    Budget.starting_now(spec.budget)  # A dry run should refuse what the real one would.
    costs = []
    for path, run in distinct_runs(plan_jobs(model, spec), Store(spec.dir)).items():
        with read_log(path) as log:
            logged = logged_progress(run, log).steps
        with backend_errors("The model failed", "Check --model_args.", arguments_of(model)):
            costs.append(remaining_cost(run, logged))
    return costs

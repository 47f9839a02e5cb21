"""`icl-select score`."""

from __future__ import annotations

from lm_eval_icl_select._util.workers import WorkerPool, is_main_process
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import score_jobs
from lm_eval_icl_select.scoring.plan import distinct_runs, measuring_functions, plan_jobs
from lm_eval_icl_select.scoring.saving import save_and_use
from lm_eval_icl_select.storage.run_log import check_not_locked
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store


def score(model: Model, spec: ScoreSpec) -> list[StoredScores]:
    """Measure what the tasks' selectors need and the logs lack, and write a score file for each.

    Of several processes, only the first gives them.
    """
    budget, store = Budget.starting_now(spec.budget), Store(spec.dir)
    if is_main_process():
        store.check_writable()
    jobs = plan_jobs(model, spec)
    workers = WorkerPool(measuring_functions(jobs), jobs[0].loaded.errors)
    if not is_main_process():
        workers.serve()
        return []
    written = {}
    with workers.as_main_process():
        for path in distinct_runs(jobs):
            check_not_locked(path)  # A clash should not appear hours into the command.
        for job, outcome in score_jobs(jobs, save_and_use, budget, workers):
            if isinstance(outcome, IclSelectError):
                raise outcome
            written[job] = outcome
    return [written[job] for job in jobs]

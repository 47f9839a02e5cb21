"""`icl-select score`: measure the candidate examples, and write a score file for each task."""

from __future__ import annotations

from lm_eval_icl_select._util.workers import WorkerPool, is_main_process
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.commands.estimate import check_budget
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import score_jobs
from lm_eval_icl_select.scoring.few_rows import warn_of_few_rows
from lm_eval_icl_select.scoring.plan import distinct_runs, measuring_functions, plan_jobs
from lm_eval_icl_select.scoring.saving import save_and_use
from lm_eval_icl_select.storage.run_log import check_not_locked
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store


def score(model: Model, spec: ScoreSpec) -> list[StoredScores]:
    """Score the candidate examples of each task, and write its score file.

    Only what the run logs lack is sent to the model, so an interrupted call resumes. Each new file
    becomes the one that `lm_eval` uses for its task and model.

    Args:
        model: The model to load, as a `ModelSpec`, or an lm-eval `LM` that is loaded already.
        spec: The tasks, sizes and budget.

    Returns:
        One score file for each task, with its path. Under torchrun, other ranks return `[]`.

    Raises:
        UsageError: A task or setting is invalid, or the budget is too small to score anything.
        WindowError: The prompts do not fit the model's context window.
        ModelError: The model fails to load or to answer.
        StorageError: A stored file is damaged or in use, or a file cannot be written.
    """
    budget, store = Budget.starting_now(spec.budget), Store(spec.dir)
    if is_main_process():
        store.check_writable()
    check_budget(model, spec)
    jobs = plan_jobs(model, spec)
    warn_of_few_rows(jobs)
    workers = WorkerPool(measuring_functions(jobs), jobs[0].loaded.errors)
    if not is_main_process():
        workers.serve()
        return []
    written = {}
    with workers.as_main_process():
        for path in distinct_runs(jobs):
            check_not_locked(path)  # Fail now if a log is in use, and not hours later.
        for job, outcome in score_jobs(jobs, save_and_use, budget, workers):
            if isinstance(outcome, IclSelectError):
                raise outcome
            written[job] = outcome
    jobs[0].loaded.log_usage()
    return [written[job] for job in jobs]

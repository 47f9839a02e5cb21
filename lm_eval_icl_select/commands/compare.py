"""`icl-select compare`: test selected examples against random ones, and write the leaderboard."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from lm_eval_icl_select._util.files import check_writable, output_target, replace_file
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import WorkerPool, is_main_process
from lm_eval_icl_select.analysis.leaderboard import Leaderboard, build_leaderboard
from lm_eval_icl_select.analysis.leaderboard_tables import as_csv, as_markdown
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.commands.estimate import check_budget, scoring_budget
from lm_eval_icl_select.commands.report import check_replaceable, report
from lm_eval_icl_select.core.specs import REPORT_NAME, CompareSpec, ReportSpec
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.evaluation.compared_tasks import Failure
from lm_eval_icl_select.evaluation.comparison import plan_comparison
from lm_eval_icl_select.evaluation.results import evaluate_entries, evaluating_functions
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import record_model, score_jobs
from lm_eval_icl_select.scoring.plan import measuring_functions
from lm_eval_icl_select.scoring.saving import describe, save_compared
from lm_eval_icl_select.storage.result_file import Result, read_result
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store

_ENDINGS = ("json", "md", "csv", "html")


@dataclass(frozen=True)
class Comparison:
    """The result of `compare` or `demo`."""

    leaderboard: Leaderboard
    """The leaderboard of all the results in the run directory, including earlier calls'."""
    files: list[Path]
    """The leaderboard's JSON, Markdown and CSV files."""
    scores: list[StoredScores]
    """The score files that were tested."""
    failures: list[Failure]
    """The tasks that could not be scored or evaluated, with the causes."""
    report: Path | None = None
    """The HTML report, or None if none was written."""


def compare(model: Model, spec: CompareSpec) -> Comparison:
    """Evaluate each selector's examples and random examples on the test set, over several seeds.

    It tests the score files in use, and scores only what is missing. A task that fails is listed in
    `failures`, and the others continue. An interrupted call resumes.

    Args:
        model: The model to load, as a `ModelSpec`, or an lm-eval `LM` that is loaded already.
        spec: The tasks, seeds and output path, and the settings for any scoring.

    Returns:
        The leaderboard and the written files. Under torchrun, other ranks return an empty one.

    Raises:
        UsageError: A task name or a setting that all tasks share is invalid.
        ModelError: The model fails to load.
        StorageError: The run directory or the output path cannot be written.
        WorkerError: Another process of a distributed run has stopped.
    """
    budget, store = Budget.starting_now(spec.scoring.budget), Store(spec.scoring.dir)
    if is_main_process():
        store.check_writable()
        stem, page_path = _outputs(spec, store.root)
    check_budget(model, spec)
    plan = plan_comparison(model, spec)
    functions = measuring_functions(plan.jobs) | evaluating_functions(plan.entries)
    workers = WorkerPool(functions, plan.loaded.errors)
    if not is_main_process():
        workers.serve()
        return Comparison(build_leaderboard([]), [], [], [])
    failures: list[Failure] = []

    def fail(failure: Failure) -> None:
        failures.append(failure)
        logger.warning("%s failed. Continuing; the cause is shown at the end.", failure.where)

    for failure in plan.failures:
        fail(failure)
    scored = {job: e.stored for e in plan.entries if e.stored for job in e.jobs.values()}
    for stored in scored.values():
        logger.info("%s: testing %s", stored.scores.task, describe(stored))
    save = partial(save_compared, varies_score_seed=spec.vary_score_seed)
    new_results: dict[Path, Result] = {}
    with workers.as_main_process():
        budget = scoring_budget(budget, plan)
        record_model(list(scored))
        if plan.entries and not (scored or plan.jobs):  # Only plain tasks, or only k=0.
            plan.loaded.store_reference(plan.entries[0].task.template.name)
        for job, outcome in score_jobs(plan.jobs, save, budget, workers, is_comparison=True):
            if isinstance(outcome, IclSelectError):
                fail(Failure(job.task.name, job.k, str(outcome)))
            else:
                scored[job] = outcome
        ready = [entry for entry in plan.entries if scored.keys() >= set(entry.jobs.values())]
        for entry, result in evaluate_entries(ready, scored, workers):
            if isinstance(result, IclSelectError):
                fail(Failure(entry.name, entry.setting.num_fewshot, str(result)))
            else:
                new_results[entry.path] = result
    plan.loaded.log_usage()

    # This call's results count as the latest, even if another command has just written some.
    now = datetime.now(timezone.utc)
    results = [result.model_copy(update={"updated": now}) for result in new_results.values()]
    for path in store.paths_of("results"):
        try:
            if path not in new_results:
                results.append(read_result(path))
        except IclSelectError as error:
            if all(failure.message != str(error) for failure in failures):
                fail(Failure(path.parent.name, None, str(error)))
    board = build_leaderboard(results, spec.baseline)
    files = _save(board, stem)
    page = _report(spec, page_path) if spec.report and (scored or board.rows) else None
    return Comparison(board, files, [*scored.values()], [*dict.fromkeys(failures)], page)


def _outputs(spec: CompareSpec, root: Path) -> tuple[Path, Path]:
    """Return the leaderboard's path without an extension, and the report's path."""
    folder, file = output_target(spec.output_path, *_ENDINGS) if spec.output_path else (root, None)
    check_writable(folder)
    if file is None:
        return folder / "leaderboard", folder / REPORT_NAME
    return file.with_suffix(""), file.with_suffix(".html")


def _report(spec: CompareSpec, path: Path) -> Path | None:
    """Write the HTML report and return its path, or warn and return None."""
    try:
        if path != Path(spec.output_path or "").expanduser():
            check_replaceable(path)
        return report(ReportSpec(spec.scoring.dir, path, baseline=spec.baseline)).path
    except Exception as error:  # Whatever it is, the leaderboard must still reach the user.
        logger.warning("The report was not written. %s", error)
        return None


def _save(board: Leaderboard, stem: Path) -> list[Path]:
    """Write the leaderboard as JSON, Markdown and CSV, and return the paths."""
    texts = [board.model_dump_json(indent=1) + "\n", as_markdown(board), as_csv(board)]
    paths = [stem.with_name(f"{stem.name}.{extension}") for extension in ("json", "md", "csv")]
    for path, text in zip(paths, texts, strict=True):
        replace_file(path, text.encode())
    return paths

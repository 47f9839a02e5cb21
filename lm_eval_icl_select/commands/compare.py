"""`icl-select compare`."""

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
from lm_eval_icl_select.commands.report import check_replaceable, report
from lm_eval_icl_select.core.specs import REPORT_NAME, CompareSpec, ReportSpec
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.evaluation.comparison import Failure, plan_comparison
from lm_eval_icl_select.evaluation.results import evaluate_entries, evaluating_functions
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import record_model, score_jobs
from lm_eval_icl_select.scoring.plan import measuring_functions
from lm_eval_icl_select.scoring.saving import describe, save_for_comparison
from lm_eval_icl_select.storage.result_file import Result, read_result
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store

_ENDINGS = ("json", "md", "csv", "html")


@dataclass(frozen=True)
class Comparison:
    leaderboard: Leaderboard
    """Of all that the folder holds, not of this call alone."""
    files: list[Path]
    scores: list[StoredScores]
    failures: list[Failure]
    report: Path | None = None


def compare(model: Model, spec: CompareSpec) -> Comparison:
    """Test the prompts in use against random examples, and score what is missing.

    A task that fails is listed, and the others go on. Of several processes, all but the first
    give an empty comparison.
    """
    budget, store = Budget.starting_now(spec.scoring.budget), Store(spec.scoring.dir)
    if is_main_process():
        store.check_writable()
        stem, page_path = _outputs(spec, store.root)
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
    scored = {entry.first_job: entry.stored for entry in plan.entries if entry.stored}
    for stored in scored.values():
        logger.info("%s: testing %s", stored.scores.task, describe(stored))
    save = partial(save_for_comparison, varies_score_seed=spec.vary_score_seed)
    new_results: dict[Path, Result] = {}
    with workers.as_main_process():
        record_model(list(scored))
        for job, outcome in score_jobs(plan.jobs, save, budget, workers, is_comparison=True):
            if isinstance(outcome, IclSelectError):
                fail(Failure(job.task.name, job.k, str(outcome)))
            else:
                scored[job] = outcome
        ready = [entry for entry in plan.entries if scored.keys() >= set(entry.jobs.values())]
        for entry, result in evaluate_entries(ready, scored, workers):
            if isinstance(result, IclSelectError):
                fail(Failure(entry.task.name, entry.setting.num_fewshot, str(result)))
            else:
                new_results[entry.path] = result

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
    board = build_leaderboard(results)
    files = _save(board, stem)
    page = _report(spec, page_path) if spec.report and (scored or board.rows) else None
    return Comparison(board, files, [*scored.values()], [*dict.fromkeys(failures)], page)


def _outputs(spec: CompareSpec, root: Path) -> tuple[Path, Path]:
    """The leaderboard's files without their endings, and the report."""
    folder, file = output_target(spec.output_path, *_ENDINGS) if spec.output_path else (root, None)
    check_writable(folder)
    if file is None:
        return folder / "leaderboard", folder / REPORT_NAME
    return file.with_suffix(""), file.with_suffix(".html")


def _report(spec: CompareSpec, path: Path) -> Path | None:
    try:
        if path != Path(spec.output_path or "").expanduser():
            check_replaceable(path)
        return report(ReportSpec(spec.scoring.dir, path)).path
    except Exception as error:  # Whatever it is, the leaderboard must still reach the user.
        logger.warning("The report was not written. %s", error)
        return None


def _save(board: Leaderboard, stem: Path) -> list[Path]:
    texts = {
        stem.with_name(f"{stem.name}.json"): board.model_dump_json(indent=1) + "\n",
        stem.with_name(f"{stem.name}.md"): as_markdown(board),
        stem.with_name(f"{stem.name}.csv"): as_csv(board),
    }
    for path, text in texts.items():
        replace_file(path, text.encode())
    return list(texts)

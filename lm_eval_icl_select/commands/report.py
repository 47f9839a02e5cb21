"""The `report` command, which writes one HTML page from a run directory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.leaderboard import Leaderboard
from lm_eval_icl_select.core.specs import REPORT_NAME, ReportSpec
from lm_eval_icl_select.errors import UsageError, write_errors
from lm_eval_icl_select.reporting.charts import render
from lm_eval_icl_select.reporting.page import (
    GENERATOR,
    PROGRESS_DELAY,
    Chapter,
    as_html,
    build_chapter,
    build_overview,
)
from lm_eval_icl_select.reporting.run_directory import RunDirectory
from lm_eval_icl_select.reporting.store_reader import StoreReader
from lm_eval_icl_select.storage.store import Store, file_name


@dataclass(frozen=True)
class Report:
    """The files that `report` wrote.

    Attributes:
        path: The HTML page.
        figures: The figure files. Empty unless `ReportSpec.figures` names a format.
        problems: An error message for each stored file that could not be read. The page lists
            them too, and shows everything else.
    """

    path: Path
    figures: list[Path]
    problems: list[str]


def report(spec: ReportSpec | None = None) -> Report:
    """Write a self-contained HTML page with all the results in a run directory.

    It needs no model, no data set and no network.

    Args:
        spec: The directory to read, the output path, the figure format and the baseline. With
            None, the default directory is read and `report.html` is written to the current one.

    Returns:
        The paths that were written, and any problems with the stored files.

    Raises:
        UsageError: The directory has no results or lacks the baseline, the output path is neither a
            folder nor an HTML file, or a `report.html` that is not a report would be overwritten.
    """
    spec = spec or ReportSpec()
    path, reader = _page_path(spec), StoreReader(spec.dir)
    logger.info("Building the report from %s...", reader.store.root)
    directory = RunDirectory(reader, spec.baseline)
    if not directory.tasks:
        raise UsageError(reader.problems[0] if reader.problems else _empty_message(reader.store))
    _check_baseline(directory.board)
    progress = tqdm(directory.tasks, desc="Analysing runs", unit="task", delay=PROGRESS_DELAY)
    chapters = [build_chapter(results, directory) for results in progress]
    if overview := build_overview(directory):
        chapters.insert(0, overview)
    replace_file(path, as_html(directory, chapters, reader.problems).encode())
    folder = path.with_name(f"{path.stem}_figures")
    figures = list(_save_figures(chapters, folder, spec.figures)) if spec.figures else []
    return Report(path, figures, reader.problems)


def check_replaceable(path: Path) -> None:
    """Refuse to overwrite a file that is not a report. For paths that the user did not choose."""
    with write_errors(path):
        if path.is_file() and f'content="{GENERATOR}"'.encode() not in path.read_bytes():
            raise UsageError(
                f"{path} is not an icl-select report, so it was not overwritten. Move it, or run "
                "icl-select report with an .html file as --output_path."
            )


def _check_baseline(board: Leaderboard) -> None:
    """Refuse a baseline that no table has."""
    if board.baseline and all(row.baseline_missing for row in board.rows):
        names = {
            row.name if row.num_fewshot else "zero_shot" for row in board.rows if not row.group
        }
        choices = f"Choose from {', '.join(sorted(names))}, or run" if names else "Run"
        raise UsageError(
            f"--baseline {board.baseline} names no result in the run directory. {choices} "
            "icl-select compare with it first."
        )


def _page_path(spec: ReportSpec) -> Path:
    path, file = output_target(spec.output_path or "", "html", "htm")
    if file:
        return file
    if path.is_file() or path.suffix.lower() in (".pdf", ".svg", ".json", ".md", ".csv"):
        raise UsageError(
            f"The report is an HTML page, so --output_path must end in .html or be a folder, and "
            f"{path} is neither. For the figures alone, add --figures svg or --figures pdf."
        )
    check_replaceable(path / REPORT_NAME)
    return path / REPORT_NAME


def _empty_message(store: Store) -> str:
    fix = "Run icl-select score first, or pass the --dir that it used."
    if nested := min(store.root.glob("*/scores"), default=None):
        fix = f"Did you mean --dir {nested.parent}?"
    return f"There are no scores, results or studies in {store.root}. {fix}"


def _save_figures(chapters: Sequence[Chapter], folder: Path, format: str) -> Iterator[Path]:
    """Write each chart to its own file, and yield the paths. Repeated names get a number."""
    charts = [(chapter.title, chart) for chapter in chapters for chart in chapter.charts]
    uses = Counter[str]()
    for title, chart in tqdm(charts, desc="Saving figures", unit="figure", delay=PROGRESS_DELAY):
        name = f"{file_name(title.replace(' on ', '-'))}-{chart.name}"
        uses[name] += 1
        suffix = f"-{uses[name]}" if uses[name] > 1 else ""
        path = folder / f"{name}{suffix}.{format}"
        replace_file(path, render(chart, format))
        yield path

"""`icl-select report`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select.core.specs import REPORT_NAME, ReportSpec
from lm_eval_icl_select.errors import UsageError, writing
from lm_eval_icl_select.reporting.charts import render
from lm_eval_icl_select.reporting.page import GENERATOR, Chapter, as_html, chapter_of
from lm_eval_icl_select.reporting.run_directory import RunDirectory
from lm_eval_icl_select.storage.store import Store, file_name


@dataclass(frozen=True)
class Report:
    path: Path
    figures: list[Path]
    problems: list[str]
    """Files that could not be read. The page names them too, and shows the rest."""


def report(spec: ReportSpec | None = None) -> Report:
    """One page for all that the folder holds. It needs no model, no data set and no network."""
    spec = spec or ReportSpec()
    path, store = _page_path(spec), Store(spec.dir)
    directory = RunDirectory(spec.dir, store)
    if not directory.all_results:
        raise UsageError(directory.problems[0] if directory.problems else _nothing_in(store))
    chapters = [*map(chapter_of, directory.all_results)]
    replace_file(path, as_html(directory, chapters).encode())
    folder = path.with_name(f"{path.stem}_figures")
    figures = list(_save_figures(chapters, folder, spec.figures)) if spec.figures else []
    return Report(path, figures, directory.problems)


def check_replaceable(path: Path) -> None:
    """For a name that the user did not choose."""
    with writing(path):
        if path.is_file() and f'content="{GENERATOR}"'.encode() not in path.read_bytes():
            raise UsageError(
                f"{path} is not a report of icl-select, and is left as it is. Move it, or run "
                "icl-select report with an .html file as --output_path."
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


def _nothing_in(store: Store) -> str:
    inner = min(store.root.glob("*/scores"), default=None)
    fix = (
        f"Did you mean --dir {inner.parent}?"
        if inner
        else "Run icl-select score first, or name its --dir."
    )
    return f"There are no scores, results or studies in {store.root}. {fix}"


def _save_figures(chapters: Sequence[Chapter], folder: Path, format: str) -> Iterator[Path]:
    uses = Counter[str]()
    for chapter in chapters:
        for chart in chapter.charts:
            name = f"{file_name(chapter.title.replace(' on ', '-'))}-{chart.name}"
            uses[name] += 1
            path = folder / f"{name}{f'-{uses[name]}' * (uses[name] > 1)}.{format}"
            replace_file(path, render(chart, format))
            yield path

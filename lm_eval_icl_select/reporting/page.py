"""The report's HTML page: the order of its sections, and the rendering of its template."""

from __future__ import annotations

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import jinja2
from tqdm import tqdm

from lm_eval_icl_select.analysis.leaderboard_tables import missing_notes, rank_tables
from lm_eval_icl_select.reporting.bias import template_bias_panel
from lm_eval_icl_select.reporting.charts import Chart, render
from lm_eval_icl_select.reporting.correlations import correlations_section
from lm_eval_icl_select.reporting.example_table import examples_section
from lm_eval_icl_select.reporting.headline import headline_panel, leaderboard_section
from lm_eval_icl_select.reporting.models import models_panels
from lm_eval_icl_select.reporting.overlap import overlap_panel
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.reliability import reliability_sections
from lm_eval_icl_select.reporting.run_directory import RunDirectory
from lm_eval_icl_select.reporting.studies import studies_section
from lm_eval_icl_select.reporting.task_results import TaskResults

GENERATOR = "icl-select report"
"""The page's `generator` meta tag, by which a report is recognised before it is overwritten."""
PROGRESS_DELAY = 2
"""Seconds that a step of the report may take before its progress bar appears."""
_MAX_OPEN_CHAPTERS = 4


class Chapter(NamedTuple):
    """The part of the report about one model on one task template or group, or about all models."""

    title: str
    headline: Panel | None
    sections: list[Section]

    @property
    def charts(self) -> list[Chart]:
        return [panel.chart for section in self.sections for panel in section.panels if panel.chart]


def build_chapter(results: TaskResults, directory: RunDirectory) -> Chapter:
    """Return the chapter for `results`, which is one of `directory.tasks`."""
    sections = [leaderboard_section(results, directory.board.left_out)]
    if results.scores or results.studies:
        all_models = [other for other in directory.tasks if other.template == results.template]
        bias_and_overlap = [template_bias_panel(results), overlap_panel(results, all_models)]
        sections += [
            examples_section(results),
            *reliability_sections(results),
            correlations_section(results),
            Section("Template bias and other models", panels=bias_and_overlap),
            studies_section(results, all_models),
        ]
    title = f"{results.model} on {results.template.removesuffix('+')}"
    return Chapter(title, headline_panel(results), [section for section in sections if section])


def build_overview(directory: RunDirectory) -> Chapter | None:
    """Return the chapter that compares the models, if several share a setting."""
    if not (panels := models_panels(directory.shown)):
        return None
    notes = missing_notes(directory.board.missing_aggregates)
    return Chapter("Models", None, [Section("", panels=panels, notes=notes)])


def as_html(directory: RunDirectory, chapters: list[Chapter], problems: list[str]) -> str:
    """Return the self-contained page. `problems` describes the files that could not be read."""
    charts = [chart for chapter in chapters for chart in chapter.charts]
    progress = tqdm(charts, desc="Drawing the report", unit="figure", delay=PROGRESS_DELAY)
    # Embedded as an image, an SVG cannot run scripts, and its ids cannot clash with another's.
    images = {chart: _base64(render(chart, "svg")) for chart in progress}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        generator=GENERATOR,
        chapters=chapters,
        is_folded=sum(chapter.headline is not None for chapter in chapters) > _MAX_OPEN_CHAPTERS,
        ranks=rank_tables(directory.board),
        problems=problems,
        images=images,
        version=version("lm_eval_icl_select"),
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()

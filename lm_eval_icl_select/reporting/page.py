"""Put the sections in order, and fill in the page."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files

import jinja2

from lm_eval_icl_select.analysis.leaderboard_tables import rank_tables
from lm_eval_icl_select.reporting.bias import template_bias
from lm_eval_icl_select.reporting.charts import Chart, render
from lm_eval_icl_select.reporting.correlations import traits
from lm_eval_icl_select.reporting.example_table import examples
from lm_eval_icl_select.reporting.headline import answer, leaderboard
from lm_eval_icl_select.reporting.overlap import overlap
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.reliability import signal_sections
from lm_eval_icl_select.reporting.run_directory import RunDirectory
from lm_eval_icl_select.reporting.studies import studies
from lm_eval_icl_select.reporting.task_results import TaskResults

GENERATOR = "icl-select report"


@dataclass(frozen=True)
class Chapter:
    title: str
    answer: Panel
    sections: list[Section]

    @property
    def charts(self) -> Iterator[Chart]:
        return (panel.chart for one in self.sections for panel in one.panels if panel.chart)


def chapter_of(results: TaskResults) -> Chapter:
    sections = [
        leaderboard(results),
        examples(results),
        *signal_sections(results),
        traits(results),
        Section(
            "The template, and other models", panels=[template_bias(results), overlap(results)]
        ),
        studies(results),
    ]
    return Chapter(results.title, answer(results), [*filter(None, sections)])


def as_html(directory: RunDirectory, chapters: list[Chapter]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # As an image, an SVG can run no script and clash with no other's ids.
    environment.filters["svg"] = lambda chart: _base64(render(chart, "svg"))
    script = _asset("page.js")
    return environment.from_string(_asset("page.html")).render(
        generator=GENERATOR,
        chapters=chapters,
        ranks=rank_tables(directory.board),
        problems=directory.problems,
        version=version("lm_eval_icl_select"),
        style=_asset("page.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()

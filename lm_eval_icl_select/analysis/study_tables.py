"""A study's results formatted as tables, for the terminal, the report and CSV."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from lm_eval_icl_select.analysis.text import (
    Scale,
    TextTable,
    join_nonempty,
    pluralize,
    short_count,
    significance,
    significance_notes,
    to_csv,
)
from lm_eval_icl_select.storage.study_file import StudyFile


def footnotes(studies: Sequence[StudyFile]) -> list[str]:
    """Return the notes that explain the tables of `studies`, and none that they do not need."""
    verdicts = {significance(finding) for study in studies for finding in study.findings}
    notes = significance_notes(verdicts, "the difference")
    return [*notes, "Confidence intervals (CI) are not corrected."] if notes else []


def study_setting(study: StudyFile) -> str:
    """Describe the study's setting, as in `4-shot, 200 test rows, 7 seeds`."""
    shots = "/".join(map(str, study.num_fewshot)) + "-shot"
    seeds = pluralize(len(study.seeds), "seed") if study.seeds else ""
    return join_nonempty(shots, study.variant, pluralize(study.rows, f"{study.split} row"), seeds)


def points_table(study: StudyFile) -> TextTable:
    """Return the table of every value that the study measured."""
    scale, points = Scale(study.is_share_right), study.points
    columns = [
        ("Selector" if study.selectors else "Measure", [point.series for point in points]),
        (study.level_name, [point.level for point in points]),
    ]
    if any(point.text for point in points):
        columns.append(("Example", [_shorten(point.text or "") for point in points]))
    text_columns = len(columns)
    if study.name == "budget":
        columns.append(("Tokens", [short_count(point.x or 0) for point in points]))
    intervals = [scale.interval(point.interval, "", _decimals(study)) for point in points]
    means = [scale.number(point.mean) for point in points]
    headers, cells = zip(*columns, (study.value_name, means), ("95% CI", intervals), strict=True)
    title = f"{study.name}: {study.model}, {study.template}, {study_setting(study)}"
    return TextTable(title, headers, list(zip(*cells, strict=True)), text_columns)


def findings_table(study: StudyFile) -> TextTable:
    """Return the table of the differences that the study tested."""
    scale, rows = Scale(study.is_share_right), []
    for finding in study.findings:
        difference = scale.number(finding.difference, "+")
        interval = scale.interval(finding.interval, "+", _decimals(study))
        rows.append([finding.name, difference, interval, significance(finding)])
    return TextTable("", ("Comparison", "Difference", "95% CI", "Significant"), rows)


def examples_table(study: StudyFile, max_rows: int | None = None) -> TextTable:
    """Return the table of each example's influence at each position in the prompt."""
    scale, rows = Scale(study.is_share_right), []
    largest_first = sorted(study.examples, key=lambda example: -max(map(abs, example.influences)))
    for example in largest_first[:max_rows]:
        influences = (scale.number(influence, "+") for influence in example.influences)
        rows.append([_shorten(f"{example.text} {example.answer}"), *influences])
    title = f"Influence by position: {len(rows)} of {len(study.examples)} examples, largest first"
    return TextTable(title, ("Example", *map(str, range(1, study.num_fewshot[0] + 1))), rows)


def points_as_csv(study: StudyFile) -> str:
    """Return the measured values as CSV, with a column for each seed."""
    return to_csv(
        _study_columns(study)
        | point.model_dump(exclude={"by_seed", "example_ids"})
        | {f"seed_{seed}": value for seed, value in point.by_seed.items()}
        for point in study.points
    )


def findings_as_csv(study: StudyFile) -> str:
    """Return the tested differences as CSV."""
    return to_csv(_study_columns(study) | finding.model_dump() for finding in study.findings)


def examples_as_csv(study: StudyFile) -> str:
    """Return the examples' influences as CSV, with a column for each position."""
    return to_csv(
        example.model_dump(exclude={"influences"})
        | {f"position_{position}": value for position, value in enumerate(example.influences, 1)}
        for example in study.examples
    )


def _study_columns(study: StudyFile) -> dict[str, object]:
    return {"study": study.name, "model": str(study.model), "template": study.template}


def _decimals(study: StudyFile) -> int:
    """Return the decimals of an interval. A study with no seeds measures small influences."""
    return 0 if study.seeds else 1


def _shorten(text: str) -> str:
    """Shorten an example in the middle, because its last word is its answer."""
    *start, last = text.split() or [""]
    return f"{textwrap.shorten(' '.join(start), 40, placeholder=' …')} {last[-20:]}".strip()

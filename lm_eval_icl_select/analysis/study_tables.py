"""A study as tables of text, for the terminal, the report and CSV alike."""

from __future__ import annotations

import textwrap

from lm_eval_icl_select.analysis.text import (
    Scale,
    TextTable,
    pluralize,
    short_count,
    to_csv,
    verdict,
)
from lm_eval_icl_select.storage.study_file import Point, StudyFile

STUDY_LEGEND = (
    "Intervals are 95%, uncorrected. Stands: whether a difference holds once corrected for all "
    'comparisons (Holm, 5%). "prompt only": these examples differ, but so might a lucky or '
    "unlucky draw."
)


def study_setting(study: StudyFile) -> str:
    ks = "/".join(map(str, study.num_fewshot))
    counts = [pluralize(study.rows, f"{study.split} row")]
    counts += [pluralize(len(study.seeds), "seed")] * bool(study.seeds)
    return ", ".join(filter(None, [f"k={ks}", study.variant, *counts]))


def points_table(study: StudyFile) -> TextTable:
    scale, has_text = Scale(study.is_share_right), any(one.text for one in study.points)
    has_tokens = study.name == "budget"

    def cells(point: Point) -> tuple[str, ...]:
        return (
            point.series,
            point.level,
            *[_middle_cut(point.text or "")] * has_text,
            *[short_count(point.x or 0)] * has_tokens,
            scale.number(point.mean),
            scale.interval(point.interval, decimals=int(not study.seeds)),
        )

    headers = (
        "Selector" if study.selectors else "Measure",
        study.level_name,
        *["Example"] * has_text,
        *["Tokens"] * has_tokens,
        study.value_name,
        "Interval",
    )
    title = f"{study.name}: {study.model}, {study.template}, {study_setting(study)}"
    return TextTable(title, headers, [*map(cells, study.points)], 2 + has_text)


def findings_table(study: StudyFile) -> TextTable:
    scale = Scale(study.is_share_right)
    rows: list[tuple[str, ...]] = [
        (
            one.name,
            scale.number(one.difference, "+"),
            scale.interval(one.interval, "+", int(not study.seeds)),
            verdict(one.p_value, one.prompt_p_value),
        )
        for one in study.findings
    ]
    return TextTable("", ("Comparison", "Difference", "Interval", "Stands"), rows)


def examples_table(study: StudyFile, most: int | None = None) -> TextTable:
    scale, places = Scale(study.is_share_right), range(1, study.num_fewshot[0] + 1)
    examples = sorted(study.examples, key=lambda one: -max(map(abs, one.influences)))[:most]
    rows: list[tuple[str, ...]] = [
        (
            _middle_cut(f"{one.text} {one.answer}"),
            *(scale.number(influence, "+") for influence in one.influences),
        )
        for one in examples
    ]
    title = (
        f"Influence at each position: {len(rows)} of {len(study.examples)} examples, largest first"
    )
    return TextTable(title, ("Example", *map(str, places)), rows)


def points_as_csv(study: StudyFile) -> str:
    return to_csv(
        {
            **_context(study),
            **point.model_dump(exclude={"by_seed", "example_ids"}),
            **{f"seed_{seed}": value for seed, value in point.by_seed.items()},
        }
        for point in study.points
    )


def findings_as_csv(study: StudyFile) -> str:
    return to_csv({**_context(study), **finding.model_dump()} for finding in study.findings)


def examples_as_csv(study: StudyFile) -> str:
    return to_csv(
        {
            **example.model_dump(exclude={"influences"}),
            **{f"position_{at}": value for at, value in enumerate(example.influences, 1)},
        }
        for example in study.examples
    )


def _context(study: StudyFile) -> dict[str, object]:
    return {"study": study.name, "model": str(study.model), "template": study.template}


def _middle_cut(text: str) -> str:
    """The end of an example is its answer."""
    *start, last = text.split() or [""]
    return f"{textwrap.shorten(' '.join(start), 40, placeholder=' …')} {last[-20:]}".strip()

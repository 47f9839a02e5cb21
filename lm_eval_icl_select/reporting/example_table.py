"""The report's interactive table of examples, in which the most harmful are marked for review."""

from __future__ import annotations

from statistics import median

from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import describe_run, score_warnings
from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoredExample, ScoreFile

_MEASURES_OF_HARM = ("influence", "datamodel", "one_shot")


def examples_section(results: TaskResults) -> Section | None:
    """Return the table of examples, or None if no example has a score."""
    if not results.current:
        return None
    files, harm_scores = _without_mirrored(results.current), results.newest(*_MEASURES_OF_HARM)
    if harm_scores is None:
        text = ["These scores do not show which examples are harmful. To find those, run:"]
        offer = Panel("Harmful examples", text, command=results.command("score", "influence"))
        return Section("Examples", panels=[offer], examples=_table_data(files, []))
    harmful = _most_harmful(harm_scores)
    note = (
        f"Marked for review: the {pluralize(len(harmful), 'example')} in the bottom quintile by "
        f"{harm_scores.num_fewshot}-shot {harm_scores.method}. The model did worse with them in "
        "the prompt. A wrong label may be the cause, but often is not."
    )
    if (signal := results.noise_check(harm_scores).signal) is None:
        note += " These scores have not been checked against noise."
    elif not signal.is_signal:
        note += " These scores are indistinguishable from noise, so the marks mean little yet."
    # The table opens with the scores that the marks come from.
    files.sort(key=lambda file: _run_key(file) != _run_key(harm_scores))
    return Section("Examples", [note], examples=_table_data(files, harmful))


def _table_data(files: list[ScoreFile], harmful: list[ScoredExample]) -> dict[str, object]:
    """Return the data for page.js: each example once, and for each file a view of its scores."""
    marked = {(example.id, example.answer) for example in harmful}
    indices: dict[tuple[str, str | None], int] = {}
    examples: list[list[object]] = []
    views = []
    for file in files:
        rows = []
        for row in file.examples:
            if (key := (row.id, row.answer)) not in indices:
                indices[key] = len(examples)
                examples.append([row.text, row.answer or "", row.place or "", key in marked])
            rows.append([indices[key], _rounded(row.score), _rounded(row.stderr), row.count])
        note = " ".join([f"Score: {file.score_name}.", *describe_run(file), *score_warnings(file)])
        views.append({"name": f"{file.selector}, {file.setting}", "note": note, "rows": rows})
    return {"examples": examples, "views": views}


def _most_harmful(scores: ScoreFile) -> list[ScoredExample]:
    """Return the bottom quintile, without any example that is no worse than a neutral one."""
    by_id = scores.by_id
    neutral = median(by_id.values()) if scores.method == "one_shot" else 0
    harmful = [example for example in scores.examples if by_id.get(example.id, neutral) < neutral]
    return sorted(harmful, key=lambda example: by_id[example.id])[: max(len(by_id) // 5, 1)]


def _without_mirrored(files: list[ScoreFile]) -> list[ScoreFile]:
    """Drop each `_neg` file that only lists the scores of its positive selector in reverse."""
    positives = {_run_key(file) for file in files if not is_negative(file.selector)}
    return [
        file
        for file in files
        if not is_negative(file.selector) or file.ordered_set or _run_key(file) not in positives
    ]


def _run_key(scores: ScoreFile) -> object:
    return scores.method, scores.num_fewshot, scores.measurement_key


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")

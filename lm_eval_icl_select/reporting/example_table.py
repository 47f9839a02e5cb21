"""The table of all examples, with the most harmful marked for review."""

from __future__ import annotations

from statistics import median
from typing import Any

from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import coverage, warnings_about
from lm_eval_icl_select.analysis.text import pluralize
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoredExample, ScoreFile

_MEASURES_OF_HARM = ("influence", "datamodel", "one_shot")


def examples(results: TaskResults) -> Section | None:
    if not results.current:
        return None
    judge = results.newest(*_MEASURES_OF_HARM)
    marked = {(one.id, one.answer) for one in _most_harmful(judge)} if judge else set()
    numbers: dict[tuple[str, str | None], int] = {}
    shown: list[list[object]] = []
    views = []
    for scores in sorted(
        _without_twins(results), key=lambda one: not (judge and _run(one) == _run(judge))
    ):
        for one in scores.examples:
            if (key := (one.id, one.answer)) not in numbers:
                numbers[key] = len(shown)
                shown.append([one.text, one.answer or "", one.place or "", key in marked])
        views.append(_view(scores, numbers))
    data = {"examples": shown, "views": views}
    if judge is None:
        text = ["These scores do not measure harm, so none is marked for review. Influences do:"]
        offer = Panel("Harmful examples", text, command=results.command("score", "influence"))
        return Section("Examples", panels=[offer], examples=data)
    marks = (
        f"Marked for review: the {pluralize(len(marked), 'example')} in the bottom fifth by "
        f"{judge.method} at k={judge.num_fewshot}. The model did worse with them. A wrong label "
        "may be the cause, but often is not."
    )
    if (signal := results.check_of(judge).signal) is None:
        marks += " These scores have not been checked against noise."
    elif not signal.is_signal:
        marks += " These scores cannot be told from noise, so the marks mean little yet."
    return Section("Examples", [marks], examples=data)


def _most_harmful(scores: ScoreFile) -> list[ScoredExample]:
    scored = sorted((one for one in scores.examples if one.score is not None), key=_score)
    harmless = median(map(_score, scored)) if scores.method == "one_shot" else 0
    return [one for one in scored[: max(len(scored) // 5, 1)] if _score(one) < harmless]


def _without_twins(results: TaskResults) -> list[ScoreFile]:
    """A negative selector lists the scores of its positive one, backwards."""
    positives = {_run(one) for one in results.current if not is_negative(one.selector)}
    return [
        one
        for one in results.current
        if not is_negative(one.selector) or one.ordered_set or _run(one) not in positives
    ]


def _run(scores: ScoreFile) -> object:
    return scores.method, scores.num_fewshot, scores.evidence


def _view(scores: ScoreFile, numbers: dict[tuple[str, str | None], int]) -> dict[str, Any]:
    return {
        "name": f"{scores.selector}, {scores.setting}",
        "note": " ".join(
            [f"Score: {scores.score_name}.", _capital(coverage(scores)), *warnings_about(scores)]
        ),
        "rows": [
            [numbers[one.id, one.answer], _rounded(one.score), _rounded(one.stderr), one.count]
            for one in scores.examples
        ],
    }


def _score(example: ScoredExample) -> float:
    return example.score or 0.0


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")

"""The table of all examples, with the most harmful marked for review."""

from __future__ import annotations

from statistics import median
from typing import Any

from lm_eval_icl_select.analysis.ranking import is_negative
from lm_eval_icl_select.analysis.score_notes import coverage, warnings_about
from lm_eval_icl_select.analysis.text import counted
from lm_eval_icl_select.reporting.cases import Case
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.scores import ScoredExample, ScoreFile

MEASURES_OF_HARM = ("influence", "datamodel", "one_shot")


def examples(case: Case, is_noise: bool) -> Section | None:
    """`is_noise` is the verdict on the run that the marks come from."""
    if not case.current:
        return None
    judge = case.newest(*MEASURES_OF_HARM)
    marked = {(one.id, one.answer) for one in _most_harmful(judge)} if judge else set()
    numbers: dict[tuple[str, str | None], int] = {}
    shown: list[list[object]] = []
    views = []
    for scores in sorted(
        _without_twins(case), key=lambda one: not (judge and _run(one) == _run(judge))
    ):
        for one in scores.examples:
            if (key := (one.id, one.answer)) not in numbers:
                numbers[key] = len(shown)
                shown.append([one.text, one.answer or "", one.place or "", key in marked])
        views.append(_view(scores, numbers))
    data = {"examples": shown, "views": views}
    if judge is None:
        text = ["These scores do not measure harm, so none is marked for review. Influences do:"]
        offer = Panel("Harmful examples", text, command=case.command("score", "influence"))
        return Section("Examples", panels=[offer], examples=data)
    marks = (
        f"Marked for review: the {counted(len(marked), 'example')} in the bottom fifth by "
        f"{judge.method} at k={judge.num_fewshot}. A wrong label is one cause of harm, and not "
        "the only one."
    )
    doubt = " These scores cannot be told from noise, so the marks mean little yet." * is_noise
    return Section("Examples", [marks + doubt], examples=data)


def _most_harmful(scores: ScoreFile) -> list[ScoredExample]:
    scored = sorted((one for one in scores.examples if one.score is not None), key=_score)
    harmless = median(map(_score, scored)) if scores.method == "one_shot" else 0
    return [one for one in scored[: max(len(scored) // 5, 1)] if _score(one) < harmless]


def _without_twins(case: Case) -> list[ScoreFile]:
    """A negative selector lists the scores of its positive one, backwards."""
    positives = {_run(one) for one in case.current if not is_negative(one.selector)}
    return [
        one
        for one in case.current
        if not is_negative(one.selector) or one.ordered_set or _run(one) not in positives
    ]


def _run(scores: ScoreFile) -> object:
    made = scores.made
    return scores.method, scores.num_fewshot, *made.runs, made.metric, made.subsets


def _view(scores: ScoreFile, numbers: dict[tuple[str, str | None], int]) -> dict[str, Any]:
    format, metric = scores.prompt_format, scores.made.metric
    words = ("chat" * bool(format.chat_template), "instruction" * bool(format.system_instruction))
    return {
        "name": ", ".join(
            filter(None, [scores.selector, f"k={scores.num_fewshot}", metric, *words])
        ),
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

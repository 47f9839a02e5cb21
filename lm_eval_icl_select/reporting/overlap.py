"""Whether models agree on the best and the worst examples."""

from __future__ import annotations

from lm_eval_icl_select.analysis.overlap import top_overlap
from lm_eval_icl_select.analysis.text import TextTable
from lm_eval_icl_select.reporting.cases import Case
from lm_eval_icl_select.reporting.charts import Mark, intervals
from lm_eval_icl_select.reporting.panels import Panel
from lm_eval_icl_select.scores import ScoreFile

_TITLE = "Overlap with other models"
# With each, 1 if a high score is good. Similarity is left out, since no model changes it.
_METHODS = {
    "influence": 1,
    "datamodel": 1,
    "one_shot": 1,
    "cbs_maxig": -1,
    "maxig": -1,
    "perplexity": -1,
}


def overlap(case: Case) -> Panel:
    marks: list[Mark] = []
    rows: list[tuple[str, ...]] = []
    for other in case.archive.cases:
        if other is case or other.template != case.template:
            continue
        for method, direction in _METHODS.items():
            own, theirs = case.newest(method), other.newest(method)
            if not (own and theirs):
                continue
            for end, sign in (("best", direction), ("worst", -direction)):
                if found := top_overlap(_signed(own, sign), _signed(theirs, sign)):
                    level, percent = f"{other.model}, {end}", 100 / found.size
                    shared, span = (
                        found.shared * percent,
                        [x * percent for x in found.chance_interval],
                    )
                    marks.append(Mark("shared", level, shared, [shared, shared]))
                    marks.append(
                        Mark("by chance, with 95% range", level, found.chance * percent, span)
                    )
                    cells = (
                        f"{found.shared} of {found.size}",
                        f"{found.chance:.1f}",
                        f"{found.p_value:.2g}",
                    )
                    rows.append((other.model, f"{end} by {method}", *cells))
            break
    if not rows:
        like = case.newest(*_METHODS)
        command = case.command("score", like.method if like else "influence", like)
        text = ["This needs two models' scores for one pool. Run it with another --model_args too:"]
        return Panel(_TITLE, text, command=command)
    text = [
        "How many of this model's best and worst fifth are in the other's too. p is the chance of "
        "so many or more if the two were unrelated."
    ]
    table = TextTable("", ("Model", "Fifth", "Shared", "Chance", "p"), rows, 2)
    return Panel(
        _TITLE, text, intervals("overlap", marks, "Examples in common (%)", "Model"), [table]
    )


def _signed(scores: ScoreFile, sign: int) -> dict[str, float]:
    return {id: sign * score for id, score in scores.by_id.items()}

"""Influence against an example's length, perplexity and similarity to dev."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lm_eval_icl_select.analysis.subsets import correlation
from lm_eval_icl_select.reporting.charts import scatter_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_TITLE = "What goes with influence?"
_AXES = {
    "length": "Length, in characters",
    "perplexity": "Perplexity (log scale)",
    "similarity": "Mean cosine to the dev rows",
}


def traits(results: TaskResults) -> Section | None:
    if (influence := results.newest("influence", "datamodel")) is None:
        return None
    lengths = {one.id: len(one.text) + len(one.answer or "") for one in influence.examples}
    panels = [_against(influence, "length", lengths)]
    for name in ("perplexity", "similarity"):
        # The newest may be of another pool.
        files = [
            one.by_id for one in results.scores if one.method == name and _suits(one, influence)
        ]
        if files:
            panels.append(_against(influence, name, files[0]))
        else:
            command = results.command("score", name, influence)
            panels.append(Panel(name.capitalize(), ["To measure it, run:"], command=command))
    text = "R² is the share of the scores' variance that a straight line explains."
    return Section(_TITLE, [text], panels)


def _suits(scores: ScoreFile, influence: ScoreFile) -> bool:
    return 2 * len(scores.by_id.keys() & influence.by_id.keys()) > influence.made.scored


def _against(influence: ScoreFile, name: str, values: Mapping[str, float]) -> Panel:
    pairs = [(values[id], score) for id, score in influence.by_id.items() if id in values]
    (xs, ys), is_log = np.array(pairs).T, name == "perplexity"
    r = correlation(np.log(xs) if is_log else xs, ys)
    title = f"{name.capitalize()}: " + ("nothing varies" if r is None else f"R² = {r**2:.2f}")
    chance = f"With {len(xs):,} examples, chance gives {1 / max(len(xs) - 1, 1):.2g} on average."
    y_name = f"{str(influence.score_name).capitalize()} at k={influence.num_fewshot}"
    return Panel(title, [chance], scatter_chart(name, xs, ys, _AXES[name], y_name, is_log))

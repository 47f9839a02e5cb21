"""The report's section on how influence correlates with length, perplexity and similarity."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lm_eval_icl_select.analysis.subsets import correlation
from lm_eval_icl_select.reporting.charts import scatter_chart
from lm_eval_icl_select.reporting.panels import Panel, Section
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.storage.score_file import ScoreFile

_TITLE = "What correlates with influence?"
_AXES = {
    "length": "Length, in characters",
    "perplexity": "Perplexity (log scale)",
    "similarity": "Mean cosine similarity to the dev rows",
}


def correlations_section(results: TaskResults) -> Section | None:
    """Return a scatter plot for each property, or None if there are no influence scores."""
    if (influence := results.newest("influence", "datamodel")) is None:
        return None
    lengths = {row.id: len(row.text) + len(row.answer or "") for row in influence.examples}
    panels = [_scatter_panel(influence, "length", lengths)]
    for name in ("perplexity", "similarity"):
        # The file in use may be for another pool, so look through all of them.
        candidates = (file.by_id for file in results.scores if file.method == name)
        if matching := [values for values in candidates if _covers_most(values, influence)]:
            panels.append(_scatter_panel(influence, name, matching[0]))
        else:
            command = results.command("score", name, influence)
            panels.append(Panel(name.capitalize(), ["To measure it, run:"], command=command))
    text = "R² is the fraction of the variance in influence that a straight line explains."
    return Section(_TITLE, [text], panels)


def _covers_most(values: Mapping[str, float], influence: ScoreFile) -> bool:
    """Whether `values` has more than half of the examples that have an influence score."""
    return 2 * len(values.keys() & influence.by_id.keys()) > influence.made.scored


def _scatter_panel(influence: ScoreFile, name: str, values: Mapping[str, float]) -> Panel:
    pairs = [(values[id], score) for id, score in influence.by_id.items() if id in values]
    (xs, ys), is_log = np.array(pairs).T, name == "perplexity"
    r = correlation(np.log(xs) if is_log else xs, ys)
    title = f"{name.capitalize()}: " + ("no variation" if r is None else f"R² = {r**2:.2f}")
    chance = f"With {len(xs):,} examples, chance gives a mean R² of {1 / max(len(xs) - 1, 1):.2g}."
    y_name = f"{str(influence.score_name).capitalize()}, {influence.num_fewshot}-shot"
    return Panel(title, [chance], scatter_chart(name, xs, ys, _AXES[name], y_name, is_log))

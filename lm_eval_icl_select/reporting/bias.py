"""The template's bias, before and after calibration (Liu and Wang 2023, Fig. 3)."""

from __future__ import annotations

import numpy as np
from scipy.special import softmax

from lm_eval_icl_select.reporting.charts import ChartPoint, interval_chart
from lm_eval_icl_select.reporting.panels import Panel
from lm_eval_icl_select.reporting.task_results import TaskResults
from lm_eval_icl_select.selectors.base import Recorded
from lm_eval_icl_select.selectors.maxig import template_calibrators
from lm_eval_icl_select.storage.run_log import RunLog

_TITLE = "Template bias"
_MAX_LABELS = 15
_SERIES = ("content-free input", "pool, before calibration", "pool, after calibration")


def template_bias(results: TaskResults) -> Panel:
    scores = results.newest("cbs_maxig", "cbs_max_entropy")
    runs = [results.directory.from_log(id, _whole) for id in scores.made.runs] if scores else []
    zero_shot, content_free = runs or (None, None)
    calibrators = template_calibrators(content_free) if content_free else {}
    answers = [
        (one.choices, logs)
        for one, logs in (zero_shot.by_query() if zero_shot else ())
        if one.choices in calibrators
    ]
    if not answers:
        text = [
            "Which labels the model favours when it is asked nothing. For multiple choice, run:"
        ]
        return Panel(_TITLE, text, command=results.command("score", "cbs_maxig", scores))

    # Each question's choices go in the order that the template favours them.
    width = min(_MAX_LABELS, *(len(choices) for choices, _ in answers))
    shares, wins = [], []
    for choices, logs in answers:
        calibrator = calibrators[choices]
        order = np.argsort(calibrator.log_bias, kind="stable")[::-1]
        three = softmax([calibrator.log_bias, logs, calibrator.calibrate(logs)], axis=1)[:, order]
        shares.append(100 * three[:, :width])
        wins.append(three.argmax(axis=1) == 0)
    names = [f"choice {place} by bias" for place in range(1, width + 1)]
    if len(calibrators) == 1:
        names = [choices[index] for index in order[:width]]
    means, ends = np.mean(shares, axis=0), np.percentile(shares, [10, 90], axis=0)
    marks = [
        ChartPoint(series, name, means[line, column], ends[:, line, column].tolist())
        for line, series in enumerate(_SERIES)
        for column, name in enumerate(names)
    ]
    _, before, after = np.mean(wins, axis=0)
    favourite = f"“{names[0]}”" if len(calibrators) == 1 else "its favourite choice"
    text = [
        f"Asked nothing, the model gives {favourite} {means[0, 0]:.0f}% of the probability. With "
        f"no examples it predicts that for {before:.0%} of the pool, and after calibration for "
        f"{after:.0%}. Dots are means, and bars span the middle 80% of the pool."
    ]
    return Panel(
        _TITLE,
        text,
        interval_chart("template-bias", marks, "Probability (%)", "Label"),
        is_wide=True,
    )


def _whole(log: RunLog) -> Recorded:
    measurements = list(log.first(len(log)))
    return Recorded(log.header.queries, lambda: measurements)

"""The report's panel on label bias before and after calibration (Liu and Wang 2023, Fig. 3)."""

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


def template_bias_panel(results: TaskResults) -> Panel:
    """Return the chart of the labels' probabilities, or the command that measures them."""
    scores = results.newest("cbs_maxig", "cbs_max_entropy")
    runs = [results.reader.from_log(id, _read_run) for id in scores.made.runs] if scores else []
    zero_shot, content_free = runs or (None, None)
    calibrators = template_calibrators(content_free) if content_free else {}
    answers = [
        (query.choices, logprobs)
        for query, logprobs in (zero_shot.by_query() if zero_shot else ())
        if query.choices in calibrators
    ]
    if not answers:
        text = ["To see which labels the model favours on an empty multiple-choice input, run:"]
        return Panel(_TITLE, text, command=results.command("score", "cbs_maxig", scores))

    label_count = min(_MAX_LABELS, *(len(choices) for choices, _ in answers))
    percentages, predicts_favourite = [], []
    for choices, logprobs in answers:
        calibrator = calibrators[choices]
        # Sort each question's choices by bias, so that the model's favourite comes first.
        order = np.argsort(calibrator.log_bias, kind="stable")[::-1]
        by_series = [calibrator.log_bias, logprobs, calibrator.calibrate(logprobs)]
        probabilities = softmax(by_series, axis=1)[:, order]
        percentages.append(100 * probabilities[:, :label_count])
        predicts_favourite.append(probabilities.argmax(axis=1) == 0)
    if len(calibrators) == 1:  # All questions have the same choices.
        names = [choices[index] for index in order[:label_count]]
        favourite = f"“{names[0]}”"
    else:
        names = [f"choice {rank} by bias" for rank in range(1, label_count + 1)]
        favourite = "its favourite choice"
    means, bounds = np.mean(percentages, axis=0), np.percentile(percentages, [10, 90], axis=0)
    points = [
        ChartPoint(series, name, means[row, column], bounds[:, row, column].tolist())
        for row, series in enumerate(_SERIES)
        for column, name in enumerate(names)
    ]
    _, before, after = np.mean(predicts_favourite, axis=0)
    text = [
        f"On a content-free input, the model gives {favourite} {means[0, 0]:.0f}% of the "
        f"probability. Zero-shot, it predicts that label for {before:.0%} of the pool, and after "
        f"calibration for {after:.0%}. Dots are means, and bars span the middle 80% of the pool."
    ]
    chart = interval_chart("template-bias", points, "Probability (%)", "Label")
    return Panel(_TITLE, text, chart, is_wide=True)


def _read_run(log: RunLog) -> Recorded:
    """Read the whole log into memory, so that the run can be used after the log is closed."""
    measurements = list(log.first(len(log)))
    return Recorded(log.header.queries, lambda: measurements)

"""The check of whether a run of random subsets measured more than noise, made from its log."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lm_eval_icl_select.analysis.metrics import LOGLIKELIHOOD_METRICS, Metric
from lm_eval_icl_select.analysis.signal import Signal, detect_signal
from lm_eval_icl_select.analysis.subsets import SubsetTable
from lm_eval_icl_select.storage.run_log import RunHeader, RunLog
from lm_eval_icl_select.storage.score_file import ScoreFile


@dataclass(frozen=True)
class NoiseCheck:
    """A score file, the subsets that it was made from, and the result of testing them for signal.

    `header` and `table` are None without a usable log. `signal` is also None if the run is too
    short to be tested.
    """

    scores: ScoreFile
    header: RunHeader | None = field(default=None, repr=False)
    table: SubsetTable | None = None
    signal: Signal | None = None

    def half_influences(self, parity: int) -> dict[str, float]:
        """Return the influences by example id, from the even (0) or the odd (1) subsets alone."""
        if not (self.header and self.table and self.signal):
            return {}
        pairs = zip(self.header.pool, self.table[parity::2].influences().tolist(), strict=True)
        return {example.id: value for example, value in pairs if np.isfinite(value)}


def check_noise(scores: ScoreFile, log: RunLog) -> NoiseCheck | None:
    """Test the run behind `scores` for signal. None if `log` cannot reproduce that run."""
    count, header = scores.made.subsets or 0, log.header
    if len(log) < count or (scores.subset_metrics and len(scores.subset_metrics) != count):
        return None
    if scores.subset_metrics:
        stored_metrics = iter(scores.subset_metrics)
        table = SubsetTable.of(log.first(count), lambda _: next(stored_metrics), len(header.pool))
    elif header.settings.get("responses"):  # Only the task's own code can compute the metric.
        return None
    else:
        metric = LOGLIKELIHOOD_METRICS.get(scores.made.metric or "", Metric)(header.queries)
        table = SubsetTable.of(log.first(count), metric.overall, len(header.pool))
    return NoiseCheck(scores, header, table, detect_signal(table))

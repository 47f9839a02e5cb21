"""Each run of subsets, read back from its log and checked for noise."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lm_eval_icl_select.analysis.metrics import Metric, Probability
from lm_eval_icl_select.analysis.signal import Signal, signal_in
from lm_eval_icl_select.analysis.subsets import SubsetTable
from lm_eval_icl_select.storage.run_log import RunHeader, RunLog
from lm_eval_icl_select.storage.score_file import ScoreFile


@dataclass(frozen=True)
class NoiseCheck:
    scores: ScoreFile
    header: RunHeader | None = field(default=None, repr=False)
    table: SubsetTable | None = None
    signal: Signal | None = None

    def half(self, which: int) -> dict[str, float]:
        """By id, the influences from the even subsets or from the odd ones."""
        if not (self.header and self.table and self.signal):
            return {}
        pairs = zip(self.header.pool, self.table[which::2].influences().tolist(), strict=True)
        return {example.id: value for example, value in pairs if np.isfinite(value)}


def check(scores: ScoreFile, log: RunLog) -> NoiseCheck | None:
    """None if the log does not give what the scores were made from."""
    count, header, stored = scores.made.subsets or 0, log.header, iter(scores.subset_metrics or ())
    if len(log) < count or len(scores.subset_metrics or range(count)) != count:
        return None
    if scores.subset_metrics:
        table = SubsetTable.of(log.first(count), lambda _: next(stored), len(header.pool))
    elif header.settings.get("responses"):  # Only the task's own code can judge them.
        return None
    else:
        metric = (Probability if scores.made.metric == Probability.name else Metric)(header.queries)
        table = SubsetTable.of(log.first(count), metric.overall, len(header.pool))
    return NoiseCheck(scores, header, table, signal_in(table))

"""The selectors, by name. Each takes evidence and gives one estimate an example."""

from __future__ import annotations

from dataclasses import replace

from lm_eval_icl_select.selectors.base import Selector
from lm_eval_icl_select.selectors.influence import INFLUENCE
from lm_eval_icl_select.selectors.maxig import CBS_MAXIG, MAXIG

SELECTORS: dict[str, Selector] = {
    "random": Selector(score=None, score_name=None, needs=(), reads_labels=True),
    "influence": INFLUENCE,
    "influence_neg": replace(INFLUENCE, picks_worst=True),
    "maxig": MAXIG,
    "cbs_maxig": CBS_MAXIG,
}

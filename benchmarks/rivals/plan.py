"""Which methods the benchmark measures on which cells, in the order that it measures them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from rivals.data import DATA_SETS
from rivals.methods import FEW_ROWS, METHODS, Cell

SMALL, CHAT, LARGE = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M-Instruct", "1.7B"))
DEVELOPMENT_SETS = ("trec", "sst2")
"""The data sets on whose training rows `search` was developed."""

_FIXED_PROMPTS = [
    *("dspy", "dspy, fitted", "zero-shot", "random", "random, fitted"),
    *("search, half the tokens", "search"),
]
_CALIBRATED_SEARCH = "search, acc_calibrated"
STRATEGIES = ["zero-shot", "search", "bm25", "knn", "search_knn"]
"""The methods that `auto` chooses among."""
_RIVALS_OF_AUTO = ["knn, neighbours' vote", "random, fitted", "cbs_maxig"]

# DSPy measures each prompt on all its rows, so it is left out where the training set is whole.
_PLAN = [
    (
        SMALL,
        DATA_SETS,
        1,
        FEW_ROWS,
        [*_FIXED_PROMPTS, _CALIBRATED_SEARCH, "cbs_maxig", "bm25", "knn"],
    ),
    (SMALL, DATA_SETS, 1, None, ["random", *STRATEGIES, "auto", *_RIVALS_OF_AUTO]),
    (CHAT, ("trec", "sst2"), 1, FEW_ROWS, _FIXED_PROMPTS),
    (LARGE, ("trec",), 1, FEW_ROWS, _FIXED_PROMPTS),
    (SMALL, ("trec", "sst2"), 2, FEW_ROWS, [*_FIXED_PROMPTS, _CALIBRATED_SEARCH]),
]


def planned() -> Iterator[tuple[Cell, str]]:
    """Yield each cell with the name of each method to measure on it."""
    for model, data_sets, pool, labelled, methods in _PLAN:
        for data_set, name in product(data_sets, methods):
            if not (METHODS[name].needs_choices and DATA_SETS[data_set].max_gen_toks):
                yield Cell(model, data_set, pool, labelled), name

"""`icl-select demo`: run `compare` on the data set that ships with the package."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.commands.compare import Comparison, compare
from lm_eval_icl_select.core.shell import SMALL_MODEL
from lm_eval_icl_select.core.specs import CompareSpec, ScoreSpec
from lm_eval_icl_select.storage.store import Store

_SELECTORS = ("influence", "influence_neg", "best_set", "cbs_maxig")


def demo(model: Model = SMALL_MODEL, dir: str | Path | None = None) -> Comparison:
    """Compare `auto` and five other selectors with random examples on a small bundled task.

    Args:
        model: A `ModelSpec` or a loaded lm-eval `LM`. Default: a small model that runs on a CPU.
        dir: The run directory. Default: `demo` inside the usual one.

    Returns:
        The comparison, as from `compare`.

    Raises:
        ModelError: The model fails to load.
        StorageError: The run directory cannot be written.
    """
    spec = demo_spec(dir)
    # `auto` and `search` run separately, at their default cost. The others stop at fewer subsets.
    full_length = replace(spec.scoring, selectors=("auto", "search"), subsets=None)
    searches = compare(model, replace(spec, scoring=full_length, report=False))
    others = compare(model, spec)
    scores, failures = searches.scores + others.scores, searches.failures + others.failures
    return replace(others, scores=scores, failures=failures)


def demo_spec(dir: str | Path | None) -> CompareSpec:
    """Return the settings that the demo uses for every selector but `auto` and `search`."""
    # In a folder of its own, so that it stays off the user's leaderboard.
    folder = dir or Store().root / "demo"
    scoring = ScoreSpec("icl_demo", _SELECTORS, subsets=72, dir=folder)
    # With k given, `auto` shows as many examples as the others, and shares the log of `search`.
    return CompareSpec(scoring, num_fewshot=[4], seeds=3)

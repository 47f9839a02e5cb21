"""`icl-select demo`: score and evaluate on the messages that ship with the package."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_icl_select.commands.score import score
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.harness.evaluation import accuracies
from lm_eval_icl_select.harness.models import load_model, with_defaults
from lm_eval_icl_select.scores import StoredScores
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM

DEFAULT_MODEL = ModelSpec("hf", {"pretrained": "HuggingFaceTB/SmolLM2-135M"})
SEEDS = (42, 51, 56)
_TASKS = ("demo_influence", "demo_random", "demo_influence_neg")
_SUBSETS = 72


@dataclass(frozen=True)
class DemoResult:
    influences: StoredScores
    accuracy: dict[str, list[float]]
    """For each task, the test accuracy at each of `SEEDS`."""


def demo(model: LM | ModelSpec = DEFAULT_MODEL, dir: str | Path | None = None) -> DemoResult:
    store = Store(dir)
    store.check_writable()
    lm = load_model(with_defaults(model) if isinstance(model, ModelSpec) else model)
    influences, *_ = score(lm, ScoreSpec(_TASKS, subsets=_SUBSETS, dir=store.root))
    by_seed = [accuracies(lm, _TASKS, seed, store.root) for seed in SEEDS]
    return DemoResult(influences, {task: [one[task] for one in by_seed] for task in _TASKS})

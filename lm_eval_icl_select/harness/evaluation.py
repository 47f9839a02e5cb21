"""Evaluate through the harness, so that the numbers are those that `lm_eval` prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import lm_eval
from lm_eval.api.model import LM

from lm_eval_icl_select.harness.loading import task_manager


def accuracies(lm: LM, tasks: Sequence[str], seed: int, dir: Path) -> dict[str, float]:
    manager = task_manager(metadata={"icl_dir": str(dir)})
    loaded = manager.load(list(tasks))
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(seed)
    output = lm_eval.evaluate(lm=lm, task_dict=loaded, bootstrap_iters=0, log_samples=False)
    return {task: float(output["results"][task]["acc,none"]) for task in tasks}

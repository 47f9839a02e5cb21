"""Give a tenth of the pool a wrong label, and count how many land in the bottom quintile.

Dev keeps its true labels. The runs resume, and are kept in --dir.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from scipy.stats import hypergeom

from lm_eval_icl_select import ModelSpec, ScoreSpec
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.backends.loading import load_model, with_defaults
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.execution import score_jobs
from lm_eval_icl_select.scoring.plan import ScoringJob, measuring_functions, plan_jobs
from lm_eval_icl_select.scoring.planner import RunRequest
from lm_eval_icl_select.scoring.saving import save_and_use

MODELS = {"GPT-2": "gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
CELLS = ("GPT-2,trec", "SmolLM2,sst2", "SmolLM2,trec", "GPT-2,sst2")
POOL, DEV, K = 100, 48, 8
FLIPPED, BOTTOM = POOL // 10, POOL // 5
RANKINGS = (("influence", "acc"), ("influence", "probability"), ("datamodel", "acc"))


def with_flipped_labels(job: ScoringJob) -> tuple[ScoringJob, set[str]]:
    random, pool = Random("mislabels"), list(job.planner.rows.pool)
    indices = random.sample(range(POOL), FLIPPED)
    for index in indices:
        example = pool[index].example
        others = [label for label in range(len(example.choices)) if label != example.label]
        pool[index] = pool[index].relabelled(random.choice(others))
    planner = replace(job.planner, rows=replace(job.planner.rows, pool=pool))
    run = planner.plan("subsets", RunRequest(K, None, 0, ""))
    flipped = {pool[index].example.id for index in indices}
    return replace(job, planner=planner, runs={"subsets": run}), flipped


def count_detected(cell: str, folder: Path) -> list[int]:
    model, template = cell.split(",")
    lm = load_model(with_defaults(ModelSpec("hf", {"pretrained": MODELS[model]})))
    counts = []
    for selector, metric in RANKINGS:
        spec = ScoreSpec(f"{template}_{selector}", (), K, POOL, DEV, dir=folder, metric=metric)
        job, flipped = with_flipped_labels(plan_jobs(lm, spec)[0])
        workers = WorkerPool(measuring_functions([job]), job.loaded.errors)
        ((_, stored),) = score_jobs([job], save_and_use, Budget(), workers)
        if isinstance(stored, IclSelectError):
            raise stored
        counts.append(sum(example.id in flipped for example in stored.scores.examples[-BOTTOM:]))
    return counts


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", default=CELLS, choices=CELLS)
    parser.add_argument("--dir", type=Path, default=Path("mislabels_benchmark"))
    flags = parser.parse_args(argv)
    print(f"| Cell | {' | '.join(f'{name} by {metric}' for name, metric in RANKINGS)} |")
    print("|---" + "|--:" * len(RANKINGS) + "|")
    for cell in flags.cells:
        cells = (
            f"{count} of {FLIPPED} (p = {hypergeom.sf(count - 1, POOL, FLIPPED, BOTTOM):.2g})"
            for count in count_detected(cell, flags.dir)
        )
        print(f"| {cell.replace(',', ', ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

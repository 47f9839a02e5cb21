"""Test accuracy with the best, random and worst examples, over the influence paper's seeds."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from statistics import fmean, stdev

from lm_eval_icl_select import ModelSpec, ScoreSpec, score
from lm_eval_icl_select.harness.evaluation import accuracies
from lm_eval_icl_select.harness.models import load_model

SEEDS = (42, 51, 56, 67, 75, 82, 98)
SELECTORS = ("influence", "random", "influence_neg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="openai-community/gpt2")
    parser.add_argument("--template", default="trec")
    parser.add_argument("--dir", type=Path, default=Path("icl_runs"))
    flags = parser.parse_args()

    lm = load_model(ModelSpec("hf", {"pretrained": flags.pretrained, "dtype": "float32"}))
    tasks = [f"{flags.template}_{selector}" for selector in SELECTORS]
    started = time.monotonic()
    made = score(lm, ScoreSpec(tasks, pool=64, dev=48, num_fewshot=8, dir=flags.dir))[0].scores.made
    print(f"{made.subsets} subsets, {made.tokens:,} tokens, {time.monotonic() - started:.0f} s")

    by_seed = [accuracies(lm, tasks, seed, flags.dir) for seed in SEEDS]
    print("| Task | Mean | SD over seeds | Each seed |\n|---|---|---|---|")
    for task in tasks:
        values = [100 * one[task] for one in by_seed]
        each = ", ".join(f"{value:.1f}" for value in values)
        print(f"| `{task}` | {fmean(values):.1f} | {stdev(values):.1f} | {each} |")


if __name__ == "__main__":
    main()

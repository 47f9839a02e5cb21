"""Accuracy and tokens of retrieval, `search_knn` and calibration, for docs/results.md.

    python benchmarks/retrieval.py [PART ...] [--tasks NAME ...] [--dir DIR]

Run it in a folder that holds banking77_train.csv, banking77_test.csv, cogs_train.csv and
cogs_test.csv. It takes about two core-hours, and resumes if it is run again.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_icl_select import CompareSpec, ModelSpec, ScoreSpec, compare
from lm_eval_icl_select.analysis.leaderboard_tables import as_markdown

MODEL = ModelSpec("hf", {"pretrained": "HuggingFaceTB/SmolLM2-135M"}, batch_size=8)


class Task(NamedTuple):
    name: str
    test_rows: int
    seeds: int
    search_budget: str
    """The tokens that `search` and `search_knn` each get."""


TASKS = {
    "trec": Task("trec_no_instruction+random", 200, 3, "50k"),
    "sst2": Task("sst2_random", 100, 3, "40k"),
    "banking77": Task("banking77_csv+random", 60, 1, "50k"),
    "cogs": Task("cogs_csv+random", 40, 1, "20k"),
    "trec_instruction": Task("trec_random", 200, 3, "50k"),
}
PARTS = ("retrieval", "search_knn", "calibration")


def comparisons(part: str, key: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the scoring flags and the `icl_` options of each comparison in one part."""
    if part == "retrieval" and key != "trec_instruction":
        yield {"selectors": "knn,bm25,dpp,coverage,votek", "num_fewshot": 8}, {}
    elif part == "search_knn" and key != "trec_instruction":
        sizes = {"num_fewshot": 16, "dev": 48, "budget": TASKS[key].search_budget}
        if key == "cogs":  # Each row takes seconds to generate, and fixed prompts score 0.
            yield {"selectors": "knn,search_knn", **sizes, "dev": 16}, {}
            return
        yield {"selectors": "knn,search", **sizes}, {}
        yield {"selectors": "search_knn", **sizes}, {}
    elif part == "calibration" and key not in ("cogs", "banking77"):
        sizes = {"num_fewshot": 8, "pool": 64, "dev": 48}
        for method in (None, "contextual", "batch", "fitted"):
            yield {"selectors": "random", **sizes}, {"icl_calibrate": method}
        if key == "trec":
            yield {"selectors": "search", **sizes}, {}
            yield {"selectors": "search", **sizes}, {"icl_calibrate": "fitted"}
            yield {"selectors": "search", "metric": "acc_calibrated", **sizes}, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--dir", type=Path, default=Path("retrieval_runs"))
    flags = parser.parse_args()
    for part in flags.parts:
        for key in flags.tasks:
            task, folder, result = TASKS[key], flags.dir / f"{part}_{key}", None
            for scoring, options in comparisons(part, key):
                tasks = Path(__file__).parent / "tasks"
                spec = ScoreSpec(task.name, dir=folder, include_path=tasks, **scoring)
                result = compare(
                    MODEL,
                    CompareSpec(
                        spec, seeds=task.seeds, limit=task.test_rows, metadata=options, report=False
                    ),
                )
                if result.failures:
                    raise SystemExit(result.failures[0].message)
            if result:
                print(as_markdown(result.leaderboard), flush=True)


if __name__ == "__main__":
    main()

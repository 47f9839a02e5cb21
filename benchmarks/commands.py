"""The CPU time of each command and selector with a tiny model, on a small and a large input.

    OMP_NUM_THREADS=1 python benchmarks/commands.py

Run it in a folder that holds banking77_train.csv. The task merges its intents into ten labels. The
model and the encoder have one thin layer each. All commands run in one process, so a library's
import is counted only once, in the small input's time.
"""

from __future__ import annotations

import csv
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lm_eval
import transformers
from lm_eval.tasks import TaskManager

import lm_eval_icl_select as icl
from lm_eval_icl_select.backends.loading import load_model
from lm_eval_icl_select.selectors import SELECTORS

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
SIZES: dict[str, tuple[int, dict[str, Any]]] = {  # Rows in the file, and the scoring flags.
    "small": (200, {"num_fewshot": 4, "pool": 20, "dev": 20, "subsets": 10}),
    "large": (10_000, {"num_fewshot": 16, "pool": 200, "dev": 100, "subsets": 50}),
}


def save_models(folder: Path) -> None:
    thin = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    thin["num_hidden_layers"] = 1
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **thin)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    transformers.BertModel(transformers.BertConfig(**thin)).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "encoder")


def write_rows(path: Path, count: int) -> None:
    with Path("banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "team"])
        for row in rows[:: len(rows) // count]:
            writer.writerow([row["text"], "ABCDEFGHIJ"[intents.index(row["category"]) // 8]])


def actions(models: Path, size: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield each command with its name, in an order in which they can run."""
    (rows, flags), folder = SIZES[size], models / size
    folder.mkdir()
    write_rows(folder / "teams.csv", rows)
    yield (
        "init",
        partial(icl.init, icl.InitSpec(folder / "teams.csv", "text", "team", output_path=folder)),
    )
    lm = load_model(icl.ModelSpec("hf-shared", {"pretrained": str(models / "model")}, "cpu"))
    encoder, runs = str(models / "encoder"), folder / "runs"
    spec = icl.ScoreSpec("teams+influence", include_path=folder, dir=runs, encoder=encoder, **flags)
    yield "score --dry_run", partial(icl.estimate, lm, spec)

    def evaluate(selector: str, **options: str) -> object:
        metadata = {"icl_dir": str(runs), "icl_encoder": encoder, **options}
        manager = TaskManager(include_path=folder, include_defaults=False, metadata=metadata)
        settings = {"num_fewshot": spec.num_fewshot, "limit": 100, "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(
            lm, tasks=[f"teams+{selector}"], task_manager=manager, **settings
        )

    for name, selector in SELECTORS.items():
        if selector.score and not name.endswith("_neg"):
            yield f"score {name}", partial(icl.score, lm, replace(spec, tasks=f"teams+{name}"))
    for name in ("influence", "bm25", "coverage", "knn", "dpp"):
        yield f"lm_eval {name}", partial(evaluate, name)
    yield "lm_eval influence, fitted", partial(evaluate, "influence", icl_calibrate="fitted")
    yield (
        "compare",
        partial(icl.compare, lm, icl.CompareSpec(spec, seeds=3, limit=100, report=False)),
    )
    yield (
        "study quintiles",
        partial(
            icl.study, lm, icl.StudySpec("quintiles", spec, num_fewshot=[2], seeds=2, limit=100)
        ),
    )
    yield "export", partial(icl.export, icl.ExportSpec(spec, output_path=folder / "export"))
    yield "report", partial(icl.report, icl.ReportSpec(runs, folder / "report.html"))


def main() -> None:
    seconds: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder))
        for size in SIZES:
            for name, action in actions(Path(folder), size):
                started = time.process_time()
                action()
                seconds.setdefault(name, []).append(f"{time.process_time() - started:.1f}")
    print("| Command | Small | Large |\n|---|--:|--:|")
    for name, cells in seconds.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""The CPU time that scoring spends outside the model, on tasks with many labels.

    python benchmarks/host_time.py labels77
    python benchmarks/host_time.py labels150
    python benchmarks/host_time.py dry_run

Run it in a folder that holds banking77_train.csv. The model has SmolLM2's tokenizer, one thin layer
and random weights. In the first two cases, the time of its
forward passes, including their masks, is subtracted. Set OMP_NUM_THREADS=1, so that no idle thread
is counted.
"""

from __future__ import annotations

import argparse
import csv
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import transformers

from lm_eval_icl_select import InitSpec, ModelSpec, ScoreSpec, estimate, init
from lm_eval_icl_select._util.memory import frozen_heap
from lm_eval_icl_select.engine import forward
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.scoring.fixed import FixedRun
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import plan_job

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
CASES: dict[str, tuple[int, dict[str, Any]]] = {  # The number of labels, and the scoring flags.
    "labels77": (77, {"num_fewshot": 52, "pool": 400, "dev": 200}),
    "labels150": (150, {"num_fewshot": 200, "pool": 400, "dev": 200}),
    "dry_run": (77, {"num_fewshot": 52, "pool": 8800, "dev": 200}),
}
SUBSETS_TIMED = 5


def write_task(folder: Path, labels: int) -> None:
    """Write Banking77 as a task. Past 77 labels, intents are split in two."""
    with Path("banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    split = sorted({row["category"] for row in rows})[: labels - 77]
    with (folder / "intents.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "category"])
        for index, row in enumerate(rows):
            prefix = "other_" if index % 2 and row["category"] in split else ""
            writer.writerow([row["text"], prefix + row["category"]])
    init(InitSpec(folder / "intents.csv", "text", "category", output_path=folder))


def save_model(folder: Path) -> ModelSpec:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ModelSpec.named(str(folder))


class HostClock:
    """A clock of CPU seconds that stands still while the engine's tensor code runs."""

    def __init__(self) -> None:
        self._excluded, run_batch = 0.0, forward._ModelRunner.run

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            try:
                return run_batch(*args, **kwargs)
            finally:
                self._excluded += time.process_time() - started

        patch.object(forward._ModelRunner, "run", timed).start()

    @contextmanager
    def measure(self, times: list[float]) -> Iterator[None]:
        started = time.process_time() - self._excluded
        yield
        times.append(time.process_time() - self._excluded - started)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--subsets", type=int, default=SUBSETS_TIMED)
    flags = parser.parse_args()
    labels, sizes = CASES[flags.case]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder, labels)
        model = save_model(folder / "model")
        spec = ScoreSpec("intents+influence", include_path=folder, dir=folder / "runs", **sizes)
        if flags.case == "dry_run":
            started = time.process_time()
            estimate(model, spec)
            print(f"Dry run: {time.process_time() - started:.1f} s")
            return
        (task,) = load_tasks(spec)
        loaded, clock = LoadedModel.load(model, spec, [task]), HostClock()
        memory, setup, subsets = peak_mib(), list[float](), list[float]()
        with clock.measure(setup):
            run = plan_job(task, loaded, spec).runs["subsets"]
        print(f"Set-up: {setup[0]:.1f} s, {peak_mib() - memory:.0f} MiB added", flush=True)
        assert isinstance(run, FixedRun)
        for step in islice(run.steps, flags.subsets):
            with frozen_heap(), clock.measure(subsets):  # As `score` does.
                run.runner.measure(step)
        if subsets:
            print(f"Each subset: {median(subsets):.2f} s (median), {max(subsets):.2f} s (most)")
            print(f"After the subsets: {peak_mib() - memory:.0f} MiB added")


if __name__ == "__main__":
    main()

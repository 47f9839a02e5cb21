"""A whole `lm_eval` command on three MMLU subjects, with `hf-shared` and with stock `hf`.

The time and the peak memory are those of the process, from its start to its exit. Stock's batch
size is the one at which a short run is fastest.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SUBJECTS = ("high_school_biology", "marketing", "philosophy")
MODEL = "pretrained=HuggingFaceTB/SmolLM2-135M,dtype=float32"


class Outcome(NamedTuple):
    seconds: float
    peak_mib: float
    loglikelihoods: list[float]


def run(backend: str, batch_size: int, rows_per_subject: int) -> Outcome:
    tasks = ",".join(f"mmlu_{subject}+random" for subject in SUBJECTS)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", MODEL]
        command += ["--tasks", tasks, "--num_fewshot", "5", "--limit", str(rows_per_subject)]
        command += ["--batch_size", str(batch_size), "--device", "cpu"]
        started = time.monotonic()
        process = subprocess.Popen(
            [*command, "--log_samples", "--output_path", folder], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        if status:
            raise SystemExit(f"{backend} failed.")
        files = sorted(Path(folder).glob("*/samples*.jsonl"))
        samples = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    values = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    return Outcome(seconds, usage.ru_maxrss / 1024, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=67, help="for each subject")
    rows = parser.parse_args().rows
    run("hf-shared", 1, 1)  # Fills the caches of data sets and files.
    trials = {size: run("hf", size, 4).seconds for size in (1, 4)}
    best = min(trials, key=trials.__getitem__)
    print(f"Stock on 12 rows, in seconds by batch size: {trials}", flush=True)
    shared, stock = run("hf-shared", 1, rows), run("hf", best, rows)
    pairs = zip(shared.loglikelihoods, stock.loglikelihoods, strict=True)
    for name, outcome in (("hf-shared", shared), (f"hf, batch size {best}", stock)):
        print(f"{name}: {outcome.seconds:.1f} s, peak {outcome.peak_mib:,.0f} MiB")
    print(
        f"{len(stock.loglikelihoods) // 4} rows, {stock.seconds / shared.seconds:.1f} times as "
        f"fast, largest difference {max(abs(ours - theirs) for ours, theirs in pairs):.0e}"
    )


if __name__ == "__main__":
    main()

"""Time `icl-select report` on made-up runs of `influence`, at the default coverage."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.identity import ModelIdentity, PromptFormat
from lm_eval_icl_select.scoring.subsets import DEFAULT_COVERAGE
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selectors.base import Evidence, Recorded
from lm_eval_icl_select.selectors.influence import influences
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, extend_log
from lm_eval_icl_select.storage.score_file import FORMAT, Provenance, ScoredExample, ScoreFile
from lm_eval_icl_select.storage.store import Store

K, DEV, MODEL = 12, 200, ModelIdentity(name="made-up")
SIZES = ((1, 400), (10, 400), (1, 10_000))


def write_run(store: Store, template: str, size: int) -> None:
    random, subsets = np.random.default_rng(0), DEFAULT_COVERAGE * size // K
    pool, dev = (
        [
            Example(f"{name} {index} {'word ' * (index % 60)}", ("yes", "no"), 0)
            for index in range(count)
        ]
        for name, count in ((template, size), ("dev", DEV))
    )
    header = RunHeader(kind="subsets", settings={}, pool=pool, queries=dev)
    effects = random.normal(0, 0.03, size)

    def measured() -> Measurement:
        shots = random.choice(size, K, replace=False)
        values = random.normal([effects[shots].sum() - 5, -5], 1, (DEV, 2)).tolist()
        rows = {"queries": list(range(DEV)), "shown": [K] * DEV, "values": values}
        return Measurement(shots=shots.tolist(), tokens=0, seconds=0, **rows)

    with extend_log(store.log_path(MODEL, template, header), header) as log:
        for start in range(0, subsets, 1000):
            log.write(start, *(measured() for _ in range(1000)))
        scoring = influences(Evidence(pool, {"subsets": Recorded(dev, lambda: log.first(subsets))}))
    examples = [
        ScoredExample(
            id=example.id,
            row=example.id,
            text=example.text,
            answer="yes",
            score=score,
            stderr=error,
            count=count_shown,
        )
        for example, (score, error, count_shown) in zip(pool, scoring.estimates, strict=True)
    ]
    provenance_fields = {
        "version": "",
        "score_seed": 0,
        "shortened_prompts": 0,
        "tokens": 0,
        "complete": True,
    }
    sizes = {"pool": size, "scored": size, "dev": DEV, "subsets": subsets, "coverage": 30}
    unset = dict.fromkeys(("dtype", "encoder", "reduced_from"))
    store.save(
        ScoreFile(
            format=FORMAT,
            task=f"{template}_influence",
            selector="influence",
            model=MODEL.name,
            weights=MODEL.weights,
            num_fewshot=K,
            score_name="influence",
            created=datetime.now(timezone.utc),
            prompt_format=PromptFormat(),
            template="",
            made=Provenance.model_validate(
                {**provenance_fields, **sizes, **unset, "runs": [header.id]}
            ),
            diagnostics={},
            ordered_set=None,
            examples=ranked(examples, highest_first=True),
            dev_rows={},
        )
    )


def main() -> None:
    print("| Tasks | Pool | Time | Page |\n|--:|--:|--:|--:|")
    for tasks, size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(tasks):
                write_run(Store(Path(folder, "icl_runs")), f"task{number}", size)
            command, started = [sys.executable, "-m", "lm_eval_icl_select", "report"], time.time()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            seconds, page = time.time() - started, Path(folder, "report.html").stat().st_size
        print(f"| {tasks} | {size:,} | {seconds:.0f} s | {page / 2**20:.1f} MiB |", flush=True)


if __name__ == "__main__":
    main()

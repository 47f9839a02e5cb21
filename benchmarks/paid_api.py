"""The true accuracy of what `search` finds in 1,000 requests, on simulated chat models.

    python benchmarks/paid_api.py [--seeds 20] [--requests 1000]

The searches run through the real scoring code, with a pool and a dev set of 100 rows. Seeds take
turns at k=4 and k=8, and each has a model of its own. The rivals get the same number of requests
and all 200 rows, and spend nothing on recognising the model or on measuring their gain.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from string import ascii_lowercase
from typing import Any

import yaml
from lm_eval.api.model import LM
from simulated_chat import KINDS, LABELS, TRAIN_ROWS, SimulatedModel

from lm_eval_icl_select import ScoreSpec
from lm_eval_icl_select._util.workers import WorkerPool
from lm_eval_icl_select.scoring.allocation import budget_for_runs
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.scoring.plan import ScoringJob, plan_jobs
from lm_eval_icl_select.search.policy import SearchPolicy
from lm_eval_icl_select.selectors.base import Evidence, Recorded
from lm_eval_icl_select.selectors.search import best_prompt
from lm_eval_icl_select.storage.run_log import extend_log


class SimulatedApi(LM):
    """A hosted client with no tokenizer, which asks `simulated` for each row's label."""

    client, pretrained = None, "simulated"
    simulated = SimulatedModel(KINDS["No effect"], 0)

    def generate_until(self, requests: list[Any]) -> list[str]:
        prompts = (numbers_in(request.args[0]) for request in requests)
        return [LABELS[self.simulated.predictions(shots, row)] for *shots, row in prompts]

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


def numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"#(\d+)", text)]


def write_task(folder: Path) -> None:
    """Write a task whose rows hold their number, and letters that keep them from being copies."""
    (folder / "data").mkdir()
    for split, rows in (("train", range(TRAIN_ROWS)), ("test", range(TRAIN_ROWS, TRAIN_ROWS + 9))):
        texts = {row: "".join(Random(row).choices(ascii_lowercase, k=24)) for row in rows}
        lines = ({"text": f"#{row} {texts[row]}", "label": LABELS[row % 6]} for row in rows)
        (folder / "data" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    config = {
        "task": "colours",
        "dataset_path": str(folder / "data"),
        "training_split": "train",
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "label",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "colours.yaml").write_text(yaml.safe_dump(config))


def search(job: ScoringJob, policy: type[SearchPolicy], seed: int) -> tuple[list[int], Any]:
    """Run the job's search under `policy`, and return the prompt and the diagnostics."""
    run: Any = job.runs["search"]
    budget = budget_for_runs(Budget.starting_now(job.spec.budget), job.loaded, [run])
    run = replace(run, policy=policy(run.policy.problem, job.k, seed), budget=budget)
    with (
        tempfile.TemporaryDirectory() as folder,
        extend_log(Path(folder, "log"), run.header) as log,
    ):
        run.collect(log, WorkerPool({}, job.loaded.errors))
        snapshot = run.read(log)
        recorded = Recorded(run.header.queries, snapshot.measurements, run.metric, snapshot.history)
        found = best_prompt(Evidence(run.header.pool, {"search": recorded}))
    texts = (run.header.pool[index].text for index in found.ordered_set or ())
    return numbers_in(" ".join(texts)), found.diagnostics


def halving(
    model: SimulatedModel, prompts: list[list[int]], rows: list[int], requests: int, stages: int
) -> list[int]:
    """Successive halving. With one stage, it is the best of the prompts on the same rows."""
    correct, start = dict.fromkeys(range(len(prompts)), 0), 0
    for _ in range(stages):
        stop = start + requests // stages // len(correct)
        for index in correct:
            asked = [row for row in rows[start:stop] if row not in prompts[index]]
            correct[index] -= int((~model.is_correct(prompts[index], asked)).sum())
        best = sorted(correct, key=correct.__getitem__, reverse=True)[: math.ceil(len(correct) / 2)]
        correct, start = {index: correct[index] for index in best}, stop
    return prompts[next(iter(correct))]


def with_error(values: list[float]) -> str:
    """Format the mean and its standard error, in points."""
    return f"{100 * fmean(values):+.1f} ± {100 * stdev(values) / math.sqrt(len(values)):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--requests", type=int, default=1000)
    flags, lm = parser.parse_args(), SimulatedApi()
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder))
        spec = ScoreSpec("colours+search", include_path=folder, dir=folder)
        spec = replace(spec, budget=f"{flags.requests}req")
        jobs = [plan_jobs(lm, replace(spec, num_fewshot=k))[0] for k in (4, 8)]
        for name, kind in KINDS.items():
            gains, levels, covered, claims = defaultdict(list), [], 0, 0
            for seed in range(flags.seeds):
                job, random = jobs[seed % 2], Random(seed)
                model = lm.simulated = SimulatedModel(kind, seed)
                pool, dev = (
                    numbers_in(" ".join(row.example.text for row in rows))
                    for rows in (job.planner.rows.pool, job.planner.rows.dev)
                )
                prompts = [random.sample(pool, job.k) for _ in range(132)]
                rows = [*random.sample(dev, len(dev)), *random.sample(pool, len(pool))]
                found = {
                    "best of 16": halving(model, prompts[:16], rows, flags.requests, 1),
                    "halving 32": halving(model, prompts[:32], rows, flags.requests, 5),
                    "Gaussian process": search(job, SearchPolicy, seed)[0],
                }
                policy = type(job.runs["search"].policy)  # type: ignore[attr-defined]
                found["search"], stated = search(job, policy, seed)
                levels.append(fmean(map(model.accuracy, prompts[32:])))
                for method, shots in found.items():
                    gains[method].append(model.accuracy(shots) - levels[-1])
                gains["search - halving"].append(gains["search"][-1] - gains["halving 32"][-1])
                gains["stated - true"].append(stated["gain"] - gains["search"][-1])
                covered += stated["gain_low"] <= gains["search"][-1] <= stated["gain_high"]
                claims += stated["gain_low"] > 0
            cells = (f"{method} {with_error(values)}" for method, values in gains.items())
            print(f"{name}: random {fmean(levels):.1%}", *cells, sep=", ")
            print(f"    {covered} intervals held the true gain, {claims} claimed one", flush=True)


if __name__ == "__main__":
    main()

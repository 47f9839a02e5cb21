"""Time one subset with shared prefixes beside stock `hf`, and compare results and peak memory.

Each measurement has a process of its own, so that peak memory is its own too. Both sides render
and tokenise inside the timed part. Stock is timed on a sample of the dev rows and scaled up by
its token count. Memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select import ScoreSpec, score
from lm_eval_icl_select.collect.fixed import FixedRun
from lm_eval_icl_select.collect.instruments import Step
from lm_eval_icl_select.commands.jobs import plan_jobs
from lm_eval_icl_select.harness.models import count_tokens

TASKS = {"superglue_rte_influence": 16, "openbookqa_influence": 4}
"""Each with the number of dev rows that stock is timed on: 16 forward passes either way."""


@dataclass(frozen=True)
class Case:
    pretrained: str
    task: str
    dtype: str = "float32"
    k: int | None = None
    rows: int | None = None
    batch_size: int | None = None
    """None for the shared path."""


@dataclass(frozen=True)
class Outcome:
    k: int
    seconds: float
    """For all dev rows, scaled up if only some were run."""
    tokens: int
    peak_mib: float
    loglikelihoods: list[list[float]]


def one_subset(case: Case) -> Outcome:
    lm = load(case)
    (job,) = plan_jobs(lm, ScoreSpec(case.task, num_fewshot=case.k))
    run, prompter, rows = job.runs["subsets"], job.planner.prompter, job.planner.rows
    assert isinstance(run, FixedRun)
    whole = next(iter(run.steps))
    step = Step(whole.shots, whole.queries[: case.rows])

    def requests(step: Step) -> list[Any]:
        shots = [rows.pool[index] for index in step.shots]
        prompts = (prompter.render(shots, rows.dev[index]) for index in step.queries)
        return [request for prompt in prompts for request in prompt]

    warm_up = requests(Step(whole.shots[:1], whole.queries[:1]))
    (prompter.lm if case.batch_size is None else lm).loglikelihood(warm_up, disable_tqdm=True)
    started = time.monotonic()
    if case.batch_size is None:
        measurement = run.instrument.measure(step)
        assert measurement is not None
        seconds = time.monotonic() - started
        return Outcome(job.k, seconds, measurement.tokens, peak_mib(), measurement.values)
    answers = lm.loglikelihood(requests(step), disable_tqdm=True)
    seconds, peak = time.monotonic() - started, peak_mib()
    tokens = count_tokens(lm, requests(whole))
    values = np.reshape([value for value, _ in answers], (len(step.queries), -1)).tolist()
    return Outcome(job.k, seconds * tokens / count_tokens(lm, requests(step)), tokens, peak, values)


def peak_after_scoring(case: Case, subsets: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        spec = ScoreSpec(case.task, num_fewshot=2, pool=32, dev=4, subsets=subsets, dir=folder)
        score(load(case), spec)
    return peak_mib()


def load(case: Case) -> Any:
    lm = HFLM(case.pretrained, dtype=case.dtype, batch_size=case.batch_size or 1, device="cpu")
    # Forget the peak of loading, which would hide that of the work.
    Path("/proc/self/clear_refs").write_text("5")
    return lm


def peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def isolated(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def gaps(first: Outcome, second: Outcome) -> Any:
    rows = min(len(first.loglikelihoods), len(second.loglikelihoods))
    return np.abs(np.subtract(first.loglikelihoods[:rows], second.loglikelihoods[:rows]))


def report_speed(pretrained: str) -> None:
    for task, rows in TASKS.items():
        case = Case(pretrained, task)
        shared = isolated(one_subset, case)
        print(f"{task}, k={shared.k}, {len(shared.loglikelihoods)} dev rows, stock on {rows}")
        print(f"  shared: {describe(shared)}")
        stock = {}
        for size in (1, 2, 4, 8):
            stock[size] = isolated(one_subset, replace(case, rows=rows, batch_size=size))
            print(f"  stock at batch size {size}: {describe(stock[size])}")
        best = min(stock.values(), key=lambda outcome: outcome.seconds)
        print(f"  {best.seconds / shared.seconds:.1f} times as fast as stock's best")
        print(f"  largest difference in log-likelihood: {gaps(shared, best).max():.1e}")


def report_16_bit(pretrained: str) -> None:
    """Stock's rounding noise is its distance from its own float32 result."""
    case = Case(pretrained, "trec_influence", k=8, rows=12)
    exact = isolated(one_subset, replace(case, batch_size=1))
    print(f"{case.task} on {case.rows} rows, differences as mean and largest")
    print(f"  float32: shared takes {isolated(one_subset, case).seconds:.1f} s")
    for dtype in ("bfloat16", "float16"):
        shared = isolated(one_subset, replace(case, dtype=dtype))
        stock = isolated(one_subset, replace(case, dtype=dtype, batch_size=1))
        print(f"  {dtype}: shared takes {shared.seconds:.1f} s")
        for name, gap in {
            "stock from float32": gaps(stock, exact),
            "shared from float32": gaps(shared, exact),
            "shared from stock": gaps(shared, stock),
        }.items():
            print(f"    {name}: {gap.mean():.3f}, {gap.max():.3f}")


def report_memory(pretrained: str) -> None:
    for subsets in (20, 200):
        peak = isolated(peak_after_scoring, Case(pretrained, "trec_influence"), subsets)
        print(f"trec_influence, {subsets} subsets: peak {peak:,.0f} MiB")


def describe(outcome: Outcome) -> str:
    return f"{outcome.seconds:,.1f} s, {outcome.tokens:,} tokens, peak {outcome.peak_mib:,.0f} MiB"


REPORTS = {"speed": report_speed, "16bit": report_16_bit, "memory": report_memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=REPORTS)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    flags = parser.parse_args()
    REPORTS[flags.report](flags.pretrained)

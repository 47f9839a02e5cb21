"""Time the engine beside stock `hf`, a copied prefix cache, and the hardware's limit.

Each measurement has a process of its own, so that peak memory is its own too. Every side renders
and tokenises inside the timed part. The slow sides are timed on a sample of the dev rows and
scaled up by their tokens. Memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select import ScoreSpec
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.engine import forward
from lm_eval_icl_select.engine.plan import (
    RequestGroup,
    TokenRequest,
    common_prefix_length,
    group_requests,
    plan_batches,
)
from lm_eval_icl_select.scoring.fixed import FixedRun
from lm_eval_icl_select.scoring.plan import plan_jobs
from lm_eval_icl_select.scoring.step_runner import Step

T = TypeVar("T")
TASKS = {"superglue_rte_influence": 8, "openbookqa_influence": 2}
"""Each with the number of dev rows that stock is timed on: 8 forward passes either way."""
_ROWS_FOR_COPIED_CACHE = 32
_SEVEN_BILLION = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}


@dataclass(frozen=True)
class Scenario:
    pretrained: str
    task: str
    dtype: str = "float32"
    device: str = "cpu"
    is_7b: bool = False
    k: int | None = None
    rows: int | None = None
    batch_size: int = 1


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """For all dev rows, scaled up if only some were run."""
    peak_mib: float
    loglikelihoods: list[float]
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:,.1f} s, peak {self.peak_mib:,.0f} MiB{self.remark}"

    def gaps(self, other: Outcome) -> Any:
        count = min(len(self.loglikelihoods), len(other.loglikelihoods))
        return np.abs(np.subtract(self.loglikelihoods[:count], other.loglikelihoods[:count]))


class Workload:
    def __init__(self, case: Scenario) -> None:
        self.stock = _load(case)
        (job,) = plan_jobs(self.stock, ScoreSpec(case.task, num_fewshot=case.k))
        run = job.runs["subsets"]
        assert isinstance(run, FixedRun)
        self.runner, self.builder, self.rows = (
            run.runner,
            job.planner.builder,
            job.planner.rows,
        )
        self.whole, *self.later = islice(run.steps, 16)
        self.step = Step(self.whole.shots, self.whole.queries[: case.rows])
        # Forget the peak of loading, which would hide that of the work.
        Path("/proc/self/clear_refs").write_text("5")

    def requests(self, step: Step) -> list[Any]:
        shots = [self.rows.pool[index] for index in step.shots]
        prompts = (self.builder.render(shots, self.rows.dev[index]) for index in step.queries)
        return [request for prompt in prompts for request in prompt]

    def planned(self, step: Step) -> list[TokenRequest]:
        pairs = (self.builder.lm._encode_pair(*request.args) for request in self.requests(step))
        return [
            TokenRequest(array("i", [*context, *targets[:-1]]), targets)
            for context, targets in pairs
        ]


def shared(case: Scenario) -> Outcome:
    workload = Workload(case)
    # Once in a run, the engine checks its longest prompt against stock.
    workload.runner.measure(Step(workload.whole.shots, workload.whole.queries[:1]))
    rate = _matrix_rate(workload.stock.model)
    Path("/proc/self/clear_refs").write_text("5")
    seconds, measurement = _timed(workload.runner.measure, workload.step)
    peak, rate = peak_mib(), max(rate, _matrix_rate(workload.stock.model))
    assert workload.builder.lm.shares_prefixes()
    limit = _flops(workload.stock.model, workload.planned(workload.step)) / rate
    with patch.object(forward._ModelRunner, "run", lambda _, row: -torch.ones(row.reads[:2].shape)):
        workload.builder.lm._longest_checked = 2**30
        outside = [1000 * _timed(workload.runner.measure, step)[0] for step in workload.later]
    remark = (
        f", {measurement.tokens:,} tokens\n    the limit is {limit:.1f} s at {rate / 1e9:.0f} "
        f"GFLOP/s, and this is {limit / seconds:.0%} of that rate\n    outside the model: "
        f"{median(outside):.0f} ms a subset at the median, and {max(outside):.0f} at most"
    )
    return Outcome(seconds, peak, [value for row in measurement.values for value in row], remark)


def shared_answers(case: Scenario) -> Outcome:
    workload = Workload(case)
    seconds, measurement = _timed(workload.runner.measure, workload.step)
    assert workload.builder.lm.shares_prefixes()
    return Outcome(seconds, peak_mib(), [value for row in measurement.values for value in row])


def stock(case: Scenario) -> Outcome:
    workload = Workload(case)
    workload.stock.loglikelihood(
        workload.requests(Step(workload.whole.shots[:1], [0])), disable_tqdm=True
    )
    seconds, answers = _timed(
        lambda: workload.stock.loglikelihood(workload.requests(workload.step), True)
    )
    peak = peak_mib()
    whole, part = (
        backend_info(workload.stock).count_tokens(workload.requests(step))
        for step in (workload.whole, workload.step)
    )
    return Outcome(seconds * whole / part, peak, [value for value, _ in answers])


@torch.no_grad()
def copied_cache(case: Scenario) -> Outcome:
    """The obvious alternative: run the prefix once, and copy its cache for each padded batch."""
    workload = Workload(case)
    model, preparing, requests = workload.stock.model, *_timed(workload.planned, workload.step)
    everything = workload.planned(workload.whole)
    start = common_prefix_length(
        *(end(request.inputs for request in everything) for end in (min, max))
    )
    prefix = torch.tensor([requests[0].inputs[:start]], device=model.device)
    model(prefix[:, :8])
    cache = transformers.DynamicCache()
    once, _ = _timed(lambda: model(prefix, past_key_values=cache, logits_to_keep=1).logits.tolist())

    def ends(requests: Sequence[TokenRequest]) -> list[tuple[int, ...]]:
        return sorted({tuple(request.inputs[start:]) for request in requests}, key=len)

    def run() -> list[float]:
        values, distinct = {}, ends(requests)
        for first in range(0, len(distinct), case.batch_size):
            batch, batch_cache = distinct[first : first + case.batch_size], copy.deepcopy(cache)
            batch_cache.batch_repeat_interleave(len(batch))
            padded = [[*tokens, *[0] * (len(batch[-1]) - len(tokens))] for tokens in batch]
            batch_requests = [
                request for request in requests if tuple(request.inputs[start:]) in batch
            ]
            unread = (
                min(len(request.inputs) - len(request.targets) for request in batch_requests)
                - start
            )
            inputs, kept = torch.tensor(padded, device=model.device), len(padded[0]) - unread
            logs = model(
                inputs, past_key_values=batch_cache, logits_to_keep=kept
            ).logits.log_softmax(-1)
            for request in batch_requests:
                row, stop = (
                    logs[batch.index(tuple(request.inputs[start:]))],
                    len(request.inputs) - start - unread,
                )
                values[id(request)] = float(
                    row[range(stop - len(request.targets), stop), list(request.targets)].sum()
                )
        return [values[id(request)] for request in requests]

    seconds, values = _timed(run)
    scale = sum(map(len, ends(everything))) / sum(map(len, ends(requests)))
    return Outcome(once + (seconds + preparing) * scale, peak_mib(), values)


def unshared(case: Scenario) -> tuple[float, float]:
    """Each row has examples of its own, or none. The seconds of stock and of the engine."""
    workload, draw = Workload(replace(case, k=1)), Random(0)
    pool = range(len(workload.rows.pool))
    steps = [Step(draw.sample(pool, case.k or 0), [row]) for row in workload.step.queries]
    requests = [request for step in steps for request in workload.requests(step)]
    seconds = []
    for lm in (workload.stock, workload.builder.lm):
        lm.loglikelihood([max(requests, key=lambda request: len("".join(request.args)))], True)
        seconds.append(_timed(lm.loglikelihood, requests, True)[0])
    return seconds[0], seconds[1]


def _load(case: Scenario) -> Any:
    settings = {"dtype": case.dtype, "batch_size": case.batch_size, "device": case.device}
    if not case.is_7b:
        return HFLM(case.pretrained, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.pretrained)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **_SEVEN_BILLION)
    torch.manual_seed(0)
    with torch.device(case.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype)
    return HFLM(model, tokenizer=tokenizer, **settings)


def _flops(model: Any, requests: Sequence[TokenRequest]) -> float:
    """Each distinct token once through every layer, and the output layer where it is read."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    tables = {
        id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)
    }
    tables.add(id(model.get_output_embeddings().weight))
    weights = sum(
        parameter.numel() for parameter in model.parameters() if id(parameter) not in tables
    )
    singles = map(RequestGroup.of, requests)
    groups, _ = group_requests((context, targets) for context, (targets,) in singles)
    (row,) = plan_batches(groups, 2**30)
    attention = (
        4
        * config.hidden_size
        * config.num_hidden_layers
        * sum(depth + 1 for depth in row.key_depths)
    )
    return float(2 * weights * len(row.tokens) + attention + 2 * head * len(set(row.reads[0])))


def _matrix_rate(model: Any) -> float:
    """The best of 20 large products, in FLOP/s."""
    size = 2048 if model.device.type == "cpu" else 8192
    matrix = torch.rand(size, size, dtype=model.dtype, device=model.device)
    return (
        2
        * size**3
        / min(_timed(lambda: float((matrix @ matrix.T.clone())[0, 0]))[0] for _ in range(20))
    )


def _timed(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    started = time.monotonic()
    result = function(*arguments)
    return time.monotonic() - started, result


def peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def report_speed(base: Scenario) -> None:
    for task, rows in TASKS.items():
        case = replace(base, task=task)
        ours = isolated(shared, case)
        print(f"{task}\n  shared: {ours}", flush=True)
        rivals = ((stock, rows, (1, 4)), (copied_cache, _ROWS_FOR_COPIED_CACHE, (4, 16)))
        for rival, sample, sizes in rivals:
            for size in sizes:
                other = isolated(rival, replace(case, rows=sample, batch_size=size))
                print(
                    f"  {rival.__name__} at batch size {size}: {other}, "
                    f"{other.seconds / ours.seconds:.1f} times as long, "
                    f"largest difference {ours.gaps(other).max():.1e}",
                    flush=True,
                )


def report_unshared(base: Scenario) -> None:
    for task, k, rows in (
        ("superglue_rte_influence", 0, 48),
        ("superglue_rte_influence", 4, 12),
        ("openbookqa_influence", 0, 48),
    ):
        times = [
            isolated(unshared, replace(base, task=task, k=k, rows=rows, batch_size=size))
            for size in (1, 16)
        ]
        print(
            f"{task}, {k} examples for each of {rows} rows: stock at batch sizes 1 and 16 takes "
            f"{times[0][0]:.1f} and {times[1][0]:.1f} s, "
            f"and shared {times[0][1]:.1f} and {times[1][1]:.1f} s",
            flush=True,
        )


def report_16_bit(base: Scenario) -> None:
    """Stock's rounding noise is its distance from its own float32 result."""
    case = replace(base, task="trec_influence", k=8, rows=6)
    exact = isolated(stock, replace(case, dtype="float32"))
    print(f"{case.task} on {case.rows} rows, differences as mean and largest")
    for dtype in ("bfloat16", "float16"):
        ours, theirs = (
            isolated(side, replace(case, dtype=dtype)) for side in (shared_answers, stock)
        )
        for name, gap in {
            "stock from float32": theirs.gaps(exact),
            "shared from float32": ours.gaps(exact),
            "shared from stock": ours.gaps(theirs),
        }.items():
            print(f"  {dtype}, {name}: {gap.mean():.3f}, {gap.max():.3f}", flush=True)


REPORTS = {"speed": report_speed, "unshared": report_unshared, "16bit": report_16_bit}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=REPORTS)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--7b", dest="is_7b", action="store_true", help="a 7B shape, random weights"
    )
    flags = parser.parse_args()
    REPORTS[flags.report](Scenario(flags.pretrained, "", flags.dtype, flags.device, flags.is_7b))

"""Time `vllm-shared` beside stock `vllm`, on one list of examples and 200 dev rows of each task.

Each side has a process and an engine of its own, with its own defaults, so that peak memory is its
own too. Both tokenise inside the timed part, after a warm-up on other examples, and vLLM's cache is
emptied before each timing. Stock is timed on a sample of the rows at each batch size, and scaled up
by its tokens. Memory is read from /proc, so this needs Linux and VLLM_ENABLE_V1_MULTIPROCESSING=0.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import Any

from lm_eval_icl_select import ScoreSpec, register
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.prompting.builder import PromptBuilder

TASKS = {"sst2_influence": (16, 8), "openbookqa_influence": (52, 2)}
"""Each with its k, and the number of rows that stock is timed on."""
_STOCK_BATCH_SIZES = ("auto", 1)
_POOL = 100


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """For all rows, scaled up if only some were run. So is `cpu_seconds`."""
    cpu_seconds: float
    peak_mib: float
    rows_run: int
    tokens: int
    """The tokens computed for all rows."""
    answers: list[tuple[float, bool]]

    def __str__(self) -> str:
        return (
            f"{self.seconds:,.1f} s ({self.cpu_seconds:,.1f} CPU s), {self.tokens:,} tokens, "
            f"peak {self.peak_mib:,.0f} MiB"
        )


def measure(backend: str, flags: argparse.Namespace) -> dict[str, dict[object, Outcome]]:
    """Return a backend's outcome on each task, by batch size."""
    from lm_eval.api.registry import get_model

    register()
    lm = get_model(backend)(
        pretrained=flags.pretrained, dtype=flags.dtype, enforce_eager=True, max_model_len=2048
    )
    is_stock = backend == "vllm"
    outcomes: dict[str, dict[object, Outcome]] = {}
    for name, (k, sample) in TASKS.items():
        (task,) = load_tasks(ScoreSpec(name))
        builder = PromptBuilder(task, lm, PromptFormat())
        rows = task.splits.draw(_POOL, flags.rows, flags.seed, stratified=True)
        shots = Random(flags.seed).sample(list(rows.pool), k)
        prompts = [builder.render(shots, query) for query in rows.dev]
        lm.loglikelihood(builder.render([], rows.pool[0]), disable_tqdm=True)
        assert is_stock or lm.routes()
        outcomes[name] = {}
        for lm.batch_size in _STOCK_BATCH_SIZES if is_stock else ("auto",):
            rows_run = min(flags.stock_rows or sample, len(prompts)) if is_stock else len(prompts)
            outcomes[name][lm.batch_size] = _timed(lm, prompts, rows_run)
    return outcomes


def _timed(lm: Any, prompts: Sequence[Sequence[Any]], rows_run: int) -> Outcome:
    everything = [request for prompt in prompts for request in prompt]
    requests = [request for prompt in prompts[:rows_run] for request in prompt]
    assert lm.model.reset_prefix_cache()
    Path("/proc/self/clear_refs").write_text("5")
    lm.computed_tokens = 0
    stock_tokens: list[int] = []
    stock_call = lm._model_generate

    def counted(requests: list[list[int]], **settings: Any) -> Any:
        stock_tokens.extend(map(len, requests))
        return stock_call(requests, **settings)

    lm._model_generate = counted
    started, cpu_started = time.monotonic(), time.process_time()
    answers = lm.loglikelihood(requests, disable_tqdm=True)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    del lm._model_generate
    scale = backend_info(lm).count_tokens(everything) / backend_info(lm).count_tokens(requests)
    tokens = round((lm.computed_tokens + sum(stock_tokens)) * scale)
    return Outcome(seconds * scale, cpu_seconds * scale, peak, rows_run, tokens, answers)


def isolated(backend: str, flags: argparse.Namespace) -> dict[str, dict[object, Outcome]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, backend, flags).result()


def main(flags: argparse.Namespace) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    shared, stock = isolated("vllm-shared", flags), isolated("vllm", flags)
    print(f"vLLM {version('vllm')}, {flags.pretrained}, {flags.dtype}")
    for name, (k, _) in TASKS.items():
        ours = shared[name]["auto"]
        print(f"{name}, k={k}, {ours.rows_run} rows\n  vllm-shared: {ours}")
        for size, other in stock[name].items():
            pairs = list(zip(ours.answers, other.answers, strict=False))
            print(
                f"  vllm at batch size {size}, timed on {other.rows_run} rows and scaled: {other}\n"
                f"    on those rows the largest difference is "
                f"{max(abs(a[0] - b[0]) for a, b in pairs):.1e}, "
                f"and is_greedy differs {sum(a[1] != b[1] for a, b in pairs)} times"
            )
        best = min(other.seconds for other in stock[name].values())
        best_cpu = min(other.cpu_seconds for other in stock[name].values())
        print(
            f"  stock at its best takes {best / ours.seconds:.1f} times as long "
            f"({best_cpu / ours.cpu_seconds:.1f} in CPU time)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--stock_rows", type=int, help="the rows to time stock on, in each task")
    parser.add_argument("--seed", type=int, default=0, help="draws the examples and the rows")
    main(parser.parse_args())

"""Time generation on `hf-shared` beside stock `hf` at several batch sizes, and compare the texts.

Both sides answer the requests that `lm_eval` makes for the task, each in a process of its own, so
that its peak memory is its own too. The timed part includes tokenising, and the engine's check of
itself. Stock is timed on evenly spaced rows, and its time is scaled up by the number of rows.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from speed import _timed, isolated, peak_mib

import lm_eval_icl_select
from lm_eval_icl_select.engine.backend import SharedPrefixLM

Request = tuple[str, dict[str, Any]]
"""A prompt and its generation arguments."""


@dataclass(frozen=True)
class Case:
    task: str
    k: int
    rows: int
    max_gen_toks: int
    stock_rows: dict[int, int]
    """For each batch size, the number of rows that stock is timed on."""


CASES = {
    "trec": Case("trec_generated+random", 16, 200, 4, {1: 16, 4: 16, 16: 16}),
    "gsm8k": Case("gsm8k+random", 8, 64, 128, {1: 8, 4: 8, 8: 8}),
}


class Outcome(NamedTuple):
    seconds: float
    peak_mib: float
    texts: list[str]


def task_requests(case: Case, model_args: dict[str, str]) -> list[Request]:
    """Run `lm_eval` without generating, and return what it asks for."""
    lm_eval_icl_select.register()
    with patch.object(HFLM, "generate_until", side_effect=lambda sent: [""] * len(sent)) as call:
        lm_eval.simple_evaluate(
            HFLM(**model_args),
            tasks=[case.task],
            num_fewshot=case.k,
            limit=case.rows,
            gen_kwargs={"max_gen_toks": case.max_gen_toks},
            task_manager=TaskManager(include_path=str(Path(__file__).parent / "tasks")),
        )
    return [request.args for request in call.call_args.args[0]]


def generate(backend: type[HFLM], model_args: dict[str, Any], requests: list[Request]) -> Outcome:
    lm = backend(**model_args)
    warm_up = Instance("generate_until", {}, ("Hello", {"max_gen_toks": 2}), 0)
    HFLM.generate_until(lm, [warm_up], disable_tqdm=True)
    # Forget the peak of loading, which would hide that of the work.
    Path("/proc/self/clear_refs").write_text("5")
    instances = [Instance("generate_until", {}, request, 0) for request in requests]
    seconds, texts = _timed(lm.generate_until, instances, True)
    return Outcome(seconds, peak_mib(), texts)


def report(case: Case, model_args: dict[str, str]) -> int:
    """Print one case's figures, and return the number of texts that differ from stock's."""
    requests = isolated(task_requests, case, model_args)
    ours = isolated(generate, SharedPrefixLM, model_args, requests)
    print(f"{case.task}, k={case.k}, {len(requests)} rows, up to {case.max_gen_toks} new tokens")
    print(f"  shared: {ours.seconds:,.1f} s, peak {ours.peak_mib:,.0f} MiB", flush=True)
    results, differing = [], 0
    for size, count in case.stock_rows.items():
        sample = sorted({index * len(requests) // count for index in range(count)})
        sampled = [requests[index] for index in sample]
        stock = isolated(generate, HFLM, {**model_args, "batch_size": size}, sampled)
        seconds = stock.seconds * len(requests) / len(sample)
        equal = sum(ours.texts[row] == text for row, text in zip(sample, stock.texts, strict=True))
        differing += len(sample) - equal
        results.append((seconds, size, stock.peak_mib))
        print(
            f"  stock at batch size {size}: {seconds:,.1f} s, scaled up from {len(sample)} rows, "
            f"peak {stock.peak_mib:,.0f} MiB, {equal} of {len(sample)} texts equal",
            flush=True,
        )
    seconds, size, peak = min(results)
    print(
        f"  against the best batch size, {size}: {seconds / ours.seconds:.1f} times as fast, "
        f"with {ours.peak_mib / peak:.0%} of the peak memory",
        flush=True,
    )
    return differing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, help="run only this one")
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    arguments = vars(parser.parse_args())
    only = arguments.pop("case")
    differing = sum(report(CASES[name], arguments) for name in ([only] if only else CASES))
    if differing and arguments["dtype"] == "float32":
        sys.exit(f"{differing} texts differ from stock's.")

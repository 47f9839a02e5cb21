"""Check the exactness and speed of `hf-shared` on a GPU, on Llama models with random weights.

Nothing is downloaded. The prompts are random token ids, so tokenisation is not timed.

Exactness: the same weights run in float32 and in bfloat16. In float32, each method must match stock
`hf` within 1e-3. In bfloat16, its error against float32 may be at most twice that of stock `hf`
with a float32 softmax.

Speed: stock `hf` runs a sample of the rows at each batch size, and its best time is scaled up by
rows. Each timed call of `hf-shared` has a new prefix length, as the subsets of a real run have.

`--tiny` runs the same code on a CPU, with a toy model. It tests this script and measures nothing.
"""

from __future__ import annotations

import argparse
import gc
import logging
import sys
import time
from collections.abc import Iterator
from random import Random
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from families import numbered_tokenizer
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select.engine import trial
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.engine.plan import EncodedRequest

_SIZE_NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_SIZES = {
    "1B": (2048, 8192, 16, 32, 8, 128_256),  # Llama 3.2 1B
    "7B": (4096, 14_336, 32, 32, 8, 32_000),  # Mistral 7B
    "tiny": (64, 128, 2, 4, 2, 512),
}
_FLOAT32_TOLERANCE = 1e-3
_MAX_NOISE_RATIO = 2
_BATCH_SIZES = (1, 4, 16)
_CHECKED_ROWS, _STOCK_ROWS, _REPEATS = 8, 16, 3


class Workload(NamedTuple):
    """The token counts of a few-shot task."""

    name: str
    prefix: int
    question: int
    choices: int
    choice: int
    rows: int = 200

    def requests(self, rows: int, vocab_size: int, seed: int = 0) -> list[EncodedRequest]:
        rng = Random(seed)

        def tokens(count: int) -> list[int]:
            return [rng.randrange(1, vocab_size) for _ in range(count)]

        prefix, requests = tokens(self.prefix + seed), list[EncodedRequest]()
        for _ in range(rows):
            context = prefix + tokens(rng.randint(self.question // 2, self.question * 3 // 2))
            choices = (tokens(rng.randint(1, self.choice)) for _ in range(self.choices))
            requests += [(("context", "choice"), context, choice) for choice in choices]
        return requests


_WORKLOADS = (Workload("labels", 1000, 80, 2, 1), Workload("answers", 1000, 16, 4, 8))
_TINY_WORKLOADS = (Workload("answers", 60, 16, 4, 4, rows=20),)


def _build(size: str, device: torch.device) -> Any:
    """Return a float32 model whose weights bfloat16 holds exactly."""
    sizes = dict(zip(_SIZE_NAMES, _SIZES[size], strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=size == "1B")
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return _cast(model.eval(), torch.float32)


def _cast(model: Any, dtype: torch.dtype) -> Any:
    """Cast the weights. `model.to` would also round the rotary frequencies, as loading does not."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def _stock(model: Any, batch_size: int | str = 1, **settings: Any) -> Any:
    settings |= {"tokenizer": numbered_tokenizer(512), "max_length": 2048}
    return HFLM(model, batch_size=batch_size, **settings)


def _methods(model: Any) -> Iterator[tuple[str, SharedPrefixLM]]:
    """Yield a backend for the tree method, and one that is kept to the copy method."""
    for name in ("tree", "copy"):
        lm = SharedPrefixLM.from_hflm(_stock(model))
        lm._choice = lm._run_trial(allows_tree=name == "tree")
        _require(lm, name)
        yield name, lm


def _require(lm: SharedPrefixLM, name: str) -> None:
    """Stop if the backend has left the method, which would compare stock with itself."""
    choice: trial.Choice = lm._choice
    if lm.sharing_method() != name:
        sys.exit(f"FAILED: the backend's own checks rejected the {name} method: {choice}")


def _answers(lm: Any, requests: list[EncodedRequest]) -> Any:
    return np.array([value for value, _ in lm._loglikelihood_tokens(requests, disable_tqdm=True)])


def _all_answers(model: Any, requests: list[EncodedRequest]) -> dict[str, Any]:
    # A bfloat16 softmax, the default of `hf`, adds noise that would hide the model's own.
    answers = {"stock": _answers(_stock(model, softmax_dtype="float32"), requests)}
    for name, lm in _methods(model):
        answers[name] = _answers(lm, requests)
        _require(lm, name)
    return answers


def _check_exactness(model: Any, workload: Workload) -> bool:
    """Print the errors in nats, and return whether they pass. This leaves the model in bfloat16."""
    requests = workload.requests(_CHECKED_ROWS, model.config.vocab_size)
    exact = _all_answers(model, requests)
    rounded = _all_answers(_cast(model, torch.bfloat16), requests)
    rounded["stock, batch 4"] = _answers(_stock(model, 4, softmax_dtype="float32"), requests)
    rounded["stock, bfloat16 softmax"] = _answers(_stock(model), requests)
    noise, passes = np.abs(rounded["stock"] - exact["stock"]).mean(), True
    print("  bfloat16, mean / largest error   against float32   against stock in bfloat16")
    for name, answers in rounded.items():
        errors = [np.abs(answers - reference) for reference in (exact["stock"], rounded["stock"])]
        print(f"    {name:30}", *(f"{e.mean():.4f} / {e.max():.4f}  " for e in errors))
        if name in ("tree", "copy"):
            passes &= bool(errors[0].mean() <= _MAX_NOISE_RATIO * noise)
    for name in ("tree", "copy"):
        error = np.abs(exact[name] - exact["stock"]).max()
        print(f"  float32, {name} against stock: largest error {error:.1e}")
        passes &= bool(error <= _FLOAT32_TOLERANCE)
    return passes


def _timed(lm: Any, requests: list[EncodedRequest]) -> tuple[float, float]:
    """Return the seconds of a call, and the peak GiB on a GPU. The answers wait for the device."""
    if is_cuda := lm.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(lm.device)
        torch.cuda.synchronize(lm.device)
    start = time.perf_counter()
    _answers(lm, requests)
    seconds = time.perf_counter() - start
    return seconds, torch.cuda.max_memory_allocated(lm.device) / 2**30 if is_cuda else np.nan


def _check_speed(model: Any, workload: Workload) -> None:
    vocab_size, stock = model.config.vocab_size, {}
    sample = workload.requests(_STOCK_ROWS, vocab_size)
    backends = {f"stock, batch {size}": _stock(model, size) for size in _BATCH_SIZES}
    backends["stock path, auto"] = fallback = SharedPrefixLM.from_hflm(_stock(model, "auto"))
    fallback._choice = trial.Choice(None)
    print(f"  {workload}")
    for name, lm in backends.items():
        try:
            _answers(lm, sample)  # The warm-up favours stock, which then sees no new shape.
            seconds, peak = _timed(lm, sample)
        except torch.cuda.OutOfMemoryError:
            print(f"    {name:18} out of memory")
            continue
        stock[name] = seconds * workload.rows / _STOCK_ROWS
        print(f"    {name:18} {stock[name]:7.2f} s, peak {peak:.1f} GiB")
    for name, lm in _methods(model):
        # The first call includes the check against stock on the longest prompt.
        calls = [workload.requests(workload.rows, vocab_size, s) for s in range(1 + _REPEATS)]
        times, peaks = zip(*[_timed(lm, requests) for requests in calls][1:], strict=True)
        _require(lm, name)
        ratio = min(stock.values(), default=np.nan) / median(times)
        print(
            f"    {name:18} {median(times):7.2f} s, peak {max(peaks):.1f} GiB, {ratio:.1f}x stock"
        )


def _run(size: str, device: torch.device, workloads: tuple[Workload, ...]) -> bool:
    print(f"{size}:")
    try:
        model = _build(size, device)
        passes = _check_exactness(model, workloads[-1])
    except torch.cuda.OutOfMemoryError:
        print("  Out of memory. 7B needs 27 GiB for its float32 weights: try --sizes 1B.")
        return False
    for workload in workloads:
        _check_speed(model, workload)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=("1B", "7B"), default=["1B", "7B"])
    parser.add_argument("--tiny", action="store_true", help="Test this script on a CPU")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. To test this script without one, add --tiny.")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    device = torch.device("cpu" if arguments.tiny else "cuda:0")
    hardware = "CPU" if arguments.tiny else torch.cuda.get_device_name(device)
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    start, failed = time.perf_counter(), []
    for size in ["tiny"] if arguments.tiny else arguments.sizes:
        if not _run(size, device, _TINY_WORKLOADS if arguments.tiny else _WORKLOADS):
            failed.append(size)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"Took {time.perf_counter() - start:.0f} s.")
    if failed:
        sys.exit(f"FAILED: exactness is not shown for {', '.join(failed)}.")
    print("Exactness passed.")


if __name__ == "__main__":
    main()

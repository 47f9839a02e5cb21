"""Run every causal-LM type of transformers on `hf-shared`, and compare it with stock `hf`.

Each type gets a tiny float32 model with large random weights, in a process of its own. Only the
rule for narrowing a config is borrowed from the engine. The depth, window, weights, prompts and
reference differ from those of the trial that chooses the path. Results are appended to a file, so
a second run goes on where the first stopped. It forks and limits memory, so it needs Linux.
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import math
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

import tokenizers
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lm_eval_icl_select.engine import forward, trial, twin
from lm_eval_icl_select.engine.backend import SharedPrefixLM

_TOLERANCE = 1e-3
_LAYERS, _WINDOW = 6, 20
_MEMORY_BYTES, _CPU_SECONDS, _SECONDS = 8 * 2**30, 120, 1200
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"n_heads": 16, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
_ZAMBAS = ("zamba", "zamba2")
_SETTINGS: dict[str, dict[str, Any]] = {
    # What checkpoints set, and the default config lacks or leaves switched off.
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": _LAYERS, "decoder_layers": _LAYERS},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048},
    },
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], _LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * (_LAYERS // 2)},
    "lfm2": {"layer_types": ["conv", "full_attention"] * (_LAYERS // 2)},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (_LAYERS // 2)},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    **{name: {"layers_block_type": ["linear_attention", "hybrid"] * 3} for name in _ZAMBAS},
    "xmod": {"default_language": "en_XX"},
}


def numbered_tokenizer(size: int) -> Any:
    """Return a tokenizer in which the word "7" has the id 7."""
    words = tokenizers.models.WordLevel({str(index): index for index in range(size)}, "0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.eos_token = "0"
    return tokenizer


def _requests() -> list[Instance]:
    """A prefix of four windows, four questions with three choices, and two prompts apart."""
    rng = Random(1)

    def words(count: int) -> str:
        return "".join(f" {rng.randrange(3, twin.VOCAB_SIZE)}" for _ in range(count))

    prefix = words(4 * _WINDOW)
    questions = [prefix + words(length) for length in (2, 23, 23, 41)]
    pairs = [(question, words(length)) for question in questions for length in (1, 3, 6)]
    pairs += [(words(5), words(2)), (words(50), words(1))]
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def _configs(model_type: str, model_class: Any) -> Iterator[Any]:
    """Yield tiny configs to try, first with few layers and then with the default number."""
    settings = _SETTINGS.get(model_type, {})
    default = transformers.CONFIG_MAPPING[model_type]
    shallow: dict[str, Any] = {"num_hidden_layers": _LAYERS}
    if "text_config" in default.sub_configs:
        shallow = {"text_config": shallow}
    for depth in (shallow, {}):
        with suppress(Exception):
            config = default(**settings, **depth)
            if model_class.config_class is not default and config.sub_configs:
                config = config.get_text_config()
            if hasattr(config, "is_decoder"):
                config.is_decoder = True
            for small in twin.twin_configs(config):
                values = vars(small.get_text_config())
                for name in ("sliding_window", "window_size", "attention_chunk_size"):
                    if values.get(name):
                        values[name] = _WINDOW
                yield small


def _stock(model_type: str) -> tuple[Any, list[float]]:
    """Return `hf` with the first tiny model that it can run, and its answers."""
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    error: Exception = ValueError("The default config is not valid.")
    for config in _configs(model_type, model_class):
        try:
            torch.manual_seed(1)
            config._experts_implementation = "eager"
            model = model_class._from_config(config, dtype=torch.float32).eval()
            for weight in filter(torch.is_floating_point, model.requires_grad_(False).parameters()):
                if weight.ndim > 1:
                    weight.uniform_(-2, 2).div_(math.sqrt(weight.shape[-1]))
                else:
                    weight.add_(torch.rand_like(weight) - 0.5, alpha=0.5)
            tokenizer = numbered_tokenizer(twin.VOCAB_SIZE)
            lm = HFLM(model, tokenizer=tokenizer, backend="causal", max_length=200)
            answers = _answers(lm)
            if all(map(math.isfinite, answers)):
                return lm, answers
        except Exception as caught:
            error = caught
    raise error


def _answers(lm: Any) -> list[float]:
    return [value for value, _ in lm.loglikelihood(_requests(), disable_tqdm=True)]


def _gap(actual: list[float], expected: list[float]) -> float:
    gaps = [abs(a - b) for a, b in zip(actual, expected, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def _measure(model_type: str, pipe: Connection) -> None:
    """Send the result so far after each stage, so that a crash is put down to the right one."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    try:
        stock, expected = _stock(model_type)
    except Exception as error:
        pipe.send({"path": "unbuilt", "reason": " ".join(repr(error).split())[:120]})
        return
    pipe.send({"path": "crashed"})
    shared, start = SharedPrefixLM.from_hflm(stock), time.process_time()
    chosen, seconds = shared.sharing_method(), time.process_time() - start
    gap = _gap(_answers(shared), expected)
    path = shared.sharing_method()
    reason = shared._choice.reason
    pipe.send({"path": path or "stock", "gap": gap, "seconds": seconds, "reason": reason})
    pipe.send({"trial_was_wrong": path != chosen})
    if path != "tree":  # A control: does this comparison notice a method that is wrong?
        shared._choice = trial.Choice(forward.TreeOptions(False, False))
        shared._longest_checked = 2**30
        with suppress(Exception):
            pipe.send({"forced_tree_gap": _gap(_answers(shared), expected)})


def _isolated(model_type: str) -> dict[str, Any]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_measure, args=(model_type, sender)
    )
    process.start()
    process.join(_SECONDS)
    process.kill()
    process.join()
    result = {"type": model_type, "path": "unbuilt"}
    while receiver.poll():
        result |= receiver.recv()
    return result


def _summarise(results: list[dict[str, Any]]) -> bool:
    """Print the counts, and return whether every type that ran is within the tolerance."""
    print(f"\ntransformers {transformers.__version__}, {len(results)} types")
    for path in ("tree", "copy", "stock", "crashed", "unbuilt"):
        rows = [row for row in results if row["path"] == path]
        gaps = [(row["gap"], row["type"]) for row in rows if "gap" in row]
        largest = ", largest difference {:.1e} ({})".format(*max(gaps)) if gaps else ""
        names = "" if path == "tree" else ": " + " ".join(row["type"] for row in rows)
        print(f"{path} {len(rows)}{largest}{names}")
    if times := sorted((row["seconds"], row["type"]) for row in results if "seconds" in row):
        median, (longest, name) = times[len(times) // 2][0], times[-1]
        print(
            f"The trial took {median:.1f} CPU s at the median, and {longest:.1f} ({name}) at most."
        )
    overruled = [row["type"] for row in results if row.get("trial_was_wrong")]
    print(f"The check on the longest prompt overruled it for {len(overruled)}", *overruled)
    forced = [row["forced_tree_gap"] > _TOLERANCE for row in results if "forced_tree_gap" in row]
    print(f"Forced onto the tree, {len(forced)} other types ran, and {sum(forced)} were wrong.")
    return all(row["path"] == "unbuilt" or row.get("gap", 1) <= _TOLERANCE for row in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="Model types (default: all)")
    parser.add_argument("--results", type=Path, default=Path("families.jsonl"))
    arguments = parser.parse_args()
    types = arguments.types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"Not a causal-LM type of transformers: {', '.join(sorted(unknown))}")
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Forking a process that has started threads can hang.
    _answers(SharedPrefixLM.from_hflm(_stock("llama")[0]))  # Import once what all types need.
    gc.freeze()  # Or each child would copy the parent's memory while collecting garbage.

    arguments.results.touch()
    results = {
        row["type"]: row for row in map(json.loads, arguments.results.read_text().splitlines())
    }
    for model_type in types:
        if model_type not in results:
            results[model_type] = _isolated(model_type)
            with arguments.results.open("a") as file:
                print(json.dumps(results[model_type]), file=file)
            print(model_type, results[model_type]["path"], flush=True)
    if not _summarise([results[model_type] for model_type in types]):
        sys.exit(f"Some type crashed, or differs from hf by more than {_TOLERANCE}.")


if __name__ == "__main__":
    main()

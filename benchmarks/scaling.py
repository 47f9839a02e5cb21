"""Ten times the dev rows, pool or subsets: the time and peak memory of a whole `score`.

The model is one thin layer with random weights, so that its time hides nothing of ours.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import transformers
from lm_eval.models.huggingface import HFLM
from speed import isolated, peak_mib

from lm_eval_icl_select import ScoreSpec, score

BASE = {"pool": 100, "dev": 40, "subsets": 40}


def measure(sizes: dict[str, int]) -> tuple[float, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    lm = HFLM(transformers.LlamaForCausalLM(config), tokenizer=tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        score(lm, ScoreSpec("sst2_influence", num_fewshot=8, subsets=2, dev=2, dir=folder))
        Path("/proc/self/clear_refs").write_text("5")
        started = time.monotonic()
        pool, dev, subsets = (sizes[name] for name in BASE)
        spec = ScoreSpec("sst2_influence", (), 8, pool, dev, subsets, dir=folder)
        score(lm, spec)
    return time.monotonic() - started, peak_mib()


if __name__ == "__main__":
    base, peak = isolated(measure, BASE)
    print(f"{BASE}: {base:.1f} s, peak {peak:,.0f} MiB")
    for name, size in BASE.items():
        seconds, peak = isolated(measure, {**BASE, name: 10 * size})
        print(f"10 times the {name}: {seconds / base:.1f} times as long, peak {peak:,.0f} MiB")

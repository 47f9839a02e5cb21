"""The cost of retrieval through a task: 10,000 test rows and 100,000 training rows, no model.

    python benchmarks/retrieval_scale.py bm25
    python benchmarks/retrieval_scale.py knn

The time covers reading the rows, leaving out copies of test rows, indexing, retrieving and building
every prompt. Random vectors stand in for the encoder, whose own time depends on its size.
"""

from __future__ import annotations

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import yaml
from numpy.typing import NDArray

from lm_eval_icl_select import ScoreSpec
from lm_eval_icl_select.core.identity import ModelIdentity, PromptFormat
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.retrieval.encoder import Encoder
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.policy import select

RANDOM = np.random.default_rng(0)


def write_task(folder: Path, sizes: dict[str, int], words: int) -> None:
    """Write a task whose texts have Zipf-distributed words."""
    vocabulary = ["".join(RANDOM.choice([*"abcdefghijklmnop"], 6)) for _ in range(30_000)]
    for split, size in sizes.items():
        texts = RANDOM.zipf(1.2, (size, words)) % len(vocabulary)
        with (folder / f"{split}.jsonl").open("w") as file:
            for index, text in enumerate(texts):
                row = {"text": " ".join(vocabulary[word] for word in text), "label": index % 4}
                print(json.dumps(row), file=file)
    config = {
        "task": "large",
        "dataset_path": str(folder),
        "training_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Message: {{text}}\nTeam:",
        "doc_to_choice": ["North", "South", "East", "West"],
        "doc_to_target": "label",
    }
    (folder / "large.yaml").write_text(yaml.safe_dump(config))


def random_vectors(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    vectors = RANDOM.standard_normal((len(texts), 384), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selector")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--words", type=int, default=20)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, patch.object(Encoder, "embed", random_vectors):
        write_task(Path(folder), {"train": flags.rows, "test": flags.rows // 10}, flags.words)
        started, cpu_started = time.monotonic(), time.process_time()
        (task,) = load_tasks(ScoreSpec(f"large+{flags.selector}", include_path=folder))
        builder = PromptBuilder(task, None, PromptFormat())
        lookup = ScoreLookup(builder, ModelIdentity(name="none"), Options(icl_dir=folder), 8)
        selection = select(lookup, seed=0)
        count = sum(1 for _ in selection.prompts(builder, task.splits.test))
    print(
        f"{count:,} prompts from {selection.retrieval_pool:,} rows: "
        f"{time.monotonic() - started:.1f} s, {time.process_time() - cpu_started:.1f} CPU s, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB at the peak"
    )


if __name__ == "__main__":
    main()

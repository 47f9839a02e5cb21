"""Accuracy and CPU speed of sentence encoders, for choosing the default one for retrieval.

Accuracy is that of the majority vote of each row's 8 nearest other rows, in a sample of each
training set. A tied vote goes to the label of the nearer row. No test row is used.

    python benchmarks/encoders.py --trec train.jsonl --sst2 train.jsonl --banking77 train.csv
"""

from __future__ import annotations

import argparse
import csv
import json
import time
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
LABEL_COLUMNS = {"trec": "label_coarse_original", "sst2": "label", "banking77": "category"}
NEIGHBOURS = 8


def sample(path: Path, label_column: str, size: int) -> tuple[list[str], list[str]]:
    """Return distinct texts and their labels from a CSV or JSON Lines file."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        labels = {row["text"]: str(row[label_column]) for row in rows}
    texts = Random(0).sample(list(labels), size)
    return texts, [labels[text] for text in texts]


def vote_accuracy(embeddings: NDArray[np.float32], labels: list[str]) -> float:
    cosines = embeddings @ embeddings.T
    np.fill_diagonal(cosines, -np.inf)
    nearest = np.argsort(-cosines, axis=1, kind="stable")[:, :NEIGHBOURS]
    votes = [Counter(labels[other] for other in row).most_common(1)[0][0] for row in nearest]
    return 100 * float(np.mean(np.array(votes) == np.array(labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in LABEL_COLUMNS:
        parser.add_argument(f"--{name}", type=Path, required=True, help="its training file")
    parser.add_argument("--rows", type=int, default=1_000, help="rows from each data set")
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    args = parser.parse_args()
    samples = [sample(getattr(args, n), column, args.rows) for n, column in LABEL_COLUMNS.items()]

    print("| Encoder | TREC | SST-2 | Banking77 | Mean | Rows/CPU s | CPU min for 100,000 rows |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.encoders:
        model = SentenceTransformer(name, device="cpu")
        start = time.process_time()
        embeddings = [model.encode(texts, normalize_embeddings=True) for texts, _ in samples]
        rate = len(samples) * args.rows / (time.process_time() - start)
        scores = [vote_accuracy(e, rows[1]) for e, rows in zip(embeddings, samples, strict=True)]
        cells = " | ".join(f"{score:.1f}" for score in (*scores, np.mean(scores)))
        print(f"| {name} | {cells} | {rate:.0f} | {100_000 / rate / 60:.1f} |", flush=True)


if __name__ == "__main__":
    main()

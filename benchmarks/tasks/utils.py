"""Functions that the benchmarks' task files name."""

from __future__ import annotations

from typing import Any

import datasets


def shuffled(rows: datasets.Dataset) -> datasets.Dataset:
    """Shuffle a split, so that `--limit` takes a random sample of a file that is sorted."""
    return rows.shuffle(seed=0)


def banking77(**metadata: Any) -> datasets.DatasetDict:
    """Load Banking77 with each intent written in words, and a full stop to end it."""
    files = {split: f"banking77_{split}.csv" for split in ("train", "test")}
    splits = datasets.load_dataset("csv", data_files=files)
    intents = sorted(set(splits["train"]["category"]))
    # Without the full stop, an intent that starts another one would always be the more likely.
    choices = [f"{intent.replace('_', ' ').lower()}." for intent in intents]
    return splits.map(lambda row: {"choices": choices, "label": intents.index(row["category"])})

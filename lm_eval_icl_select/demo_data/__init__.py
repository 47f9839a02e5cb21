"""Messages to the help desk of an imaginary online shop, model-written and model-labelled."""

from __future__ import annotations

import csv
from pathlib import Path

import datasets


def load() -> datasets.DatasetDict:
    return datasets.DatasetDict({split: _read(split) for split in ("train", "test")})


def _read(split: str) -> datasets.Dataset:
    with Path(__file__).with_name(f"{split}.csv").open(encoding="utf-8", newline="") as file:
        return datasets.Dataset.from_list(list(csv.DictReader(file)))

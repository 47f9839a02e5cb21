"""The demo's data set: model-written, model-labelled messages to an imaginary shop's help desk."""

from __future__ import annotations

import csv
from pathlib import Path

import datasets


def load() -> datasets.DatasetDict:
    """Return the train and test splits. The demo task's YAML names this as `custom_dataset`."""
    return datasets.DatasetDict({split: _read(split) for split in ("train", "test")})


def _read(split: str) -> datasets.Dataset:
    with Path(__file__).with_name(f"{split}.csv").open(encoding="utf-8", newline="") as file:
        return datasets.Dataset.from_list(list(csv.DictReader(file)))

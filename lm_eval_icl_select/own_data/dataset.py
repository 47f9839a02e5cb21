"""The loader that lm-eval calls for a task that `init` wrote.

Each command reads the file again, so added rows and labels take effect with no further step.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from pydantic import ValidationError

from lm_eval_icl_select._util.files import describe_validation_error
from lm_eval_icl_select._util.hashing import digest, sha256_of_file
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.choices import (
    check_choices,
    choices_in,
    generates,
    read_config,
    warn_of_prefix_pair,
)
from lm_eval_icl_select.own_data.data_file import DataFile
from lm_eval_icl_select.own_data.file_access import MAX_BYTES
from lm_eval_icl_select.own_data.generation import warn_of_stale_settings
from lm_eval_icl_select.own_data.row_table import LABEL_COLUMN
from lm_eval_icl_select.own_data.splitting import read_splits


def load(
    table: Any = None,
    config_source: str = "",
    shown_choices: Sequence[str] | None = None,
    **metadata: Any,
) -> dict[str, Any]:
    """Return the train and test splits of a task that `init` wrote.

    Args:
        table: The YAML's `dataset_kwargs.table`, which `DataFile` describes.
        config_source: The path of the YAML.
        shown_choices: The choices that the task shows, if they differ from those in its YAML.
        **metadata: The task's other metadata, which lm-eval also passes. It is ignored.

    Returns:
        A `datasets.Dataset` under each of the keys `train` and `test`.

    Raises:
        UsageError: The YAML is invalid, the file cannot be read, or a row has an unknown label.
    """
    try:
        data_file = DataFile.model_validate(table)
    except ValidationError as error:
        raise UsageError(
            f"Correct dataset_kwargs.table in {config_source}. {describe_validation_error(error)}."
        ) from None
    source = Path(config_source)
    config = read_config(source) if source.is_file() else {}
    choices = shown_choices or choices_in(config)
    if choices is not None:
        check_choices(choices, data_file.labels, config_source)
    choices = choices or []
    paths = [source.parent / file.path for file in (data_file, data_file.test_file) if file]
    # The settings go into the data set's fingerprint, which later keys must not change.
    unused = {key for key in ("free_text", "test_file") if not getattr(data_file, key)}
    settings = data_file.model_dump_json(exclude=unused)
    splits = dict(_cached_splits(tuple(paths), settings, tuple(map(_sha256, paths))))
    if generates(config):
        answers = splits["test"].data[LABEL_COLUMN].to_pylist() if data_file.free_text else choices
        warn_of_stale_settings(config, choices, answers, config_source)
    else:
        warn_of_prefix_pair(choices, config_source)
    return splits


def _sha256(path: Path) -> str | None:
    """Return the file's hash, or None if reading it will fail with an error of its own."""
    return sha256_of_file(path) if path.is_file() and path.stat().st_size <= MAX_BYTES else None


@functools.lru_cache(maxsize=1)  # Each selector is a separate task that loads the same files.
def _cached_splits(
    paths: tuple[Path, ...], settings: str, hashes: tuple[str | None, ...]
) -> dict[str, datasets.Dataset]:
    splits = read_splits(paths[0], DataFile.model_validate_json(settings), *paths[1:])
    return {
        name: datasets.Dataset(rows, fingerprint=digest([settings, *hashes, name]))
        for name, rows in splits.items()
    }

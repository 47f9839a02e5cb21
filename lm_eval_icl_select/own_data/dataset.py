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
from lm_eval_icl_select.own_data.choices import check_choices, read_choices
from lm_eval_icl_select.own_data.data_file import DataFile
from lm_eval_icl_select.own_data.file_access import MAX_BYTES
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
    choices = shown_choices or read_choices(Path(config_source))
    if choices is not None:
        check_choices(choices, data_file.labels, config_source)
    path = Path(config_source).parent / data_file.path
    is_readable = path.is_file() and path.stat().st_size <= MAX_BYTES
    sha256 = sha256_of_file(path) if is_readable else None
    return dict(_cached_splits(path, data_file.model_dump_json(), sha256))


@functools.lru_cache(maxsize=1)  # Each selector is a separate task that loads the same file.
def _cached_splits(path: Path, settings: str, sha256: str | None) -> dict[str, datasets.Dataset]:
    return {
        name: datasets.Dataset(rows, fingerprint=digest([settings, sha256, name]))
        for name, rows in read_splits(path, DataFile.model_validate_json(settings)).items()
    }

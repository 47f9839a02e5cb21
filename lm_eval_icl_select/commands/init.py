"""The `init` command, which writes an lm-eval task for a user's data file."""

from __future__ import annotations

import keyword
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select._util.yaml_text import Function, as_yaml
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, LOCATION_COLUMN
from lm_eval_icl_select.core.init_spec import InitSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.choices import prefix_free
from lm_eval_icl_select.own_data.columns import Columns
from lm_eval_icl_select.own_data.data_file import DataFile, read_rows
from lm_eval_icl_select.own_data.encoding import codec_name
from lm_eval_icl_select.own_data.label_stats import LabelStats
from lm_eval_icl_select.own_data.reading import ReadOptions, detect_options, read_columns
from lm_eval_icl_select.own_data.splitting import LABEL_COLUMN, read_splits

_RESERVED = {
    LABEL_COLUMN,
    LOCATION_COLUMN,
    "self",
    "true",
    "false",
    "none",
    "range",
    "dict",
    "loop",
}
# With more labelled rows than this for each blank one, the file counts as labelled.
_LABELLED_PER_BLANK = 4
_COMMENT = """An lm-eval task. Edit it freely: `description` is an instruction above the examples,
`doc_to_text` is the prompt for a row, and `doc_to_choice` is the word for each of `labels`.
The file is read again by each command. Adding rows moves no other row between the splits."""


@dataclass(frozen=True)
class NewTask:
    """The result of `init`: a description of the task that it wrote."""

    name: str
    """The task's name, as `--tasks` takes it."""
    path: Path
    """The YAML file. Pass its folder as `include_path` to use the task."""
    labels: dict[str, int]
    """The number of rows in the file for each label."""
    train: int
    """The number of rows in the train split, which the pool and the dev set are drawn from."""
    test: int
    """The number of rows in the test split."""
    is_unlabelled: bool
    """Whether the file counts as unlabelled: `choices` was given, and 20% or more lack a label."""
    choices: list[str]
    """The text that the model is shown for each label, in the order of `labels`."""
    read_options: ReadOptions
    """How the file was read: its encoding or its sheet."""
    non_ascii_text: str | None
    """A non-ASCII cell as it was decoded, to check the encoding by. None for a Unicode file."""


def init(spec: InitSpec) -> NewTask:
    """Write a multiple-choice lm-eval task for a data file. The data file is not changed.

    Args:
        spec: The file, its input and label columns, and where to write the task's YAML.

    Returns:
        The new task's name, path, labels and split sizes.

    Raises:
        UsageError: The YAML already exists, the file cannot be read or lacks a column, it has too
            few rows or labels, or its labels look like free text.
        StorageError: The YAML cannot be written.

    Example:
        >>> task = init(InitSpec("tickets.csv", input="text", label="category"))
    """
    file, name = Path(spec.file).expanduser(), spec.task_name
    folder, named_file = output_target(spec.output_path or ".", "yaml")
    path = named_file or folder / f"{name}.yaml"
    if path.exists():
        raise UsageError(
            f"{path} exists, and may hold your edits. It picks up new rows by itself. To start "
            "again, delete it or give another --name."
        )
    label = spec.label or LABEL_COLUMN
    columns = Columns(file, [*spec.input_names, label], optional=1 if spec.choice_names else 0)
    options = detect_options(columns, _requested_encoding(spec))
    stats = LabelStats(file, read_rows(columns, options, DEFAULT_SCORE_SEED), spec.choice_names)
    if len(stats.labels) < 2 or stats.labelled + stats.unlabelled < 2:
        raise UsageError(
            f"{file} has {stats.labelled} labelled rows and {len(stats.labels)} labels, "
            "and a task needs two of each. Check --label, or for unlabelled rows give --choices."
        )
    has_many_blanks = _LABELLED_PER_BLANK * stats.unlabelled >= stats.labelled
    is_unlabelled = bool(spec.choice_names) and has_many_blanks
    data_file = DataFile(
        path=Path(os.path.relpath(file.resolve(), path.parent.resolve())).as_posix(),
        inputs=dict(zip(_variable_names(spec.input_names), spec.input_names, strict=True)),
        label=label,
        labels=stats.labels,
        seed=DEFAULT_SCORE_SEED,
        test_below=[] if is_unlabelled else stats.test_below(spec.test),
        candidates=stats.candidates(spec.pool) if is_unlabelled else None,
        **options.model_dump(),
    )
    splits = read_splits(file, data_file)
    if not len(splits["train"]) or not (is_unlabelled or len(splits["test"])):
        raise UsageError(
            f"{file} has too few different rows for examples and a test set. Add more."
        )
    choices = prefix_free(data_file.labels)
    replace_file(path, as_yaml(_task_config(name, data_file, choices), _COMMENT).encode())
    return NewTask(
        name=name,
        path=path,
        labels=stats.counts(),
        train=len(splits["train"]),
        test=len(splits["test"]),
        is_unlabelled=is_unlabelled,
        choices=choices,
        read_options=options,
        non_ascii_text=_non_ascii_text(columns, options),
    )


def _non_ascii_text(columns: Columns, options: ReadOptions) -> str | None:
    """Return the first non-ASCII cell of a text file that is not in a Unicode encoding."""
    if options.encoding is None or options.encoding.startswith("utf"):
        return None
    cells = (cell for _, row in read_columns(columns, options) for cell in row)
    return next((cell for cell in cells if not cell.isascii()), None)


def _requested_encoding(spec: InitSpec) -> str | None:
    try:
        return codec_name(spec.encoding) if spec.encoding else None
    except ValueError as error:
        raise UsageError(f"Correct --encoding: {error}.") from None


def _task_config(name: str, data_file: DataFile, choices: list[str]) -> dict[str, Any]:
    """Return the content of the task's YAML."""
    table_config = {"path": data_file.path, **data_file.model_dump(exclude_defaults=True)}
    lines = [
        f"{_field_title(column)}: {{{{{variable}}}}}\n"
        for variable, column in data_file.inputs.items()
    ]
    return {
        "task": name,
        "output_type": "multiple_choice",
        "description": "",
        "doc_to_text": f"{''.join(lines)}{_field_title(data_file.label)}:",
        "doc_to_choice": choices,
        # A column name and not a template, whose digits lm-eval would read as a choice's index.
        "doc_to_target": LABEL_COLUMN,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        "metadata": {"version": 1.0, **({"icl_unlabelled": True} if data_file.candidates else {})},
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "custom_dataset": Function("lm_eval_icl_select.own_data.load"),
        "dataset_kwargs": {"table": table_config},
    }


def _field_title(column: str) -> str:
    """Return a column's title in the prompt. Braces are removed, since they are Jinja syntax."""
    return " ".join(re.sub("[{}_]", " ", column).split()).capitalize() or "Text"


def _variable_names(column_names: Sequence[str]) -> list[str]:
    """Return a distinct, valid Jinja variable name for each column."""
    names: list[str] = []
    for column in column_names:
        name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", column).lower()).strip("_")
        name = name if name.isidentifier() else "text"
        while name in _RESERVED or name in names or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names

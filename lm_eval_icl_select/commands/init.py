"""The `init` command, which writes an lm-eval task for a user's data file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.files import output_target, replace_file
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.init_spec import InitSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.columns import Columns
from lm_eval_icl_select.own_data.data_file import DataFile, FileRow, TestFile, read_rows
from lm_eval_icl_select.own_data.encoding import codec_name
from lm_eval_icl_select.own_data.label_stats import FreeTextError, LabelStats
from lm_eval_icl_select.own_data.reading import ReadOptions, detect_options, read_columns
from lm_eval_icl_select.own_data.row_table import LABEL_COLUMN, UnknownLabelError
from lm_eval_icl_select.own_data.splitting import read_splits
from lm_eval_icl_select.own_data.task_config import task_config, task_yaml, variable_names

# With more labelled rows than this for each blank one, the file counts as labelled.
_LABELLED_PER_BLANK = 4


@dataclass(frozen=True)
class NewTask:
    """The result of `init`: a description of the task that it wrote."""

    name: str
    """The task's name, as `--tasks` takes it."""
    path: Path
    """The YAML file. Pass its folder as `include_path` to use the task."""
    labels: dict[str, int]
    """The number of rows in the file for each label. Empty if the answers are free text."""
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
    test_read_options: ReadOptions | None = None
    """How the test file was read, if there is one."""
    test_non_ascii_text: str | None = None
    """As `non_ascii_text`, for the test file."""
    max_gen_toks: int | None = None
    """The most tokens that the model may write for an answer. None for a multiple-choice task."""


@dataclass(frozen=True)
class _Source:
    """One of the user's files, and how to read it."""

    columns: Columns
    options: ReadOptions

    @property
    def path(self) -> Path:
        return self.columns.path

    def rows(self) -> Iterator[FileRow]:
        return read_rows(self.columns, self.options, DEFAULT_SCORE_SEED)

    def yaml_keys(self, folder: Path) -> dict[str, Any]:
        """Return the keys by which a YAML in `folder` finds and reads the file."""
        relative = Path(os.path.relpath(self.path.resolve(), folder.resolve()))
        return {"path": relative.as_posix(), **self.options.model_dump()}

    def non_ascii_text(self) -> str | None:
        """Return the first non-ASCII cell of a text file that is not in a Unicode encoding."""
        if self.options.encoding is None or self.options.encoding.startswith("utf"):
            return None
        cells = (cell for _, row in read_columns(self.columns, self.options) for cell in row)
        return next((cell for cell in cells if not cell.isascii()), None)


def init(spec: InitSpec) -> NewTask:
    """Write a multiple-choice or generation task for a data file. The data file is not changed.

    Args:
        spec: The file, its input and label columns, and where to write the task's YAML.

    Returns:
        The new task's name, path, labels and split sizes.

    Raises:
        UsageError: The YAML already exists, a file cannot be read or lacks a column, it has too
            few rows or labels, the test file has a label that the data file lacks, or the answers
            look like free text and `generate` is off.
        StorageError: The YAML cannot be written.

    Example:
        >>> task = init(InitSpec("tickets.csv", input="text", label="category"))
    """
    name = spec.task_name
    folder, named_file = output_target(spec.output_path or ".", "yaml")
    path = named_file or folder / f"{name}.yaml"
    if path.exists():
        raise UsageError(
            f"{path} exists, and may hold your edits. It picks up new rows by itself. To start "
            "again, delete it or give another --name."
        )
    source, test_source = _sources(spec)
    stats, is_free_text = _answer_stats(spec, source)
    has_many_blanks = _LABELLED_PER_BLANK * stats.unlabelled >= stats.labelled
    is_unlabelled = bool(spec.choice_names) and has_many_blanks
    candidates = None
    if is_unlabelled:
        tested = {row.hash for row in test_source.rows()} if test_source else None
        candidates = stats.candidates(spec.pool, tested)
    data_file = DataFile(
        **source.yaml_keys(path.parent),
        inputs=dict(zip(variable_names(spec.input_names), spec.input_names, strict=True)),
        label=source.columns.names[-1],
        labels=[] if is_free_text else stats.labels,
        free_text=is_free_text,
        seed=DEFAULT_SCORE_SEED,
        test_below=[] if is_unlabelled or test_source else stats.test_below(spec.test),
        candidates=candidates,
        test_file=TestFile(**test_source.yaml_keys(path.parent), rows=spec.test)
        if test_source
        else None,
    )
    splits = _checked_splits(
        spec, data_file, source.path, test_source.path if test_source else None
    )
    config = task_config(name, data_file, splits, spec.generate)
    replace_file(path, task_yaml(config).encode())
    return NewTask(
        name=name,
        path=path,
        labels={} if is_free_text else stats.counts(),
        train=len(splits["train"]),
        test=len(splits["test"]),
        is_unlabelled=is_unlabelled,
        choices=config.get("doc_to_choice", []),
        read_options=source.options,
        non_ascii_text=source.non_ascii_text(),
        test_read_options=test_source.options if test_source else None,
        test_non_ascii_text=test_source.non_ascii_text() if test_source else None,
        max_gen_toks=config["generation_kwargs"]["max_gen_toks"] if spec.generate else None,
    )


def _sources(spec: InitSpec) -> tuple[_Source, _Source | None]:
    """Return the data file, and the test file if there is one."""
    names = [*spec.input_names, spec.label or LABEL_COLUMN]
    columns = Columns(Path(spec.file).expanduser(), names, optional=1 if spec.choice_names else 0)
    encoding = _codec(spec.encoding, "--encoding")
    source = _Source(columns, detect_options(columns, encoding))
    if spec.test_file is None:
        return source, None
    columns = Columns(Path(spec.test_file).expanduser(), names)
    # Detection would take a second file in cp1250, say, for cp1252.
    likely = None if encoding is None or encoding.startswith("utf") else encoding
    options = detect_options(columns, _codec(spec.test_encoding, "--test_encoding"), likely)
    if columns.path.samefile(source.path):
        raise UsageError(
            f"--test_file is the data file itself, {source.path}. Leave it out to split that file."
        )
    return source, _Source(columns, options)


def _codec(encoding: str | None, flag: str) -> str | None:
    try:
        return codec_name(encoding) if encoding else None
    except ValueError as error:
        raise UsageError(f"Correct {flag}: {error}.") from None


def _answer_stats(spec: InitSpec, source: _Source) -> tuple[LabelStats, bool]:
    """Return the statistics of the file's answers, and whether they are free text."""
    is_free_text = spec.answers == "text"
    if not is_free_text:
        try:
            stats = LabelStats(
                source.path,
                source.rows(),
                spec.choice_names,
                are_labels=spec.answers == "labels",
                can_be_text=spec.generate,
            )
        except FreeTextError:
            if not spec.generate:
                raise
            is_free_text = True
    if is_free_text:
        stats = LabelStats.of_free_text(source.path, source.rows())
        if stats.labelled < 2:
            raise UsageError(
                f"{source.path} has {stats.labelled} rows with an answer, and a task needs two. "
                "Check --label."
            )
    elif len(stats.labels) < 2 or stats.labelled + stats.unlabelled < 2:
        raise UsageError(
            f"{source.path} has {stats.labelled} labelled rows and {len(stats.labels)} labels, "
            "and a task needs two of each. Check --label, or for unlabelled rows give --choices."
        )
    return stats, is_free_text


def _checked_splits(
    spec: InitSpec, data_file: DataFile, path: Path, test_path: Path | None
) -> dict[str, Any]:
    """Return the new task's splits, or raise `UsageError` if they cannot serve it."""
    try:
        splits = read_splits(path, data_file, test_path)
    except UnknownLabelError as error:  # From the test file. There is no YAML to edit yet.
        fix = f"add a row with that label to {path}, or list all the labels in --choices"
        if spec.choice_names:
            fix = "or add it to --choices"
        elif spec.generate:
            fix += ". If the answers are free text, add --answers text"
        raise UsageError(f"{error.cause}, {fix}.") from None
    train, test = len(splits["train"]), len(splits["test"])
    if test_path and not train:
        raise UsageError(f"{path} has no row to select from that is not in {test_path}. Add some.")
    if not train or not (test or data_file.candidates):
        raise UsageError(
            f"{path} has too few different rows for examples and a test set. Add more."
        )
    if test_path and spec.test and test < spec.test:
        raise UsageError(f"{test_path} has {test:,} usable rows. Lower --test, or leave it out.")
    return splits

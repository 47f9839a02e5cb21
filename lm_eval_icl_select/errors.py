"""The exceptions that this package raises. Each message names the cause and the next step."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class IclSelectError(Exception):
    """Base class of every error that this package raises on purpose.

    Catch it to handle them all. Its message is written for the user: `icl-select` prints it and
    exits with code 1.
    """


class UsageError(IclSelectError):
    """A task name, flag, option or input file is invalid."""


class BudgetError(UsageError):
    """`--budget` does not cover what has to be sent."""


class RowError(UsageError):
    """A task's template cannot render one of its rows."""


class ScoresError(IclSelectError):
    """A score file is missing, or does not match the model, task and prompt format."""


class WindowError(IclSelectError):
    """A prompt does not fit the model's context window."""


class ModelError(IclSelectError):
    """The model failed to load, failed to answer, or returned invalid numbers."""


class WorkerError(IclSelectError):
    """A process of a distributed run has stopped. This ends the command, not only one task."""


class StorageError(IclSelectError):
    """A stored file is damaged, too new or in use, or it cannot be written."""


class NewerFormatError(StorageError):
    """A file was written by a newer release of this package, in a format that this one cannot read.

    Args:
        file: The kind and path of the file, such as `score file runs/k4.json`.
        version: The file's format version.
        readable: The newest format version that this release reads.
    """

    def __init__(self, file: str, version: int, readable: int) -> None:
        super().__init__(
            f"The {file} has format {version}, and this release reads up to {readable}. "
            "Upgrade lm_eval_icl_select."
        )


class LockError(StorageError):
    """The file system refused to lock a file. The file itself is not damaged.

    Args:
        path: The file that could not be locked.
        cause: The underlying error or its message.
    """

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"Cannot lock or read {path} ({cause}). The file is not damaged, but its file system "
            "may not support locks, as some network mounts do not. Copy the folder to a local "
            "disk, and pass that as --dir."
        )


class DamagedMeasurementError(StorageError):
    """One measurement in a run log cannot be read. Running `score` again repairs the log."""


def is_lock_failure(error: Exception) -> bool:
    """Return whether `error` is SQLite's report of a lock that the file system refused.

    SQLite reports that as a busy database or as an I/O error.
    """
    symptoms = "locked|locking protocol|I/O error|unable to open"
    return isinstance(error, sqlite3.OperationalError) and bool(re.search(symptoms, str(error)))


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Convert a failure to write `path`, such as a full or read-only disk, to a `StorageError`."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if is_lock_failure(error) and "lock" in str(error):
            raise LockError(path, error) from error
        cause = getattr(error, "strerror", None) or error
        raise StorageError(
            f"Cannot write to {path}: {cause}. What was measured so far is kept. Free some space "
            "or make the folder writable and run the same command again, or pass another --dir or "
            "--output_path."
        ) from error

"""The errors that users can act on. Each message names the cause and the next step."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class IclSelectError(Exception):
    """Base of every error this package raises on purpose."""


class UsageError(IclSelectError):
    """A name, flag or option that cannot work as given."""


class RowError(UsageError):
    """A task's template fails on a row."""


class ScoresError(IclSelectError):
    """No score file describes this model, task and prompt."""


class WindowError(IclSelectError):
    """A prompt does not fit the model's context window."""


class ModelError(IclSelectError):
    """The model failed to load, failed to answer, or gave numbers that cannot be right."""


class WorkerError(IclSelectError):
    """A process of a distributed run has gone. It ends the command, and not just one task."""


class StorageError(IclSelectError):
    """A score file or run log is damaged, too new, in use, or cannot be written."""


class NewerFormatError(StorageError):
    def __init__(self, file: str, version: int, readable: int) -> None:
        super().__init__(
            f"The {file} has format {version}, and this release reads up to {readable}. "
            "Upgrade lm_eval_icl_select."
        )


class LockError(StorageError):
    """The file system did not grant a lock. The file itself is sound."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"Cannot lock or read {path} ({cause}). The file is not damaged, but its file system "
            "may not support locks, as some network mounts do not. Copy the folder to a local "
            "disk, and pass that as --dir."
        )


class DamagedMeasurementError(StorageError):
    """One measurement in a run log cannot be read. Scoring again repairs the log."""


def is_lock_failure(error: Exception) -> bool:
    """SQLite reports a lock that the file system refuses as a busy database or an I/O error."""
    phrases = ("locked", "locking protocol", "I/O error", "unable to open")
    return isinstance(error, sqlite3.OperationalError) and any(
        phrase in str(error) for phrase in phrases
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or read-only disk as a `StorageError`."""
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

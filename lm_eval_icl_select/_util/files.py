"""File utilities: versioned JSON, atomic writes and locks."""

from __future__ import annotations

import errno
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from lm_eval_icl_select.errors import LockError, NewerFormatError, StorageError, write_errors

Model = TypeVar("Model", bound=BaseModel)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def parse(content: bytes, model: type[Model], newest_format: int, file: str, fix: str) -> Model:
    """Parse versioned JSON into a pydantic model.

    Args:
        content: The bytes of the file.
        model: The pydantic class to validate against.
        newest_format: The highest value of the `format` key that this release reads.
        file: The kind and path of the file, for error messages.
        fix: The sentence that tells the user what to do if the file is damaged.

    Raises:
        StorageError: The content is damaged or has a newer format.
    """
    try:
        fields = json.loads(content)
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > newest_format:
            raise NewerFormatError(file, version, newest_format)
        return model.model_validate(fields)
    except ValueError as error:
        raise StorageError(
            f"The {file} is damaged ({describe_validation_error(error)}). {fix}"
        ) from error


def read_model(path: Path, model: type[Model], newest_format: int, kind: str, fix: str) -> Model:
    """Read a JSON file and `parse` it. `kind` names the type of file in error messages."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read the {kind} {path}: {error.strerror}. {fix}") from error
    return parse(content, model, newest_format, f"{kind} {path}", fix)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, so that a failed write leaves the old file intact."""
    temporary = path.with_suffix(f".{os.getpid()}.tmp")
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The lock is also released if this process dies.

    If another process holds it, block if `wait` is true, and otherwise raise `StorageError`.
    """
    lock = FileLock(path.with_suffix(".lock"))
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise StorageError(
                f"Another run is writing to {path}. Wait for it to end, or stop it and run this "
                "command again to carry on from where it was."
            ) from None
        except NotImplementedError as error:
            raise LockError(path, error) from error
        except OSError as error:
            if error.errno in _NO_LOCKS:
                raise LockError(path, error.strerror) from error
            raise
    try:
        yield
    finally:
        lock.release()


def output_target(output_path: str | Path, *endings: str) -> tuple[Path, Path | None]:
    """Interpret `--output_path` as lm-eval does: as a file if it has one of `endings`.

    Returns:
        The folder, and the file, which is None if the path names a folder.
    """
    path = Path(output_path).expanduser()
    return (path.parent, path) if path.suffix[1:].lower() in endings else (path, None)


def check_writable(folder: Path) -> None:
    """Raise `StorageError` unless `folder` is writable. Call this before any costly work."""
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.write(probe.fileno(), b"\0")


def describe_validation_error(error: ValueError) -> str:
    """Describe the first problem of a validation error in one line."""
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    field, message = ".".join(map(str, problem["loc"])), problem["msg"]
    return f"{field}: {message}" if field else message.removeprefix("Value error, ")

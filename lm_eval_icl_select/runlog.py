"""The run log: every answer of the model, in SQLite. Scores are recomputed from it."""

from __future__ import annotations

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import NewerFormatError, StorageError, writing
from lm_eval_icl_select.pool import Example

FORMAT = 1
# A dry run that reads a long log must delay the writer, and not make it fail.
_BUSY_SECONDS = 600
RunKind = Literal[
    "subsets", "zero_shot", "content_free", "perplexity", "embeddings", "search", "prompts"
]


class RunHeader(BaseModel, frozen=True):
    """All that decides a run's results. Two runs share a log only if all of it is equal."""

    kind: RunKind
    settings: dict[str, Any]
    pool: list[Example]
    queries: list[Example]

    @cached_property
    def id(self) -> str:
        return digest(self.model_dump(mode="json"))


class Measurement(BaseModel, frozen=True):
    """One prompt prefix, tried on some queries. Examples are indices into the header's lists."""

    shots: list[int]
    queries: list[int]
    shown: list[int]
    """For each query, how many of the first shots fitted into its prompt."""
    values: list[list[float]]
    """For each query, its choices' log-likelihoods. Two kinds of run store something else:
    `perplexity` a log-likelihood and a number of tokens, and `embeddings` a vector."""
    tokens: int
    seconds: float
    responses: list[list[list[str | tuple[float, bool]]]] | None = None
    """For a task with metrics of its own: what the backend gave, by query, request and repeat."""
    round: int | None = None
    """Only in a search. A round is measured in one call, and its first measurement has its cost.
    Round 0 was copied from a log of subsets. A check on the held-aside rows has no round."""
    prompt: str | None = None
    """Only in a log of prompts, which has no pool: a hash of the examples as they were shown."""

    @property
    def shown_shots(self) -> list[int]:
        """The shots that were in at least one prompt."""
        return self.shots[: max(self.shown)]


class RunLog:
    def __init__(self, path: Path, connection: sqlite3.Connection, header: RunHeader) -> None:
        self.path = path
        self.header = header
        self._connection = connection

    def __len__(self) -> int:
        with _reading(self.path):
            return int(self._connection.execute("SELECT count(*) FROM measurements").fetchone()[0])

    def first(self, count: int) -> Iterator[Measurement]:
        """Read one measurement at a time, so that memory does not grow with the run."""
        query = "SELECT number, body FROM measurements ORDER BY number LIMIT ?"
        with _reading(self.path):
            for place, (number, body) in enumerate(self._connection.execute(query, (count,))):
                if number != place:
                    raise ValueError(f"measurement {place} is missing")
                yield _decoded(body)

    def at(self, number: int) -> Measurement:
        query = "SELECT body FROM measurements WHERE number = ?"
        with _reading(self.path):
            (body,) = self._connection.execute(query, (number,)).fetchone()
            return _decoded(body)

    def append(self, number: int, *measurements: Measurement) -> None:
        """Store all of them or none, numbered from `number`."""
        # Compressing also adds a checksum, which SQLite lacks.
        texts = (one.model_dump_json(exclude_none=True) for one in measurements)
        rows = enumerate((zlib.compress(text.encode()) for text in texts), number)
        with writing(self.path), self._connection:
            self._connection.executemany("INSERT INTO measurements VALUES (?, ?)", rows)


@contextmanager
def extend_log(path: Path, header: RunHeader) -> Iterator[RunLog]:
    """Create or reopen the log of `header`'s run, for this process alone."""
    with ExitStack() as stack:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock(path))
            connection = stack.enter_context(closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)))
        stored = _read_header(path, connection)
        if stored is None:
            _create(path, connection, header)
        elif stored.id != header.id:
            raise StorageError(
                f"The run log {path} holds the run {stored.id}, not {header.id}: it was renamed "
                "or changed. Move it away and run the same command again."
            )
        yield RunLog(path, connection, header)


@contextmanager
def read_log(path: Path) -> Iterator[RunLog | None]:
    """Open a log with no lock and no model. Gives None if nothing was ever stored there."""
    if not path.is_file():
        yield None
        return
    with _reading(path):
        connection = sqlite3.connect(path, timeout=_BUSY_SECONDS)
    with closing(connection):
        header = _read_header(path, connection)
        yield RunLog(path, connection, header) if header else None


def check_free(path: Path) -> None:
    """Raise if another run is writing to this log."""
    if path.exists():
        with writing(path), _lock(path):
            pass


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise StorageError(
            f"Another run is writing to the run log {path}. Wait for it to end, or stop it and "
            "run this command again to carry on from where it was."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _decoded(body: bytes) -> Measurement:
    return Measurement.model_validate_json(zlib.decompress(body))


def _create(path: Path, connection: sqlite3.Connection, header: RunHeader) -> None:
    with writing(path), connection:
        connection.execute("BEGIN")
        connection.execute("CREATE TABLE header (body TEXT NOT NULL)")
        connection.execute(
            "CREATE TABLE measurements (number INTEGER PRIMARY KEY, body BLOB NOT NULL)"
        )
        connection.execute("INSERT INTO header VALUES (?)", (header.model_dump_json(),))
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def _read_header(path: Path, connection: sqlite3.Connection) -> RunHeader | None:
    with _reading(path):
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise NewerFormatError(f"run log {path}", version, FORMAT)
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        ((body,),) = connection.execute("SELECT body FROM header").fetchall()
        return RunHeader.model_validate_json(body)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, zlib.error, ValueError, TypeError) as error:
        raise StorageError(
            f"The run log {path} is damaged or unreadable ({str(error).splitlines()[0]}). Restore "
            "it, or move it away and run the same command to measure again. Score files made "
            "from it stay valid."
        ) from error

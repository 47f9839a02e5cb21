"""The run log: an SQLite file of all the model's answers in a run. Scores are derived from it."""

from __future__ import annotations

import json
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import (
    DamagedMeasurementError,
    LockError,
    NewerFormatError,
    StorageError,
    is_lock_failure,
    write_errors,
)

FORMAT = 1
# A reader locks the log for one measurement at a time, so only a fault takes this many seconds.
_BUSY_TIMEOUT = 60
_MAX_MISSING_IN_A_ROW = 10_000
_SELECT_BODY = "SELECT body FROM measurements WHERE number = ?"
_FIND_LOST = "SELECT 1 FROM sqlite_master WHERE name = 'lost'"
RunKind = Literal[
    "subsets", "zero_shot", "content_free", "perplexity", "embeddings", "search", "race", "prompts"
]


class RunHeader(BaseModel, frozen=True):
    """Everything that determines a run's results. Only runs with equal headers share a log."""

    kind: RunKind
    settings: dict[str, Any]
    pool: list[Example]
    queries: list[Example]

    @cached_property
    def id(self) -> str:
        """A hash of the header, which names the run and its log."""
        return digest(self.model_dump(mode="json"))


class Measurement(BaseModel, frozen=True):
    """The model's answers to some queries under one prompt prefix."""

    shots: list[int]
    """The examples in the prompt, in order, as indices into the header's `pool`."""
    queries: list[int]
    """The queries, as indices into the header's `queries`."""
    shown: list[int]
    """For each query, how many of the leading shots fitted in the context window."""
    values: list[list[float]]
    """For each query, the log-likelihood of each choice.

    A `perplexity` run stores a log-likelihood and a token count, and an `embeddings` run a vector.
    """
    tokens: int
    """The prompt tokens that the tokenizer counted. With no tokenizer, the tokens of `usage`."""
    seconds: float
    usage: Usage | None = None
    """The requests and tokens that the backend was sent. None in a log of an older release."""
    responses: list[list[list[str | tuple[float, bool]]]] | None = None
    """For a task with its own metrics, the backend's responses, by query, request and repeat."""
    round: int | None = None
    """The search round. None outside a search, and for the check on the held-out rows.

    A round is measured in one call, and its first measurement carries the whole cost. Round 0 was
    copied from a log of subsets.
    """
    prompt: str | None = None
    """In a `prompts` log, which has no pool, a hash of the examples as they were shown."""
    calibrator: dict[str, Any] | None = None
    """In a `prompts` log, the fields of a `Calibrator` that was fitted for the prompt."""

    @property
    def shown_shots(self) -> list[int]:
        """The shots that were in at least one prompt."""
        return self.shots[: max(self.shown)]


class RunLog:
    """An open run log: a header, and measurements numbered from 0.

    Open one with `read_log` or `extend_log`.
    """

    def __init__(self, path: Path, connection: sqlite3.Connection, header: RunHeader) -> None:
        self.path = path
        self.header = header
        self._connection = connection

    def __len__(self) -> int:
        """Return the number of measurements, including any that are damaged or missing."""
        query = "SELECT coalesce(max(number) + 1, 0) FROM measurements"
        with _reading(self.path):
            return int(self._connection.execute(query).fetchone()[0])

    def first(self, count: int) -> Iterator[Measurement]:
        """Yield the first `count` measurements one at a time, so that memory use stays constant."""
        return map(self.measurement, range(min(count, len(self))))

    def measurement(self, number: int) -> Measurement:
        """Return the measurement with this number, or raise `DamagedMeasurementError`."""
        if (text := self._read_json(number)) is None:
            raise DamagedMeasurementError(
                f"Measurement {number} in the run log {self.path} is damaged. Run its icl-select "
                "score command again, which keeps the others and repeats only that one."
            )
        with _reading(self.path):
            return Measurement.model_validate_json(text)

    def damaged(self) -> list[int]:
        """Return the numbers of the measurements that fail their checksum or are missing."""
        return [number for number in range(len(self)) if self._read_json(number) is None]

    def intact(self) -> Iterator[tuple[int, Measurement]]:
        """Yield each undamaged measurement with its number."""
        damaged = set(self.damaged())
        return (
            (number, self.measurement(number))
            for number in range(len(self))
            if number not in damaged
        )

    def write(self, number: int, *measurements: Measurement) -> None:
        """Store the measurements in one transaction, numbered from `number`."""
        with write_errors(self.path), self._connection:
            self._insert(number, measurements)

    def lost_usage(self) -> Usage:
        """Return the usage of the steps that a failure or Ctrl-C ended before they were logged."""
        with _reading(self.path):
            if not self._connection.execute(_FIND_LOST).fetchone():
                return Usage()
            rows = self._connection.execute("SELECT body FROM lost").fetchall()
            return Usage.total(Usage(**json.loads(body)) for (body,) in rows)

    def add_lost_usage(self, usage: Usage) -> None:
        with write_errors(self.path), self._connection:
            self._connection.execute("CREATE TABLE IF NOT EXISTS lost (body TEXT NOT NULL)")
            self._connection.execute("INSERT INTO lost VALUES (?)", (json.dumps(asdict(usage)),))

    def rewrite(self, measurements: Iterable[Measurement]) -> None:
        """Replace all the measurements in one transaction."""
        with write_errors(self.path), self._connection:
            self._connection.execute("DELETE FROM measurements")
            self._insert(0, measurements)

    def _insert(self, first_number: int, measurements: Iterable[Measurement]) -> None:
        # Compressing also adds a checksum, which SQLite lacks.
        texts = (measurement.model_dump_json(exclude_none=True) for measurement in measurements)
        rows = enumerate((zlib.compress(text.encode()) for text in texts), first_number)
        self._connection.executemany("INSERT OR REPLACE INTO measurements VALUES (?, ?)", rows)

    def _read_json(self, number: int) -> bytes | None:
        """Return a measurement's JSON, or None if it is missing or fails its checksum."""
        with _reading(self.path):
            row = self._connection.execute(_SELECT_BODY, (number,)).fetchone()
        try:
            return zlib.decompress(row[0])
        except (zlib.error, TypeError):
            return None


@contextmanager
def extend_log(path: Path, header: RunHeader, wait: bool = False) -> Iterator[RunLog]:
    """Create or reopen the log of `header`'s run for writing, under an exclusive lock.

    If another process has it open, block if `wait` is true, and otherwise raise `StorageError`.
    """
    with locked(path, wait):
        _salvage(path, header)
        with write_errors(path):
            connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT)
        with closing(connection):
            stored = _read_header(path, connection)
            if stored is None:
                _create(path, connection, header)
            elif stored.id != header.id:
                raise StorageError(
                    f"The run log {path} holds the run {stored.id}, not {header.id}: it was "
                    "renamed or changed. Move it away and run the same command again."
                )
            yield RunLog(path, connection, header)


@contextmanager
def read_log(path: Path) -> Iterator[RunLog | None]:
    """Open a log for reading, without locking it. Yield None if it does not exist or is empty."""
    if not path.is_file():
        yield None
        return
    with _reading(path):
        connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT)
    with closing(connection):
        header = _read_header(path, connection)
        yield RunLog(path, connection, header) if header else None


def check_not_locked(path: Path) -> None:
    """Raise `StorageError` if another run is writing to this log."""
    if path.exists():
        with locked(path, wait=False):
            pass


def _salvage(path: Path, header: RunHeader) -> None:
    """If the database has damaged pages, replace it with a copy of its readable measurements.

    The original is kept, with the suffix `.damaged`.
    """
    if not path.is_file():
        return
    with _reading(path), closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT)) as old:
        old.execute("PRAGMA writable_schema = ON")  # SQLite then opens a truncated file too.
        stored = _read_header(path, old)
        if stored is None or stored.id != header.id or _passes_integrity_check(old):
            return
        temporary = path.with_suffix(".tmp")
        temporary.unlink(missing_ok=True)
        with write_errors(temporary), closing(sqlite3.connect(temporary)) as new:
            _create(temporary, new, header)
            with new:
                new.executemany("INSERT INTO measurements VALUES (?, ?)", _readable_rows(old))
    with write_errors(path):
        shutil.copyfile(path, path.with_suffix(".damaged"))
        temporary.replace(path)


def _passes_integrity_check(connection: sqlite3.Connection) -> bool:
    try:
        return bool(connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))
    except sqlite3.DatabaseError as error:
        if is_lock_failure(error):
            raise
        return False


def _readable_rows(connection: sqlite3.Connection) -> Iterator[tuple[int, bytes]]:
    """Yield the readable rows of a damaged database, until a long run of numbers is missing."""
    number = last_read = 0
    while number - last_read < _MAX_MISSING_IN_A_ROW:
        with suppress(sqlite3.DatabaseError):
            if row := connection.execute(_SELECT_BODY, (number,)).fetchone():
                last_read = number
                yield number, row[0] or b""
        number += 1


def _create(path: Path, connection: sqlite3.Connection, header: RunHeader) -> None:
    with write_errors(path), connection:
        connection.execute("BEGIN")
        connection.execute("CREATE TABLE header (body TEXT NOT NULL)")
        connection.execute(
            "CREATE TABLE measurements (number INTEGER PRIMARY KEY, body BLOB NOT NULL)"
        )
        connection.execute("INSERT INTO header VALUES (?)", (header.model_dump_json(),))
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def _read_header(path: Path, connection: sqlite3.Connection) -> RunHeader | None:
    """Return the log's header, or None if the database is empty."""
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
    """Convert a failure to read the log to a `LockError` or a `StorageError`."""
    try:
        yield
    except (sqlite3.DatabaseError, ValueError, TypeError) as error:
        if is_lock_failure(error):
            raise LockError(path, error) from error
        raise StorageError(
            f"The run log {path} is damaged or unreadable ({str(error).splitlines()[0]}). Restore "
            "it, or move it away and run the same command to measure again. Score files made "
            "from it stay valid."
        ) from error

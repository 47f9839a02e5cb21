"""The run log: every answer of the model, in SQLite. Scores are recomputed from it."""

from __future__ import annotations

import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.errors import (
    DamagedMeasurementError,
    LockError,
    NewerFormatError,
    StorageError,
    is_lock_failure,
    writing,
)

FORMAT = 1
# A reader locks the log for one measurement at a time, so only a fault takes this long.
_BUSY_TIMEOUT = 60
_MAX_MISSING_IN_A_ROW = 10_000
_SELECT_BODY = "SELECT body FROM measurements WHERE number = ?"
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
        """The number of measurements, counting any that are damaged or missing."""
        query = "SELECT coalesce(max(number) + 1, 0) FROM measurements"
        with _reading(self.path):
            return int(self._connection.execute(query).fetchone()[0])

    def first(self, count: int) -> Iterator[Measurement]:
        """Read one measurement at a time, so that memory does not grow with the run."""
        return map(self.at, range(min(count, len(self))))

    def at(self, number: int) -> Measurement:
        if (text := self._read_json(number)) is None:
            raise DamagedMeasurementError(
                f"Measurement {number} in the run log {self.path} is damaged. Run its icl-select "
                "score command again, which keeps the others and repeats only that one."
            )
        with _reading(self.path):
            return Measurement.model_validate_json(text)

    def damaged(self) -> list[int]:
        """The numbers of the measurements that fail their checksum or are missing."""
        return [number for number in range(len(self)) if self._read_json(number) is None]

    def intact(self) -> Iterator[tuple[int, Measurement]]:
        """The other measurements, with their numbers."""
        damaged = set(self.damaged())
        return ((number, self.at(number)) for number in range(len(self)) if number not in damaged)

    def write(self, number: int, *measurements: Measurement) -> None:
        """Store all of them or none, numbered from `number`."""
        with writing(self.path), self._connection:
            self._insert(number, measurements)

    def rewrite(self, measurements: Iterable[Measurement]) -> None:
        """Replace all that the log holds, in one transaction."""
        with writing(self.path), self._connection:
            self._connection.execute("DELETE FROM measurements")
            self._insert(0, measurements)

    def _insert(self, first_number: int, measurements: Iterable[Measurement]) -> None:
        # Compressing also adds a checksum, which SQLite lacks.
        texts = (measurement.model_dump_json(exclude_none=True) for measurement in measurements)
        rows = enumerate((zlib.compress(text.encode()) for text in texts), first_number)
        self._connection.executemany("INSERT OR REPLACE INTO measurements VALUES (?, ?)", rows)

    def _read_json(self, number: int) -> bytes | None:
        with _reading(self.path):
            row = self._connection.execute(_SELECT_BODY, (number,)).fetchone()
        try:
            return zlib.decompress(row[0])
        except (zlib.error, TypeError):
            return None


@contextmanager
def extend_log(path: Path, header: RunHeader, wait: bool = False) -> Iterator[RunLog]:
    """Create or reopen the log of `header`'s run, for this process alone.

    If another process has it open, `wait` decides between waiting and raising.
    """
    with locked(path, wait):
        _salvage(path, header)
        with writing(path):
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
    """Open a log with no lock and no model. Gives None if nothing was ever stored there."""
    if not path.is_file():
        yield None
        return
    with _reading(path):
        connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT)
    with closing(connection):
        header = _read_header(path, connection)
        yield RunLog(path, connection, header) if header else None


def check_free(path: Path) -> None:
    """Raise if another run is writing to this log."""
    if path.exists():
        with locked(path, wait=False):
            pass


def _salvage(path: Path, header: RunHeader) -> None:
    """If pages of the database are damaged, move the measurements on the others to a new one."""
    if not path.is_file():
        return
    with _reading(path), closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT)) as old:
        old.execute("PRAGMA writable_schema = ON")  # SQLite then opens a truncated file too.
        stored = _read_header(path, old)
        if stored is None or stored.id != header.id or _passes_integrity_check(old):
            return
        temporary = path.with_suffix(".tmp")
        temporary.unlink(missing_ok=True)
        with writing(temporary), closing(sqlite3.connect(temporary)) as new:
            _create(temporary, new, header)
            with new:
                new.executemany("INSERT INTO measurements VALUES (?, ?)", _readable_rows(old))
    with writing(path):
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
    number = last_read = 0
    while number - last_read < _MAX_MISSING_IN_A_ROW:
        with suppress(sqlite3.DatabaseError):
            if row := connection.execute(_SELECT_BODY, (number,)).fetchone():
                last_read = number
                yield number, row[0] or b""
        number += 1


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
    except (sqlite3.DatabaseError, ValueError, TypeError) as error:
        if is_lock_failure(error):
            raise LockError(path, error) from error
        raise StorageError(
            f"The run log {path} is damaged or unreadable ({str(error).splitlines()[0]}). Restore "
            "it, or move it away and run the same command to measure again. Score files made "
            "from it stay valid."
        ) from error

"""The disk cache of one encoder's embeddings: a SQLite table, keyed by a hash of the text."""

from __future__ import annotations

import hashlib
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.errors import StorageError

_SCHEMA = "CREATE TABLE IF NOT EXISTS embeddings (text BLOB PRIMARY KEY, vector BLOB, checksum INT)"
_READ = "SELECT CAST(vector AS BLOB), checksum FROM embeddings WHERE text = ?"
_WRITE = "INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)"
_BUSY_SECONDS = 120

_unwritable_folders: set[Path] = set()


class EmbeddingCache:
    """Stores a vector's bytes for each text. A failure costs only time, so none is raised.

    Args:
        path: The database file, or None to store nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self, texts: Sequence[str]) -> dict[str, bytes]:
        """Return the intact vectors that are stored for any of `texts`."""
        found = {}
        if self._path is not None:
            with suppress(OSError, sqlite3.Error), _transaction(self._path) as database:
                for text in texts:
                    key = _key(text)
                    vector, checksum = database.execute(_READ, (key,)).fetchone() or (None, None)
                    if vector and zlib.crc32(key + vector) == checksum:
                        found[text] = vector
        return found

    def write(self, vectors: Mapping[str, bytes]) -> None:
        """Store vectors, in a new file if the old one is damaged."""
        if self._path is None or not vectors:
            return None
        keyed = [(_key(text), vector) for text, vector in vectors.items()]
        rows = [(key, vector, zlib.crc32(key + vector)) for key, vector in keyed]
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A second try is needed only if the first found the file damaged and deleted it.
            with suppress(sqlite3.DatabaseError):
                return _insert(self._path, rows)
            _insert(self._path, rows)
        except (OSError, sqlite3.Error) as error:
            if self._path.parent not in _unwritable_folders:
                _unwritable_folders.add(self._path.parent)
                logger.warning(
                    f"Cannot store embeddings in {self._path.parent} ({error}), so the next run "
                    "will compute them again. Free some space or make the folder writable."
                )

    @contextmanager
    def claim(self, texts: Sequence[str]) -> Iterator[None]:
        """Wait for any process that is encoding these same texts, and make the next one wait."""
        with ExitStack() as stack:
            if self._path is not None:
                # Two hex digits bound the number of lock files. A clash only means a wait.
                name = _key("".join(texts)).hex()[:2]
                with suppress(StorageError):
                    stack.enter_context(locked(self._path.parent / "locks" / name, wait=True))
            yield


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


def _insert(path: Path, rows: list[tuple[bytes, bytes, int]]) -> None:
    with _transaction(path) as database:
        database.executemany(_WRITE, rows)


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database and commit at the end. A damaged file is deleted before the error rises."""
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database, database:
            database.execute(_SCHEMA)
            yield database
    except sqlite3.DatabaseError as error:
        # Damage raises the base class. A busy, full or read-only file raises a subclass.
        if type(error) is sqlite3.DatabaseError:
            path.unlink(missing_ok=True)
            logger.warning(f"The embedding cache {path} was damaged, and is being rebuilt.")
        raise

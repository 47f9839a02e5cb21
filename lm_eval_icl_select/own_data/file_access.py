"""Access to the bytes of a user's file: decompression, size limits and read errors."""

from __future__ import annotations

import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from lm_eval_icl_select.core.init_spec import COMPRESSED
from lm_eval_icl_select.errors import UsageError

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# RuntimeError is for a zip with a password. KeyError and SyntaxError are for a broken workbook.
_BAD_FILE_ERRORS = (
    *(OSError, ValueError, EOFError, RuntimeError, KeyError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException),
)


@contextmanager
def open_file(path: Path, suffixes: Sequence[str]) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the decompressed content as a seekable file, and the suffix that names its format.

    Raises:
        UsageError: The suffix is not in `suffixes`, or the file is too large or unreadable. Errors
            from parsing the file inside the `with` block are converted too.
    """
    try:
        check_size(path, size=path.stat().st_size)
        is_compressed = path.suffix.lower() in COMPRESSED
        stream, name = _decompressed(path) if is_compressed else (path.open("rb"), path.name)
        with stream, tempfile.TemporaryFile() if is_compressed else stream as file:
            if (suffix := Path(name).suffix.lower()) not in suffixes:
                raise UsageError(
                    f"Cannot read {path}: the name {name!r} must end in one of "
                    f"{', '.join(suffixes)}. Rename it, or save it in one of those formats."
                )
            while is_compressed and (block := stream.read(2**20)):
                check_size(path, size=file.tell() + len(block))
                file.write(block)
            file.seek(0)
            yield file, suffix
    except _BAD_FILE_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}. Correct the file or its name.") from None


def check_size(path: Path, size: int = 0, rows: int = 0) -> None:
    """Raise `UsageError` if `size` in bytes or the number of `rows` is over the limit."""
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise UsageError(
            f"{path} is past the limit of 1 GiB, uncompressed, and {MAX_ROWS:,} rows. Selection "
            "uses a few thousand rows at most, so give it a sample."
        )


def _decompressed(path: Path) -> tuple[IO[bytes], str]:
    """Return a stream of the decompressed content, and the name of the file inside."""
    if path.suffix.lower() == ".xz":
        return lzma.open(path), path.stem
    if codec := _ARROW_CODECS.get(path.suffix.lower()):
        return pa.input_stream(path, compression=codec), path.stem
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files to the archives that it makes.
        files = (member.filename for member in archive.infolist() if not member.is_dir())
        names = [name for name in files if not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise UsageError(f"{path} holds {len(names)} files. Unzip it, and give one of them.")
        # The member of `data.csv.zip` may be called just `data`.
        return archive.open(names[0]), names[0] if Path(names[0]).suffix else path.stem

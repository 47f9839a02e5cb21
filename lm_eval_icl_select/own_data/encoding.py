"""Detection and decoding of a text file's encoding, which `init` records in the YAML."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TextIO

import charset_normalizer

from lm_eval_icl_select.errors import UsageError

# The encodings that Excel and most other programs write. With more, accents are misdetected.
_DETECTABLE_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_FIX = (
    "Save it as UTF-8, or name its encoding: with --encoding for `init` (--test_encoding for a "
    "test file), and afterwards as `encoding` in the task's YAML."
)


def codec_name(encoding: str) -> str:
    """Return Python's standard name for an encoding, such as cp1252 for Windows-1252."""
    try:
        "a".encode(encoding)  # Some codecs, such as base64, are not for text.
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def detect_encoding(path: Path, file: IO[bytes]) -> str:
    """Return the file's encoding, or raise `UsageError` if it is none of the detectable ones."""
    match = charset_normalizer.from_bytes(
        file.read(), cp_isolation=_DETECTABLE_ENCODINGS, threshold=1, language_threshold=1
    ).best()
    if match is None:
        raise UsageError(f"{path} is not UTF-8, UTF-16 or cp1252 text. {_FIX}")
    return codec_name(match.encoding)


@contextmanager
def open_text(path: Path, file: IO[bytes], encoding: str) -> Iterator[TextIO]:
    """Read `file` as text, from its start. `file` stays open afterwards."""
    if not encoding.startswith("utf") and is_mostly_unicode(file):
        raise UsageError(
            f"Most of {path} is UTF-8 or UTF-16, which {encoding} would garble. {_FIX}"
        )
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    try:
        yield text
    except UnicodeError:
        raise UsageError(f"{path} is not {encoding} text. {_FIX}") from None
    finally:
        text.detach()


def is_mostly_unicode(file: IO[bytes]) -> bool:
    """Return whether most of the first non-ASCII lines are UTF-8 or UTF-16.

    A codec such as cp1252 decodes almost any bytes, so it would not fail on a file that has been
    saved again as Unicode.
    """
    file.seek(0)
    lines = list(islice((line for line in file if not line.isascii()), 200))
    unicode_lines = [
        line for line in lines if b"\0" in line or line.decode(errors="ignore").encode() == line
    ]
    return 2 * len(unicode_lines) > len(lines)

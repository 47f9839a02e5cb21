"""A text file's encoding: detected once by `init`, and checked whenever the file is read."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TextIO

from lm_eval_icl_select.errors import UsageError

# Added to chardet's confidences. Without it, one "é" in valid UTF-8 is read as cp1252, and a
# lone "naïve" in cp1252 as cp1257. A few sentences of Polish or Turkish lead by about 0.2.
_PRIOR = {"utf-8": 1.0, "cp1252": 0.1}
_SAMPLE_LINES, _SAMPLE_WORDS = 200, 3
# It runs on to a space or a comma, which is never in the middle of a multi-byte character.
_EXCERPT = re.compile(r"[^\x01-\x7f].{0,300}[^ ,]*", re.DOTALL)
_WORD = re.compile(r"[A-Za-z]{0,12}[^\x00-\x7f]{1,12}[A-Za-z]{0,12}")


def codec_name(encoding: str) -> str:
    """Python's standard name for an encoding, such as cp1252 for Windows-1252."""
    try:
        "a".encode(encoding)  # Some codecs, such as base64, are not for text.
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def detect_encoding(file: IO[bytes]) -> str:
    """chardet's best guess, from the lines that are not plain ASCII."""
    import chardet  # Its language models take a while to load, and only `init` needs them.

    scores: dict[str, float] = {}
    for guess in chardet.detect_all(b"".join(_sample(file)), ignore_threshold=True):
        name = codec_name(guess["encoding"] or "utf-8")
        scores.setdefault(name, guess["confidence"] + _PRIOR.get(name, 0))
    return max(scores, key=scores.__getitem__)


def sample_words(path: Path, file: IO[bytes], encoding: str) -> list[str]:
    """A few non-ASCII words, which show whether a legacy encoding is the right one."""
    if encoding.startswith("utf"):
        return []
    with open_text(path, file, encoding) as text:
        return list(dict.fromkeys(islice(_words(text), 100)))[:_SAMPLE_WORDS]


def check_encoding(path: Path, file: IO[bytes], encoding: str, words: Sequence[str]) -> None:
    """Refuse a file that was saved in another encoding. A legacy codec decodes almost any bytes."""
    if encoding.startswith("utf") or not (lines := _sample(file)):
        return
    if words:
        with open_text(path, file, encoding) as text:
            if set(words).isdisjoint(_words(text)):
                raise UsageError(
                    f"Read as {encoding}, {path} no longer has {words[0]!r}, and it now looks like "
                    f"{detect_encoding(file)}. If it was saved in another encoding, set that as "
                    "`encoding` in the task's YAML. If not, delete `sample_words` there."
                )
    elif 2 * sum(line.decode(errors="ignore").encode() == line for line in lines) > len(lines):
        raise UsageError(
            f"Most of {path} is UTF-8, and {encoding} would garble it. Save all of it as UTF-8, "
            "and if it has a task already, set `encoding: utf-8` in the YAML."
        )


@contextmanager
def open_text(path: Path, file: IO[bytes], encoding: str) -> Iterator[TextIO]:
    """The file as text, from its start. `file` stays open."""
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    try:
        yield text
    except UnicodeError:
        raise UsageError(
            f"{path} is not {encoding} text (the best guess is {detect_encoding(file)}). Save it "
            "as UTF-8, or name its encoding: with --encoding for `init`, and afterwards as "
            "`encoding` in the task's YAML."
        ) from None
    finally:
        text.detach()


def _sample(file: IO[bytes]) -> list[bytes]:
    """Excerpts of the first lines that are not ASCII. chardet is too slow for a whole file."""
    file.seek(0)
    text = io.TextIOWrapper(file, "latin-1", newline="")  # One character for each byte.
    lines = (line for line in text if not line.isascii() or "\0" in line)
    found = filter(None, map(_EXCERPT.search, islice(lines, _SAMPLE_LINES)))
    sample = [match.string[max(match.start() - 100, 0) : match.end()] for match in found]
    text.detach()
    return [excerpt.encode("latin-1") for excerpt in sample]


def _words(text: TextIO) -> Iterator[str]:
    lines = (line for line in text if not line.isascii())
    return (word[0] for line in lines for word in _WORD.finditer(line))

"""Content hashes. They are stored in score files and run logs, so they must not change."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _encoder(default: Callable[[Any], object]) -> Callable[[object], str]:
    return json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=default).encode


_to_json = _encoder(str)


def digest(value: object, default: Callable[[Any], object] | None = None) -> str:
    """Return a hash of a JSON-like value, as 16 hex digits.

    `default` converts values that JSON cannot encode. Without it, they are converted with `str`.
    """
    text = (_encoder(default) if default else _to_json)(value)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sha256_of_file(path: Path) -> str:
    """Return a file's SHA-256 in hex, without holding the file in memory."""
    content = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            content.update(block)
    return content.hexdigest()

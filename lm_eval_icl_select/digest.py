"""Short content hashes. They are stored in score files and run logs, so they must not change."""

from __future__ import annotations

import hashlib
import json

_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


def digest(value: object) -> str:
    """Sixteen hex digits for any JSON-like value."""
    return hashlib.sha256(_to_json(value).encode()).hexdigest()[:16]

"""The comparison of names that people type, such as a file's headers and labels."""

from __future__ import annotations

import re
import unicodedata

_INVISIBLE = re.compile(r"[\u200b\u2060\ufeff]")


def normalised(name: str) -> str:
    """Return the form in which headers, labels and inputs are compared.

    Row hashes, and so users' splits, depend on it. It must not change.
    """
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", name)).split()).casefold()

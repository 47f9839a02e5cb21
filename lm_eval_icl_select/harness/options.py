"""The `icl_` keys of `--metadata`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lm_eval_icl_select.errors import UsageError


@dataclass(frozen=True)
class Options:
    icl_dir: str | None = None
    icl_scores: str | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        given = {
            key: value
            for key, value in metadata.items()
            if str(key).lower().startswith(("icl_", "icl-"))
        }
        if unknown := sorted(given.keys() - set(known)):
            raise UsageError(
                f"Unknown option {unknown[0]!r} in the metadata. Choose from {', '.join(known)}."
            )
        return cls(**{key: str(value) for key, value in given.items() if value is not None})

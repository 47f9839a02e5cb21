"""How a model and a task were last named, so that the report can print commands that work.

They may hold local paths, so they lie with the logs and not in the score files.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lm_eval_icl_select.credentials import public_arguments
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.files import read_model, replace_file
from lm_eval_icl_select.shell import ModelSpec
from lm_eval_icl_select.specs import DEFAULT_ENCODER, ScoreSpec

FORMAT: Literal[1] = 1


class Flags(BaseModel, frozen=True):
    format: Literal[1] = FORMAT
    model: str
    model_args: dict[str, Any]
    """An argument that may be a secret has no value."""
    device: str | None = None
    batch_size: int | str | None = None
    encoder: str | None = None
    others: dict[str, Any] = {}

    @classmethod
    def of(cls, model: ModelSpec, spec: ScoreSpec, encoder: str | None = None) -> Flags:
        return cls(
            model=model.model,
            model_args=dict.fromkeys(model.model_args) | public_arguments(model.model_args),
            device=model.device,
            batch_size=model.batch_size,
            encoder=encoder if encoder != DEFAULT_ENCODER else None,
            others={
                "include_path": spec.include_path,
                "confirm_run_unsafe_code": spec.confirm_run_unsafe_code,
            },
        )

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.model, self.model_args, self.device, self.batch_size)


def read_flags(path: Path) -> Flags:
    return read_model(path, Flags, FORMAT, "record of flags", "Delete it.")


def last_encoder(path: Path) -> str | None:
    """None if it was the default, or if there is no record that can be read."""
    with suppress(IclSelectError):
        return read_flags(path).encoder
    return None


def write_flags(path: Path, flags: Flags) -> None:
    replace_file(path, (json.dumps(flags.model_dump(), indent=1, default=str) + "\n").encode())

"""The flags file: the last command's model and task flags, from which commands are rebuilt.

The flags may hold local paths, so they are stored with the logs and not in the score files.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lm_eval_icl_select._util.files import read_model, replace_file
from lm_eval_icl_select._util.redaction import is_argument_name, public_arguments
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.errors import IclSelectError

FORMAT: Literal[1] = 1


class Flags(BaseModel, frozen=True):
    """The flags that the last command used for one model and template."""

    format: Literal[1] = FORMAT
    model: str
    model_args: dict[str, Any]
    """The model arguments. The value is None for any that may be a secret."""
    device: str | None = None
    batch_size: int | str | None = None
    encoder: str | None = None
    """The most recent `--encoder`."""
    earlier_encoders: list[str] = []
    """The encoders used before that one, newest first."""
    others: dict[str, Any] = {}
    """The flags that the task needs in order to load, such as `include_path`."""

    @classmethod
    def of(cls, model: ModelSpec, spec: ScoreSpec, earlier: Flags | None) -> Flags:
        """Build the record for a command, keeping the encoders of the `earlier` record."""
        previous = [earlier.encoder, *earlier.earlier_encoders] if earlier else []
        names = [spec.encoder, *previous]
        encoders = [name for name in dict.fromkeys(names) if name]
        return cls(
            model=model.model,
            model_args=dict.fromkeys(filter(is_argument_name, model.model_args))
            | public_arguments(model.model_args),
            device=model.device,
            batch_size=model.batch_size,
            encoder=next(iter(encoders), None),
            earlier_encoders=encoders[1:],
            others={
                "include_path": spec.include_path,
                "confirm_run_unsafe_code": spec.confirm_run_unsafe_code,
            },
        )

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.model, self.model_args, self.device, self.batch_size)


def read_flags(path: Path) -> Flags:
    """Read a flags file, or raise `StorageError`."""
    return read_model(path, Flags, FORMAT, "record of flags", "Delete it.")


def last_flags(path: Path) -> Flags | None:
    """Read a flags file, or return None if it is missing or unreadable."""
    with suppress(IclSelectError):
        return read_flags(path)
    return None


def last_model(path: Path) -> ModelSpec | None:
    """Return the model that a flags file names, or None if the file is missing or unreadable."""
    return flags.model_spec if (flags := last_flags(path)) else None


def encoders_named(path: Path, name: str | None) -> list[str]:
    """Return the `--encoder` values that a score file may mean by `name`, or all, newest first.

    For a local encoder, a score file holds only the folder's name and not its path.
    """
    flags = last_flags(path)
    names = [flags.encoder, *flags.earlier_encoders] if flags and flags.encoder else []
    return [encoder for encoder in names if name in (None, Path(encoder).resolve().name)]


def write_flags(path: Path, flags: Flags) -> None:
    replace_file(path, (json.dumps(flags.model_dump(), indent=1, default=str) + "\n").encode())

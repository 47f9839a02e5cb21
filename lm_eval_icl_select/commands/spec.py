"""What to score. The fields are the flags of `icl-select score`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lm_eval_icl_select.errors import UsageError

_LEAST = {"num_fewshot": 1, "pool": 1, "dev": 1, "subsets": 2}


@dataclass(frozen=True)
class ScoreSpec:
    tasks: str | Sequence[str]
    selectors: str | Sequence[str] = ()
    num_fewshot: int | None = None
    pool: int | None = None
    dev: int | None = None
    subsets: int | None = None
    budget: str | int | None = None
    score_seed: int = 42
    dir: str | Path | None = None
    include_path: str | Path | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None

    def __post_init__(self) -> None:
        if not self.task_names:
            raise UsageError("Name a task, as in --tasks sst2_cbs_maxig.")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"--{name} must be a whole number from {least} up, not {value!r}.")
        if self.include_path and not Path(self.include_path).is_dir():
            raise UsageError(f"--include_path {self.include_path} is not a folder. Correct it.")

    @property
    def task_names(self) -> list[str]:
        return _names(self.tasks)

    @property
    def selector_names(self) -> list[str]:
        return _names(self.selectors)


def _names(given: str | Sequence[str]) -> list[str]:
    joined = given if isinstance(given, str) else ",".join(given)
    return [name.strip() for name in joined.split(",") if name.strip()]

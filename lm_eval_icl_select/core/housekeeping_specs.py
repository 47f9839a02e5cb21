"""The specs of `list` and `clean`. A field has the name and the meaning of the command's flag."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lm_eval_icl_select.core.specs import split_at_commas
from lm_eval_icl_select.errors import UsageError


@dataclass(frozen=True)
class ListSpec:
    """The settings of `list_runs`: a run directory, and the models and tasks to show.

    Example:
        >>> spec = ListSpec(models="checkpoint-*", tasks="mmlu+search")
    """

    dir: str | Path | None = None
    """The run directory. Default: `$ICL_SELECT_DIR`, or `icl_runs`."""
    models: str | Sequence[str] = ()
    """The models, by name, hash or glob, as a list or a comma-separated string. Default: all."""
    tasks: str | Sequence[str] = ()
    """The tasks or groups, by name or glob. `piqa` means `piqa` with any selector. Default: all."""

    @property
    def model_patterns(self) -> list[str]:
        """`models`, as a list."""
        return split_at_commas(self.models)

    @property
    def task_patterns(self) -> list[str]:
        """`tasks`, as a list."""
        return split_at_commas(self.tasks)

    def __post_init__(self) -> None:
        # An unset shell variable must not widen `clean` to every model or task.
        for flag, names in (("models", self.models), ("tasks", self.tasks)):
            if names not in ((), []) and not split_at_commas(names):
                raise UsageError(f"--{flag} is empty. Give a name, or leave it out.")


@dataclass(frozen=True)
class CleanSpec(ListSpec):
    """The settings of `clean`. By default, it deletes only replaced score files and their logs.

    Example:
        >>> spec = CleanSpec(models="checkpoint-500", all=True, yes=True)

    Raises:
        UsageError: `all` is set without `models` or `tasks`.
    """

    unfinished: bool = False
    """Whether to also delete interrupted runs, and logs that have no score file. Default: False."""
    embeddings: bool = False
    """Whether to also delete the cache of embeddings. Default: False."""
    all: bool = False
    """Whether to delete all the files of `models` and `tasks`, even if in use. Default: False."""
    yes: bool = False
    """Whether to delete without asking. Default: False."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.all and not (self.models or self.tasks):
            raise UsageError(
                "--all deletes files that are in use, so name the --models or --tasks."
            )

"""The YAML file of `lm_eval run --config`, read as lm-eval reads it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from lm_eval_icl_select._util.redaction import is_argument_name
from lm_eval_icl_select.core.specs import DEFAULT_FEWSHOT_SEED, split_at_commas
from lm_eval_icl_select.errors import UsageError

IGNORED_KEYS = frozenset(
    {
        "cache_requests", "check_integrity", "config", "hf_hub_log_args", "log_samples",
        "output_path", "predict_only", "show_config", "trackio_args", "use_cache", "verbosity",
        "wandb_args", "wandb_config_args", "write_out",
    }
)  # fmt: skip
"""The keys that say how `lm_eval` caches, logs and saves, and so change no figure."""


class ConfigFile(BaseModel, frozen=True, protected_namespaces=()):
    """The keys of a config file that can affect `icl-select`. Each is None or empty if unset."""

    model: str | None = None
    model_args: dict[str, Any] = {}
    device: str | None = None
    batch_size: int | str | None = None
    max_batch_size: int | None = None
    trust_remote_code: bool | None = None
    tasks: list[str] = []
    include_path: str | None = None
    num_fewshot: int | None = None
    limit: float | None = None
    samples: Any = None
    seed: int | None = None
    """The few-shot seed, which is the last of lm-eval's four."""
    apply_chat_template: bool | None = None
    fewshot_as_multiturn: bool | None = None
    system_instruction: str | None = None
    gen_kwargs: dict[str, Any] = {}
    confirm_run_unsafe_code: bool | None = None
    metadata: dict[str, Any] = {}

    @field_validator("model_args", "gen_kwargs", "metadata", mode="before")
    @classmethod
    def _as_mapping(cls, value: object) -> object:
        from lm_eval.utils import simple_parse_args_string

        return simple_parse_args_string(value) if isinstance(value, str) else value

    @field_validator("tasks", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return split_at_commas(value) if isinstance(value, str) else value

    @field_validator("apply_chat_template", mode="before")
    @classmethod
    def _as_switch(cls, value: object) -> bool:
        return bool(value)  # As in lm-eval 0.4, a template's name only turns it on.

    @field_validator("seed", mode="before")
    @classmethod
    def _as_fewshot_seed(cls, value: object) -> object:
        seeds = value if isinstance(value, list) else [value]
        if len(seeds) not in (1, 3, 4):
            raise ValueError("give one seed, or a list of four")
        return DEFAULT_FEWSHOT_SEED if len(seeds) == 3 else seeds[-1]


def read_config(path: str | Path) -> ConfigFile:
    """Read a config file, or raise `UsageError`. No message quotes a value: it may be a secret."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    try:
        values = EvaluatorConfig.load_yaml_config(path)
    except FileNotFoundError:
        raise UsageError(f"--config {path} is not a file. Correct the path.") from None
    except (TypeError, ValueError) as error:
        mark = getattr(error.__cause__, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        cause = getattr(error.__cause__, "strerror", None) or f"it is not a YAML mapping{where}"
        raise UsageError(f"Cannot read --config {path}: {cause}. Correct the file.") from None
    for key in values:
        if key not in ConfigFile.model_fields and key not in IGNORED_KEYS:
            name = f"the key {key!r}" if is_argument_name(key) else "a key"
            raise UsageError(
                f"{path} has {name}, which is not a key of `lm_eval run --config`. Correct it. A "
                "flag that only icl-select has, such as --pool, goes on the command line."
            )
    try:
        return ConfigFile(**{key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"Correct {problem['loc'][0]} in {path}. {problem['msg']}.") from None

"""The `icl_` keys of `--metadata`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError, field_validator

from lm_eval_icl_select.errors import UsageError

CalibrationMethod = Literal["contextual", "batch", "fitted"]


class Options(BaseModel, frozen=True):
    """The options of an evaluation. The manual's page on options explains each."""

    icl_dir: str | None = None
    icl_scores: str | None = None
    icl_set_aside: NonNegativeInt = 0
    icl_unlabelled: bool = False
    icl_pooled: bool | None = None
    """None uses a group's pooled selection if it was scored after the task's own."""
    icl_encoder: str | None = None
    icl_calibrate: CalibrationMethod | None = None
    icl_order: Literal["shuffle", "probe", "ranked"] | None = None
    """None shuffles, unless the selector has chosen the order too."""
    icl_balance: bool | None = None
    """None follows the rule that the score file records."""
    icl_labels: Literal["gold", "random"] | tuple[str, ...] = "gold"
    """A tuple is a pattern: the label of each place in the prompt."""

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Options:
        given = {
            key: value for key, value in metadata.items() if str(key).lower().startswith("icl")
        }
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            known = ", ".join(cls.model_fields)
            raise UsageError(f"Unknown option {unknown[0]!r} in the metadata. Choose from {known}.")
        try:
            options = cls(**{key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            raise UsageError(f"Correct {key}={given[key]!r}. {problem['msg']}.") from None
        if options.pattern and (options.icl_balance or options.icl_order in ("probe", "ranked")):
            raise UsageError(
                "A pattern in icl_labels fixes both the balance and the order. "
                "Leave out icl_balance and icl_order."
            )
        return options

    @property
    def pattern(self) -> tuple[str, ...]:
        return self.icl_labels if isinstance(self.icl_labels, tuple) else ()

    def shuffles(self, selector_keeps_order: bool) -> bool:
        """Whether the few-shot seed shuffles the selected examples."""
        if self.icl_order is None:
            return not selector_keeps_order
        return self.icl_order != "ranked"

    def non_default(self) -> dict[str, Any]:
        """The options in use that change the prompt or the metric."""
        options = self.model_dump(
            mode="json",
            exclude_defaults=True,
            include={"icl_calibrate", "icl_order", "icl_balance", "icl_labels"},
        )
        if self.icl_calibrate == "contextual":
            options["icl_calibrate"] = True  # This spelling is hashed into stored results.
        return options

    @field_validator("icl_calibrate", mode="before")
    @classmethod
    def _as_method(cls, value: object) -> object:
        """Read `true` as contextual calibration, and `false` as none."""
        if value in get_args(CalibrationMethod):
            return value
        try:
            return "contextual" if TypeAdapter(bool).validate_python(value) else None
        except ValidationError:
            raise ValueError("give contextual, batch or fitted") from None

    @field_validator("icl_dir", "icl_scores", "icl_encoder", mode="before")
    @classmethod
    def _as_text(cls, path: object) -> str | None:
        return None if path is None else str(path)

    @field_validator("icl_labels", mode="before")
    @classmethod
    def _as_pattern(cls, value: object) -> object:
        """lm-eval leaves `[yes,no]` as text, and makes booleans of `[True,False]`."""
        if value in ("gold", "random"):
            return value
        labels = value if isinstance(value, list | tuple) else re.split("[,/]", str(value))
        pattern = tuple(str(label).strip(" []'\"") for label in labels)
        if not (pattern and all(pattern)):
            raise ValueError("give gold, random, or labels as in Positive/Negative")
        return pattern

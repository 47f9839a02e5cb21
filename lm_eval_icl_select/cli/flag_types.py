"""The plumbing of flags: how one is declared, how its value is read, and how it fills a spec.

A flag that was not given is None, so that a config file or the spec can supply its value.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from lm_eval_icl_select.harness.arguments import KeyValueAction

KEY_VALUES: dict[str, Any] = {"nargs": "+", "action": KeyValueAction}
LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
OPTIONAL_VALUE: dict[str, Any] = {"nargs": "?", "const": True}


def adder(group: argparse._ActionsContainer) -> Callable[..., None]:
    """Return a function that adds a flag to `group`, given its usage, such as `--limit -L N`."""

    def add(usage: str, help: str, **options: Any) -> None:
        names = usage.split()
        if not names[-1].startswith("-"):
            options["metavar"] = names.pop()
        group.add_argument(*names, help=help, **options)

    return add


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give whole numbers, as in 4,8") from None


def fewshot_seed(text: str) -> int:
    """Parse lm-eval's `--seed`: one seed, or four of which the last is the few-shot seed."""
    parts = text.split(",")
    if len(parts) not in (1, 4):
        raise argparse.ArgumentTypeError("give one seed, or use --seeds for several")
    return integers(parts[-1])[0]


def spec_fields(spec_class: type[Any], flags: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that are fields of `spec_class`. Unset flags keep the spec's defaults."""
    values = {field.name: getattr(flags, field.name, None) for field in fields(spec_class)}
    return {name: value for name, value in values.items() if value is not None}

"""Checks and repairs of `doc_to_choice`, the text that the model is shown for each label."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import chain, count, pairwise
from pathlib import Path
from typing import Any

import yaml

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.errors import UsageError


def prefix_pair(choices: Sequence[str]) -> tuple[str, str] | None:
    """Return a choice and a longer one that starts with it, or None if there is no such pair.

    If the longer choice's tokens start with the shorter one's, it can never be predicted, since
    each further token lowers its log-likelihood.
    """
    pairs = pairwise(sorted(set(choices)))
    return next(((short, long) for short, long in pairs if long.startswith(short)), None)


def prefix_free(choices: Sequence[str]) -> list[str]:
    """Return the choices, with a full stop after each if one is a prefix of another.

    Every choice gets the ending, so that none is penalised for an extra token. Where a full stop
    does not help, as for 1 and 1.5, a semicolon is used.
    """
    endings = chain(("", ".", ";"), ("." + "!" * length for length in count(1)))
    attempts = ([choice + ending for choice in choices] for ending in endings)
    return next(attempt for attempt in attempts if not prefix_pair(attempt))


def with_prefix_free_choices(config: dict[str, Any]) -> dict[str, Any]:
    """Return an `init` task's config with prefix-free choices. Other configs are not changed."""
    loader = config.get("custom_dataset")
    is_init_task = getattr(loader, "__module__", None) == f"{__package__}.dataset"
    choices = choices_in(config)
    if generates(config) or not (is_init_task and choices and prefix_pair(choices)):
        return config
    fixed_choices = prefix_free(choices)
    # `load` would otherwise check the YAML's choices, and warn of the prefix that is fixed here.
    arguments = {**(config.get("dataset_kwargs") or {}), "shown_choices": fixed_choices}
    return {**config, "doc_to_choice": fixed_choices, "dataset_kwargs": arguments}


def generates(config: Mapping[str, Any]) -> bool:
    """Return whether the task's answers are generated, so that its choices are never ranked."""
    return config.get("output_type") == "generate_until"


def choices_in(config: Mapping[str, Any]) -> list[str] | None:
    """Return the config's `doc_to_choice`, or None if it is a template or a function."""
    doc_to_choice = config.get("doc_to_choice")
    if isinstance(doc_to_choice, dict):  # lm-eval ignores the keys.
        doc_to_choice = list(doc_to_choice.values())
    if isinstance(doc_to_choice, list) and all(isinstance(word, str) for word in doc_to_choice):
        return doc_to_choice
    return None


def check_choices(choices: Sequence[str], labels: Sequence[str], config_source: str) -> None:
    """Raise `UsageError` unless the choices match the labels one to one."""
    if len(choices) != len(labels):
        raise UsageError(
            f"In {config_source}, `labels` has {len(labels)} entries and `doc_to_choice` has "
            f"{len(choices)}. Give each label one choice, at the same position in both lists."
        )
    if duplicates := [choice for choice in choices if choices.count(choice) > 1]:
        raise UsageError(
            f"In {config_source}, `doc_to_choice` has {duplicates[0]!r} twice, and the second "
            "could never be predicted. Give each label its own word, or merge the two in your "
            "file."
        )
    for words in (list(labels), prefix_free(labels)):
        if list(choices) != words and sorted(choices) == sorted(words):
            raise UsageError(
                f"In {config_source}, `doc_to_choice` has the labels in another order than "
                f"`labels`, so correct answers would count as wrong. Set it to {_as_yaml(words)}"
            )


def warn_of_prefix_pair(choices: Sequence[str], config_source: str) -> None:
    """Warn if a choice begins with another, and give the edit that repairs it."""
    if pair := prefix_pair(choices):
        logger.warning(
            f"The choice {pair[1]!r} begins with {pair[0]!r}, so a model may be unable to predict "
            f"it, and the plain task's accuracy is then wrong. In {config_source}, set\n"
            f"  doc_to_choice: {_as_yaml(prefix_free(choices))}"
        )


def read_config(path: Path) -> dict[str, Any]:
    """Read a task's YAML and the files that it includes. `!function` is read as plain text."""
    config_in_file = yaml.load(path.read_bytes(), yaml.BaseLoader)
    included = config_in_file.get("include", [])
    config: dict[str, Any] = {}
    for name in [included] if isinstance(included, str) else included:
        config.update(read_config(path.parent / name))
    return {**config, **config_in_file}


def _as_yaml(words: Sequence[str]) -> str:
    return json.dumps(words, ensure_ascii=False)

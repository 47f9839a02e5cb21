"""Tell a missing value that a template prints as "None" or "nan" from a text that says so."""

from __future__ import annotations

import functools
import math
from typing import Any

import jinja2
from lm_eval.utils import env as harness_environment

_MARKER = "\ue000"  # A private-use character, which no filter for case or spacing changes.


class _Missing:
    """Behaves as None does, but prints as the marker."""

    def __repr__(self) -> str:
        return _MARKER

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Missing)

    def __hash__(self) -> int:
        return hash(None)


class _NotANumber(float):
    """NaN, which is how pandas writes a missing value. It prints as the marker."""

    def __repr__(self) -> str:
        return _MARKER


def shows_missing_value(doc: dict[str, Any], *templates: object) -> bool:
    """Whether a template, which is a column, Jinja text or a function, prints a missing value.

    It is rendered again with a marker in place of each, so `{{hint or ''}}` shows none.
    """
    return _has_missing(doc) and any(_prints_missing(template, doc) for template in templates)


def _prints_missing(template: object, doc: dict[str, Any]) -> bool:
    if isinstance(template, str) and template in doc:
        return _is_missing(doc[template])
    if not (isinstance(template, str) or callable(template)):
        return False
    try:
        if isinstance(template, str):
            return _MARKER in _compile(template).render(**_marked(doc))
        output = template(doc)
        if _is_missing(output):
            return True
        marked_output = template(_marked(doc))
    except Exception:  # A template that computes with the value does not just print it.
        return False
    # A function may test `is None`, which the marker fails. It must take the place of a "None".
    return type(marked_output) is type(output) and _count_missing(marked_output) < _count_missing(
        output
    )


def _count_missing(output: object) -> int:
    text = str(output).casefold()
    return text.count("none") + text.count("nan")


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _has_missing(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_missing, value.values()))
    return any(map(_has_missing, value)) if isinstance(value, list) else _is_missing(value)


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if value is None:
        return _Missing()
    return _NotANumber(value) if _is_missing(value) else value


@functools.lru_cache(maxsize=256)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.Environment(undefined=harness_environment.undefined)
    environment.filters.update(harness_environment.filters)
    environment.tests["none"] = lambda value: value is None or isinstance(value, _Missing)
    return environment.from_string(template)

"""Detection of missing values that a template would print as "None" or "nan".

Searching the rendered text is not enough, because a row may really contain those words.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jinja2
from lm_eval.utils import env as harness_environment

_MARKER = "\ue000"  # A private-use character, which no filter for case or spacing changes.


class _Missing:
    """A stand-in for None that prints as the marker."""

    def __repr__(self) -> str:
        return _MARKER

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Missing)

    def __hash__(self) -> int:
        return hash(None)


class _NotANumber(float):
    """A stand-in for NaN, which is pandas' missing value, that prints as the marker."""

    def __repr__(self) -> str:
        return _MARKER


def shows_missing_value(doc: dict[str, Any], *templates: object) -> bool:
    """Return whether any of `templates` prints a missing value of `doc`.

    A template is a column name, Jinja text or a function. It is rendered with a marker in place of
    each missing value, so one that handles them, such as `{{hint or ''}}`, does not count.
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
        marked = template(_marked(doc))
    except Exception:  # A template that computes with the value does not just print it.
        return False
    # A function may test `is None`, which is false for the stand-in. So the marker counts only
    # if it replaced a "None" or "nan" in the output.
    return type(marked) is type(output) and _count_missing(marked) < _count_missing(output)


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
    """Return a copy of a nested value, with a stand-in for each missing value."""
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

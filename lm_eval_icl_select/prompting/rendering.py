"""Fast rendering of a task's templates, for rows that are used in thousands of prompts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2.meta
from lm_eval.utils import env as jinja_environment

from lm_eval_icl_select.data.rows import Row

_compile_once = functools.lru_cache(1024)(jinja_environment.from_string)


@contextmanager
def caching_templates() -> Iterator[None]:
    """Let lm-eval's Jinja environment use our cache of compiled templates, in this block only.

    lm-eval compiles a template again for each row, which takes 50 times as long as rendering it.
    """
    attributes = vars(jinja_environment)
    is_outermost = "from_string" not in attributes
    attributes.setdefault("from_string", _compile_once)
    try:
        yield
    finally:
        if is_outermost:
            attributes.pop("from_string", None)


def render_once(doc: Any, render: Callable[[Any, Any], Any], template: Any) -> Any:
    """Return `render(doc, template)`. If `doc` is a `Row`, the result is cached on it."""
    is_cacheable = isinstance(doc, Row) and (isinstance(template, str) or callable(template))
    key = (render.__name__, template)
    if is_cacheable and key in doc.rendered:
        return doc.rendered[key]
    with caching_templates():
        rendered = render(doc, template)
    if is_cacheable:
        doc.rendered[key] = rendered
    return rendered


def columns_in(template: object, available: Sequence[str]) -> list[str]:
    """Return the columns that a template may read. A function may read all that are available."""
    if not isinstance(template, str):
        return list(available) if callable(template) else []
    if template in available:
        return [template]
    return sorted(jinja2.meta.find_undeclared_variables(jinja_environment.parse(template)))


def as_answer(target: Any, doc_to_choice: object) -> Any:
    """Convert a target to a form that lm-eval can show in an example.

    A list becomes its first item. In a task with no choices, a number becomes text.
    """
    if isinstance(target, list):
        target = next(iter(target), None)
    if doc_to_choice:
        return target
    return "" if target is None else str(target)

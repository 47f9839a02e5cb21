"""A row's input, which is the text that retrieval compares, and the rule for equal questions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jinja2


@functools.lru_cache
def without_literal_text(environment: jinja2.Environment, template: str) -> jinja2.Template:
    """Compile a template so that it prints only its expressions, with spaces between them."""
    tree = environment.parse(template)
    for node in tree.find_all(jinja2.nodes.TemplateData):
        node.data = " "
    return type(environment).from_string(environment, tree)


def input_text(printed: str, choices: Sequence[str]) -> str:
    """Return a row's input, given what its template prints of it."""
    # In a task such as BLiMP, the choices are all that differs between rows.
    return " ".join(printed.split() or choices)


def question_key(input: str, choices: Sequence[str]) -> tuple[str, frozenset[str]]:
    """Return what identifies a row as an example and as a query. No query retrieves itself."""
    return input, frozenset(choices)

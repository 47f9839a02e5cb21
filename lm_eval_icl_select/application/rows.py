"""Reading an application's row, and rendering it with the file's templates."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from lm_eval_icl_select._util.names import normalised
from lm_eval_icl_select.application.prompt_file import Template
from lm_eval_icl_select.application.templates import ENVIRONMENT, compiled
from lm_eval_icl_select.errors import RowError
from lm_eval_icl_select.retrieval.inputs import input_text, without_literal_text

NewRow = Mapping[str, Any] | str
"""A row's columns by name, or the text of its only input."""


class Query:
    """A new row under a template.

    Raises:
        RowError: The row lacks a column, or a template fails on it.
    """

    def __init__(self, template: Template, row: NewRow) -> None:
        self._template, self._variables = template, _variables(template, row)
        self.description = self._text(template.description)
        self.question = self._text(template.doc_to_text)
        self.gen_prefix = self._text(template.gen_prefix)
        self.choices = self._choices()

    @property
    def input(self) -> str:
        """The question without the template's own words, which is what retrieval compares."""
        template = self._template.doc_to_text
        printed = self._text(template, lambda text: without_literal_text(ENVIRONMENT, text))
        return input_text(printed, self.choices)

    def _text(self, template: str, compile: Callable[[str], jinja2.Template] = compiled) -> str:
        if template in self._variables:
            if not isinstance(value := self._variables[template], str):
                raise RowError(f"The column {template!r} must hold text, not {value!r:.80}.")
            return value
        try:
            return compile(template).render(self._variables)
        except Exception as error:  # A template may call any method of a string or a list.
            raise RowError(
                f"The template {template!r:.200} fails on this row ({type(error).__name__}: "
                f"{error}). Give each column the type that it has in the task's data."
            ) from None

    def _choices(self) -> list[str]:
        template = self._template.doc_to_choice
        if not isinstance(template, str):
            return list(template or ())
        try:
            is_column = template in self._variables
            choices = (
                self._variables[template] if is_column else ast.literal_eval(self._text(template))
            )
        except (SyntaxError, TypeError, ValueError):
            choices = self._text(template)
        is_list = isinstance(choices, list | tuple)
        if not (is_list and choices and all(isinstance(choice, str) for choice in choices)):
            raise RowError(
                f"The choices {template!r:.200} of this row are {choices!r:.80}, and not a list "
                "of texts. Give each column the type that it has in the task's data."
            )
        return list(choices)


def _variables(template: Template, row: NewRow) -> dict[str, Any]:
    """Return the value of each of the template's variables."""
    columns = list(dict.fromkeys(template.columns.values()))
    needs = f"This prompt needs a mapping with the columns {', '.join(map(repr, columns))}"
    if isinstance(row, str) and len(columns) == 1:
        row = {columns[0]: row}
    if not hasattr(row, "keys"):  # A row of pandas is no `Mapping`.
        raise RowError(f"{needs}, and was given a {type(row).__name__}.")
    cells, variables = dict(row), {}
    for variable, column in template.columns.items():
        keys = [column] if column in cells else []
        if template.cleans_cells and not keys:
            keys = [key for key in cells if normalised(str(key)) == normalised(column)]
        if len(keys) != 1:
            raise RowError(f"{needs}. The row has {', '.join(map(repr, cells)) or 'none':.300}.")
        value = _plain_data(cells[keys[0]])
        variables[variable] = _cell(template, column, value) if template.cleans_cells else value
    return variables


def _plain_data(value: object) -> Any:
    """Return a copy made of JSON's types, so that a template can call none of the caller's code."""

    def convert(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return value if type(value) is str else json.loads(json.dumps(value, default=convert))


def _cell(template: Template, column: str, value: object) -> str:
    """Return a value as the text that a task from `init` reads from its file."""
    if isinstance(value, list | dict):
        raise RowError(f"The column {column!r} holds a list or a mapping. Give it as text.")
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    text = value if isinstance(value, str) else json.dumps(value)
    for line_break in template.line_breaks:
        text = text.replace(line_break, "\n")
    return text.strip()

"""A paper's template as an lm-eval task: its data, its splits, and how a row is rendered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import datasets
import jinja2.meta
from lm_eval.api.samplers import ContextSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.utils import env as jinja_environment
from pydantic import BaseModel, PositiveInt, ValidationError

from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.rows import Row, Table
from lm_eval_icl_select.harness.splits import Splits
from lm_eval_icl_select.pool import Example

# A template's selectors share its splits, so that a large data set is read once.
_SPLITS_IN_USE: WeakValueDictionary[str, Splits] = WeakValueDictionary()


class Template(BaseModel, frozen=True, extra="forbid"):
    """The `icl` block of a task's YAML. The numbers are the paper's."""

    name: str
    paper: str | None = None
    selector: str
    num_fewshot: PositiveInt
    pool: PositiveInt
    dev: PositiveInt
    test: PositiveInt
    balanced: bool = False
    """Pool, dev and test hold each label equally often."""


class FixedSampler(ContextSampler):
    """Gives the examples that it was last told to."""

    shots: Sequence[Row] = ()

    def sample(self, n: int, *args: Any, **kwargs: Any) -> Sequence[Row]:
        if n != len(self.shots):
            raise UsageError(
                f"{n} examples were asked for, but {len(self.shots)} were picked. Set the number "
                "with num_fewshot and evaluate through lm_eval."
            )
        return self.shots


class TemplateTask(ConfigurableTask):
    def __init__(self, config: dict[str, Any]) -> None:
        config = {key: value for key, value in config.items() if key != "class"}
        try:
            self.template = Template.model_validate(config.pop("icl", None))
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(
                f"Correct the `icl` block in the YAML of {config['task']}. "
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            ) from None
        if config.get("output_type") != "multiple_choice":
            raise UsageError(f"Set `output_type: multiple_choice` for {config['task']}.")
        super().__init__(config=config)
        self.sampler = FixedSampler()

    def download(self, *args: Any, **kwargs: Any) -> None:
        try:
            if callable(self.config.custom_dataset):
                # The harness would add a warning about arguments that ours do not take.
                self.dataset = self.config.custom_dataset(**(self.config.dataset_kwargs or {}))
            else:
                super().download(*args, **kwargs)
        except Exception as error:  # datasets has no common base for its errors.
            cause = redact(str(error), self.config.metadata or {})
            raise UsageError(
                f"Cannot load the data set {self.DATASET_PATH} of {self.task_name}: {cause}\n"
                "Check that the Hugging Face Hub can be reached, or that the data set is cached."
            ) from None

    @cached_property
    def splits(self) -> Splits:
        train = self.training_docs()
        self.features = train.column_names
        inputs = self.text_columns + self._columns_in(self.config.doc_to_choice)
        labels = self._columns_in(self.config.doc_to_target) if self.has_labels else []

        def table(dataset: datasets.Dataset) -> Table:
            return Table(dataset, sorted(set(inputs)), labels, self.to_example)

        held_out = super().test_docs() if self.has_test_docs() else self.validation_docs()
        splits = Splits(
            table(train),
            table(held_out),
            test_size=self.template.test,
            dev_reserve=0 if self.has_test_docs() else self.template.dev,
            balanced=self.template.balanced,
        )
        config = {**self.config.to_dict(), "task": None, "metadata": None, "num_fewshot": None}
        sizes = self.template.model_dump(exclude={"selector"})
        # The fingerprint changes with a data set's content. Only `datasets` computes it cheaply.
        key = digest([config, sizes, train._fingerprint, held_out._fingerprint])
        return _SPLITS_IN_USE.setdefault(key, splits)

    @property
    def has_labels(self) -> bool:
        """False if each question has choices of its own."""
        return isinstance(self.config.doc_to_choice, list)

    @cached_property
    def eval_docs(self) -> datasets.Dataset:
        if not self.splits.test:
            raise UsageError(f"{self.task_name} has no labelled row to test on. Check its data.")
        return datasets.Dataset.from_list([dict(row) for row in self.splits.test])

    def test_docs(self) -> datasets.Dataset:
        return self.eval_docs

    def fewshot_docs(self) -> None:
        """None, because the harness would read the whole training split into a list."""

    @cached_property
    def text_columns(self) -> list[str]:
        return self._columns_in(self.config.doc_to_text)

    def to_example(self, doc: dict[str, Any]) -> Example:
        try:
            text, choices = self.doc_to_text(doc), tuple(self.doc_to_choice(doc))
            target = self.doc_to_target(doc)
        except (jinja2.TemplateError, ValueError, SyntaxError) as error:
            raise UsageError(
                f"The template of {self.task_name} fails on a row of its data ({error}). "
                f"Correct the template or the row: {str(doc)[:300]}"
            ) from error
        if isinstance(target, str) and target in choices:
            target = choices.index(target)
        # Hidden labels are -1, which the harness would show as the last choice.
        is_label = isinstance(target, int) and 0 <= target < len(choices)
        return Example(text, choices, int(target) if is_label else None)

    # The harness compiles a template anew for each use, and scoring uses a row 1,000s of times.
    def doc_to_text(self, doc: Any, doc_to_text: Any = None) -> Any:
        return _once(doc, super().doc_to_text, doc_to_text or self.config.doc_to_text)

    def doc_to_choice(self, doc: Any, doc_to_choice: Any = None) -> Any:
        return _once(doc, super().doc_to_choice, doc_to_choice or self.config.doc_to_choice)

    def doc_to_target(self, doc: Any, doc_to_target: Any = None) -> Any:
        if isinstance(doc, Row) and doc.false_label is not None:
            return doc.false_label
        return _once(doc, super().doc_to_target, doc_to_target or self.config.doc_to_target)

    def resolve_field(self, doc: Any, field: str | None = None) -> Any:
        return _once(doc, super().resolve_field, field)

    def _columns_in(self, template: object) -> list[str]:
        if isinstance(template, list):
            return []
        if not isinstance(template, str):
            raise UsageError(f"Write the templates of {self.task_name} as text, not functions.")
        if template in self.features:
            return [template]
        names = jinja2.meta.find_undeclared_variables(jinja_environment.parse(template))
        if missing := sorted(names - set(self.features)):
            raise UsageError(
                f"The template of {self.task_name} uses the column {missing[0]!r}, but its data "
                f"has {', '.join(self.features)}. Correct the template or the data."
            )
        return sorted(names)


def _once(doc: Any, render: Callable[[Any, Any], Any], template: Any) -> Any:
    if not (isinstance(doc, Row) and isinstance(template, str)):
        return render(doc, template)
    key = (render.__name__, template)
    if key not in doc.rendered:
        doc.rendered[key] = render(doc, template)
    return doc.rendered[key]

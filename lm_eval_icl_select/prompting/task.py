"""An lm-eval task whose examples are given to it, and how its rows are rendered."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2.meta
from lm_eval.api.samplers import ContextSampler, FirstNSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.utils import env as jinja_environment
from pydantic import BaseModel, PositiveInt

from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select.analysis.metrics import Metric, Probability
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.data.missing_values import shows_missing_value
from lm_eval_icl_select.data.processing import (
    EvaluatedSplit,
    default_seeds,
    process_evaluated_split,
)
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import Splits
from lm_eval_icl_select.errors import IclSelectError, RowError, UsageError
from lm_eval_icl_select.selectors import SELECTORS

# The harness compiles a template anew for each row, which takes 50 times as long as rendering it.
jinja_environment.from_string = functools.lru_cache(1024)(jinja_environment.from_string)


class Template(BaseModel, frozen=True):
    """A task without its selector is a template. This names both, and the default k."""

    name: str
    selector: str
    num_fewshot: PositiveInt

    @property
    def title(self) -> str:
        return self.name.removesuffix("+")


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
    multiple_input = 0
    is_plus = False
    """True for `TASK+selector`, whose splits, few-shot templates and metrics are the task's own."""

    def __init__(self, config: dict[str, Any], template: Template, requested_as: str) -> None:
        """`requested_as` is what `--tasks` must say to load it again: its own name or a group's."""
        _check_sampler(config)
        self.given_config = config
        self.template = template
        self.requested_as = requested_as
        super().__init__(config=config)
        self.sampler = FixedSampler()
        self._own_generation = dict(self.config.generation_kwargs or {})

    @property
    def task_name(self) -> str:
        # The harness's draws from the global random state each time, which other tasks may use.
        return str(self.config.task)

    @property
    def splits(self) -> Splits:
        raise NotImplementedError

    @property
    def loads_without_plugin(self) -> bool:
        """Whether plain lm-eval would find the same test rows from the same YAML."""
        return False

    @property
    def has_choices(self) -> bool:
        """Whether the model's answer is a log-likelihood for each of several choices."""
        return bool(self.OUTPUT_TYPE == "multiple_choice")

    @property
    def has_labels(self) -> bool:
        """False if each question has choices of its own, or none."""
        return self.splits.labels is not None

    @property
    def shows_choices(self) -> bool:
        """Whether an example's answer is one of its choices, so that another could be shown."""
        return (
            self.config.doc_to_choice is not None
            and not self.multiple_input
            and self.fewshot_cfg.doc_to_choice is not None
            and self.fewshot_cfg.doc_to_target == self.config.doc_to_target
        )

    def metric(self, name: str | None, rows: Sequence[Row]) -> Metric:
        """The metric of that name, or the default, for answers about `rows`."""
        if name not in (None, Metric.name, Probability.name):
            raise UsageError(f"Unknown --metric {name!r}. Choose from acc, probability.")
        return (Probability if name == Probability.name else Metric)([row.example for row in rows])

    @property
    def gen_kwargs(self) -> dict[str, Any]:
        """The generation settings that `--gen_kwargs` has changed."""
        own, current = self._own_generation, self.config.generation_kwargs or {}
        return {name: value for name, value in current.items() if own.get(name) != value}

    def generation_with(self, gen_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        """The generation settings of the task's YAML, under these `--gen_kwargs`."""
        return {**self._own_generation, **(gen_kwargs or {})}

    def apply_gen_kwargs(self, gen_kwargs: Mapping[str, Any] | None) -> None:
        """Override the task's generation settings, as `lm_eval --gen_kwargs` does."""
        if gen_kwargs and self.OUTPUT_TYPE == "generate_until":
            self.set_config("generation_kwargs", {**self.config.generation_kwargs, **gen_kwargs})

    @property
    def draws_by_label(self) -> bool:
        """On unlabelled data, `random` must draw from all rows, and not those since labelled."""
        selector = SELECTORS[self.template.selector]
        return selector.reads_labels and not (self.splits.takes_unlabelled and not selector.score)

    def download(self, *args: Any, **kwargs: Any) -> None:
        try:
            if callable(self.config.custom_dataset):
                # The harness would add a warning about arguments that users need not give.
                with default_seeds():
                    self.dataset = self.config.custom_dataset(**self._dataset_arguments())
            else:
                super().download(*args, **kwargs)
        except IclSelectError:
            raise
        except Exception as error:  # datasets has no common base for its errors.
            cause = redact(str(error), self.config.metadata or {})
            raise UsageError(
                f"Cannot load the data set {self.DATASET_PATH} of {self.task_name}: {cause}\n"
                "Check that the Hugging Face Hub can be reached, or that the data set is cached."
            ) from None

    def fewshot_docs(self) -> None:
        """None, because the harness would read the whole training split into a list."""

    def to_example(self, doc: dict[str, Any]) -> Example:
        """The row as a question."""
        return self._example(doc, self.config)

    def to_shot(self, doc: dict[str, Any]) -> Example:
        """The row as the few-shot templates render it."""
        return self._example(doc, self.fewshot_cfg)

    def question_shows_missing_value(self, doc: dict[str, Any]) -> bool:
        """Whether the row, asked as a question, would print a missing value as "None"."""
        config = self.config
        templates = (
            config.description,
            config.doc_to_text,
            config.doc_to_choice,
            config.gen_prefix,
        )
        return shows_missing_value(doc, *templates)

    def shot_shows_missing_value(self, doc: dict[str, Any]) -> bool:
        """The same for the row as an example. A missing label only makes the row unlabelled."""
        shots = self.fewshot_cfg
        templates = [shots.doc_to_text, shots.doc_to_choice, shots.gen_prefix]
        if shots.doc_to_target != self.config.doc_to_target:
            templates.append(shots.doc_to_target)
        return shows_missing_value(doc, *templates)

    def as_shown(self, row: Row) -> str:
        """The example as it stands in a prompt with no chat template."""
        shots = self.fewshot_cfg
        text = self.doc_to_text(row, shots.doc_to_text)
        choices = self.doc_to_choice(row, shots.doc_to_choice) if shots.doc_to_choice else None
        turn = self.build_qa_turn(
            q=choices[text] if choices and self.multiple_input else text,
            c=None if self.multiple_input else choices,
            a=self.doc_to_target(row, shots.doc_to_target),
            gen_prefix=self.resolve_field(row, shots.gen_prefix),
            tgt_delim=shots.target_delimiter,
            few_delim="",
        )
        return "".join(message.to_text() for message in turn)

    def columns_in(self, template: object, available: Sequence[str]) -> list[str]:
        """The columns that a template may read. For a function, that is all of them."""
        if not isinstance(template, str):
            return list(available) if callable(template) else []
        if template in available:
            return [template]
        return sorted(jinja2.meta.find_undeclared_variables(jinja_environment.parse(template)))

    # Scoring uses a row 1,000s of times, so each is rendered once.
    def doc_to_text(self, doc: Any, doc_to_text: Any = None) -> Any:
        return _once(doc, super().doc_to_text, doc_to_text or self.config.doc_to_text)

    def doc_to_choice(self, doc: Any, doc_to_choice: Any = None) -> Any:
        return _once(doc, super().doc_to_choice, doc_to_choice or self.config.doc_to_choice)

    def doc_to_target(self, doc: Any, doc_to_target: Any = None) -> Any:
        if doc_to_target is None:
            return self._target(doc, self.config.doc_to_target)
        # The harness passes a template only for an example.
        return _as_answer(self._target(doc, doc_to_target), self.fewshot_cfg.doc_to_choice)

    def resolve_field(self, doc: Any, field: str | None = None) -> Any:
        return _once(doc, super().resolve_field, field)

    @property
    def _evaluated_split(self) -> str:
        return str(self.config.test_split or self.config.validation_split)

    @functools.cached_property
    def _evaluated(self) -> EvaluatedSplit:
        config, shots = self.config, self.fewshot_cfg
        if not (config.test_split or config.validation_split):
            raise UsageError(f"Set test_split or validation_split in the YAML of {self.task_name}.")

        def process_fewshot() -> None:
            """What lm-eval's `fewshot_docs` does, before the evaluated split is processed."""
            split, process = shots.split, shots.process_docs
            if split is None and shots.samples is None:
                split, process = (
                    config.training_split or config.validation_split,
                    config.process_docs,
                )
            # For the same split and function, lm-eval then tests the cached result of this call.
            if (
                split
                and process
                and (split, process) != (self._evaluated_split, config.process_docs)
            ):
                process(self.dataset[split])

        rows = self.dataset[self._evaluated_split]
        return process_evaluated_split(rows, config.process_docs, process_fewshot)

    def _dataset_arguments(self) -> dict[str, Any]:
        return dict(self.config.dataset_kwargs or {})

    def _target(self, doc: Any, template: Any) -> Any:
        if isinstance(doc, Row) and doc.false_label is not None:
            return doc.false_label
        return _once(doc, super().doc_to_target, template)

    def _example(self, doc: dict[str, Any], templates: Any) -> Example:
        try:
            text = self.doc_to_text(doc, templates.doc_to_text)
            if text is None:
                raise ValueError("doc_to_text gives no text")
            has_answer = not shows_missing_value(doc, templates.doc_to_target)
            target = self._target(doc, templates.doc_to_target) if has_answer else None
            target = _as_answer(target, templates.doc_to_choice)
            if templates.doc_to_choice is None:
                return Example(text, (target,), 0 if target.strip() else None)
            choices = self.doc_to_choice(doc, templates.doc_to_choice)
            if not (isinstance(choices, list | tuple) and all(isinstance(x, str) for x in choices)):
                raise ValueError(f"doc_to_choice gives {choices!r:.80}, not a list of texts")
        except Exception as error:  # A template may be anyone's function.
            raise RowError(
                f"The template of {self.task_name} fails on a row of its data ({error}). "
                f"Correct the template or the row: {str(doc)[:300]}"
            ) from error
        if self.multiple_input:
            opening = os.path.commonprefix(choices)  # noqa: RUF071
            text, target = (
                f"{opening}_ {target if has_answer else ''}",
                text if has_answer else None,
            )
        return Example(text, tuple(choices), self._label(target, choices))

    def _label(self, target: object, choices: Sequence[str]) -> int | None:
        if isinstance(target, str) and target in choices:
            return choices.index(target)
        if isinstance(target, int) and target >= len(choices) and str(target) in choices:
            raise UsageError(
                f"The labels of {self.task_name} are digits, which lm-eval reads as places in the "
                f"list of choices: {target} is past its end, and the others name the wrong choice. "
                "Make doc_to_target give the place, as in {{choices.index(label|string)}}."
            )
        # Hidden labels are -1, which the harness would show as the last choice.
        return int(target) if isinstance(target, int) and 0 <= target < len(choices) else None


def _check_sampler(config: Mapping[str, Any]) -> None:
    """Refuse a sampler of the task's own, since ours takes its place."""
    shots = config.get("fewshot_config")
    sampler = shots.get("sampler") if isinstance(shots, dict) else getattr(shots, "sampler", None)
    if sampler not in (None, "default", "first_n", ContextSampler, FirstNSampler):
        raise UsageError(
            f"{config['task']} cannot work: the task picks its examples with a sampler of its own, "
            f"{getattr(sampler, '__name__', sampler)}. A selector would replace it, and the "
            "questions would lose whatever it gives them. If they need none of that, remove "
            "`sampler` from fewshot_config in a copy of the task's YAML."
        )


def _as_answer(target: Any, doc_to_choice: object) -> Any:
    """The harness cannot show a list of right choices, or an answer that is a number."""
    if isinstance(target, list):
        target = next(iter(target), None)
    return target if doc_to_choice else "" if target is None else str(target)


def _once(doc: Any, render: Callable[[Any, Any], Any], template: Any) -> Any:
    if not (isinstance(doc, Row) and (isinstance(template, str) or callable(template))):
        return render(doc, template)
    key = (render.__name__, template)
    if key not in doc.rendered:
        doc.rendered[key] = render(doc, template)
    return doc.rendered[key]

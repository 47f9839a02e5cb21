"""`FewShotTask`: an lm-eval task with a selector, as the rest of this package sees it.

It holds the lm-eval task and does not subclass it. The subclass is in harness/task.py.
"""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import datasets
from lm_eval.api.samplers import ContextSampler, FirstNSampler
from lm_eval.api.task import ConfigurableTask
from pydantic import BaseModel, PositiveInt

from lm_eval_icl_select.analysis.metrics import LOGLIKELIHOOD_METRICS, CalibratedAccuracy, Metric
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.data.missing_values import shows_missing_value
from lm_eval_icl_select.data.processing import EvaluatedSplit, process_evaluated_split
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import Splits
from lm_eval_icl_select.errors import RowError, UsageError
from lm_eval_icl_select.prompting.rendering import as_answer, render_once
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import Selector
from lm_eval_icl_select.selectors.task_names import explain_unknown_selector
from lm_eval_icl_select.storage.result_file import PLAIN


class Template(BaseModel, frozen=True):
    """The name of a template (a task without its selector), the selector and the default k."""

    name: str
    """Such as `trec`. For `TASK+selector` it keeps the plus, as in `piqa+`."""
    selector: str
    num_fewshot: PositiveInt

    @property
    def title(self) -> str:
        return self.name.removesuffix("+")


class FewShotTask(ABC):
    """A task's data, templates and metrics. The main kinds are `PaperTask` and `PlusTask`.

    Args:
        lm_eval_task: The lm-eval task, which need not be initialised yet.
        config: The config to initialise it with.
        template: The template and selector that the task's name stands for.
        requested_as: What `--tasks` must say to load it again: its own name or a group's.
    """

    is_plus = False
    """True for `TASK+selector`, whose splits, few-shot templates and metrics are the task's own."""
    members: Sequence[FewShotTask] = ()
    """For a `PooledTask`, the tasks of its group."""
    _strategy: str | None = None
    load_pooled: Callable[[str], FewShotTask]
    """Set by the `TaskManager` that loaded a `TASK+selector`. Call it through `pooled_with`."""

    def __init__(
        self, lm_eval_task: Any, config: dict[str, Any], template: Template, requested_as: str
    ) -> None:
        self.options = Options.from_metadata(config.get("metadata") or {})
        if template.selector != PLAIN:
            if template.selector not in SELECTORS:
                raise UsageError(explain_unknown_selector(template.selector))
            _check_sampler(config)
        self.lm_eval_task = lm_eval_task
        self.given_config = config
        self.template = template
        self.requested_as = requested_as

    def finish_loading(self) -> None:
        """Record the YAML's settings. `SelectionTask` calls this once lm-eval has loaded it."""
        self._yaml_generation = dict(self.config.generation_kwargs or {})

    @property
    def config(self) -> Any:
        """lm-eval's `TaskConfig`."""
        return self.lm_eval_task.config

    @property
    def fewshot_config(self) -> Any:
        """lm-eval's `FewshotConfig`, whose templates default to those of `config`."""
        return self.lm_eval_task.fewshot_cfg

    @property
    def name(self) -> str:
        return str(self.config.task)

    @property
    def group(self) -> str | None:
        """The group or tag that the task was requested through, if any."""
        return self.requested_as if self.requested_as != self.name else None

    def pooled_with(self, group: str) -> FewShotTask:
        """Return the `PooledTask` of a group, such as `mmlu+search`, with our `gen_kwargs`."""
        pooled = self.load_pooled(group)
        pooled.apply_gen_kwargs(self.gen_kwargs)
        return pooled

    @property
    def selector(self) -> Selector:
        return SELECTORS[self._strategy or self.template.selector]

    def with_selector(self, name: str) -> FewShotTask:
        """Return this task under its own name, but building prompts as another selector does."""
        self.splits  # noqa: B018 (So that the copy shares them.)
        task = copy(self)
        task._strategy = name
        return task

    @property
    @abstractmethod
    def splits(self) -> Splits:
        """Where the pool, the dev set and the test set come from."""

    @property
    @abstractmethod
    def test_docs(self) -> datasets.Dataset:
        """The rows that lm-eval evaluates. Raises a `UsageError` if there are none."""

    @property
    def test_rows_by_member(self) -> dict[str, list[Row]]:
        """The test rows of each task that lm-eval evaluates, by the name of its plain task."""
        return {self.template.title: self.splits.test}

    @property
    def set_aside(self) -> int:
        """How many rows were taken out of the task's own test set."""
        return 0

    @property
    def loads_without_plugin(self) -> bool:
        """Whether plain lm-eval would find the same test rows from the same YAML."""
        return False

    @property
    def is_unsafe(self) -> bool:
        """Whether computing the metric runs the model's answer as code."""
        return bool(self.config.unsafe_code)

    @property
    def generates(self) -> bool:
        """Whether the model's answer is generated text."""
        return bool(self.lm_eval_task.OUTPUT_TYPE == "generate_until")

    @property
    def has_choices(self) -> bool:
        """Whether the model's answer is a log-likelihood for each of several choices."""
        return bool(self.lm_eval_task.OUTPUT_TYPE == "multiple_choice")

    @property
    def choices_are_contexts(self) -> bool:
        """Whether the choices are different contexts for one continuation, as in WinoGrande."""
        return bool(self.lm_eval_task.multiple_input)

    @property
    def has_labels(self) -> bool:
        """Whether all questions share one list of choices."""
        return self.splits.labels is not None

    @property
    def can_fit_calibration(self) -> bool:
        """Whether the model scores one list of labels, of which one is correct for each row."""
        return self.has_choices and not self.lm_eval_task.multiple_target and self.has_labels

    @property
    def shows_choices(self) -> bool:
        """Whether an example's answer is one of its choices, so that another could be shown."""
        return (
            self.config.doc_to_choice is not None
            and not self.choices_are_contexts
            and self.fewshot_config.doc_to_choice is not None
            and self.fewshot_config.doc_to_target == self.config.doc_to_target
        )

    @property
    def has_fixed_samples(self) -> bool:
        """Whether the examples are written into the task's YAML, as in `gsm8k_cot`."""
        return self.fewshot_config.split is None and self.fewshot_config.samples is not None

    @property
    def draws_by_label(self) -> bool:
        """Whether the pool is stratified by label.

        On unlabelled data, `random` must draw from all rows, and not only those labelled since.
        """
        uses_all_rows = self.splits.allows_unlabelled and not self.selector.score
        return self.selector.reads_labels and not uses_all_rows

    def metric(self, name: str | None, rows: Sequence[Row]) -> Metric:
        """Return the named metric, or the task's default one, for answers to `rows`."""
        if name is not None and name not in LOGLIKELIHOOD_METRICS:
            known = ", ".join(LOGLIKELIHOOD_METRICS)
            raise UsageError(f"Unknown --metric {name!r}. Choose from {known}.")
        if name == CalibratedAccuracy.name and not self.can_fit_calibration:
            raise UsageError(
                f"--metric {name} needs a task whose rows each have one correct label from the "
                f"same list, and {self.name} is not one. Leave out --metric."
            )
        return LOGLIKELIHOOD_METRICS[name or Metric.name]([row.example for row in rows])

    @property
    def gen_kwargs(self) -> dict[str, Any]:
        """The generation settings that `--gen_kwargs` has changed."""
        current = self.config.generation_kwargs or {}
        in_yaml = self._yaml_generation
        return {name: value for name, value in current.items() if in_yaml.get(name) != value}

    def generation_with(self, gen_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the generation settings of the task's YAML, overridden by `gen_kwargs`."""
        return {**self._yaml_generation, **(gen_kwargs or {})}

    def apply_gen_kwargs(self, gen_kwargs: Mapping[str, Any] | None) -> None:
        """Override the task's generation settings, as `lm_eval --gen_kwargs` does."""
        if gen_kwargs and self.generates:
            self.config.generation_kwargs = {**self.config.generation_kwargs, **gen_kwargs}

    def dataset_arguments(self) -> dict[str, Any]:
        """Return the arguments of the task's `custom_dataset` function."""
        return dict(self.config.dataset_kwargs or {})

    def to_example(self, doc: dict[str, Any]) -> Example:
        """Render a row as a question, with the task's templates."""
        return self._example(doc, self.config)

    def to_shot(self, doc: dict[str, Any]) -> Example:
        """Render a row as a few-shot example, with the templates in `fewshot_config`."""
        return self._example(doc, self.fewshot_config)

    def question_shows_missing_value(self, doc: dict[str, Any]) -> bool:
        """Whether the row, asked as a question, would print a missing value as "None"."""
        config = self.config
        templates = config.description, config.doc_to_text, config.doc_to_choice, config.gen_prefix
        return shows_missing_value(doc, *templates)

    def shot_shows_missing_value(self, doc: dict[str, Any]) -> bool:
        """Whether the row, shown as an example, would print a missing value as "None".

        A missing label does not count: it only makes the row unlabelled.
        """
        shots = self.fewshot_config
        templates = [shots.doc_to_text, shots.doc_to_choice, shots.gen_prefix]
        if shots.doc_to_target != self.config.doc_to_target:
            templates.append(shots.doc_to_target)
        return shows_missing_value(doc, *templates)

    def shot_text(self, row: Row) -> str:
        """Return the example's text in a prompt with no chat template."""
        task, shots = self.lm_eval_task, self.fewshot_config
        text = task.doc_to_text(row, shots.doc_to_text)
        choices = task.doc_to_choice(row, shots.doc_to_choice) if shots.doc_to_choice else None
        turn = task.build_qa_turn(
            q=choices[text] if choices and self.choices_are_contexts else text,
            c=None if self.choices_are_contexts else choices,
            a=task.doc_to_target(row, shots.doc_to_target),
            gen_prefix=task.resolve_field(row, shots.gen_prefix),
            tgt_delim=shots.target_delimiter,
            few_delim="",
        )
        return "".join(message.to_text() for message in turn)

    def target(self, doc: Any, template: Any) -> Any:
        """Return the row's answer as `template` renders it, or the label that has replaced it."""
        if isinstance(doc, Row) and doc.shown_label is not None:
            return doc.shown_label
        return render_once(doc, ConfigurableTask.doc_to_target.__get__(self.lm_eval_task), template)

    @property
    def _evaluated_split(self) -> str:
        return str(self.config.test_split or self.config.validation_split)

    @functools.cached_property
    def _evaluated(self) -> EvaluatedSplit:
        config, shots = self.config, self.fewshot_config
        if not (config.test_split or config.validation_split):
            raise UsageError(f"Set test_split or validation_split in the YAML of {self.name}.")

        def process_fewshot() -> None:
            """Do what lm-eval's `fewshot_docs` does before the evaluated split is processed."""
            split, process = shots.split, shots.process_docs
            if split is None and shots.samples is None:
                split = config.training_split or config.validation_split
                process = config.process_docs
            # For the same split and function, lm-eval then tests the cached result of this call.
            is_evaluated = (split, process) == (self._evaluated_split, config.process_docs)
            if split and process and not is_evaluated:
                process(self.lm_eval_task.dataset[split])

        rows = self.lm_eval_task.dataset[self._evaluated_split]
        return process_evaluated_split(rows, config.process_docs, process_fewshot)

    def _example(self, doc: dict[str, Any], templates: Any) -> Example:
        try:
            text = self.lm_eval_task.doc_to_text(doc, templates.doc_to_text)
            if text is None:
                raise ValueError("doc_to_text gives no text")
            has_answer = not shows_missing_value(doc, templates.doc_to_target)
            target = self.target(doc, templates.doc_to_target) if has_answer else None
            target = as_answer(target, templates.doc_to_choice)
            if templates.doc_to_choice is None:
                return Example(text, (target,), 0 if target.strip() else None)
            choices = self.lm_eval_task.doc_to_choice(doc, templates.doc_to_choice)
            is_list = isinstance(choices, list | tuple)
            if not (is_list and all(isinstance(choice, str) for choice in choices)):
                raise ValueError(f"doc_to_choice gives {choices!r:.80}, not a list of texts")
        except Exception as error:  # A template may be anyone's function.
            raise RowError(
                f"The template of {self.name} fails on a row of its data ({error}). "
                f"Correct the template or the row: {str(doc)[:300]}"
            ) from error
        if self.choices_are_contexts:
            # Here doc_to_text gives the correct index, and doc_to_target the shared continuation.
            prefix = os.path.commonprefix(choices)  # noqa: RUF071
            text, target = (f"{prefix}_ {target}", text) if has_answer else (f"{prefix}_ ", None)
        return Example(text, tuple(choices), self._label(target, choices))

    def _label(self, target: object, choices: Sequence[str]) -> int | None:
        """Return the index of the correct choice, or None if the row has no label."""
        if isinstance(target, str) and target in choices:
            return choices.index(target)
        if isinstance(target, int) and target >= len(choices) and str(target) in choices:
            raise UsageError(
                f"The labels of {self.name} are digits, which lm-eval reads as indices into the "
                f"list of choices: {target} is past its end, and the others name the wrong choice. "
                "Make doc_to_target give the index, as in {{choices.index(label|string)}}."
            )
        # Hidden labels are -1, which lm-eval would show as the last choice.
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

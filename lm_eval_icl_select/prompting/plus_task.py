"""`TASK+selector`: any lm-eval task, with its own template, metrics and test set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import datasets

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.specs import DEFAULT_NUM_FEWSHOT
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.missing_values import shows_missing_value
from lm_eval_icl_select.data.processing import ProcessDocs, default_seeds, process_split
from lm_eval_icl_select.data.rows import Render, Row, SplitTable
from lm_eval_icl_select.data.splits import Splits, share_splits
from lm_eval_icl_select.data.task_splits import DEFAULT_DEV, DEFAULT_POOL, TaskSplits
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data import with_prefix_free_choices
from lm_eval_icl_select.prompting.rendering import columns_in
from lm_eval_icl_select.prompting.task import FewShotTask, Template
from lm_eval_icl_select.prompting.task_metric import task_metric
from lm_eval_icl_select.selectors.task_names import task_name

# Other splits that a task does not name, such as a hidden test set, are left alone.
_USUAL_SPARE_SPLITS = ("train", "validation", "dev")
_TEMPLATES = ("doc_to_text", "doc_to_choice", "doc_to_target", "gen_prefix")
# If a spare split has different columns from the others, the template is tried on this many rows.
_ROWS_TRIED = 50


class PlusTask(FewShotTask):
    """A task that keeps its own test set. The pool and the dev set come from its other splits."""

    is_plus = True
    _is_loaded = False

    def __init__(
        self, lm_eval_task: Any, config: dict[str, Any], selector: str, requested_as: str
    ) -> None:
        _check_config(config, selector)
        config = with_prefix_free_choices(config)
        # `num_fewshot: 0` in the YAML is overridden, since naming a selector asks for examples.
        k = config.get("num_fewshot") or DEFAULT_NUM_FEWSHOT
        template = Template(name=f"{config['task']}+", selector=selector, num_fewshot=k)
        self._alias = f"{config.get('task_alias') or config['task']}+{selector}"
        config = {**config, "task": task_name(template.name, selector), "num_fewshot": None}
        super().__init__(lm_eval_task, config, template, requested_as)

    def finish_loading(self) -> None:
        super().finish_loading()
        self._is_loaded = True
        self.config.task_alias = self._alias
        if self.set_aside:
            self.config.task_alias += f" ({self.set_aside} test rows set aside)"

    @cached_property
    def splits(self) -> Splits:
        shots, dev = self.sources
        if shots is None:
            raise UsageError(
                f"{self.name} has no rows to take examples from: its only split, "
                f"{self._evaluated_split}, is the one that it is evaluated on. To take N rows out "
                "of the test set for that, give --set_aside N to icl-select, and --metadata "
                "icl_set_aside=N to lm_eval."
            )
        can_query, test = self.examples_can_be_queries, self.test_documents

        def unfit_for_pool(row: Row) -> bool:
            is_unfit_question = can_query and self.question_shows_missing_value(row)
            return is_unfit_question or self.shot_shows_missing_value(row)

        def table(rows: Documents, render: Render, is_unfit: Callable[[Row], bool]) -> SplitTable:
            return SplitTable(rows, self._input_columns(rows), (), render, is_unfit)

        pool = table(shots, self.to_example if can_query else self.to_shot, unfit_for_pool)
        is_unfit_query = self.question_shows_missing_value
        dev_table = None if dev is None else table(dev, self.to_example, is_unfit_query)
        splits = TaskSplits(
            self.template.title,
            self.template.num_fewshot,
            pool,
            pool if shots is dev else dev_table,
            table(test, self.to_example, self._lacks_value),
            pool_can_be_queries=can_query,
            allows_unlabelled=self.options.icl_unlabelled,
            has_choices=self.config.doc_to_choice is not None,
        )
        sources = [source for source in (shots, dev, test) if source is not None]
        settings = [self.template.name, self.template.num_fewshot, self.options.icl_unlabelled]
        return share_splits(splits, self.config, settings, sources)

    @property
    def examples_can_be_queries(self) -> bool:
        """Whether the rows that examples are drawn from also fit the task's own templates."""
        shots, dev = self.sources
        return shots is dev or not (self.has_fixed_samples or self._has_fewshot_processing)

    @property
    def test_documents(self) -> Documents:
        return Documents([self._test])

    @property
    def test_docs(self) -> datasets.Dataset:
        if len(self._test):
            return self._test
        # lm-eval looks at one row as it builds a task, and scoring needs no test set.
        if not self._is_loaded and (pool_rows := self.sources[0]):
            return datasets.Dataset.from_list([pool_rows[0]])
        raise UsageError(
            f"{self.name} has no row to test on. Check its data. If that is your own file, "
            "fill in the labels of some rows other than the candidate examples."
        )

    @property
    def loads_without_plugin(self) -> bool:
        loader = getattr(self.config.custom_dataset, "__module__", "")
        is_our_loader = loader.startswith(__name__.partition(".")[0])
        return not (self._set_aside or is_our_loader or self._evaluated.is_random)

    @property
    def set_aside(self) -> int:
        return len(self._set_aside)

    def metric(self, name: str | None, rows: Sequence[Row]) -> Metric:
        return task_metric(self, name, rows)

    def dataset_arguments(self) -> dict[str, Any]:
        return {**(self.config.metadata or {}), **super().dataset_arguments()}

    @cached_property
    def _test(self) -> datasets.Dataset:
        """The evaluated split, without the rows that are set aside."""
        rows = self._evaluated.rows
        if not self._set_aside:
            return rows
        return rows.select(sorted(set(range(len(rows))) - set(self._set_aside)))

    @cached_property
    def _spare_splits(self) -> list[str]:
        """The names of the splits, other than the evaluated one, that may supply rows."""
        config, dataset = self.config, self.lm_eval_task.dataset

        def spare(*names: str | None) -> list[str]:
            others = (name for name in dict.fromkeys(names) if name != self._evaluated_split)
            return [name for name in others if name and len(dataset.get(name, ()))]

        named = spare(self.fewshot_config.split, config.training_split, config.validation_split)
        is_enough = sum(len(dataset[name]) for name in named) >= DEFAULT_POOL + DEFAULT_DEV
        return named if is_enough else spare(*named, *_USUAL_SPARE_SPLITS)

    @cached_property
    def _set_aside(self) -> list[int]:
        """The indices of the evaluated rows to set aside. They depend on content, not on a seed."""
        count = self.options.icl_set_aside
        if not count:
            return []
        rows = Documents([self._evaluated.rows])
        if count >= len(rows):
            raise UsageError(
                f"{self.name} has {len(rows)} rows, so setting {count} aside "
                "leaves none to test on. Set fewer aside."
            )
        table = SplitTable(rows, self._input_columns(rows), (), self.to_example)
        return [*map(int, table.order("set aside")[:count])]

    @cached_property
    def sources(self) -> tuple[Documents | None, Documents | None]:
        """Return the rows to draw the pool from, and those for the dev set. Often both are one."""
        shots, process = self.fewshot_config, self.config.process_docs
        set_aside = [self._evaluated.rows.select(self._set_aside)] if self._set_aside else []
        dev = _joined([*set_aside, *self._processed(self._spare_splits, process, self.to_example)])
        if self.has_fixed_samples:
            with default_seeds():
                samples = shots.samples() if callable(shots.samples) else shots.samples
            return Documents([list(samples)]), dev
        is_special = self._has_fewshot_processing or self._few_shot_only_templates
        if shots.split in self._spare_splits and is_special:
            # Only that split is known to hold what the examples need, such as worked solutions.
            names = [shots.split]
        elif self._has_fewshot_processing and self._spare_splits:
            names = self._spare_splits
        else:
            return dev, dev
        return _joined(self._processed(names, shots.process_docs, self.to_shot)), dev

    def _processed(
        self, names: Sequence[str], process: ProcessDocs | None, render: Render
    ) -> list[datasets.Dataset]:
        """Return the named splits after `process`. An unusable one is skipped with a warning."""
        parts, failures = {}, {}
        for name in names:
            try:
                parts[name] = process_split(self.lm_eval_task.dataset[name], process)
            except Exception as error:  # process_docs may be anyone's function.
                failures[name] = f"process_docs fails on it ({type(error).__name__}: {error})"
        features = [part.features for part in parts.values()]
        if any(other != features[0] for other in features):
            for name, part in parts.items():
                if cause := self._why_unusable(part, render):
                    failures[name] = cause
        usable = [part for name, part in parts.items() if name not in failures]
        notes = [f"The split {name} cannot be used: {cause}." for name, cause in failures.items()]
        if notes and not usable:
            raise UsageError(
                f"{self.name} has no rows to take examples from. {' '.join(notes)} Give it a "
                f"split with the columns of {self._evaluated_split}."
            )
        for note in notes:
            logger.warning("%s: %s", self.template.title, note)
        return usable

    def _why_unusable(self, part: datasets.Dataset, render: Render) -> str | None:
        """Return why the template cannot use this split, or None if it can."""
        for column in columns_in(self.config.doc_to_target, part.column_names):
            classes = getattr(part.features.get(column), "names", None)
            test_classes = getattr(self._evaluated.rows.features.get(column), "names", None)
            if classes and test_classes and classes != test_classes:
                return f"its column {column} numbers the classes differently"
        for index in range(0, len(part), len(part) // _ROWS_TRIED + 1):
            with suppress(UsageError):
                if render(part[index]).label is not None or self.options.icl_unlabelled:
                    return None
        columns = ", ".join(part.features)
        return f"the template finds no question and answer in its columns, {columns}"

    def _lacks_value(self, doc: dict[str, Any]) -> bool:
        lacks_answer = shows_missing_value(doc, self.config.doc_to_target)
        return lacks_answer or self.question_shows_missing_value(doc)

    @property
    def _has_fewshot_processing(self) -> bool:
        """Whether `fewshot_config` has a `process_docs` that differs from the task's."""
        shots = self.fewshot_config
        return shots.split is not None and shots.process_docs is not self.config.process_docs

    @property
    def _few_shot_only_templates(self) -> list[object]:
        """The templates in `fewshot_config` that differ from the task's."""
        shots, config = self.fewshot_config, self.config
        pairs = ((getattr(shots, key), getattr(config, key)) for key in _TEMPLATES)
        return [for_shots for for_shots, for_queries in pairs if for_shots != for_queries]

    def _input_columns(self, rows: Documents) -> list[str]:
        """Return the columns that a row's key is hashed from."""
        config, available = self.config, rows.column_names
        templates = [config.doc_to_text, config.doc_to_choice, config.description]
        templates += [config.gen_prefix, *self._few_shot_only_templates]
        used = {name for template in templates for name in columns_in(template, available)}
        return sorted(used.intersection(available) or available)


def _joined(parts: Sequence[datasets.Dataset]) -> Documents | None:
    non_empty = [part for part in parts if len(part)]
    return Documents(non_empty) if non_empty else None


def _check_config(config: dict[str, Any], selector: str) -> None:
    """Raise a `UsageError` if this kind of task cannot take a selector."""
    name = f"{config['task']}+{selector}"
    if isinstance(template := config.get("icl"), dict):
        raise UsageError(
            f"{config['task']} has a selector already. Use {template.get('name')}_{selector}."
        )
    if "class" in config:
        raise UsageError(
            f"{name} cannot work: that task builds its prompts in a Python class of its own. A "
            "task written as YAML alone, with doc_to_text and doc_to_target, takes a selector."
        )
    if config.get("output_type") == "loglikelihood_rolling":
        raise UsageError(
            f"{name} cannot work: a rolling log-likelihood has no prompt to put examples in. "
            "Multiple-choice, loglikelihood and generate_until tasks take a selector."
        )
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise UsageError(f"{name} cannot work: only tasks of text alone take a selector.")
    keys = list(choices) if isinstance(choices := config.get("doc_to_choice"), dict) else []
    if all(isinstance(key, int) for key in keys) and keys != list(range(len(keys))):
        raise UsageError(
            f"lm-eval ignores the keys in the doc_to_choice of {config['task']}, so its labels "
            "name the wrong choices. Write the choices as a list, in the order of the labels."
        )

"""`TASK+selector`: any lm-eval task, with its own template, metrics and test set."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import datasets

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.judging import task_metric
from lm_eval_icl_select.harness.names import task_name
from lm_eval_icl_select.harness.own_splits import DEFAULT_DEV, DEFAULT_POOL, OwnSplits
from lm_eval_icl_select.harness.rows import Render, Row, Table
from lm_eval_icl_select.harness.selecting import SelectingTask
from lm_eval_icl_select.harness.splits import Splits, shared
from lm_eval_icl_select.harness.template import Template
from lm_eval_icl_select.metrics import Metric

DEFAULT_NUM_FEWSHOT = 5
# Other splits that a task does not name, such as a hidden test set, are left alone.
_USUAL_SPARE_SPLITS = ("train", "validation", "dev")
_TEMPLATES = ("doc_to_text", "doc_to_choice", "doc_to_target", "gen_prefix")


class PlusTask(SelectingTask):
    is_plus = True
    _is_built = False

    def __init__(self, config: dict[str, Any], selector: str, requested_as: str) -> None:
        _check_config(config, selector)
        # A task that pins zero shots gives way, since naming a selector asks for examples.
        k = config.get("num_fewshot") or DEFAULT_NUM_FEWSHOT
        template = Template(name=f"{config['task']}+", selector=selector, num_fewshot=k)
        own = {"task": task_name(template.name, selector), "num_fewshot": None}
        super().__init__({**config, **own}, template, requested_as)
        self._is_built = True
        alias = f"{config.get('task_alias') or config['task']}+{selector}"
        aside = self.set_aside
        self.config.task_alias = f"{alias} ({aside} test rows set aside)" if aside else alias
        self._record["set_aside"] = aside

    @cached_property
    def splits(self) -> Splits:
        shots, dev = self._sources()
        if shots is None:
            raise UsageError(
                f"{self.task_name} has no rows to take examples from: its only split, "
                f"{self._evaluated_split}, is the one that it is evaluated on. To take N rows out "
                "of the test set for that, give --set_aside N to icl-select, and --metadata "
                "icl_set_aside=N to lm_eval."
            )
        can_ask = shots is dev or not (self._has_samples or self._has_own_processing)
        pool = self._table(shots, self.to_example if can_ask else self.to_shot)
        splits = OwnSplits(
            self.template.title,
            self.template.num_fewshot,
            pool,
            pool if shots is dev else dev and self._table(dev, self.to_example),
            self._table(self._test, self.to_example),
            can_ask_pool=can_ask,
            takes_unlabelled=self.options.icl_unlabelled,
            has_choices=self.config.doc_to_choice is not None,
        )
        sources = [one for one in (shots, dev, self._test) if one is not None]
        return shared(
            splits,
            self.config,
            [self.template.name, self.template.num_fewshot, self.options.icl_unlabelled],
            sources,
        )

    @property
    def eval_docs(self) -> datasets.Dataset:
        if len(self._test):
            return self._test
        # The harness looks at one row as it builds a task, and scoring needs no test set.
        if not self._is_built and (stand_in := self._sources()[0]):
            return stand_in
        raise UsageError(
            f"{self.task_name} has no row to test on. Check its data. If that is your own file, "
            "fill in the labels of some rows other than the candidate examples."
        )

    @property
    def loads_without_us(self) -> bool:
        loader = getattr(self.config.custom_dataset, "__module__", "")
        return not (self._set_aside or loader.startswith(__name__.partition(".")[0]))

    @property
    def set_aside(self) -> int:
        return len(self._set_aside)

    def metric(self, name: str | None, rows: Sequence[Row]) -> Metric:
        return task_metric(self, name, rows)

    def _dataset_arguments(self) -> dict[str, Any]:
        return {**(self.config.metadata or {}), **super()._dataset_arguments()}

    @property
    def _evaluated_split(self) -> str:
        return str(self.config.test_split or self.config.validation_split)

    @cached_property
    def _evaluated(self) -> datasets.Dataset:
        return super().eval_docs

    @cached_property
    def _test(self) -> datasets.Dataset:
        if not self._set_aside:
            return self._evaluated
        return self._evaluated.select(sorted(set(range(len(self._evaluated))) - {*self._set_aside}))

    @cached_property
    def _spare_splits(self) -> list[str]:
        def spare(*names: str | None) -> list[str]:
            others = (name for name in dict.fromkeys(names) if name != self._evaluated_split)
            return [name for name in others if name and len(self.dataset.get(name, ()))]

        config = self.config
        named = spare(self.fewshot_cfg.split, config.training_split, config.validation_split)
        is_enough = sum(len(self.dataset[name]) for name in named) >= DEFAULT_POOL + DEFAULT_DEV
        return named if is_enough else spare(*named, *_USUAL_SPARE_SPLITS)

    @cached_property
    def _set_aside(self) -> list[int]:
        """Places in the evaluated split. They depend on the rows' content, and on no seed."""
        count = self.options.icl_set_aside
        if not count:
            return []
        if count >= len(self._evaluated):
            raise UsageError(
                f"{self.task_name} has {len(self._evaluated)} rows, so setting {count} aside "
                "leaves none to test on. Set fewer aside."
            )
        return [*map(int, self._table(self._evaluated, self.to_example).order("set aside")[:count])]

    def _sources(self) -> tuple[datasets.Dataset | None, datasets.Dataset | None]:
        """The rows that examples may come from, and those that dev may. Often they are one."""
        shots, process = self.fewshot_cfg, self.config.process_docs
        aside = [self._evaluated.select(self._set_aside)] if self._set_aside else []
        dev = _joined([*aside, *self._processed(self._spare_splits, process)])
        if self._has_samples:
            return _as_dataset(shots.samples() if callable(shots.samples) else shots.samples), dev
        if shots.split in self._spare_splits and (
            self._has_own_processing or self._few_shot_only_templates
        ):
            # Only that split is known to hold what they need, such as worked solutions.
            return _joined(self._processed([shots.split], shots.process_docs)), dev
        if self._has_own_processing and self._spare_splits:
            return _joined(self._processed(self._spare_splits, shots.process_docs)), dev
        return dev, dev

    def _processed(self, names: Sequence[str], process: Any) -> list[datasets.Dataset]:
        return [process(self.dataset[name]) if process else self.dataset[name] for name in names]

    @property
    def _has_samples(self) -> bool:
        return self.fewshot_cfg.split is None and self.fewshot_cfg.samples is not None

    @property
    def _has_own_processing(self) -> bool:
        shots = self.fewshot_cfg
        return shots.split is not None and shots.process_docs is not self.config.process_docs

    @property
    def _few_shot_only_templates(self) -> list[object]:
        pairs = ((getattr(self.fewshot_cfg, one), getattr(self.config, one)) for one in _TEMPLATES)
        return [shown for shown, asked in pairs if shown != asked]

    def _table(self, rows: datasets.Dataset, render: Render) -> Table:
        config, available = self.config, rows.column_names
        templates = [
            config.doc_to_text,
            config.doc_to_choice,
            config.description,
            config.gen_prefix,
        ]
        templates += self._few_shot_only_templates
        read = {name for one in templates for name in self.columns_in(one, available)}
        return Table(rows, sorted(read.intersection(available) or available), (), render)


def _joined(parts: Sequence[datasets.Dataset]) -> datasets.Dataset | None:
    filled = [part for part in parts if len(part)]
    alike = [part for part in filled if part.features == filled[0].features]
    return datasets.concatenate_datasets(alike) if len(alike) > 1 else next(iter(alike), None)


def _as_dataset(samples: Sequence[dict[str, Any]]) -> datasets.Dataset:
    """A column holds one type, where samples written by hand may mix 7 with "seven"."""
    texts = {key for row in samples for key, value in row.items() if isinstance(value, str)}
    return datasets.Dataset.from_list(
        [{key: str(one) if key in texts else one for key, one in row.items()} for row in samples]
    )


def _check_config(config: dict[str, Any], selector: str) -> None:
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

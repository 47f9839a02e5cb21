"""`TEMPLATE_selector`: a template from a paper, with that paper's way of splitting the data."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import datasets
from pydantic import PositiveInt, ValidationError

from lm_eval_icl_select._util.files import describe_validation_error
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.paper_splits import PaperSplits
from lm_eval_icl_select.data.processing import process_split
from lm_eval_icl_select.data.rows import Row, SplitTable
from lm_eval_icl_select.data.splits import Sizes, Splits, share_splits
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.rendering import columns_in
from lm_eval_icl_select.prompting.task import FewShotTask, Template


class PaperTemplate(Template, frozen=True, extra="forbid"):
    """The `icl` block of a task's YAML. The numbers are the paper's."""

    paper: str | None = None
    pool: PositiveInt
    dev: PositiveInt
    test: PositiveInt
    balanced: bool = False
    """Pool, dev and test hold each label equally often."""


class PaperTask(FewShotTask):
    """A multiple-choice task whose YAML has an `icl` block, as those in task_configs do."""

    template: PaperTemplate

    def __init__(self, lm_eval_task: Any, config: dict[str, Any]) -> None:
        config = {key: value for key, value in config.items() if key != "class"}
        try:
            template = PaperTemplate.model_validate(config.pop("icl", None))
        except ValidationError as error:
            fix = f"Correct the `icl` block in the YAML of {config['task']}."
            raise UsageError(f"{fix} {describe_validation_error(error)}.") from None
        if config.get("output_type") != "multiple_choice":
            raise UsageError(f"Set `output_type: multiple_choice` for {config['task']}.")
        super().__init__(lm_eval_task, config, template, config["task"])

    @cached_property
    def splits(self) -> Splits:
        config, template = self.config, self.template
        if config.training_split is None:
            raise UsageError(f"Set training_split in the YAML of {self.name}.")
        raw_train = self.lm_eval_task.dataset[config.training_split]
        train = Documents([process_split(raw_train, config.process_docs)])
        # lm-eval sets this only after it has asked for the test rows, which we must render first.
        self.lm_eval_task.features = train.column_names
        choices = tuple(config.doc_to_choice) if isinstance(config.doc_to_choice, list) else None
        inputs = sorted({*self._columns(config.doc_to_text), *self._columns(config.doc_to_choice)})
        labels = self._columns(config.doc_to_target) if choices else []

        def shows_missing_value(row: Row) -> bool:
            return self.question_shows_missing_value(row) or self.shot_shows_missing_value(row)

        def table(rows: Documents) -> SplitTable:
            return SplitTable(rows, inputs, labels, self.to_example, shows_missing_value)

        held_out = Documents([self._evaluated.rows])
        splits = PaperSplits(
            table(train),
            table(held_out),
            test_size=template.test,
            dev_reserve=0 if config.test_split is not None else template.dev,
            balanced=template.balanced,
            sizes=Sizes(template.pool, template.dev),
            labels=choices,
        )
        settings = template.model_dump(exclude={"selector"})
        return share_splits(splits, config, settings, [train, held_out])

    @cached_property
    def test_docs(self) -> datasets.Dataset:
        if not self.splits.test:
            raise UsageError(f"{self.name} has no labelled row to test on. Check its data.")
        return datasets.Dataset.from_list([dict(row) for row in self.splits.test])

    def _columns(self, template: object) -> list[str]:
        """Return the columns that a text template reads. Raises if the data lacks one."""
        if callable(template):
            raise UsageError(f"Write the templates of {self.name} as text, not functions.")
        available = self.lm_eval_task.features
        names = columns_in(template, available)
        if missing := [name for name in names if name not in available]:
            raise UsageError(
                f"The template of {self.name} uses the column {missing[0]!r}, but its data "
                f"has {', '.join(available)}. Correct the template or the data."
            )
        return names

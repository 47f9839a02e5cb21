"""`PlainTask`: an lm-eval task with no selector, which `compare` evaluates as a baseline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import cached_property
from io import StringIO
from itertools import groupby
from typing import Any

import datasets
from lm_eval.api.samplers import FirstNSampler

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.data.documents import Documents
from lm_eval_icl_select.data.evaluated_only import EvaluatedOnly
from lm_eval_icl_select.data.processing import default_seeds
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import Splits
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import Prompt, PromptBuilder
from lm_eval_icl_select.prompting.rendering import caching_templates, columns_in
from lm_eval_icl_select.prompting.task import FewShotTask, Template
from lm_eval_icl_select.storage.result_file import PLAIN


class PlainTask(FewShotTask):
    """A stock task, whose examples and prompts are lm-eval's own. It has no pool or dev set."""

    def __init__(self, lm_eval_task: Any, requested_as: str) -> None:
        config = lm_eval_task.config
        if config.doc_to_text is None or config.output_type == "loglikelihood_rolling":
            raise UsageError(
                f"{config.task} cannot be compared: it has no doc_to_text, or no question to "
                "answer. Evaluate it with lm_eval."
            )
        template = Template(name=f"{config.task}+", selector=PLAIN, num_fewshot=1)
        super().__init__(lm_eval_task, {}, template, requested_as)
        self._yaml_k: int | None = config.num_fewshot
        self.finish_loading()

    @cached_property
    def splits(self) -> Splits:
        return EvaluatedOnly(Documents([list(self.test_docs)]), self.to_example)

    @cached_property
    def test_docs(self) -> datasets.Dataset:
        with default_seeds():
            return self.lm_eval_task.eval_docs

    def num_fewshot(self, requested: int | None) -> int:
        """Return the k of `lm_eval --num_fewshot`, unless the YAML holds a finished prompt."""
        if requested is None or self._yaml_k == 0 or (self._yaml_k and self.has_fixed_samples):
            return self._yaml_k or 0
        if self.has_fixed_samples:
            return min(requested, len(self.lm_eval_task.fewshot_docs()))
        return requested

    def depends_on_seed(self, k: int) -> bool:
        """Whether the few-shot seed may change the prompts."""
        return bool(k) and type(getattr(self.lm_eval_task, "sampler", None)) is not FirstNSampler

    def prompts(
        self, builder: PromptBuilder, indices: Sequence[int], k: int, seed: int
    ) -> list[Prompt]:
        """Return lm-eval's prompts for these test rows. `dropped` marks one that is too long."""
        task, format = self.lm_eval_task, builder.format
        task.set_config("num_fewshot", k)
        task.set_fewshot_seed(seed)
        # lm-eval draws a progress bar on each call.
        with default_seeds(), caching_templates(), redirect_stderr(StringIO()):
            task.build_all_requests(
                samples=set(indices),
                system_instruction=format.system_instruction,
                apply_chat_template=format.chat_template is not None,
                fewshot_as_multiturn=format.fewshot_as_multiturn,
                chat_template=builder.lm.apply_chat_template if format.chat_template else None,
            )
        by_doc = [[*group] for _, group in groupby(task.instances, lambda request: request.doc_id)]
        requests = dict(zip(sorted(set(indices)), by_doc, strict=True))
        return [
            Prompt(
                requests[index],
                shots=(),
                choice_count=len(self.splits.test[index].example.choices),
                dropped=int(not builder.fits(requests[index])),
            )
            for index in indices
        ]

    def find_rows(self, rows: Sequence[Row], other: FewShotTask) -> list[int] | None:
        """Return the index of each of another task's test rows in ours, or None if any is missing.

        Rows are matched on the columns that both tasks have. Either task may have rewritten some,
        such as the labels, so the columns that the other's question shows are tried next.
        """
        shared = [
            name for name in rows[0] if name in self.splits.test[0] and name != LOCATION_COLUMN
        ]
        templates = other.config.doc_to_text, other.config.doc_to_choice
        shown = {name for template in templates for name in columns_in(template, shared)}
        questions = len({row.example.text for row in rows})
        for columns in (shared, [name for name in shared if name in shown]):
            keys = [digest(repr([row[name] for name in columns])) for row in rows]
            # Ids and labels alone would match the rows of another data set.
            has_text = any(isinstance(rows[0][name], str) for name in columns)
            if not has_text or len(set(keys)) < questions:
                continue
            by_key = defaultdict(list)
            for index, row in reversed(list(enumerate(self.splits.test))):
                by_key[digest(repr([row[name] for name in columns]))].append(index)
            indices = [by_key[key].pop() for key in keys if by_key[key]]
            if len(indices) == len(rows):
                return indices
        return None

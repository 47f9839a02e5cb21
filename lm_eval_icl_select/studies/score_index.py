"""`ScoreIndex`: the score files that a study can use, and the flags that it takes from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.specs import ScoreSpec, StudySpec
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.stored_flags import fill_flags, lookup_by_flags, matches_flags
from lm_eval_icl_select.selection.lookup import sorted_by_k, supports_k
from lm_eval_icl_select.selection.mismatch import mismatch
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store


class ScoreIndex:
    """The stored score files of one template that match a study's flags."""

    def __init__(self, loaded: LoadedModel, spec: StudySpec, tasks: Sequence[FewShotTask]) -> None:
        self._loaded, self._spec, self._tasks = loaded, spec, tasks
        self._flags, self._store = spec.scoring, Store(spec.scoring.dir)
        self._template, self._k = tasks[0].template.name, max(spec.ks, default=None)

    def settings(self, task: FewShotTask) -> ScoreSpec:
        """Return the study's flags, with unset ones from the task's file or the reference file."""
        task_file = self._newest([task.name]) if task.selector.needs else None
        if (stored := task_file or self._reference_file) is None:
            return replace(self._flags, num_fewshot=self._k)
        return fill_flags(self._flags, stored.scores, task)

    def in_use(self, task: FewShotTask, k: int) -> StoredScores | None:
        """Return the matching file that `lm_eval` would use for this model at k."""
        return lookup_by_flags(self._loaded, task, self._flags, k).in_use()

    def of_other_models(self, task: FewShotTask, k: int) -> list[StoredScores]:
        """Return the file that each other model would use at k."""
        by_model: dict[str, StoredScores] = {}
        for file in sorted_by_k(self._files(task.name), k):
            if supports_k(file.scores, k) and not self._is_of_model(file):
                by_model.setdefault(file.scores.identity.key, file)
        return list(by_model.values())

    @cached_property
    def _reference_file(self) -> StoredScores | None:
        """The file that supplies unset flags for a task that has no file.

        It is that of a named task, or else of another selector, or for `transfer` of another model.
        """
        named = [task.name for task in self._tasks if task.template.selector != "random"]
        all_selectors = [task_name(self._template, selector) for selector in SELECTORS]
        file = self._newest(named) or self._newest(all_selectors)
        if file is None and self._spec.name == "transfer":
            file = self._newest(named, is_own=False)
        if file:
            logger.info("Flags that were not given are as in %s", file.path)
        return file

    def _newest(self, tasks: Sequence[str], is_own: bool = True) -> StoredScores | None:
        """Return the newest file, preferring the requested k and then a selector with a metric."""

        def preference(file: StoredScores) -> tuple[bool, bool, object]:
            scores = file.scores
            has_metric = SELECTORS[scores.selector].has_metric
            return scores.num_fewshot == self._k, has_metric, scores.precedence

        files = (file for task in tasks for file in self._files(task))
        matching = (file for file in files if self._matches_evaluation(file) == is_own)
        return max(matching, key=preference, default=None)

    def _files(self, task: str) -> list[StoredScores]:
        """Return the task's files for all models that match the flags, in order of precedence."""
        files = self._store.score_files(task, self._loaded.identity)
        return [file for file in files if matches_flags(self._flags, file.scores, self._tasks[0])]

    def _is_of_model(self, stored: StoredScores) -> bool:
        return stored.scores.identity.same_as(self._loaded.identity)

    def _matches_evaluation(self, stored: StoredScores) -> bool:
        builder = self._loaded.builder(self._tasks[0])
        return self._is_of_model(stored) and not mismatch(builder, stored.scores)

"""The score files that suit a study, and the settings that it takes from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.specs import ScoreSpec, StudySpec
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.stored_flags import agrees, filled_from, lookup_by_flags
from lm_eval_icl_select.selection.lookup import at_k_first, serves
from lm_eval_icl_select.selection.mismatch import mismatch
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store


class ScoreIndex:
    def __init__(self, loaded: LoadedModel, spec: StudySpec, tasks: Sequence[FewShotTask]) -> None:
        self._loaded, self._spec, self._tasks = loaded, spec, tasks
        self._given, self._store = spec.scoring, Store(spec.scoring.dir)
        self._template, self._k = tasks[0].template.name, max(spec.ks, default=None)

    def settings(self, task: FewShotTask) -> ScoreSpec:
        """The flags given, and for the others those of the task's file or of the leading one."""
        given, needs = self._given, task.selector.needs
        like = self._newest([task.name]) if needs else None
        if (stored := like or self._leading) is None:
            return replace(given, num_fewshot=self._k)
        return filled_from(given, stored.scores, task)

    def in_use(self, task: FewShotTask, k: int) -> StoredScores | None:
        return lookup_by_flags(self._loaded, task, self._given, k).in_use()

    def of_other_models(self, task: FewShotTask, k: int) -> list[StoredScores]:
        """For each other model, the file that it would use."""
        by_model: dict[str, StoredScores] = {}
        for file in at_k_first(self._files(task.name), k):
            if serves(file.scores, k) and not self._is_of_model(file):
                by_model.setdefault(file.scores.identity.key, file)
        return list(by_model.values())

    @cached_property
    def _leading(self) -> StoredScores | None:
        """Of the tasks named, or else of another selector, or for `transfer` of another model."""
        named = [task.name for task in self._tasks if task.template.selector != "random"]
        all_selectors = [task_name(self._template, selector) for selector in SELECTORS]
        found = self._newest(named) or self._newest(all_selectors)
        if found is None and self._spec.name == "transfer":
            found = self._newest(named, is_own=False)
        if found:
            logger.info("Flags that were not given are as in %s", found.path)
        return found

    def _newest(self, tasks: Sequence[str], is_own: bool = True) -> StoredScores | None:
        """At the k asked for if there is one, and rather of a selector that has a metric."""

        def preference(one: StoredScores) -> tuple[bool, bool, object]:
            scores = one.scores
            has_metric = SELECTORS[scores.selector].has_metric
            return scores.num_fewshot == self._k, has_metric, scores.precedence

        files = (one for task in tasks for one in self._files(task) if self._is_own(one) == is_own)
        return max(files, key=preference, default=None)

    def _files(self, task: str) -> list[StoredScores]:
        """Every model's that agree with the flags given, by precedence."""
        files = self._store.score_files(task, self._loaded.identity)
        return [one for one in files if agrees(self._given, one.scores, self._tasks[0])]

    def _is_of_model(self, stored: StoredScores) -> bool:
        return stored.scores.identity.same_as(self._loaded.identity)

    def _is_own(self, stored: StoredScores) -> bool:
        builder = self._loaded.builder(self._tasks[0])
        return self._is_of_model(stored) and not mismatch(builder, stored.scores)

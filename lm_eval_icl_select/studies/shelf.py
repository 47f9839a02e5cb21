"""The score files that suit a study, and the settings that it takes from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lm_eval_icl_select.harness.fingerprint import public_name
from lm_eval_icl_select.harness.names import task_name
from lm_eval_icl_select.harness.selecting import SelectingTask
from lm_eval_icl_select.jobs.subject import Subject
from lm_eval_icl_select.last_flags import last_encoder
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.scores import ScoreFile, StoredScores
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.specs import DEFAULT_ENCODER, ScoreSpec, StudySpec
from lm_eval_icl_select.store import Store


class Shelf:
    def __init__(self, subject: Subject, spec: StudySpec, tasks: Sequence[SelectingTask]) -> None:
        self._subject, self._spec, self._tasks = subject, spec, tasks
        self._given, self._store = spec.scoring, Store(spec.scoring.dir)
        self._template, self._k = tasks[0].template.name, max(spec.ks, default=None)

    def settings(self, task: SelectingTask) -> ScoreSpec:
        """The flags given, and for the others those of the task's file or of the leading one."""
        given, needs = self._given, SELECTORS[task.template.selector].needs
        like = self._newest([task.task_name]) if needs else None
        if (stored := like or self._leading) is None:
            return replace(given, num_fewshot=self._k)
        made = stored.scores.made
        length = made.subsets if "subsets" in needs else made.asked_subsets if like else None
        return replace(
            given,
            num_fewshot=stored.scores.num_fewshot,
            pool=given.pool or made.pool_flag,
            dev=given.dev or made.dev_flag,
            subsets=given.subsets or (None if given.budget or (length or 0) < 2 else length),
            metric=given.metric or made.metric,
            score_seed=made.score_seed,
            search_seed=made.search_seed if given.search_seed is None else given.search_seed,
            encoder=self._encoder(stored.scores),
        )

    def own(self, task: SelectingTask, k: int) -> StoredScores | None:
        return _for_prompts_of(k, [x for x in self._files(task.task_name) if self._is_own(x)])

    def has_only_another_format(self, task: SelectingTask) -> bool:
        files = self._store.newest_first(task.task_name, self._subject.identity)
        return any(map(self._is_of_model, files)) and not any(map(self._is_own, files))

    def of_other_models(self, task: SelectingTask, k: int) -> list[StoredScores]:
        by_model: dict[str, list[StoredScores]] = {}
        for one in self._files(task.task_name):
            if not self._is_of_model(one):
                by_model.setdefault(one.scores.identity.key, []).append(one)
        return [*filter(None, (_for_prompts_of(k, files) for files in by_model.values()))]

    @cached_property
    def _leading(self) -> StoredScores | None:
        """Of the tasks named, or else of another selector, or for `transfer` of another model."""
        named = [task.task_name for task in self._tasks if task.template.selector != "random"]
        found = self._newest(named) or self._newest(
            [task_name(self._template, x) for x in SELECTORS]
        )
        if found is None and self._spec.name == "transfer":
            found = self._newest(named, is_own=False)
        if found:
            logger.info("Flags that were not given are as in %s", found.path)
        return found

    def _newest(self, tasks: Sequence[str], is_own: bool = True) -> StoredScores | None:
        """At the k asked for if there is one, and rather of a selector that has a metric."""

        def preference(one: StoredScores) -> tuple[bool, bool, object]:
            return (
                one.scores.num_fewshot == self._k,
                SELECTORS[one.scores.selector].has_metric,
                one.scores.created,
            )

        files = (one for task in tasks for one in self._files(task) if self._is_own(one) == is_own)
        return max(files, key=preference, default=None)

    def _encoder(self, scores: ScoreFile) -> str:
        if self._given.encoder != DEFAULT_ENCODER:
            return self._given.encoder
        # A score file has only the name of a local folder.
        path = last_encoder(self._store.flags_path(self._subject.identity, self._template))
        return path or scores.made.encoder or DEFAULT_ENCODER

    def _files(self, task: str) -> list[StoredScores]:
        """Every model's that agree with the flags given, newest first."""
        files = self._store.newest_first(task, self._subject.identity)
        return [one for one in files if self._agrees(one.scores)]

    def _agrees(self, scores: ScoreFile) -> bool:
        given, made = self._given, scores.made
        metric = given.metric and self._tasks[0].metric(given.metric, []).name
        encoder = public_name(given.encoder, True)
        return (
            given.pool in (None, made.pool_flag)
            and given.dev in (None, made.dev_flag)
            and given.score_seed in (None, made.score_seed)
            and self._tasks[0].set_aside == (made.set_aside or 0)
            and (made.search_seed is None or given.search_seed in (None, made.search_seed))
            and (
                not SELECTORS[scores.selector].has_metric or metric in (None, made.metric or "acc")
            )
            and (made.encoder is None or encoder in (DEFAULT_ENCODER, made.encoder))
        )

    def _is_of_model(self, stored: StoredScores) -> bool:
        return stored.scores.identity.same_as(self._subject.identity)

    def _is_own(self, stored: StoredScores) -> bool:
        return self._is_of_model(stored) and stored.scores.prompt_format == self._subject.format


def _for_prompts_of(k: int, files: Sequence[StoredScores]) -> StoredScores | None:
    """As `lm_eval` chooses: the newest at that k, or else the newest that ranks examples."""
    at_k = [one for one in files if one.scores.num_fewshot == k]
    return next(iter(at_k or [one for one in files if not one.scores.ordered_set]), None)

"""The score files that suit a study, and the settings that it takes from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lm_eval_icl_select.harness.names import task_name
from lm_eval_icl_select.harness.prompts import Prompter
from lm_eval_icl_select.harness.selecting import SelectingTask
from lm_eval_icl_select.harness.window import draw_rows
from lm_eval_icl_select.jobs.plan import Subject
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.scores import ScoreFile, StoredScores
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.specs import ScoreSpec, StudySpec
from lm_eval_icl_select.store import Store


class Shelf:
    def __init__(self, subject: Subject, spec: StudySpec, tasks: Sequence[SelectingTask]) -> None:
        self._subject, self._spec, self._tasks = subject, spec, tasks
        self._k = spec.ks[-1] if spec.ks else None

    def settings(self, task: SelectingTask) -> ScoreSpec:
        """The flags given, and for the others those of the newest file."""
        given = self._spec.scoring
        if self._leading is None:
            return replace(given, num_fewshot=self._k)
        made, needs = self._leading.made, SELECTORS[task.template.selector].needs
        shares_subsets = "subsets" in needs and not given.budget and (made.subsets or 0) > 1
        return replace(
            given,
            num_fewshot=self._leading.num_fewshot,
            pool=given.pool or self._size(made.pool, 0),
            dev=given.dev or self._size(made.dev, 1),
            subsets=given.subsets or (made.subsets if shares_subsets else None),
            metric=given.metric or made.metric,
            search_seed=made.search_seed if given.search_seed is None else given.search_seed,
        )

    def own(self, task: SelectingTask, k: int) -> StoredScores | None:
        """None also if --subsets or --budget asks for a scoring of that length."""
        if self._spec.scoring.subsets or self._spec.scoring.budget:
            return None
        files = [one for one in self._files(task.task_name) if self._is_own(one.scores)]
        if leading := self._leading:  # So that all selectors of one study pick from one pool.
            files = [one for one in files if one.scores.made.pool == leading.made.pool]
        return _for_prompts_of(k, files)

    def of_other_models(self, task: SelectingTask, k: int) -> list[StoredScores]:
        by_model: dict[str, list[StoredScores]] = {}
        for one in self._files(task.task_name):
            if not one.scores.identity.same_as(self._subject.identity):
                by_model.setdefault(one.scores.identity.key, []).append(one)
        return [*filter(None, (_for_prompts_of(k, files) for files in by_model.values()))]

    @cached_property
    def _leading(self) -> ScoreFile | None:
        """Of the tasks named, or else of another selector, or for `transfer` of another model."""
        named = [task.task_name for task in self._tasks if task.template.selector != "random"]
        siblings = [task_name(self._tasks[0].template.name, name) for name in SELECTORS]
        choices = [
            (named, True),
            (siblings, True),
            (named * (self._spec.name == "transfer"), False),
        ]
        for names, is_own in choices:
            files = [one for name in names for one in self._files(name)]
            if files := [one for one in files if self._is_own(one.scores) == is_own]:
                newest = max(
                    files, key=lambda x: (x.scores.num_fewshot == self._k, x.scores.created)
                )
                logger.info("Flags that were not given are as in %s", newest.path)
                return newest.scores
        return None

    def _size(self, rows: int, which: int) -> int | None:
        """None for the default, also where rows too long for the window made it come out short."""
        return None if rows in (0, self._default_sizes[which]) else rows

    @cached_property
    def _default_sizes(self) -> tuple[int, int]:
        task, subject = self._tasks[0], self._subject
        prompter = Prompter(task, subject.lm, subject.format)
        rows = draw_rows(
            prompter, *task.splits.sizes, self._spec.scoring.score_seed, task.draws_by_label
        )
        return len(rows.pool), len(rows.dev)

    def _files(self, task: str) -> list[StoredScores]:
        """Every model's that agree with the flags given, newest first."""
        files = Store(self._spec.scoring.dir).newest_first(task, self._subject.identity)
        return [one for one in files if self._agrees(one.scores)]

    def _agrees(self, scores: ScoreFile) -> bool:
        given, made = self._spec.scoring, scores.made
        has_metric = not {"subsets", "one_shot", "search"}.isdisjoint(
            SELECTORS[scores.selector].needs
        )
        metric = given.metric and self._tasks[0].metric(given.metric, []).name
        pairs = (
            (given.pool, made.pool),
            (given.dev, made.dev),
            (given.score_seed, made.score_seed),
            (given.set_aside or 0, made.set_aside or 0),
            (made.search_seed is not None and given.search_seed, made.search_seed),
            (has_metric and metric, made.metric or "acc"),
        )
        return all(wanted is None or wanted is False or wanted == found for wanted, found in pairs)

    def _is_own(self, scores: ScoreFile) -> bool:
        subject = self._subject
        return scores.identity.same_as(subject.identity) and scores.prompt_format == subject.format


def _for_prompts_of(k: int, files: Sequence[StoredScores]) -> StoredScores | None:
    """As `lm_eval` chooses: the newest at that k, or else the newest that ranks examples."""
    at_k = [one for one in files if one.scores.num_fewshot == k]
    return next(iter(at_k or [one for one in files if not one.scores.ordered_set]), None)

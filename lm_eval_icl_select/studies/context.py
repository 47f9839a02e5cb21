"""`StudyContext`: the scores, rows and evaluators that a study of one model and template uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.core.specs import StudySpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator
from lm_eval_icl_select.evaluation.setting import evaluated_rows
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import resolve_num_fewshot
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, plan_job
from lm_eval_icl_select.scoring.results import placeholder_scores, scores_from_logs
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.options import check_options
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selection.policy import pick_shots, require_labels
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores
from lm_eval_icl_select.studies.score_index import ScoreIndex


@dataclass(frozen=True)
class SelectorScores:
    """One selector's scores, with the rows that they refer to."""

    lookup: ScoreLookup
    scores: ScoreFile
    rows: Mapping[str, Row]

    @property
    def name(self) -> str:
        return self.scores.selector

    def ranking(self, best_first: bool = False) -> list[Row]:
        """Return the scored examples in the selector's order, or with the most helpful first."""
        selector = SELECTORS[self.name]
        highest_first = selector.higher_is_better if best_first else selector.highest_first
        order = ranked(self.scores.examples, highest_first)
        return [self.rows[example.id] for example in order if example.score is not None]

    def prompts(self, k: int, seeds: Sequence[int], **non_default: Any) -> list[list[Row]]:
        """Return the examples that `lm_eval` would show at each seed, with these `icl_` options."""
        lookup = replace(self.lookup, options=self.lookup.options.model_copy(update=non_default))
        check_options(lookup.builder.task, lookup.options, k)
        return [pick_shots(lookup, self.scores, self.rows, k, seed) for seed in seeds]

    def labelled(self, shots: list[Row]) -> list[Row]:
        """Return `shots`, or raise if one of them has no label."""
        require_labels(self.lookup.builder.task, shots)
        return shots


class StudyContext:
    """The input of a study's function, for one model and template.

    The function is called twice. The first call gets placeholder scores where real ones would need
    the model, so it raises its errors and fills `jobs` before any model time is spent. The jobs'
    results are then put in `scored` for the second call.

    `task` is the template with the `random` selector, and `tasks` holds the other selectors.
    """

    def __init__(self, loaded: LoadedModel, spec: StudySpec, tasks: Sequence[FewShotTask]) -> None:
        self.loaded, self.spec, self.seeds = loaded, spec, spec.seed_values
        self.task = next(task for task in tasks if task.template.selector == "random")
        self.template, self.title = self.task.template.name, self.task.template.title
        self.tasks = [task for task in tasks if task is not self.task]
        self.score_index = ScoreIndex(loaded, spec, [*self.tasks, self.task])
        self.jobs: dict[object, ScoringJob] = {}
        self.selection_hashes: dict[str, None] = {}
        self.scored: Mapping[ScoringJob, ScoreFile] | None = None
        self._pools, self._metrics = set[object](), set[str]()
        self.random = self.scores_from_runs(self.task, num_fewshot=1)  # Its pool serves any k.
        (self.random_job,) = self.jobs.values()
        self.scoring = self.random_job.spec

    @cached_property
    def k(self) -> int:
        """The number of examples: the requested one, or the score file's, or the template's."""
        stored_k = self.score_index.settings(self.task).num_fewshot
        return self.resolve_k(stored_k or self.task.template.num_fewshot)

    @property
    def notes(self) -> list[str]:
        """Footnotes for the scoring settings in which the selectors differ."""
        notes = []
        if len(self._pools) > 1:
            notes.append(
                "The selectors were not all scored on one pool and dev set. --pool and --dev set "
                "those."
            )
        if len(self._metrics) > 1:
            metrics = " and ".join(sorted(self._metrics))
            notes.append(f"Selectors were scored by {metrics}. --metric sets one.")
        if CALIBRATED_ACCURACY in self._metrics:
            notes.append(
                "The examples were scored by acc_calibrated, but a study fits no calibration. "
                "icl-select compare reports the accuracy after fitted calibration."
            )
        return notes

    def resolve_k(self, default: int) -> int:
        """Return the requested k, or else `default`, reduced to fit the context window."""
        requested = max(self.spec.ks, default=None)
        return resolve_num_fewshot(self.random_job.planner.builder, requested, default)

    def selecting_tasks(self) -> list[FewShotTask]:
        """Return `tasks`, or raise if there are none."""
        if not self.tasks:
            raise UsageError(
                f"{self.spec.name} compares a selector with random. Name one, as in --tasks "
                f"{task_name(self.template, 'influence')}."
            )
        return self.tasks

    def ranking_sources(self, k: int | None = None) -> list[SelectorScores]:
        """Return the scores of the selectors that rank examples, and skip the others."""
        unranked = [task for task in self.selecting_tasks() if task.selector.picks_set]
        names = ", ".join(task.name for task in unranked)
        if unranked == self.tasks:
            raise UsageError(
                f"{self.spec.name} needs a ranking of the examples, and {names} picks a whole "
                f"prompt. Use a selector that ranks, as in {task_name(self.template, 'influence')}."
            )
        if unranked:
            logger.info("Skipping %s: %s needs a ranking of examples.", names, self.spec.name)
        return [self.source(task, k) for task in self.tasks if task not in unranked]

    def source(self, task: FewShotTask, k: int | None = None) -> SelectorScores:
        """Return the scores in use that match the flags, or else new ones."""
        selector, k = task.selector, k or self.k
        if not self.spec.scoring.has_explicit_length:
            if stored := self.score_index.in_use(task, k):
                logger.info("%s: using %s", task.name, stored.path)
                return self.stored(task, stored)
            if (lookup := self.loaded.lookup(task)).model_files():
                lookup.find()  # If they are all for other settings, it raises and names those.
        return self.scores_from_runs(task, **({"num_fewshot": k} if selector.picks_set else {}))

    def stored(self, task: FewShotTask, stored: StoredScores) -> SelectorScores:
        """Return the scores of a stored file, and record that the study used it."""
        lookup = self.loaded.lookup(task)
        self.selection_hashes[stored.scores.selection_hash] = None
        return self._record_settings(SelectorScores(lookup, stored.scores, lookup.rows(stored)))

    def scores_from_runs(self, task: FewShotTask, **changes: Any) -> SelectorScores:
        """Return new scores. They are never saved, since that would change what `lm_eval` uses."""
        key = (task.name, *sorted(changes.items()))
        if key not in self.jobs:
            self.jobs[key] = self.job(task, **changes)
        job = self.jobs[key]
        if self.scored is not None:
            scores = self.scored[job]
        elif job.is_logged:
            scores = scores_from_logs(job)
        else:
            scores = placeholder_scores(job, key)
            if any(example.answer is None for example in scores.examples):
                cause = f"{task.name} has unlabelled rows, so its picks must be labelled first."
                job.lookup.refuse(cause, based_on=scores)
        return self._record_settings(SelectorScores(job.lookup, scores, job.pool))

    def job(self, task: FewShotTask, **changes: Any) -> ScoringJob:
        """Plan a scoring job for `task`, with `changes` to its flags."""
        spec = replace(self.score_index.settings(task), limit=self.spec.limit, **changes)
        return plan_job(task, self.loaded, spec)

    @cached_property
    def test(self) -> CachedEvaluator:
        """The evaluator on the test rows."""
        return self.evaluator("test", evaluated_rows(self.task, self.spec.limit))

    def _record_settings(self, source: SelectorScores) -> SelectorScores:
        """Record the settings of `source` for `notes`, and return it."""
        provenance = source.scores.made
        self._pools.add((provenance.pool_flag, provenance.dev_flag, provenance.score_seed))
        if SELECTORS[source.name].has_metric:
            self._metrics.add(provenance.metric or "acc")
        return source

    def evaluator(self, split: str, rows: Iterable[Row]) -> CachedEvaluator:
        name = f"{self.title} {self.spec.name} on {split}"
        return CachedEvaluator(name, self.random_job.planner, list(rows))

"""`SelectorEntry`: the leaderboard row of a task with a selector, and the planning of such rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import CompareSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.evaluation.entry import ComparisonEntry, Outcome
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.evaluation.score_files import ComparedSelector
from lm_eval_icl_select.evaluation.setting import (
    evaluated_rows,
    hash_of_columns,
    reported_metric,
    variant_name,
)
from lm_eval_icl_select.prompting.objective import (
    has_metric_code,
    metric_code_hash,
    samples_answers,
)
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.prompting.window import draw_rows
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, plan_job, plan_zero_shot, requested_sizes
from lm_eval_icl_select.selection.calibration import calibration_set
from lm_eval_icl_select.selection.options import check_options
from lm_eval_icl_select.selection.policy import (
    calibration_method,
    select_from,
    with_random_labels,
    zero_shot,
)
from lm_eval_icl_select.selection.result import Selection
from lm_eval_icl_select.storage.result_file import Evaluation, Setting
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectorEntry(ComparisonEntry):
    """A task and its selector at one k. At k=0 it has no `jobs`, since nothing is scored."""

    first_job: ScoringJob
    options: Options
    selections: dict[int, Selection]
    """The selection at each seed so far, which the members of a pooled group share."""

    @property
    def depends_on_seed(self) -> bool:
        selector, k = self.task.selector, self.setting.num_fewshot
        keeps_order = k == 1 or not self.options.shuffles(selector.keeps_order)
        is_fixed = k == 0 or (
            (selector.retriever is not None or (selector.score is not None and keeps_order))
            and selector.policy is None
            and self.options.icl_labels != "random"
            and not self.setting.varies_score_seed
        )
        return samples_answers(self.task) or not is_fixed

    def reusable(
        self, scores: Mapping[ScoringJob, ScoreFile], is_estimate: bool = False
    ) -> dict[int, Evaluation]:
        """No hash covers a per-query selector's prompts. An estimate goes by its pool's size."""
        result = self.result()
        if result is None or (self.task.selector.is_per_query and not is_estimate):
            return {}
        current = {job: file.selection_hash for job, file in scores.items()}
        same_code = result.setting.helpers == self.setting.helpers
        stored = {
            seed: evaluation
            for seed, evaluation in result.all_evaluations
            if seed in self.jobs
            and evaluation.scores == current.get(self.jobs[seed])
            and (evaluation.retrieval_pool or 0) == len(self.jobs[seed].retrieval_pool)
            and (same_code or self.evaluator.logged(self._prompt(seed, evaluation.example_ids)))
        }
        if is_estimate:
            return stored
        return {
            seed: self._refreshed(seed, evaluation, scores[self.jobs[seed]])
            for seed, evaluation in stored.items()
        }

    def evaluate(self, seed: int, stored: StoredScores | None) -> Outcome:
        job, rows = self.jobs.get(seed, self.first_job), self.evaluator.rows
        selection, builder = self._selection(job, seed, stored), job.planner.builder
        fit_set = calibration_set(builder, selection)
        prompt = PromptSpec(selection.shots, bool(selection.calibration), seed, (), fit_set)
        if selection.k and selection.task.selector.is_per_query:
            by_query, shortened = [], 0
            for built in selection.prompts(builder, rows):
                by_query.append(built.shots)
                shortened += bool(built.dropped)
            answers = self.evaluator.measure(prompt._replace(shots=(), shots_by_query=by_query))
        else:
            answers = self.evaluator.measure(prompt)
            shortened = sum(shown < selection.k for shown in answers.raw.shown)
        return Outcome(
            answers,
            shortened,
            example_ids=[row.example.id for row in selection.shots],
            prefix=job.prompt_prefix(selection.shots) if selection.shots else None,
            retrieval_pool=selection.retrieval_pool,
            neighbour_vote=selection.neighbour_vote(rows),
            encoder=selection.encoder,
        )

    def _selection(self, job: ScoringJob, seed: int, stored: StoredScores | None) -> Selection:
        if selection := self.selections.get(seed):
            return selection
        # The score file names a local encoder only by its folder's name.
        changes = {"icl_encoder": job.spec.encoder, "icl_dir": job.lookup.options.icl_dir}
        lookup = replace(job.lookup, options=self.options.model_copy(update=changes))
        lookup = replace(lookup, explicit_k=None if stored and stored.scores.strategy else job.k)
        selection = select_from(lookup, stored, seed) if job.k else zero_shot(lookup)
        if self.task.members:
            self.selections[seed] = selection
        return selection

    def _refreshed(self, seed: int, stored: Evaluation, scores: ScoreFile) -> Evaluation:
        """Bring a stored evaluation up to date, without calling the model."""
        job, prompt = self.jobs[seed], self._prompt(seed, stored.example_ids)
        prefix = stored.prompt or job.prompt_prefix(prompt.shots)
        if (shortened := stored.shortened_prompts) is None:
            prompts = (job.planner.builder.build(prompt.shots, row) for row in self.evaluator.rows)
            shortened = sum(bool(test_prompt.dropped) for test_prompt in prompts)
        # A task's own metric code may read files that no hash covers, so it is run again.
        uses_task_code = has_metric_code(self.task) and not self.options.icl_calibrate
        if uses_task_code and (answers := self.evaluator.logged(prompt)):
            return self.evaluation(Outcome(answers, shortened, stored.example_ids, prefix), scores)
        return stored.model_copy(update={"prompt": prefix, "shortened_prompts": shortened})

    def _prompt(self, seed: int, example_ids: Sequence[str]) -> PromptSpec:
        """Return the uncalibrated prompt that shows these examples at this seed."""
        shots = [self._pools[self.jobs[seed]][id] for id in example_ids]
        if self.options.icl_labels == "random":
            shots = with_random_labels(shots, seed)
        return PromptSpec(shots, seed=seed)

    @cached_property
    def _pools(self) -> dict[ScoringJob, dict[str, Row]]:
        jobs = set(self.jobs.values())
        return {job: job.lookup.rows(self.stored) if self.stored else job.pool for job in jobs}


def selector_entries(
    task: FewShotTask,
    evaluated: Sequence[FewShotTask],
    loaded: LoadedModel,
    spec: CompareSpec,
    options: Options,
    compared: ComparedSelector,
    is_zero_shot: bool,
) -> list[SelectorEntry]:
    """Plan the scoring jobs of `task`, and an entry for each task that is evaluated with them.

    `evaluated` holds `task` alone or, if that is a pooled group, the members that were named.
    """
    scoring = compared.scoring
    check_options(task, options, scoring.num_fewshot)
    calibration = calibration_method(options, scoring.metric)
    options = options.model_copy(update={"icl_calibrate": calibration})
    if is_zero_shot:
        jobs, first_job = {}, plan_zero_shot(task, loaded, scoring)
    else:
        jobs = _jobs_by_seed(task, loaded, spec, compared)
        first_job = next(iter(jobs.values()))
    score_seed = DEFAULT_SCORE_SEED if spec.vary_score_seed else scoring.seed_of_scoring
    sizes, planner = requested_sizes(task, scoring), first_job.planner
    rows = task.splits.draw(*sizes, score_seed, True)
    # A setting's hash covers the pool's rows. To share a table, all hash the pool of `random`.
    if task.draws_by_label != (is_stratified := not task.splits.allows_unlabelled):
        drawn = draw_rows(planner.builder, *sizes, planner.score_seed, is_stratified)
        planner = replace(planner, rows=drawn)
    selections: dict[int, Selection] = {}
    entries = []
    for member in evaluated:
        test = evaluated_rows(task, spec.limit, member)
        metric = reported_metric(task, scoring.metric, test, calibration is not None)
        setting = Setting(
            model_key=loaded.identity.key,
            template=member.template.name,
            num_fewshot=first_job.k,
            variant=variant_name(first_job, options),
            metric=CALIBRATED_ACCURACY if calibration else metric.name,
            test_rows=len(test),
            varies_score_seed=spec.vary_score_seed,
            details={
                **planner.settings(test),
                "token_limit": planner.builder.backend.token_limit,
                "test": hash_of_columns(test) if task.is_plus else _hash_of_inputs(test),
                "pool": _hash_of_inputs(rows.pool),
                "dev": _hash_of_inputs(rows.dev),
                "score_seed": score_seed,
                **({"metric": metric.identity} if metric.identity else {}),
                **({"samples": True} if samples_answers(task) else {}),
            },
            helpers=metric_code_hash(task),
        )
        entry = SelectorEntry(
            name=member.name,
            task=task,
            loaded=loaded,
            setting=setting,
            metric=metric,
            evaluator=CachedEvaluator(member.template.title, planner, test),
            seeds=spec.seed_values,
            group=None,
            jobs=jobs,
            stored=None if spec.vary_score_seed or is_zero_shot else compared.stored,
            first_job=first_job,
            options=options,
            selections=selections,
        )
        entries.append(entry)
    return entries


def _jobs_by_seed(
    task: FewShotTask, loaded: LoadedModel, spec: CompareSpec, compared: ComparedSelector
) -> dict[int, ScoringJob]:
    scoring = compared.scoring
    score_seeds = {
        seed: seed if spec.vary_score_seed else scoring.seed_of_scoring for seed in spec.seed_values
    }
    jobs = {
        score_seed: plan_job(
            task, loaded, replace(scoring, score_seed=score_seed), compared.keeps_whole_pool
        )
        for score_seed in dict.fromkeys(score_seeds.values())
    }
    return {seed: jobs[score_seed] for seed, score_seed in score_seeds.items()}


def _hash_of_inputs(rows: Iterable[Row]) -> str:
    """Hash the rows' inputs and labels."""
    return digest([(row.key, row.example.label) for row in rows])

"""The plan of a comparison: one entry for each task and k."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lm_eval_icl_select._util.workers import from_main_process
from lm_eval_icl_select.analysis.baselines import ZERO_SHOT_NAMES, names_baseline
from lm_eval_icl_select.analysis.text import join_nonempty
from lm_eval_icl_select.backends.loading import Model
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED, MEMBER_COLUMN
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.specs import CompareSpec
from lm_eval_icl_select.errors import IclSelectError, UsageError
from lm_eval_icl_select.evaluation.compared_tasks import ComparedTasks, Failure, ScoredTasks
from lm_eval_icl_select.evaluation.entry import ComparisonEntry
from lm_eval_icl_select.evaluation.plain_entry import PlainEntry, own_rows, plain_entry
from lm_eval_icl_select.evaluation.score_files import compared_selectors
from lm_eval_icl_select.evaluation.selector_entry import SelectorEntry, selector_entries
from lm_eval_icl_select.harness.loading import TaskLoader, require_group
from lm_eval_icl_select.prompting.plain_task import PlainTask
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.few_rows import warn_of_few_rows
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob, planning_progress, requested_sizes
from lm_eval_icl_select.selection.options import check_options

_SCORING_FLAGS = ("pool", "dev", "subsets", "score_seed", "search_seed", "warm_start")


class ComparisonPlan(NamedTuple):
    """The entries of a comparison, and the tasks that could not be planned."""

    entries: list[ComparisonEntry]
    failures: list[Failure]
    loaded: LoadedModel

    @property
    def jobs(self) -> list[ScoringJob]:
        """The jobs that need scoring."""
        entries = (entry for entry in self.entries if entry.stored is None)
        return list(dict.fromkeys(job for entry in entries for job in entry.jobs.values()))


def plan_comparison(model: Model, spec: CompareSpec, dry_run: bool = False) -> ComparisonPlan:
    """Load the tasks and the model, and plan an entry for each task and k, and for `random`."""
    spec, options = _with_options(spec)
    load_options = options.model_dump(include={"icl_unlabelled"}, exclude_defaults=True)
    loader = TaskLoader(spec.scoring, load_options, keeps_plain=True, baseline=spec.baseline)
    tasks = ComparedTasks.load(loader)
    if spec.scoring.pooled:
        require_group(tasks.with_selector)
    if spec.baseline and not tasks.failures:
        _check_baseline(spec.baseline, [*tasks.with_selector, *tasks.plain])
    loaded = LoadedModel.load(model, spec.scoring, tasks.may_be_scored(options), dry_run)
    planner = _Planner(loaded, spec, options, tasks.failures)
    entries: list[ComparisonEntry] = []
    ks = list(dict.fromkeys([*spec.ks, 0])) if spec.baseline in ZERO_SHOT_NAMES else spec.ks
    for k in ks:
        templates = planning_progress(tasks.scored_together(loaded, options, k or None))
        selecting = [entry for scored in templates for entry in planner.selecting(scored, k)]
        selecting = _in_separate_tables(selecting)
        at_k = [*selecting, *planner.plain(tasks.plain, selecting, k)]
        tables = {entry.name: entry.setting for entry in at_k}
        entries += [
            replace(entry, group=tasks.group_of(entry.name, entry.setting.metric, tables))
            for entry in at_k
        ]
    plan = ComparisonPlan(_sharing_logs(entries), list(dict.fromkeys(tasks.failures)), loaded)
    warn_of_few_rows(plan.jobs)
    return plan


def _with_options(spec: CompareSpec) -> tuple[CompareSpec, Options]:
    """Parse the `icl_` options, and make them agree with the flags that mean the same."""
    scoring, options = spec.scoring, Options.from_metadata(spec.metadata)
    if options.icl_dir:
        raise UsageError("compare takes its folder from --dir. Use that, and not icl_dir.")
    flags = [name for name in _SCORING_FLAGS if getattr(scoring, name) is not None]
    if options.icl_scores and (flags or spec.vary_score_seed):
        raise UsageError(
            "With icl_scores, compare tests the pinned prompts and scores nothing. Leave out "
            f"--{flags[0] if flags else 'vary_score_seed'}, or leave out icl_scores."
        )
    scoring = replace(
        scoring,
        set_aside=options.icl_set_aside or scoring.set_aside,
        encoder=options.icl_encoder or scoring.encoder,
    )
    changes = {"icl_dir": scoring.dir and str(scoring.dir), "icl_set_aside": scoring.set_aside or 0}
    if scoring.pooled:
        changes["icl_pooled"] = True
    return replace(spec, scoring=scoring), options.model_copy(update=changes)


def _check_baseline(baseline: str, tasks: Sequence[FewShotTask]) -> None:
    """Refuse a `--baseline` that will name no row, before the model is loaded."""
    names = {(name, task.template.selector) for task in tasks for name in (task.name, task.group)}
    if not any(name and names_baseline(baseline, name, selector, 0) for name, selector in names):
        selectors = ", ".join(sorted({selector for _, selector in names}))
        plain = next((task.group or task.name for task in tasks if task.is_plus), "piqa+")
        raise UsageError(
            f"--baseline {baseline} names no row of this comparison. Give zero_shot, one of "
            f"{selectors}, or the name of a plain task, such as {plain.rpartition('+')[0]}."
        )


class _Planner(NamedTuple):
    """The planner of entries. It adds a task that cannot be planned to `failures`."""

    loaded: LoadedModel
    spec: CompareSpec
    options: Options
    failures: list[Failure]

    def selecting(self, scored: ScoredTasks, k: int | None) -> Iterator[SelectorEntry]:
        """Yield the entries of one template's selectors."""
        tasks, loaded = {task.template.selector: task for task in scored}, self.loaded
        try:
            k = check_options(next(iter(scored)), self.options, k)
            # A zero-shot row takes the metric and the rows of the score files in use.
            scoring = replace(self.spec.scoring, num_fewshot=k or None, limit=self.spec.limit)
            find = partial(compared_selectors, list(scored), loaded, scoring, self.options)
            selectors = from_main_process(find)
        except IclSelectError as error:
            self.failures.extend(Failure(task.name, k, str(error)) for task in scored)
            return
        for compared in selectors:
            task = tasks[compared.selector]
            try:
                yield from selector_entries(
                    task, scored[task], loaded, self.spec, self.options, compared, k == 0
                )
            except IclSelectError as error:
                self.failures.append(Failure(task.name, k, str(error)))

    def plain(
        self, tasks: Sequence[PlainTask], selecting: Sequence[SelectorEntry], k: int | None
    ) -> list[PlainEntry]:
        """Return an entry for each plain task in each table whose test rows it has.

        A task that fits no table starts one, which later tasks may join.
        """
        tables: list[ComparisonEntry] = list({e.setting.hash: e for e in selecting}.values())
        entries = []
        for task in tasks:
            try:
                joined = list(self._joining(task, tables, k))
                if not joined:
                    if selecting:
                        raise _no_shared_rows(task, selecting[0])
                    indices = own_rows(task, self.spec.limit)
                    joined = [plain_entry(task, indices, self.loaded, self.spec, k, None)]
                    tables += joined
                entries += joined
            except IclSelectError as error:
                self.failures.append(Failure(task.name, k, str(error)))
        return entries

    def _joining(
        self, task: PlainTask, tables: Sequence[ComparisonEntry], k: int | None
    ) -> Iterator[PlainEntry]:
        # A member of a group has its table by name, which saves trying every other member's.
        named = [table for table in tables if table.setting.template == task.template.name]
        for table in named or tables:
            rows = table.evaluator.rows
            title = rows[0].get(MEMBER_COLUMN, table.task.template.title)
            indices = task.find_rows(table.task.test_rows_by_member[title], table.task)
            if indices is not None:
                kept = indices[: len(rows)]
                yield plain_entry(task, kept, self.loaded, self.spec, k, table.setting)


def _no_shared_rows(task: PlainTask, other: SelectorEntry) -> UsageError:
    return UsageError(
        f"{task.name} does not have all the test rows of {other.name} or of any other task here, "
        f"so their figures would not compare. Give it the same test split, or compare it with "
        f"{task.name}+{other.task.template.selector}."
    )


def _sharing_logs(entries: Sequence[ComparisonEntry]) -> list[ComparisonEntry]:
    """Drop duplicate entries. Those with one log share its evaluator, so it is indexed once."""
    entries = list({(entry.name, entry.setting.hash): entry for entry in entries}.values())
    selecting = [entry for entry in entries if isinstance(entry, SelectorEntry)]
    evaluators = {entry.evaluator.path: entry.evaluator for entry in selecting}
    shared = [replace(entry, evaluator=evaluators[entry.evaluator.path]) for entry in selecting]
    return [*shared, *(entry for entry in entries if isinstance(entry, PlainEntry))]


def _in_separate_tables(entries: Sequence[SelectorEntry]) -> list[SelectorEntry]:
    """Name the sizes of the entries that cannot share their table."""
    tables = defaultdict(set)
    for entry in entries:
        tables[entry.setting.table].add(entry.setting.hash)
    shared = {table for table, settings in tables.items() if len(settings) > 1}
    return [_with_sizes(entry) if entry.setting.table in shared else entry for entry in entries]


def _with_sizes(entry: SelectorEntry) -> SelectorEntry:
    spec = entry.first_job.spec
    pool, dev = requested_sizes(entry.task, spec)
    variant = join_nonempty(entry.setting.variant, f"pool {pool}", f"dev {dev}")
    if spec.seed_of_scoring != DEFAULT_SCORE_SEED:
        variant += f", score seed {spec.seed_of_scoring}"
    return replace(entry, setting=entry.setting.model_copy(update={"variant": variant}))

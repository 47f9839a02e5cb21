"""`PlainEntry`: the leaderboard row of a task with no selector, such as a hand-written prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.specs import CompareSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import DrawnRows
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.evaluation.entry import ComparisonEntry, Outcome
from lm_eval_icl_select.evaluation.evaluator import CachedEvaluator, PromptSpec
from lm_eval_icl_select.evaluation.setting import evaluated_rows, format_in_words, hash_of_columns
from lm_eval_icl_select.prompting.builder import Prompt
from lm_eval_icl_select.prompting.objective import metric_code_hash, samples_answers
from lm_eval_icl_select.prompting.plain_task import PlainTask
from lm_eval_icl_select.prompting.task_metric import declared_metric, metric_names
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import check_is_allowed
from lm_eval_icl_select.scoring.planner import RunPlanner
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.storage.result_file import Setting
from lm_eval_icl_select.storage.run_log import RunHeader
from lm_eval_icl_select.storage.score_file import StoredScores
from lm_eval_icl_select.storage.store import Store

# Each is the share of rows that were answered correctly, so one may stand beside another.
_ACCURACIES = (CALIBRATED_ACCURACY, "acc", "exact_match")


@dataclass(frozen=True, kw_only=True)
class _BuiltPrompts(PromptScorer):
    """A step runner for prompts that lm-eval has built."""

    built: Sequence[Prompt]

    def _prompts(self, step: Step) -> list[Prompt]:
        return [self.built[index] for index in step.queries]


@dataclass(eq=False, kw_only=True)
class PlainEvaluator(CachedEvaluator):
    """An evaluator of a plain task's own prompts, which are logged by their full text."""

    task: PlainTask
    indices: Sequence[int]
    """The index of each of `rows` in the task's test set."""
    k: int
    _last: tuple[int | None, list[Prompt]] = field(default=(None, []))

    def prompts(self, prompt: PromptSpec) -> list[Prompt]:
        """Return each row's prompt at the few-shot seed of `prompt`."""
        if self._last[0] != prompt.seed:
            built = self.task.prompts(self.planner.builder, self.indices, self.k, prompt.seed or 0)
            self._last = prompt.seed, built
        return self._last[1]

    def scorer(self, prompt: PromptSpec) -> PromptScorer:
        builder, built = self.planner.builder, self.prompts(prompt)
        return _BuiltPrompts(builder, (), self.rows, True, prompt.seed, built=built)

    @cached_property
    def _header(self) -> RunHeader:
        builder = self.planner.builder
        settings = {
            **self.planner.model_settings,
            "tokenizer": builder.tokenizer_hash(self.rows),
            "token_limit": builder.backend.token_limit,
            "plain": True,
        }
        queries = [row.example for row in self.rows]
        return RunHeader(kind="prompts", settings=settings, pool=[], queries=queries)

    def _key(self, prompt: PromptSpec) -> str:
        requests = [request for built in self.prompts(prompt) for request in built.requests]
        texts = [(repr(request.args), request.repeats) for request in requests]
        return digest([texts, prompt.seed if samples_answers(self.task) else None])


@dataclass(frozen=True, kw_only=True, eq=False)
class PlainEntry(ComparisonEntry):
    """A plain task, on the test rows of the table that `setting` belongs to."""

    task: PlainTask
    evaluator: PlainEvaluator

    @property
    def depends_on_seed(self) -> bool:
        return self.task.depends_on_seed(self.evaluator.k) or samples_answers(self.task)

    def evaluate(self, seed: int, stored: StoredScores | None) -> Outcome:
        prompt = PromptSpec((), seed=seed)
        with self.loaded.errors(f"Cannot build the prompts of {self.name}"):
            too_long = sum(built.dropped for built in self.evaluator.prompts(prompt))
        return Outcome(self.evaluator.measure(prompt), too_long)


def plain_entry(
    task: PlainTask,
    indices: Sequence[int],
    loaded: LoadedModel,
    spec: CompareSpec,
    requested_k: int | None,
    table: Setting | None,
) -> PlainEntry:
    """Plan a plain task's entry on these test rows, in `table` or else in a table of its own."""
    check_is_allowed(task, spec.scoring)
    rows, k = [task.splits.test[index] for index in indices], task.num_fewshot(requested_k)
    metric = _metric(task, table.metric if table else spec.scoring.metric, rows)
    store, builder = Store(spec.scoring.dir), loaded.builder(task)
    planner = RunPlanner(
        builder, loaded.identity, DrawnRows([], []), DEFAULT_SCORE_SEED, None, store
    )
    table = table or Setting(
        model_key=loaded.identity.key,
        template=task.template.name,
        num_fewshot=k if requested_k is None else requested_k,
        variant=", ".join(format_in_words(loaded.format)),
        metric=metric.name,
        test_rows=len(rows),
        varies_score_seed=False,
        details={**planner.model_settings, "test": hash_of_columns(rows)},
        helpers=metric_code_hash(task),
    )
    return PlainEntry(
        name=task.name,
        task=task,
        loaded=loaded,
        setting=table,
        metric=metric,
        evaluator=PlainEvaluator(task.name, planner, rows, task=task, indices=indices, k=k),
        seeds=spec.seed_values,
        group=None,
        jobs={},
        own_num_fewshot=None if k == table.num_fewshot else k,
    )


def own_rows(task: PlainTask, limit: float | None) -> range:
    """Return the indices of the test rows that `lm_eval --limit` evaluates."""
    return range(len(evaluated_rows(task, limit)))


def _metric(task: PlainTask, wanted: str | None, rows: Sequence[Row]) -> Metric:
    """Return the task's metric of that name, or else its equivalent of the table's accuracy."""
    names = metric_names(task)
    if wanted is None or wanted in names:
        return declared_metric(task, wanted, rows)
    key = wanted.partition(",")[0]
    equivalents = [key, *_ACCURACIES[1:]] if key in _ACCURACIES else [key]
    for equivalent in equivalents:
        if name := next((name for name in names if name.partition(",")[0] == equivalent), None):
            logger.info("%s has no metric %s, so its row shows its %s.", task.name, wanted, name)
            return declared_metric(task, name, rows)
    raise UsageError(
        f"{task.name} has no metric {wanted}, which the other rows of its table show. Add it to "
        f"the task's metric_list, or give --metric one that all share, such as {names[0]}."
    )

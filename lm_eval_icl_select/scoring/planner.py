"""`RunPlanner`, which turns each need of a selector into a `Run`.

A run's header holds everything that could change the model's answers, and is hashed into its id.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.workers import is_main_process
from lm_eval_icl_select.backends.fingerprint import hash_folder
from lm_eval_icl_select.backends.model_settings import sampling_seed
from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.data.splits import DrawnRows
from lm_eval_icl_select.errors import DamagedMeasurementError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder, template_hash
from lm_eval_icl_select.prompting.calibration import content_free_rows
from lm_eval_icl_select.prompting.inputs import shot_examples
from lm_eval_icl_select.prompting.objective import metric_code_hash
from lm_eval_icl_select.scoring.fixed import FixedRun
from lm_eval_icl_select.scoring.runs import Run
from lm_eval_icl_select.scoring.searching import SearchRun
from lm_eval_icl_select.scoring.step_runner import (
    Embedder,
    PerplexityScorer,
    PromptScorer,
    Step,
    TailScorer,
)
from lm_eval_icl_select.scoring.subsets import SubsetSampler
from lm_eval_icl_select.search.bandit import BANDIT_VERSION, BanditPolicy
from lm_eval_icl_select.search.policy import SearchPolicy
from lm_eval_icl_select.search.problem import POLICY_VERSION, SearchProblem, search_queries
from lm_eval_icl_select.selection.retrieval import RetrievalIndex, retrieval_encoder
from lm_eval_icl_select.selectors.base import Need
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.run_log import RunHeader, RunKind, read_log
from lm_eval_icl_select.storage.store import Store

# A multiple of three, so that a step holds all the content-free inputs of a list of choices.
_QUERIES_PER_STEP = 24
# By default, a search may spend this fraction of what a default `subsets` run costs.
_SEARCH_COST_FRACTION = 1 / 5
# The length of a search on an API that only writes text: by default, and at most under a budget.
_API_PASSES, _MAX_API_PASSES = 10, 100
# The number of subsets that are priced to estimate the cost of one pass over the dev set.
_PASSES_SAMPLED = 10


@dataclass(frozen=True)
class RunRequest:
    """The user's settings for a run. With no `subsets`, the run has its default length."""

    k: int
    subsets: int | None
    search_seed: int
    encoder: str | None
    warm_start: int | None = None
    index: RetrievalIndex | None = None
    """For `search_knn`, the index that the tail of each prompt is retrieved from."""


@dataclass(frozen=True)
class RunPlanner:
    """The planner of runs for one task, model, pool and dev set."""

    builder: PromptBuilder
    model: ModelIdentity
    rows: DrawnRows
    score_seed: int
    metric: str | None
    store: Store

    def plan(self, need: Need, request: RunRequest) -> Run:
        """Return the run that measures `need`."""
        pool = self.rows.pool
        match need:
            case "subsets":
                return replace(self._subsets(request.k, request.subsets), min_steps=2)
            case "search":
                return self.search(request)
            case "one_shot":  # The same as subsets of one example, so the two share a log.
                return self._subsets(1, len(pool))
            case "embeddings":
                # Dev first, because no example has a score until all of dev is embedded.
                rows = [*self.rows.dev, *pool]
                texts = [row.example.text for row in rows]
                run = self._embeddings(request.encoder, rows, texts, {})
                return replace(run, min_steps=len(self.rows.dev) // _QUERIES_PER_STEP + 1)
            case "pool_embeddings":
                texts = [example.input for example in shot_examples(self.builder.task, pool)]
                return self._embeddings(request.encoder, pool, texts, {"inputs": digest(texts)})
            case "perplexity":
                scorer: PromptScorer = PerplexityScorer(self.builder, (), pool)
            case "zero_shot":
                scorer = PromptScorer(self.builder, (), pool)
            case "content_free":
                blanks = content_free_rows(self.builder.task, pool)
                scorer = PromptScorer(self.builder, (), blanks)
            case _:
                raise UsageError(f"A selector cannot ask for {need!r}. Report this to its authors.")
        return self._batched_run(need, self.settings(scorer.queries), scorer)

    def log_path(self, header: RunHeader) -> Path:
        return self.store.log_path(self.model, self.builder.task.template.name, header)

    def settings(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Return everything but the rows themselves that affects the model's answers to `rows`."""
        config = self.builder.task.config
        # Hash the template on pool rows, because few-shot templates may fail on any other row.
        shots = self.rows.pool if self.builder.task.is_plus else None
        return {
            **self.model_settings,
            "tokenizer": self.builder.tokenizer_hash(rows),
            "prompt_format": self.builder.format.model_dump(),
            "template": template_hash(self.builder.task, shots or rows),
            **_if_set(
                generation=config.generation_kwargs,
                repeats=config.repeats if config.repeats != 1 else None,
                responses=self.builder.task.is_plus or None,
            ),
        }

    @cached_property
    def model_settings(self) -> dict[str, Any]:
        """The part of `settings` that describes the model."""
        lm, settings = self.builder.lm, self.builder.model_settings
        seed = sampling_seed(lm, self.builder.model_args) if self.builder.task.generates else None
        arguments = {**(settings.unknown or {}), **settings.known}
        return {
            "model": [self.model.key, self.model.weights.signs],
            **self.builder.backend.numeric_settings(),
            **_if_set(arguments=digest(arguments) if arguments else None, sampling_seed=seed),
        }

    def search(self, request: RunRequest) -> SearchRun:
        """Plan a search. Its default length is a fraction of the cost of a subsets run."""
        task = self.builder.task
        block_size = task.selector.block_size(request.k)
        subsets = self._subsets(block_size, None)
        pool_queries = self.rows.pool if task.splits.pool_can_be_queries else ()
        queries = search_queries(pool_queries, self.rows.dev)
        metric, helpers = task.metric(self.metric, queries), metric_code_hash(task)
        policy = _if_set(policy=1, seed=request.search_seed, metric=metric.identity)
        settings, scorer = subsets.header.settings | policy, self._scorer(queries)
        name = task_name(task.template.name, "search")
        if request.index:
            settings |= {"tail": [request.k - block_size, request.index.hash]}
            name, pool = task_name(task.template.name, "search_knn"), self.rows.pool
            scorer = TailScorer(
                self.builder, pool, queries, task.is_plus, index=request.index, k=request.k
            )
        examples = [row.example for row in queries]
        new_header = partial(RunHeader, kind="search", pool=subsets.header.pool, queries=examples)
        header = new_header(settings=settings | _start_of(request) | _if_set(helpers=helpers))
        # `helpers` is a hash of the metric's code. Some search logs of file format 1 have ids that
        # cover neither it nor the warm start. Such a log is resumed if it is the same search.
        old_header = new_header(settings=settings)
        if not request.warm_start and self._can_resume_old_log(old_header, helpers):
            header = old_header
        # A search's length is in tokens, so a log must go on in the unit that it was started in.
        if task.generates and self.builder.backend.shares_generation:
            if is_main_process() and self.log_path(header).exists():
                scorer = replace(scorer, counts_whole_prompts=True)
            else:
                header = new_header(settings=header.settings | {"shared_generation": True})
        # A log must go on under the method that it was started with.
        is_new = not (is_main_process() and self.log_path(header).exists())
        problem = SearchProblem(header.pool, metric, version=1)
        if (
            is_new and metric.has_choices and problem.has_labels
        ):  # Later versions change only these.
            header = new_header(settings=header.settings | {"policy": POLICY_VERSION})
            problem = replace(problem, version=POLICY_VERSION)
        search_policy = SearchPolicy(problem, block_size, request.search_seed)
        passes, passes_if_capped = request.subsets or _SEARCH_COST_FRACTION * subsets.length, None
        if is_new and _is_text_api(scorer):
            header = new_header(settings=header.settings | {"policy": BANDIT_VERSION})
            search_policy = BanditPolicy(problem, block_size, request.search_seed)
            passes = request.subsets or _API_PASSES
            passes_if_capped = request.subsets or _MAX_API_PASSES
        return SearchRun(
            f"{name}, {request.k}-shot",
            header,
            scorer,
            search_policy,
            sample_passes=list(islice(subsets.steps, _PASSES_SAMPLED)),
            passes=passes,
            passes_if_capped=passes_if_capped,
            metric=metric,
            subsets_log=self.log_path(subsets.header),
            warm_start=request.warm_start or 0,
        )

    def _can_resume_old_log(self, header: RunHeader, helpers: str | None) -> bool:
        """Whether this log exists, had no warm start, and was not made with other metric code."""
        if not is_main_process():
            return False
        with read_log(self.log_path(header)) as log, suppress(DamagedMeasurementError):
            if not log or log.measurement(0).round == 0:
                return False
        files = self.store.score_files(self.builder.task.name, self.model, skip_damaged=True)
        provenances = (file.scores.made for file in files if header.id in file.scores.made.runs)
        return all(provenance.helpers in (None, helpers) for provenance in provenances)

    def _subsets(self, k: int, wanted: int | None) -> FixedRun:
        """Plan a run that measures random k-subsets of the pool on the whole dev set."""
        pool, dev = self.rows.pool, self.rows.dev
        examples, queries = [row.example for row in pool], [row.example for row in dev]
        subsets = SubsetSampler(examples, k, self.score_seed)
        settings = self.settings([*pool, *dev]) | {"k": k, "score_seed": self.score_seed}
        settings["token_limit"] = self.builder.backend.token_limit
        header = RunHeader(kind="subsets", settings=settings, pool=examples, queries=queries)
        name = f"{self.builder.task.template.title} subsets, {k}-shot"
        scorer, steps = self._scorer(dev), _SubsetSteps(subsets, len(dev))
        metric = self.builder.task.metric(self.metric, dev)
        return FixedRun(name, header, scorer, steps, subsets.count(wanted), "subset", metric=metric)

    def _scorer(self, queries: Sequence[Row]) -> PromptScorer:
        return PromptScorer(self.builder, self.rows.pool, queries, self.builder.task.is_plus)

    def _embeddings(
        self, name: str | None, rows: Sequence[Row], texts: list[str], settings: dict[str, Any]
    ) -> FixedRun:
        """Plan a run that embeds one text for each row. Its log is the embeddings' only cache."""
        encoder = retrieval_encoder(self.builder, name, None)
        settings = {"encoder": hash_folder(encoder.name) or encoder.name, **settings}
        return self._batched_run("embeddings", settings, Embedder(encoder, rows, texts))

    def _batched_run(
        self, kind: RunKind, settings: dict[str, Any], runner: PromptScorer | Embedder
    ) -> FixedRun:
        """Plan a run that measures each of the runner's queries once, with no examples."""
        queries = [row.example for row in runner.queries]
        if kind != "perplexity":  # The others ignore labels, so relabelling keeps their logs.
            queries = [replace(query, label=None) for query in queries]
        header = RunHeader(kind=kind, settings=settings, pool=[], queries=queries)
        indices = range(len(queries))
        steps = [
            Step((), indices[start : start + _QUERIES_PER_STEP])
            for start in indices[::_QUERIES_PER_STEP]
        ]
        name = f"{self.builder.task.template.title} {kind.replace('_', '-')}"
        return FixedRun(name, header, runner, steps, len(steps), "batch")


def _is_text_api(scorer: PromptScorer) -> bool:
    """Whether the model is behind a chat API, or a hosted client with no tokenizer."""
    builder = scorer.builder
    if not (builder.task.generates and builder.backend.is_remote) or scorer.counts_tokens:
        return False
    # A dry run may lack a completions server's tokenizer, and must plan the same search.
    return builder.format.chat_template is not None or not builder.backend.is_server


def _start_of(request: RunRequest) -> dict[str, object]:
    """Return the setting that records in a search's id whether it has a warm start."""
    return {"warm_start": request.warm_start} if request.warm_start else {"alone": True}


def _if_set(**settings: object) -> dict[str, object]:
    """Drop the settings that are None, so that one that does not apply changes no run's id."""
    return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True)
class _SubsetSteps:
    """A re-iterable sequence of steps: each subset, on every query."""

    subsets: SubsetSampler
    query_count: int

    def __iter__(self) -> Iterator[Step]:
        return (Step(shots, range(self.query_count)) for shots in self.subsets)

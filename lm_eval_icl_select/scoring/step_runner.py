"""Steps, and the ways to measure one: answer prompts, score whole examples, or embed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.backends import billing
from lm_eval_icl_select.backends.loading import seed_sampling
from lm_eval_icl_select.backends.meter import Meter, is_limited
from lm_eval_icl_select.backends.requests import (
    count_requests,
    loglikelihoods,
    quote,
    repeated,
    respond,
)
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.builder import Prompt, PromptBuilder
from lm_eval_icl_select.prompting.inputs import query_examples
from lm_eval_icl_select.retrieval.encoder import Encoder
from lm_eval_icl_select.selection.retrieval import RetrievalIndex, RetrievedShots
from lm_eval_icl_select.storage.run_log import Measurement


class Step(NamedTuple):
    """The unit of measuring and logging: one list of examples, on some queries."""

    shots: Sequence[int]
    """The examples, in order, as indices into the run's pool."""
    queries: Sequence[int]
    """The queries, as indices into the run's queries."""


@dataclass(frozen=True)
class PromptScorer:
    """A step runner that gets the model's answer to each query.

    The answer is the log-likelihood of each choice, or the generated text.
    """

    builder: PromptBuilder
    pool: Sequence[Row]
    queries: Sequence[Row]
    keeps_responses: bool = False
    """Whether to log the raw responses too, which a task's own metric needs."""
    seed: int | None = None
    """The seed for sampled answers. With None, it is a hash of the steps."""
    shots_by_query: Sequence[Sequence[Row]] = ()
    """For a per-query selector: each query's examples, in place of those of the step."""
    counts_whole_prompts: bool = False
    """Whether to count every generation request in full, as some stored searches did."""
    _last_built: dict[object, tuple[list[Prompt], int]] = field(
        default_factory=dict, init=False, repr=False
    )
    """The prompts and tokens of the steps that were priced last, which are often measured next."""
    _old_usage: dict[object, Usage] = field(default_factory=dict, init=False, repr=False)

    def measure(self, step: Step) -> Measurement:
        return self.measure_all([step])[0]

    def measure_all(self, steps: Sequence[Step]) -> list[Measurement]:
        """Measure the steps in one model call, so that their prompts can share prefixes.

        The first measurement carries the usage and the time of all of them.
        """
        started = time.monotonic()
        if self.builder.task.generates:
            step_hash = int(digest([[*step.shots, *step.queries] for step in steps]), 16)
            seed_sampling(step_hash if self.seed is None else self.seed)
        with self.builder.backend.caching_tokens(), Meter().active() as meter:
            prompts, tokens = self._build(steps)
            known = None if self.is_metered else self.quote(*steps)
            self._last_built.clear()
            responses = respond(self.builder.lm, [prompt.requests for prompt in prompts])
        usage = known or meter.used
        tokens = tokens or usage.tokens
        values, measurements, start = self._values(prompts, responses), [], 0
        for step in steps:
            end = start + len(step.queries)
            measurement = Measurement(
                shots=list(step.shots),
                queries=list(step.queries),
                shown=[self._shown(step, prompt) for prompt in prompts[start:end]],
                values=values[start:end],
                responses=responses[start:end] if self.keeps_responses else None,
                tokens=tokens,
                seconds=time.monotonic() - started,
                usage=usage,
            )
            measurements.append(measurement)
            start, tokens, usage, started = end, 0, Usage(), time.monotonic()
        return measurements

    def tokens(self, *steps: Step) -> int:
        """Return the number of tokens that measuring the steps together would compute."""
        return self._build(steps)[1]

    def quote(self, *steps: Step) -> Usage:
        """Return the expected usage of measuring the steps together. It is exact if not metered."""
        prompts, tokens = self._build(steps)
        requests = repeated(request for prompt in prompts for request in prompt.requests)
        if tokens and not self.is_metered:
            return Usage.counted(len(requests), tokens)
        return quote(self.builder.lm, requests)

    def usage_of(self, measurement: Measurement) -> Usage:
        """Return what a logged measurement cost, working it out if its log does not say."""
        if measurement.usage is not None:
            return measurement.usage
        if self.counts_tokens:
            requests = [request for query in measurement.queries for request in self._bare(query)]
            return Usage.counted(count_requests(self.builder.lm, requests), measurement.tokens)
        step = Step(tuple(measurement.shots), tuple(measurement.queries))
        if step not in self._old_usage:
            answers = (text for row in measurement.responses or () for part in row for text in part)
            usage = billing.unreported(self.quote(step), answers)
            self._old_usage[step] = replace(usage, charged_tokens=usage.tokens)
        return self._old_usage[step]

    @functools.cached_property
    def counts_tokens(self) -> bool:
        """Whether `tokens` can count. It cannot without a tokenizer, nor for chat messages."""
        return bool(self.builder.backend.count_tokens(self._bare(0)))

    @property
    def is_metered(self) -> bool:
        return self.builder.backend.is_metered

    @property
    def is_free(self) -> bool:
        """Whether measuring costs only time, so that an estimate may try it."""
        return not (self.builder.backend.is_remote or is_limited())

    @functools.cached_property
    def _bare(self) -> Callable[[int], list[Any]]:
        """The function that returns a query's requests with no examples."""
        return functools.cache(lambda query: repeated(self._prompts(Step((), [query]))[0].requests))

    def _build(self, steps: Sequence[Step]) -> tuple[list[Prompt], int]:
        """Return the steps' prompts, and the tokens that the model would compute for them."""
        key = tuple((tuple(step.shots), tuple(step.queries)) for step in steps)
        if key not in self._last_built:
            self._last_built.clear()
            with self.builder.backend.caching_tokens():
                prompts = [prompt for step in steps for prompt in self._prompts(step)]
                requests = [request for prompt in prompts for request in prompt.requests]
                tokens = self.builder.backend.count_tokens(requests, self.counts_whole_prompts)
                self._last_built[key] = prompts, tokens
        return self._last_built[key]

    def _prompts(self, step: Step) -> list[Prompt]:
        shots = self.shots_by_query or [[self.pool[i] for i in step.shots]] * len(self.queries)
        return [self.builder.build(shots[index], self.queries[index]) for index in step.queries]

    def _shown(self, step: Step, prompt: Prompt) -> int:
        return len(prompt.shots)

    def _values(self, prompts: Sequence[Prompt], responses: Sequence[Any]) -> list[list[float]]:
        answers = zip(prompts, loglikelihoods(responses), strict=True)
        return [values[: prompt.choice_count] for prompt, values in answers]


@dataclass(frozen=True, kw_only=True)
class TailScorer(PromptScorer):
    """A step runner whose prompts have each query's retrieved tail after the step's examples."""

    index: RetrievalIndex
    k: int

    @functools.cached_property
    def _neighbours(self) -> list[list[Example]]:
        queries = query_examples(self.builder.task, self.queries)
        return self.index.neighbours(queries, self.k, skips_near_copies=True)

    def _prompts(self, step: Step) -> list[Prompt]:
        block = [self.pool[index] for index in step.shots]
        policy, prompts = RetrievedShots(self.index, self.k, [row.example for row in block]), []
        for query in step.queries:
            tail = policy.with_block(self._neighbours[query])[len(block) :]
            shots = [*block, *(self.index.rows[example.id] for example in tail)]
            prompts.append(self.builder.build(shots, self.queries[query], policy.index_to_drop))
        return prompts

    def _shown(self, step: Step, prompt: Prompt) -> int:
        return max(len(step.shots) - prompt.dropped, 0)


class PerplexityScorer(PromptScorer):
    """A step runner that gets each whole example's log-likelihood and number of tokens."""

    def _prompts(self, step: Step) -> list[Prompt]:
        return [self.builder.whole_example(self.queries[index]) for index in step.queries]

    def _values(self, prompts: Sequence[Prompt], responses: Sequence[Any]) -> list[list[float]]:
        return [
            [loglikelihood, self.builder.backend.answer_length(prompt.requests[0].args[1])]
            for prompt, (loglikelihood,) in zip(prompts, loglikelihoods(responses), strict=True)
        ]


@dataclass(frozen=True)
class Embedder:
    """A step runner that embeds each query's input. It sends nothing to the scored model."""

    encoder: Encoder
    queries: Sequence[Row]
    texts: Sequence[str]
    """The text to embed for each query."""
    is_free, is_metered = True, False

    def measure(self, step: Step) -> Measurement:
        started = time.monotonic()
        texts = [self.texts[index] for index in step.queries]
        values = self.encoder.embed(texts).tolist()
        shown, seconds = [0] * len(texts), time.monotonic() - started
        return Measurement(
            shots=[], queries=[*step.queries], shown=shown, values=values, tokens=0, seconds=seconds
        )

    def quote(self, step: Step) -> Usage:
        return Usage()

    def usage_of(self, measurement: Measurement) -> Usage:
        return Usage()


StepRunner = PromptScorer | Embedder
"""Anything that can measure a step and price it."""

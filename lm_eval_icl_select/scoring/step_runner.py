"""The three ways to measure a step: score choices, score whole examples, or embed inputs."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.backends.loading import seed_sampling
from lm_eval_icl_select.backends.requests import loglikelihoods, respond
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.builder import Prompt, PromptBuilder
from lm_eval_icl_select.storage.run_log import Measurement


class Step(NamedTuple):
    """What is measured and stored as one: indices into a run's pool and queries."""

    shots: Sequence[int]
    queries: Sequence[int]


@dataclass(frozen=True)
class PromptScorer:
    """For each query, the model's answer: its choices' log-likelihoods, or what it generates."""

    builder: PromptBuilder
    pool: Sequence[Row]
    queries: Sequence[Row]
    keeps_responses: bool = False
    seed: int | None = None
    """For sampled answers. With None, the steps decide it."""
    shots_by_query: Sequence[Sequence[Row]] = ()
    """For a per-query selector: each query's examples, in place of those of the step."""

    def measure(self, step: Step) -> Measurement:
        return self.measure_all([step])[0]

    def measure_all(self, steps: Sequence[Step]) -> list[Measurement]:
        """In one call, so that prompts share a common start. The first has the cost."""
        started = time.monotonic()
        if self.builder.task.generates:
            step_hash = int(digest([[*step.shots, *step.queries] for step in steps]), 16)
            seed_sampling(step_hash if self.seed is None else self.seed)
        with self.builder.backend.caching_tokens():
            prompts = [prompt for step in steps for prompt in self._prompts(step)]
            requests = [prompt.requests for prompt in prompts]
            tokens = self.builder.backend.count_tokens(list(chain(*requests)))
            responses = respond(self.builder.lm, requests)
        values, measurements, start = self._values(prompts, responses), [], 0
        for step in steps:
            end = start + len(step.queries)
            measurement = Measurement(
                shots=list(step.shots),
                queries=list(step.queries),
                shown=[prompt.shots for prompt in prompts[start:end]],
                values=values[start:end],
                responses=responses[start:end] if self.keeps_responses else None,
                tokens=tokens,
                seconds=time.monotonic() - started,
            )
            measurements.append(measurement)
            start, tokens, started = end, 0, time.monotonic()
        return measurements

    def tokens(self, *steps: Step) -> int:
        with self.builder.backend.caching_tokens():
            return self.builder.backend.count_tokens(self.requests(*steps))

    def requests(self, *steps: Step) -> list[Any]:
        with self.builder.backend.caching_tokens():
            prompts = [prompt for step in steps for prompt in self._prompts(step)]
        return [request for prompt in prompts for request in prompt.requests]

    @property
    def is_free(self) -> bool:
        return not self.builder.backend.is_remote

    def _prompts(self, step: Step) -> list[Prompt]:
        shots = self.shots_by_query or [[self.pool[i] for i in step.shots]] * len(self.queries)
        return [self.builder.build(shots[index], self.queries[index]) for index in step.queries]

    def _values(self, prompts: Sequence[Prompt], responses: Sequence[Any]) -> list[list[float]]:
        answers = zip(prompts, loglikelihoods(responses), strict=True)
        return [values[: prompt.choice_count] for prompt, values in answers]


class PerplexityScorer(PromptScorer):
    """For each query, the log-likelihood of its text and answer, and their number of tokens."""

    def _prompts(self, step: Step) -> list[Prompt]:
        return [self.builder.whole_example(self.queries[index]) for index in step.queries]

    def _values(self, prompts: Sequence[Prompt], responses: Sequence[Any]) -> list[list[float]]:
        return [
            [loglikelihood, self.builder.backend.answer_length(prompt.requests[0].args[1])]
            for prompt, (loglikelihood,) in zip(prompts, loglikelihoods(responses), strict=True)
        ]


@dataclass(frozen=True)
class Embedder:
    """For each query, the sentence embedding of its input. It costs the scored model nothing."""

    encoder: str
    device: str | None
    queries: Sequence[Row]
    is_free = True

    def measure(self, step: Step) -> Measurement:
        encoder = _load_encoder(self.encoder, self.device)
        started = time.monotonic()
        texts = [self.queries[index].example.text for index in step.queries]
        values = encoder.encode(texts, show_progress_bar=False).tolist()
        shown, seconds = [0] * len(texts), time.monotonic() - started
        return Measurement(
            shots=[], queries=[*step.queries], shown=shown, values=values, tokens=0, seconds=seconds
        )

    def tokens(self, step: Step) -> int:
        return 0

    def requests(self, step: Step) -> list[Any]:
        return []


StepRunner = PromptScorer | Embedder
"""Anything that can measure a step and price it."""


@functools.lru_cache(maxsize=1)
def _load_encoder(name: str, device: str | None) -> Any:
    fix = "Name another sentence-transformers model with --encoder."
    with as_model_error(f"Cannot load the encoder {name}", fix, {}):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name, device=device)

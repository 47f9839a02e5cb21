"""The three ways to measure a step: score choices, score whole examples, or embed inputs."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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


class StepRunner(Protocol):
    def measure(self, step: Step) -> Measurement: ...

    def tokens(self, step: Step, /) -> int: ...

    def requests(self, step: Step) -> list[Any]:
        """Those that the step sends to the scored model."""

    @property
    def is_free(self) -> bool:
        """Whether measuring costs only time, so that a dry run may try it."""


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
            of_steps = int(digest([[*step.shots, *step.queries] for step in steps]), 16)
            seed_sampling(of_steps if self.seed is None else self.seed)
        with self.builder.backend.caching_tokens():
            prompts = [prompt for step in steps for prompt in self._prompts(step)]
            tokens = self._cost(prompts)
            responses = respond(self.builder.lm, [prompt.requests for prompt in prompts])
        values, measurements, start = self._values(prompts, responses), [], 0
        for step in steps:
            own = slice(start, start := start + len(step.queries))
            shown = [prompt.shots for prompt in prompts[own]]
            kept = responses[own] if self.keeps_responses else None
            measurements.append(_measurement(step, shown, values[own], tokens, started, kept))
            tokens, started = 0, time.monotonic()
        return measurements

    def tokens(self, *steps: Step) -> int:
        with self.builder.backend.caching_tokens():
            return self._cost([prompt for step in steps for prompt in self._prompts(step)])

    def requests(self, step: Step) -> list[Any]:
        with self.builder.backend.caching_tokens():
            return [request for prompt in self._prompts(step) for request in prompt.requests]

    @property
    def is_free(self) -> bool:
        return not self.builder.backend.is_remote

    def _prompts(self, step: Step) -> list[Prompt]:
        shots = self.shots_by_query or [[self.pool[i] for i in step.shots]] * len(self.queries)
        return [self.builder.build(shots[index], self.queries[index]) for index in step.queries]

    def _values(self, prompts: Sequence[Prompt], responses: Sequence[Any]) -> list[list[float]]:
        answers = zip(prompts, loglikelihoods(responses), strict=True)
        return [values[: prompt.choice_count] for prompt, values in answers]

    def _cost(self, prompts: Sequence[Prompt]) -> int:
        requests = [request for prompt in prompts for request in prompt.requests]
        return self.builder.backend.count_tokens(requests)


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

    def measure(self, step: Step) -> Measurement:
        encoder = _load_encoder(self.encoder, self.device)
        started = time.monotonic()
        texts = [self.queries[index].example.text for index in step.queries]
        values = encoder.encode(texts, show_progress_bar=False).tolist()
        return _measurement(step, [0] * len(texts), values, 0, started)

    def tokens(self, step: Step) -> int:
        return 0

    def requests(self, step: Step) -> list[Any]:
        return []

    @property
    def is_free(self) -> bool:
        return True


@functools.lru_cache(maxsize=1)
def _load_encoder(name: str, device: str | None) -> Any:
    fix = "Name another sentence-transformers model with --encoder."
    with as_model_error(f"Cannot load the encoder {name}", fix, {}):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name, device=device)


def _measurement(
    step: Step,
    shown: list[int],
    values: list[list[float]],
    tokens: int,
    started: float,
    responses: Any = None,
) -> Measurement:
    return Measurement(
        shots=list(step.shots),
        queries=list(step.queries),
        shown=shown,
        values=values,
        responses=responses,
        tokens=tokens,
        seconds=time.monotonic() - started,
    )

"""Any prompts, each on the same rows. Every study of a model and template shares their log."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.prompting.calibration import log_biases
from lm_eval_icl_select.prompting.objective import samples_answers
from lm_eval_icl_select.scoring.cost import STEPS_SAMPLED, Cost, cost_of
from lm_eval_icl_select.scoring.planner import RunPlanner
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, RunLog, extend_log, read_log


class PromptSpec(NamedTuple):
    shots: Sequence[Row]
    calibrated: bool = False
    seed: int | None = None
    """The evaluation seed. Only a task that samples its answers depends on it."""


@dataclass(frozen=True, eq=False)
class CachedEvaluator:
    name: str
    planner: RunPlanner
    rows: Sequence[Row]

    def answers(self, asks: Sequence[PromptSpec]) -> Iterator[Measurement]:
        """One for each ask. Those that the log lacks are measured, and stored at once."""
        keys = [self._key(ask) for ask in asks]
        with extend_log(self._path, self._header) as log:
            numbers = _index(log)
            total, missing = len(set(keys)), set(keys) - numbers.keys()

            def store(key: str, measurement: Measurement) -> None:
                numbers[key] = len(log)
                log.write(numbers[key], measurement.model_copy(update={"prompt": key}))

            with tqdm(
                desc=self.name, total=total, initial=total - len(missing), unit="prompt"
            ) as bar:
                for key, (shots, calibrated, seed) in zip(keys, asks, strict=True):
                    if key not in numbers:
                        step = Step(range(len(shots)), range(len(self.rows)))
                        store(key, self._scorer(shots, seed).measure(step))
                        bar.update()
                    answer, bias_key = log.at(numbers[key]), f"{key} bias"
                    if calibrated and bias_key not in numbers:
                        store(bias_key, self._bias(shots, answer))
                    yield _less(answer, log.at(numbers[bias_key])) if calibrated else answer

    def remaining_costs(self, asks: Sequence[PromptSpec]) -> Iterator[Cost]:
        """One for each k. Calibration adds three queries to a prompt, and is not counted."""
        with read_log(self._path) as log:
            known = {} if log is None else _index(log)
        by_k: dict[int, dict[str, Sequence[Row]]] = defaultdict(dict)
        for ask in asks:
            by_k[len(ask.shots)][self._key(ask)] = ask.shots
        for k, prompts in sorted(by_k.items()):
            left = [shots for key, shots in prompts.items() if key not in known]
            sample = left[:: max(len(left) // STEPS_SAMPLED, 1)]
            scorer = self._scorer([row for shots in sample for row in shots])
            steps = [
                Step(range(k * at, k * at + k), range(len(self.rows))) for at in range(len(sample))
            ]
            usage = cost_of(scorer, steps, len(left))
            name, logged = f"{self.name} at k={k}", len(prompts) - len(left)
            yield Cost(name, "prompt", len(prompts), logged, *usage)

    @cached_property
    def _header(self) -> RunHeader:
        settings = {**self.planner.settings(self.rows), "token_limit": self.planner.builder.limit}
        queries = [row.example for row in self.rows]
        return RunHeader(kind="prompts", settings=settings, pool=[], queries=queries)

    @property
    def _path(self) -> Path:
        return self.planner.log_path(self._header)

    def _key(self, ask: PromptSpec) -> str:
        task = self.planner.builder.task
        examples = [task.as_shown(row) for row in ask.shots]
        return digest([examples, ask.seed] if samples_answers(task) else examples)

    def _scorer(self, shots: Sequence[Row], seed: int | None = None) -> PromptScorer:
        builder = self.planner.builder
        return PromptScorer(builder, shots, self.rows, builder.task.is_plus, seed)

    def _bias(self, shots: Sequence[Row], answer: Measurement) -> Measurement:
        started, queries = time.monotonic(), list(zip(self.rows, answer.shown, strict=True))
        biases = log_biases(self.planner.builder, shots, queries)
        values, seconds = [biases[row.example] for row in self.rows], time.monotonic() - started
        return answer.model_copy(
            update={"values": values, "responses": None, "tokens": 0, "seconds": seconds}
        )


def _index(log: RunLog) -> dict[str | None, int]:
    return {one.prompt: number for number, one in log.intact()}


def _less(answer: Measurement, bias: Measurement) -> Measurement:
    values = [np.subtract(*pair).tolist() for pair in zip(answer.values, bias.values, strict=True)]
    return answer.model_copy(update={"values": values, "responses": None})

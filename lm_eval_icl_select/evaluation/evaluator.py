"""`CachedEvaluator`: the model's answers to any prompt on a fixed list of rows.

`compare` and every study evaluate through it, and share one run log for each list of rows. So a
prompt that one of them has evaluated is never sent to the model again.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.workers import is_main_process
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import StorageError
from lm_eval_icl_select.prompting.calibration import CalibrationSet, contextual_calibrators
from lm_eval_icl_select.prompting.objective import samples_answers
from lm_eval_icl_select.prompting.rendering import columns_in
from lm_eval_icl_select.scoring.cost import STEPS_SAMPLED, Cost, estimate_usage
from lm_eval_icl_select.scoring.planner import RunPlanner
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.storage.run_log import Measurement, RunHeader, RunLog, extend_log, read_log


class PromptSpec(NamedTuple):
    """A prompt to evaluate."""

    shots: Sequence[Row]
    """The examples, in order."""
    calibrated: bool = False
    """Whether to calibrate: on `calibration_set` if there is one, and otherwise contextually."""
    seed: int | None = None
    """The few-shot seed. Only a task that samples its answers depends on it."""
    shots_by_query: Sequence[Sequence[Row]] = ()
    """For a per-query selector: each row's examples. `shots` is then empty."""
    calibration_set: CalibrationSet | None = None


class Answers(NamedTuple):
    """The model's answers to one prompt, as the run log holds them."""

    raw: Measurement
    bias: Measurement | None
    """The prompt's fitted calibrator, or each row's contextual log bias. None if uncalibrated."""

    @property
    def final(self) -> Measurement:
        """The answers, after calibration if the prompt is calibrated."""
        if self.bias is None:
            return self.raw
        calibrators = [Calibrator(bias) for bias in self.bias.values]
        if self.bias.calibrator:
            calibrators = [Calibrator(**self.bias.calibrator)] * len(self.raw.values)
        rows = zip(calibrators, self.raw.values, strict=True)
        values = [calibrator.calibrate(loglikelihoods) for calibrator, loglikelihoods in rows]
        return self.raw.model_copy(update={"values": values, "responses": None})


_LoggedParts = tuple[Measurement | None, Measurement | None]
"""A prompt's raw answers and its bias. Each is None if the log lacks it."""


@dataclass(eq=False)
class CachedEvaluator:
    """An evaluator of prompts on `rows`, which sends the model only what the run log lacks."""

    name: str
    planner: RunPlanner
    rows: Sequence[Row]
    _numbers: dict[str | None, int] = field(default_factory=dict)
    """Each logged prompt's measurement number, by the prompt's key."""
    _indexed: int = 0
    """The number of log entries that `_numbers` covers."""

    def answers(self, prompts: Sequence[PromptSpec]) -> Iterator[Measurement]:
        """Yield the answers to each prompt. New ones are stored as soon as they are measured."""
        with extend_log(self.path, self._header, wait=True) as log:
            for prompt in tqdm(prompts, desc=self.name, unit="evaluation"):
                answers = self._complete(prompt, self._read(log, prompt))
                self._append(log, answers)
                yield answers.final

    def logged(self, prompt: PromptSpec) -> Answers | None:
        """Return the answers if the log holds them all. This neither calls the model nor writes."""
        raw, bias = self._peek(prompt)
        return Answers(raw, bias) if raw and (bias or not prompt.calibrated) else None

    def measure(self, prompt: PromptSpec) -> Answers:
        """Return the answers, measuring any that are missing. This does not write to the log."""
        return self._complete(prompt, self._peek(prompt))

    def store(self, answers: Answers) -> None:
        """Add a worker's answers to the log."""
        with extend_log(self.path, self._header, wait=True) as log:
            self._append(log, answers)

    def remaining_costs(
        self, prompts: Sequence[PromptSpec], from_scratch: bool = False
    ) -> Iterator[Cost]:
        """Yield one cost for each k. The three extra queries of calibration are not counted."""
        with read_log(self.path) as log:
            self._update_index(log)
        by_k: dict[int, dict[str, Sequence[Row]]] = defaultdict(dict)
        for prompt in prompts:
            by_k[len(prompt.shots)][self._key(prompt)] = prompt.shots
        for k, distinct in sorted(by_k.items()):
            known = {} if from_scratch else self._numbers
            missing = [shots for key, shots in distinct.items() if key not in known]
            sample = missing[:: max(len(missing) // STEPS_SAMPLED, 1)]
            scorer = self.scorer(PromptSpec([row for shots in sample for row in shots]))
            queries = range(len(self.rows))
            steps = [Step(range(k * i, k * i + k), queries) for i in range(len(sample))]
            usage = estimate_usage(scorer, steps, len(missing))
            logged = len(distinct) - len(missing)
            yield Cost(f"{self.name}, {k}-shot", "evaluation", len(distinct), logged, *usage)

    @property
    def path(self) -> Path:
        return self.planner.log_path(self._header)

    @cached_property
    def _header(self) -> RunHeader:
        builder = self.planner.builder
        settings = {**self.planner.settings(self.rows), "token_limit": builder.backend.token_limit}
        # The queries below leave out these two parts of a prompt, which may differ by row.
        templates = (builder.task.config.description, builder.task.config.gen_prefix)
        columns = [name for part in templates for name in columns_in(part, list(self.rows[0]))]
        if columns:
            settings["columns"] = digest([[row.get(name) for name in columns] for row in self.rows])
        queries = [row.example for row in self.rows]
        return RunHeader(kind="prompts", settings=settings, pool=[], queries=queries)

    def _key(self, prompt: PromptSpec) -> str:
        """Return the hash that identifies a prompt in the log."""
        task = self.planner.builder.task
        shown: list[object] = [task.shot_text(row) for row in prompt.shots]
        shown += [[task.shot_text(row) for row in shots] for shots in prompt.shots_by_query]
        return digest([shown, prompt.seed] if samples_answers(task) else shown)

    def _bias_key(self, key: str, prompt: PromptSpec) -> str:
        """Return the key of the calibration of the prompt whose own key is `key`."""
        fit_set = prompt.calibration_set
        return f"{key} {fit_set.hash if fit_set else 'bias'}"

    def _peek(self, prompt: PromptSpec) -> _LoggedParts:
        """Read a prompt's logged parts without locking the log for writing."""
        if is_main_process():  # Other processes never touch --dir.
            with suppress(StorageError), read_log(self.path) as log:  # `store` repairs a log.
                if log:
                    return self._read(log, prompt)
        return None, None

    def _read(self, log: RunLog, prompt: PromptSpec) -> _LoggedParts:
        """Return a prompt's logged parts."""
        self._update_index(log)

        def logged(key: str) -> Measurement | None:
            return log.measurement(self._numbers[key]) if key in self._numbers else None

        key = self._key(prompt)
        return logged(key), logged(self._bias_key(key, prompt)) if prompt.calibrated else None

    def _update_index(self, log: RunLog | None) -> None:
        """Read what has been added since the last call, perhaps by another command."""
        while log and self._indexed < len(log):
            with suppress(StorageError):  # A damaged measurement is made again.
                self._numbers[log.measurement(self._indexed).prompt] = self._indexed
            self._indexed += 1

    def _append(self, log: RunLog, answers: Answers) -> None:
        self._update_index(log)
        if new := [part for part in answers if part and part.prompt not in self._numbers]:
            log.write(len(log), *new)

    def _complete(self, prompt: PromptSpec, logged: _LoggedParts) -> Answers:
        """Ask the model for the parts that are missing."""
        key, (raw, bias) = self._key(prompt), logged
        if raw is None:
            step = Step(range(len(prompt.shots)), range(len(self.rows)))
            raw = self.scorer(prompt).measure(step).model_copy(update={"prompt": key})
        if prompt.calibrated and bias is None:
            started, builder = time.monotonic(), self.planner.builder
            changes: dict[str, Any] = {"prompt": self._bias_key(key, prompt), "responses": None}
            if prompt.calibration_set:
                changes |= {"values": [], "calibrator": asdict(prompt.calibration_set.calibrator)}
            else:
                selected = prompt.shots_by_query or [prompt.shots] * len(self.rows)
                shown = [shots[:count] for shots, count in zip(selected, raw.shown, strict=True)]
                prompts = list(zip(shown, self.rows, strict=True))
                calibrators = contextual_calibrators(builder, prompts)
                changes["values"] = [calibrator.log_bias for calibrator in calibrators]
            bias = raw.model_copy(
                update=changes | {"tokens": 0, "usage": None, "seconds": time.monotonic() - started}
            )
        return Answers(raw, bias)

    def scorer(self, prompt: PromptSpec) -> PromptScorer:
        """Return the step runner that measures `prompt`."""
        builder = self.planner.builder
        shots, is_plus = prompt.shots, builder.task.is_plus
        return PromptScorer(builder, shots, self.rows, is_plus, prompt.seed, prompt.shots_by_query)

"""The three kinds of run: which prompts each one tries, and what identifies it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lm_eval_icl_select.collect.subsets import Subsets
from lm_eval_icl_select.harness.fingerprint import arithmetic_of
from lm_eval_icl_select.harness.prompts import Prompter, template_hash
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.splits import Draw
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.runlog import RunHeader, RunKind

CONTENT_FREE_INPUTS = ("", "N/A", "[MASK]")
# A multiple of three, so that a step holds all the content-free inputs of a list of choices.
_QUERIES_PER_STEP = 24


class Step(NamedTuple):
    """What is measured and stored as one: indices into a run's pool and queries."""

    shots: Sequence[int]
    queries: Sequence[int]


@dataclass(frozen=True)
class Run:
    header: RunHeader
    prompter: Prompter
    pool: Sequence[Row]
    queries: Sequence[Row]
    steps: Iterable[Step]
    """May go on past `length`."""
    length: int
    fewest_steps: int
    """With fewer, there is no score at all."""
    unit: str

    @property
    def name(self) -> str:
        return f"{self.prompter.task.template.name} {self.header.kind.replace('_', '-')}"


@dataclass(frozen=True)
class RunPlanner:
    prompter: Prompter
    model: ModelIdentity
    rows: Draw
    k: int
    score_seed: int
    subsets: int | None

    def plan(self, kind: RunKind) -> Run:
        if kind == "subsets":
            return self._subsets()
        return self._probes(kind, self.rows.pool if kind == "zero_shot" else self._content_free())

    def _subsets(self) -> Run:
        pool, dev = self.rows.pool, self.rows.dev
        subsets = Subsets([row.example for row in pool], self.k, self.score_seed)
        header = RunHeader(
            kind="subsets",
            settings={
                **self._settings([*pool, *dev]),
                "k": self.k,
                "score_seed": self.score_seed,
                "token_limit": self.prompter.limit,
            },
            pool=[row.example for row in pool],
            queries=[row.example for row in dev],
        )
        steps, length = _OnAllQueries(subsets, len(dev)), subsets.count(self.subsets)
        return Run(header, self.prompter, pool, dev, steps, length, 2, "subset")

    def _probes(self, kind: RunKind, queries: Sequence[Row]) -> Run:
        header = RunHeader(
            kind=kind,
            settings=self._settings(queries),
            pool=[],
            queries=[replace(row.example, label=None) for row in queries],
        )
        indices = range(len(queries))
        steps = [
            Step((), indices[start : start + _QUERIES_PER_STEP])
            for start in indices[::_QUERIES_PER_STEP]
        ]
        return Run(header, self.prompter, (), queries, steps, len(steps), 1, "batch")

    def _content_free(self) -> list[Row]:
        """For each list of choices, a row with all its inputs replaced by each such string."""
        task = self.prompter.task
        one_for_each = {row.example.choices: row for row in self.rows.pool}.values()
        return [
            Row({**row, **dict.fromkeys(task.text_columns, text)}, task.to_example)
            for row in one_for_each
            for text in CONTENT_FREE_INPUTS
        ]

    def _settings(self, rows: Sequence[Row]) -> dict[str, Any]:
        return {
            "model": [self.model.key, self.model.weights.signs],
            **arithmetic_of(self.prompter.lm),
            "tokenizer": self.prompter.tokeniser_hash(rows),
            "prompt_format": self.prompter.format.model_dump(),
            "template": template_hash(self.prompter.task, rows),
        }


@dataclass(frozen=True)
class _OnAllQueries:
    subsets: Subsets
    query_count: int

    def __iter__(self) -> Iterator[Step]:
        return (Step(shots, range(self.query_count)) for shots in self.subsets)

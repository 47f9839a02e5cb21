"""For each thing that a selector may need: which steps measure it, and what identifies the run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_eval_icl_select.collect.instruments import (
    ChoiceScorer,
    Embedder,
    ExampleScorer,
    Instrument,
    Step,
)
from lm_eval_icl_select.collect.subsets import Subsets
from lm_eval_icl_select.harness.fingerprint import arithmetic_of, hash_folder
from lm_eval_icl_select.harness.probing import content_free_rows
from lm_eval_icl_select.harness.prompts import Prompter, template_hash
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.splits import Draw
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.runlog import RunHeader, RunKind
from lm_eval_icl_select.selectors.base import Need

# A multiple of three, so that a step holds all the content-free inputs of a list of choices.
_QUERIES_PER_STEP = 24


@dataclass(frozen=True)
class Run:
    name: str
    header: RunHeader
    instrument: Instrument
    steps: Iterable[Step]
    """May go on past `length`."""
    length: int
    unit: str
    fewest_steps: int = 1
    """With fewer, there is no score at all."""


@dataclass(frozen=True)
class RunPlanner:
    prompter: Prompter
    model: ModelIdentity
    rows: Draw
    score_seed: int

    def plan(self, need: Need, k: int, subsets: int | None, encoder: str) -> Run:
        pool = self.rows.pool
        match need:
            case "subsets":
                return replace(self._subsets(k, subsets), fewest_steps=2)
            case "one_shot":  # Each example once is what subsets of one are, so they share a log.
                return self._subsets(1, len(pool))
            case "embeddings":
                return self._embeddings(encoder)
            case "perplexity":
                scorer: ChoiceScorer = ExampleScorer(self.prompter, (), pool)
            case "zero_shot":
                scorer = ChoiceScorer(self.prompter, (), pool)
            case "content_free":
                blanks = content_free_rows(self.prompter.task, pool)
                scorer = ChoiceScorer(self.prompter, (), blanks)
        return self._in_batches(need, self.settings(scorer.queries), scorer, scorer.queries)

    def settings(self, rows: Sequence[Row]) -> dict[str, Any]:
        """All that decides the model's answers about `rows`, other than the rows."""
        return {
            **self._model_settings,
            "tokenizer": self.prompter.tokeniser_hash(rows),
            "prompt_format": self.prompter.format.model_dump(),
            "template": template_hash(self.prompter.task, rows),
        }

    @cached_property
    def _model_settings(self) -> dict[str, Any]:
        weights = [self.model.key, self.model.weights.signs]
        return {"model": weights, **arithmetic_of(self.prompter.lm)}

    def _subsets(self, k: int, wanted: int | None) -> Run:
        pool, dev = self.rows.pool, self.rows.dev
        subsets = Subsets([row.example for row in pool], k, self.score_seed)
        header = RunHeader(
            kind="subsets",
            settings={
                **self.settings([*pool, *dev]),
                "k": k,
                "score_seed": self.score_seed,
                "token_limit": self.prompter.limit,
            },
            pool=[row.example for row in pool],
            queries=[row.example for row in dev],
        )
        name = f"{self.prompter.task.template.name} subsets of {k}"
        scorer, steps = ChoiceScorer(self.prompter, pool, dev), _OnAllQueries(subsets, len(dev))
        return Run(name, header, scorer, steps, subsets.count(wanted), "subset")

    def _embeddings(self, encoder: str) -> Run:
        # Dev first, because no example has a score until all of dev is embedded.
        rows = [*self.rows.dev, *self.rows.pool]
        device = getattr(self.prompter.lm, "device", None)
        embedder = Embedder(encoder, device and str(device), rows)
        settings = {"encoder": hash_folder(encoder) or encoder}
        run = self._in_batches("embeddings", settings, embedder, rows)
        return replace(run, fewest_steps=len(self.rows.dev) // _QUERIES_PER_STEP + 1)

    def _in_batches(
        self, kind: RunKind, settings: dict[str, Any], instrument: Instrument, rows: Sequence[Row]
    ) -> Run:
        queries = [row.example for row in rows]
        if kind != "perplexity":
            queries = [replace(query, label=None) for query in queries]
        header = RunHeader(kind=kind, settings=settings, pool=[], queries=queries)
        indices = range(len(rows))
        steps = [
            Step((), indices[start : start + _QUERIES_PER_STEP])
            for start in indices[::_QUERIES_PER_STEP]
        ]
        name = f"{self.prompter.task.template.name} {kind.replace('_', '-')}"
        return Run(name, header, instrument, steps, len(steps), "batch")


@dataclass(frozen=True)
class _OnAllQueries:
    subsets: Subsets
    query_count: int

    def __iter__(self) -> Iterator[Step]:
        return (Step(shots, range(self.query_count)) for shots in self.subsets)

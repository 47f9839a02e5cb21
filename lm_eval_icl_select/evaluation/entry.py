"""`ComparisonEntry`: one row of the leaderboard, and how its stored evaluation is made."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.evaluation.evaluator import Answers, CachedEvaluator
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.storage.result_file import (
    Evaluation,
    GroupRecord,
    Result,
    Setting,
    read_result,
)
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores


class Outcome(NamedTuple):
    """What a worker sends back for one seed."""

    answers: Answers
    shortened_prompts: int
    example_ids: Sequence[str] = ()
    prefix: str | None = None
    retrieval_pool: int | None = None
    neighbour_vote: float | None = None
    encoder: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ComparisonEntry(ABC):
    """A task under one setting, at every seed. `SelectorEntry` and `PlainEntry` are its kinds."""

    name: str
    """The task's name in the leaderboard."""
    task: FewShotTask
    """The task that builds the prompts. For a member of a pooled group, it is the group."""
    loaded: LoadedModel
    setting: Setting
    metric: Metric
    evaluator: CachedEvaluator
    seeds: Sequence[int]
    group: GroupRecord | None
    jobs: Mapping[int, ScoringJob]
    """For each seed, the job whose scores it needs. They share one unless the score seed varies."""
    stored: StoredScores | None = None
    """The score file to test. With None, any jobs are scored first."""
    own_num_fewshot: int | None = None
    """The number of examples in a plain task's prompts, if that is not the setting's."""

    @property
    def path(self) -> Path:
        """The path of the entry's result file."""
        planner = self.evaluator.planner
        return planner.store.result_path(planner.model, self.name, self.setting)

    def result(self) -> Result | None:
        """Read the entry's result file, or return None if there is none."""
        return read_result(path) if (path := self.path).exists() else None

    def reusable(
        self, scores: Mapping[ScoringJob, ScoreFile], is_estimate: bool = False
    ) -> dict[int, Evaluation]:
        """Return, by seed, the stored evaluations that hold without building their prompts again.

        The prompts of all other seeds are built, and then looked up in the run log.
        """
        return {}

    def distinct_seeds(self, seeds: Iterable[int]) -> list[list[int]]:
        """Group together the seeds that give the same prompt."""
        seeds = list(seeds)
        return [[seed] for seed in seeds] if self.depends_on_seed or not seeds else [seeds]

    @property
    @abstractmethod
    def depends_on_seed(self) -> bool:
        """Whether two seeds may give different prompts or answers."""

    @abstractmethod
    def evaluate(self, seed: int, stored: StoredScores | None) -> Outcome:
        """Build the prompts as `lm_eval` would, and get the model's answers on the test rows."""

    def evaluation(self, outcome: Outcome, scores: ScoreFile | None) -> Evaluation:
        """Compute the metric of an outcome, and return it in its stored form."""
        answers, bias = outcome.answers.final, outcome.answers.bias
        with self.loaded.errors("Cannot compute the metric"):
            values = self.metric.row_values(self.metric.items(answers))
        is_binary = self.metric.is_binary(values)
        return Evaluation(
            scores=scores.selection_hash if scores else "",
            scoring_tokens=scores.made.tokens if scores else 0,
            scoring_complete=scores.made.complete if scores else True,
            example_ids=list(outcome.example_ids),
            predictions=[int(np.argmax(row)) for row in answers.values if self.task.has_choices],
            correct="".join(str(int(value)) for value in values) if is_binary else None,
            row_values=None if is_binary else values,
            prompt=outcome.prefix,
            shortened_prompts=outcome.shortened_prompts,
            query_tokens=answers.tokens / len(answers.queries) or None,
            retrieval_pool=outcome.retrieval_pool,
            encoder=outcome.encoder,
            strategy=str(scores.strategy) if scores and scores.strategy else None,
            neighbour_vote=outcome.neighbour_vote,
            calibrator=bias.calibrator if bias else None,
        )

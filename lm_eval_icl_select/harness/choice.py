"""Choose the examples for one evaluation, and record where they came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lm_eval_icl_select.harness.lookup import Lookup
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.splits import DEFAULT_SCORE_SEED
from lm_eval_icl_select.harness.window import report_reduction, settle_k
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.scores import ScoreFile, StoredScores
from lm_eval_icl_select.selection import pick_random, pick_ranked
from lm_eval_icl_select.selectors import SELECTORS


@dataclass(frozen=True)
class Choice:
    shots: list[Row]
    source: StoredScores | None

    def record(self) -> dict[str, Any]:
        source = self.source
        return {
            "example_ids": [row.example.id for row in self.shots],
            "score_file": source and str(source.path),
            "score_file_sha256": source and source.sha256,
            "scored_model": source and str(source.scores.identity),
            "scored_num_fewshot": source and source.scores.num_fewshot,
        }


def choose(lookup: Lookup, seed: int) -> Choice:
    if lookup.explicit_k == 0:
        return Choice([], None)
    prompter, stored = lookup.prompter, lookup.find()
    task, template = prompter.task, prompter.task.template
    selector = SELECTORS[template.selector]
    scores = stored.scores if stored else None
    if stored:
        rows = lookup.rows(stored)
        logger.info("%s: using %s", task.task_name, stored.path)
    else:
        pool = task.splits.draw(template.pool, 0, DEFAULT_SCORE_SEED, stratified=True).pool
        rows = {row.example.id: row for row in pool}

    k = settle_k(prompter, lookup.explicit_k, (scores or template).num_fewshot)
    if scores:
        _report(lookup, scores, k)
    if scores and selector.score:
        _require(lookup, scores, k, sum(one.score is not None for one in scores.examples))
        ids = pick_ranked(scores.examples, k, selector.highest_first, seed)
    else:
        _require(lookup, scores, k, len(rows))
        ids = pick_random([row.example for row in rows.values()], k, seed)
    return Choice([rows[id] for id in ids], stored)


def _report(lookup: Lookup, scores: ScoreFile, k: int) -> None:
    if scores.made.reduced_from and lookup.explicit_k is None and k == scores.num_fewshot:
        report_reduction(lookup.prompter, scores.made.reduced_from, k)
    if not scores.made.complete:
        logger.warning(
            "%s: a budget stopped the scoring early, with %d of %d examples scored.",
            scores.task,
            scores.made.scored,
            scores.made.pool,
        )


def _require(lookup: Lookup, scores: ScoreFile | None, k: int, available: int) -> None:
    if k <= available:
        return
    pool = scores.made.pool if scores else available
    what = "have a score" if scores and scores.score_name else "are in the pool"
    smaller = f" Pass --num_fewshot {available} or less, or score more." if available else ""
    lookup.refuse(
        f"{lookup.prompter.task.task_name}: {k} examples were asked for, but only {available} "
        f"{what}.{smaller}",
        like=scores,
        subsets=None,
        **({"pool": 2 * k} if pool <= k else {}),
    )

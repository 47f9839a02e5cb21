"""The methods of the benchmark, and the measurement of one of them on one cell."""

from __future__ import annotations

import json
import shelve
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lm_eval_icl_select import CompareSpec, ScoreSpec, compare
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.calibration import CalibrationSet
from lm_eval_icl_select.scoring.loaded_model import LoadedModel
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.selection.retrieval import whole_pool
from rivals.data import write_task
from rivals.dspy_rival import select_with_dspy

K, FEW_ROWS, SEEDS = 8, 112, 3


class Cell(NamedTuple):
    model: str
    data_set: str
    pool: int
    labelled: int | None
    """The number of labelled rows, or None for the whole training set."""


class Method(NamedTuple):
    selector: str
    budget: float | None = None
    """The tokens that it may spend, as a multiple of what DSPy spent on the cell."""
    metric: str | None = None
    is_fitted: bool = False
    k: int = K
    subsets: int | None = None
    is_vote: bool = False
    """Whether the prediction is the most common retrieved answer, with no language model."""

    @property
    def needs_choices(self) -> bool:
        return self.is_fitted or self.selector == "cbs_maxig"


METHODS = {
    "dspy": Method("dspy"),
    "dspy, fitted": Method("dspy", is_fitted=True),
    "zero-shot": Method("random", k=0),
    "random": Method("random"),
    "random, fitted": Method("random", is_fitted=True),
    "search, half the tokens": Method("search", budget=0.5),
    "search": Method("search", budget=1),
    "search, acc_calibrated": Method("search", budget=1, metric="acc_calibrated", is_fitted=True),
    "cbs_maxig": Method("cbs_maxig"),
    "bm25": Method("bm25"),
    "knn": Method("knn"),
    "knn, neighbours' vote": Method("knn", is_vote=True),
    "search_knn": Method("search_knn", budget=1),
    # On 100 dev rows, 20 subsets cost about what DSPy spends.
    "auto": Method("auto", subsets=20),
}


class CellRunner:
    """The measurer of methods on one cell. Run logs in `folder` let each of them resume."""

    def __init__(self, lm: Any, cell: Cell, folder: Path) -> None:
        self._lm, self._cell = lm, cell
        name = f"{cell.model.rpartition('/')[2]}-{cell.data_set}-{cell.pool}-{cell.labelled}"
        self._folder = folder / name
        write_task(cell.data_set, cell.labelled, cell.pool, self._folder / "task")

    def measure(self, method: Method, dspy_tokens: int | None) -> dict[str, Any]:
        """Return the method's test accuracy and costs."""
        if method.selector == "dspy":
            return self._measure_dspy(method.is_fitted)
        flags: dict[str, Any] = {"metric": method.metric, "subsets": method.subsets}
        if method.budget and dspy_tokens:
            flags |= {"budget": int(method.budget * dspy_tokens), "subsets": 100_000}
        spec = CompareSpec(
            self._spec(method.selector, **flags),
            num_fewshot=[method.k],
            seeds=SEEDS,
            metadata={"icl_calibrate": "fitted"} if method.is_fitted else {},
            report=False,
        )
        comparison = compare(self._lm, spec)
        if comparison.failures:
            raise SystemExit(comparison.failures[0].message)
        (row,) = (
            row
            for row in comparison.leaderboard.rows
            if (row.selector, row.num_fewshot) == (method.selector, method.k)
            and ("calibrate=" in row.variant) == method.is_fitted
            and ("scored by" in row.variant) == bool(method.metric)
        )
        if method.is_vote:
            return {"accuracy": row.neighbour_vote, "selection_tokens": 0, "query_tokens": 0}
        return {
            "accuracy": row.mean,
            "selection_tokens": row.scoring_tokens,
            "query_tokens": row.query_tokens,
            "is_collapsed": row.one_label,
            "strategy": row.strategy,
        }

    def _spec(self, selector: str, **flags: Any) -> ScoreSpec:
        return ScoreSpec(
            f"{self._cell.data_set}+{selector}",
            include_path=self._folder / "task",
            dir=self._folder / "runs",
            apply_chat_template=self._cell.model.endswith("-Instruct"),
            score_seed=self._cell.pool,
            **flags,
        )

    @cached_property
    def _builder(self) -> PromptBuilder:
        spec = self._spec("random")
        (task,) = load_tasks(spec)
        return LoadedModel.load(self._lm, spec, [task]).builder(task)

    def _measure_dspy(self, is_fitted: bool) -> dict[str, Any]:
        builder, task = self._builder, self._builder.task
        labelled, test = whole_pool(task).pool, task.splits.test
        shots, tokens = self._dspy_prompt(labelled)
        step = Step(range(len(shots)), range(len(test)))
        answers = PromptScorer(builder, shots, test, keeps_responses=True).measure(step)
        if is_fitted:
            others = [(shots, row) for row in labelled if row not in shots]
            calibrator = CalibrationSet(builder, "fitted", others).calibrator
            calibrated = list(map(calibrator.calibrate, answers.values))
            answers = answers.model_copy(update={"values": calibrated})
        return {
            "accuracy": fmean(task.metric(None, test).items(answers)),
            "selection_tokens": tokens,
            "query_tokens": answers.tokens / len(test),
        }

    def _dspy_prompt(self, labelled: list[Row]) -> tuple[list[Row], int]:
        path = self._folder / "dspy.json"
        if not path.exists():
            with shelve.open(str(self._folder / "dspy_answers")) as cache:
                shots, tokens = select_with_dspy(self._builder, labelled, K, cache)
            path.write_text(json.dumps([[row.example.id for row in shots], tokens]))
        ids, tokens = json.loads(path.read_text())
        by_id = {row.example.id: row for row in labelled}
        return [by_id[id] for id in ids], tokens

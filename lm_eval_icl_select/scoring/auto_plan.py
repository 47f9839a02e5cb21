"""Planning the runs of `auto`: two searches, and then a race of their prompts against retrieval."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from lm_eval_icl_select.core.balance import BalancedSampler
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.window import largest_fitting
from lm_eval_icl_select.scoring.planner import RunPlanner, RunRequest
from lm_eval_icl_select.scoring.racing import Entrant, RaceRun
from lm_eval_icl_select.scoring.runs import Run
from lm_eval_icl_select.scoring.searching import SearchRun
from lm_eval_icl_select.scoring.step_runner import PromptScorer, TailScorer
from lm_eval_icl_select.search.posterior import BASELINE_ROUNDS
from lm_eval_icl_select.search.race import MAX_ROWS, Candidate
from lm_eval_icl_select.selection import advice
from lm_eval_icl_select.selection.retrieval import RetrievalIndex
from lm_eval_icl_select.selectors.base import Need
from lm_eval_icl_select.storage.run_log import RunHeader
from lm_eval_icl_select.storage.score_file import ZERO_SHOT_STRATEGY

_SIZES = (4, 8, 16)
# A prompt with a retrieved tail costs about three times the tokens, and its block matters less.
_TAIL_SEARCH_FRACTION = 1 / 4
_RACE_VERSION = 1


def plan_auto(
    planner: RunPlanner, request: RunRequest, chooses_k: bool, uses_all_rows: bool
) -> dict[Need, Run]:
    """Return the runs of `auto`, whose `request.index` is that of `knn`.

    Args:
        planner: The planner of the task's runs.
        request: The user's settings.
        chooses_k: Whether to try other numbers of examples than `request.k`.
        uses_all_rows: Whether the race may go on to spare rows outside the pool and the dev set.
    """
    task, pool, knn = planner.builder.task, planner.rows.pool, request.index
    assert knn
    sizes = [request.k] * len(_SIZES)
    if chooses_k:
        most = min(largest_fitting(planner.builder, _SIZES[-1]), max(len(pool) - 1, 1))
        sizes = [min(size, most) for size in _SIZES]
    _, middle, largest = sizes
    searches = {"search": _search(planner, "search", replace(request, k=middle, index=None))}
    if largest > 1:
        tailed = _search(planner, "search_knn", replace(request, k=largest))
        passes = tailed.passes * _TAIL_SEARCH_FRACTION
        searches["search_knn"] = replace(tailed, passes=passes)
    rows = _race_rows(planner, searches["search"], uses_all_rows)
    fixed = PromptScorer(planner.builder, pool, rows, task.is_plus)

    def entrant(selector: str, k: int, index: RetrievalIndex | None) -> Entrant:
        scorer, run = fixed, searches.get(selector)
        if index:
            scorer = TailScorer(planner.builder, pool, rows, task.is_plus, index=index, k=k)
        search = (planner.log_path(run.header), run) if run else None
        return Entrant(Candidate(selector, k), scorer, search)

    # In order of their usual cost for each query, which settles a tie.
    entrants = [entrant(ZERO_SHOT_STRATEGY, 0, None), entrant("search", middle, None)]
    if "search_knn" in searches:
        entrants.append(entrant("search_knn", largest, knn))
    entrants.append(entrant("bm25", middle, knn.for_task(task.with_selector("bm25"))))
    entrants += [entrant("knn", k, knn) for k in dict.fromkeys(sizes)]
    settings = planner.settings([*pool, *rows]) | {
        "race": _RACE_VERSION,
        "token_limit": planner.builder.backend.token_limit,
        "retrieval": knn.hash,
        "score_seed": planner.score_seed,
    }
    examples, queries = ([row.example for row in part] for part in (pool, rows))
    race = RaceRun(
        f"{task.name}, comparing strategies",
        RunHeader(kind="race", settings=settings, pool=examples, queries=queries),
        entrants,
        _baselines(fixed, request.k, planner.score_seed),
        metric=task.metric(planner.metric, rows),
    )
    runs: dict[Need, Run] = {"search": searches["search"], "race": race}
    if "search_knn" in searches:
        runs["search_knn"] = searches["search_knn"]
    return runs


def _search(planner: RunPlanner, selector: str, request: RunRequest) -> SearchRun:
    """Plan the search that the selector would make by itself, so that the two share a log."""
    builder = replace(planner.builder, task=planner.builder.task.with_selector(selector))
    return replace(planner, builder=builder).search(request)


def _race_rows(planner: RunPlanner, search: SearchRun, uses_all_rows: bool) -> Sequence[Row]:
    """Return the searches' held-out rows, and then any rows that no search has seen."""
    drawn, task = planner.rows, planner.builder.task
    rows = [drawn.dev[index] for index in search.policy.problem.held_out]
    if uses_all_rows:
        more = task.splits.draw_dev(len(drawn.dev) + MAX_ROWS, planner.score_seed, drawn.pool)
        seen = {row.example.id for row in drawn.dev}
        fresh = (row for row in more if row.example.id not in seen)
        rows += filter(planner.builder.query_fits, fresh)
    if len(rows) < 2:
        fix = advice.how_to_get_dev_rows(task, 4)
        raise UsageError(f"{task.name} needs 4 dev rows or more to compare its strategies. {fix}")
    return rows[:MAX_ROWS]


def _baselines(scorer: PromptScorer, k: int, seed: int) -> list[Entrant]:
    """Return the random prompts that the gain is measured from, drawn as `random` draws them."""
    sampler = BalancedSampler([row.example for row in scorer.pool], k)
    random = Random(f"race {seed}")
    if scorer.builder.task.generates:
        # Writing an answer costs more than reading a prefix, so each row gets a prompt of its own.
        shots = [[scorer.pool[index] for index in sampler(random)] for _ in scorer.queries]
        return [Entrant(Candidate("random", k), replace(scorer, shots_by_query=shots))]
    prompts = dict.fromkeys(sampler(random) for _ in range(BASELINE_ROUNDS))
    return [Entrant(Candidate("random", k, prompt), scorer) for prompt in prompts]

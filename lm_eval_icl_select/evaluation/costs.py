"""The estimated cost of a comparison's evaluations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.evaluation.comparison import ComparisonPlan
from lm_eval_icl_select.evaluation.entry import ComparisonEntry
from lm_eval_icl_select.evaluation.evaluator import PromptSpec
from lm_eval_icl_select.evaluation.plain_entry import PlainEntry
from lm_eval_icl_select.evaluation.selector_entry import SelectorEntry
from lm_eval_icl_select.prompting.calibration import content_free_rows
from lm_eval_icl_select.scoring.cost import STEPS_SAMPLED, Cost, UsageEstimate, estimate_usage
from lm_eval_icl_select.scoring.plan import ScoringJob
from lm_eval_icl_select.scoring.results import scores_from_logs
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.selection.calibration import calibration_rows
from lm_eval_icl_select.selection.order_probing import orders_to_probe
from lm_eval_icl_select.selection.picking import shuffled

_QUERIES_SAMPLED = 200


def evaluation_costs(plan: ComparisonPlan, from_scratch: bool = False) -> list[Cost]:
    """Return the cost of the missing evaluations, for each template, k and kind of prompt.

    The examples are not known before scoring, so random prompts of the same k stand in for them.
    """
    groups = defaultdict(list)
    for entry in (entry for entry in plan.entries if isinstance(entry, SelectorEntry)):
        setting, selector = entry.setting, entry.task.selector
        k = setting.num_fewshot
        fixed = 0 if selector.policy or selector.chooses_strategy else selector.block_size(k)
        groups[setting.template, k, fixed, entry.options.icl_calibrate].append(entry)
    costs, seen = [], set()
    for (_, k, fixed, calibration), entries in groups.items():
        total = remaining = 0
        for entry in entries:
            if entry.stored:
                known = {entry.first_job: entry.stored.scores}
            else:
                jobs = set(entry.jobs.values())
                known = {job: scores_from_logs(job) for job in jobs if job.is_logged}
            stored = {} if from_scratch else entry.reusable(known, is_estimate=True)
            total += len(entry.distinct_seeds(entry.jobs))
            remaining += len(entry.distinct_seeds(entry.jobs.keys() - stored.keys()))
        if k == 0:  # All selectors have the same prompt.
            seeds = [seeds[0] for seeds in entries[0].distinct_seeds(entries[0].seeds)]
            logged = [entries[0].evaluator.logged(PromptSpec((), seed=seed)) for seed in seeds]
            total, remaining = len(seeds), len(seeds) if from_scratch else logged.count(None)

        job, options = entries[0].first_job, entries[0].options
        name = f"{_title(entries[0])} test, {k}-shot"
        if fixed < k:
            name += f", {k - fixed} retrieved"
        rows, queries = job.planner.rows, entries[0].evaluator.rows
        parts = [("evaluation", queries, 1)]
        # A pooled group is calibrated and ordered once for all its members.
        is_first_member = job not in seen
        seen.add(job)
        if calibration == "contextual" and fixed < k:  # Each query has a prompt to calibrate.
            blanks = [blank for row in queries for blank in content_free_rows(job.task, [row])]
            parts = [("evaluation", [*queries, *blanks], 1)]
        elif calibration == "contextual":
            parts = [("evaluation", [*queries, *content_free_rows(job.task, queries)], 1)]
        elif calibration and is_first_member:
            parts.append(("calibration", calibration_rows(job.task, calibration, rows), 1))
        if options.icl_order == "probe" and k > 1 and is_first_member:
            parts.append(("order", rows.dev, len(orders_to_probe(range(k), 0))))
        for unit, queries, count in parts:
            with job.loaded.errors():
                usage = _random_prompts_usage(job, fixed, queries, remaining * count)
            costs.append(Cost(name, unit, total * count, (total - remaining) * count, *usage))
    plain = (entry for entry in plan.entries if isinstance(entry, PlainEntry))
    return _summed_by_name([*costs, *(_plain_cost(entry, from_scratch) for entry in plain)])


def _plain_cost(entry: PlainEntry, from_scratch: bool) -> Cost:
    evaluator = entry.evaluator
    prompts = [PromptSpec((), seed=seeds[0]) for seeds in entry.distinct_seeds(entry.seeds)]
    with entry.loaded.errors():
        missing = [prompt for prompt in prompts if from_scratch or not evaluator.logged(prompt)]
        step = Step((), range(len(evaluator.rows)))
        usage = estimate_usage(evaluator.scorer(prompts[-1]), [step], len(missing))
    name = f"{_title(entry)} test, {evaluator.k}-shot, no selector"
    return Cost(name, "evaluation", len(prompts), len(prompts) - len(missing), *usage)


def _title(entry: ComparisonEntry) -> str:
    """Return the name of the entry's task or group, without a selector."""
    if entry.group:
        return entry.group.name.removesuffix(f"+{entry.task.template.selector}")
    return entry.task.template.title


def _summed_by_name(costs: Sequence[Cost]) -> list[Cost]:
    """Add up the costs that have one name and unit, such as those of a group's members."""
    sums: dict[tuple[str, str], Cost] = {}
    for cost in costs:
        key = cost.run, cost.unit
        sums[key] = sums[key] + cost if key in sums else cost
    return list(sums.values())


def _random_prompts_usage(
    job: ScoringJob, fixed: int, queries: Sequence[Row], passes: int
) -> UsageEstimate:
    """Estimate passes over `queries`, in which all but `fixed` examples differ by query."""
    builder, pool, k = job.planner.builder, job.planner.rows.pool, job.k
    if fixed == k or not queries:
        prompts = [shuffled(range(len(pool)), seed)[:k] for seed in range(STEPS_SAMPLED)]
        sample = [Step(shots, range(len(queries))) for shots in prompts]
        return estimate_usage(
            PromptScorer(builder, pool, queries), sample, passes if queries else 0
        )
    random, sampled = Random(0), queries[:: len(queries) // _QUERIES_SAMPLED + 1]
    candidates = [row for row in job.retrieval_pool or pool if row.example.label is not None]
    shots = [[*pool[:fixed], *random.sample(candidates, k - fixed)] for _ in sampled]
    scorer = PromptScorer(builder, (), sampled, shots_by_query=shots)
    steps = passes * len(queries) / len(sampled)
    return estimate_usage(scorer, [Step((), range(len(sampled)))], steps)

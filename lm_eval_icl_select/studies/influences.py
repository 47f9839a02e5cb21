"""The studies from Nguyen and Wong 2023: quintiles, shots, budget and transfer."""

from __future__ import annotations

import math
from random import Random

from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.advice import largest_pool
from lm_eval_icl_select.studies.context import SelectorScores, StudyContext
from lm_eval_icl_select.studies.experiment import (
    Arm,
    Contrast,
    Experiment,
    random_arm,
    versus_random,
)

_QUINTILES = ("bottom", "second", "middle", "fourth", "top")
_BUDGET_DIVISORS = (16, 8, 4, 2, 1)


def quintiles(context: StudyContext) -> Experiment:
    """Test k examples drawn from each quintile of the ranking (Fig. 1 and Table 4)."""
    arms: list[Arm] = []
    k, contrasts = context.k, []
    for source in context.ranking_sources():
        ranking = source.ranking(best_first=True)[::-1]
        if len(ranking) < 5 * k:
            raise UsageError(
                f"{source.scores.task} has {len(ranking)} scored examples, so a quintile cannot "
                f"fill a prompt of {k}. {_how_to_fill_quintiles(source, k)}"
            )
        parts = {
            name: ranking[len(ranking) * index // 5 : len(ranking) * (index + 1) // 5]
            for index, name in enumerate(_QUINTILES)
        }
        parts["any"] = sorted(ranking, key=lambda row: row.example.id)
        levels = {}
        for name, rows in parts.items():
            draws = (Random(f"{name} {seed}").sample(rows, k) for seed in context.seeds)
            levels[name] = Arm(source.name, name, [source.labelled(shots) for shots in draws])
        arms += levels.values()
        # All seeds draw from the same two quintiles, so they share one selection variance.
        variance, name = 2 * k / len(parts["top"]), f"{source.name}: top vs bottom"
        top, bottom, chance = levels["top"], levels["bottom"], levels["any"]
        contrasts.append(Contrast(name, [top], [bottom], variance, [chance]))
    return Experiment(context, "Quintile", arms, contrasts)


def shots(context: StudyContext) -> Experiment:
    """Test one ranking at each k (section 4.4). A selector of whole prompts is scored at each k."""
    ks = context.spec.ks
    if len(ks) < 2:
        ks = [2**power for power in range((context.k - 1).bit_length())] + [context.k]
    tasks = context.selecting_tasks()
    arms, contrasts = [], []
    for k in ks:
        random = Arm("random", str(k), context.random.prompts(k, context.seeds), x=k)
        for task in tasks:
            source = context.source(task, k if task.selector.picks_set else None)
            arm = Arm(source.name, str(k), source.prompts(k, context.seeds), x=k)
            arms.append(arm)
            contrasts.append(versus_random(f"{source.name} vs random at k={k}", [arm], [random]))
        arms.append(random)
    return Experiment(context, "k", arms, contrasts, x_name="Examples in the prompt")


def budget(context: StudyContext) -> Experiment:
    """Test the examples selected after 1/16 of the scoring, after 1/8, and so on (section 4.1)."""
    random, arms, contrasts = random_arm(context, context.k), [], []
    for task in context.selecting_tasks():
        for level, source in _by_budget(context, task).items():
            prompts, tokens = source.prompts(context.k, context.seeds), source.scores.made.tokens
            arm = Arm(source.name, level, prompts, x=tokens or None)
            arms.append(arm)
            contrasts.append(versus_random(f"{source.name} at {level} vs random", [arm], [random]))
    return Experiment(context, "Budget", [*arms, random], contrasts, "Scoring tokens")


def transfer(context: StudyContext) -> Experiment:
    """Test the examples that were selected for each model on this model."""
    random, sources = random_arm(context, context.k), []
    for task in context.selecting_tasks():
        if not (others := context.score_index.of_other_models(task, context.k)):
            raise UsageError(
                f"transfer needs another model's scores for {task.name} at k={context.k}, and "
                "there are none in --dir with these flags. Run icl-select score with another model."
            )
        own_file = context.score_index.in_use(task, context.k)
        for file in filter(None, [own_file, *others]):
            sources.append((context.stored(task, file), file is own_file))
    identities = (source.scores.identity for source, _ in sources)
    names = model_names({identity.key: str(identity) for identity in identities})
    arms, contrasts = [], []
    for source, is_own in sources:
        name = "this model" if is_own else names[source.scores.identity.key]
        arm = Arm(source.name, name, source.prompts(context.k, context.seeds))
        arms.append(arm)
        contrasts.append(versus_random(f"{source.name} of {name} vs random", [arm], [random]))
    return Experiment(context, "Picked for", [*arms, random], contrasts)


def _how_to_fill_quintiles(source: SelectorScores, k: int) -> str:
    provenance = source.scores.made
    if provenance.pool >= 5 * k:
        fix = "Score it with more --subsets and no --budget"
    elif largest_pool(source.lookup.builder.task, 5 * k) >= 5 * k:
        fix = f"Score a --pool of {5 * k} or more"
    else:
        fix = f"Add rows to its data until a pool of {5 * k} can be drawn"
    smaller_k = provenance.scored // 5
    return f"{fix}, or pass --num_fewshot {smaller_k}." if smaller_k else f"{fix}."


def _by_budget(context: StudyContext, task: FewShotTask) -> dict[str, SelectorScores]:
    """Return the task's scores after each fraction of its run that can fill a prompt."""
    if not task.selector.has_length:
        return {"1": context.source(task)}
    job = context.job(task, num_fewshot=context.k)
    passes = max(run.prompts for run in job.runs.values()) / len(job.planner.rows.dev)
    levels = {max(math.ceil(passes / divisor), 2): divisor for divisor in _BUDGET_DIVISORS}
    sources = {}
    for subsets, divisor in levels.items():
        source = context.scores_from_runs(task, num_fewshot=context.k, subsets=subsets)
        if divisor == 1 or source.scores.made.scored >= context.k:
            sources["1" if divisor == 1 else f"1/{divisor}"] = source
    return sources

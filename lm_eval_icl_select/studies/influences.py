"""The trials of Nguyen and Wong 2023: quintiles, shots, budget and transfer."""

from __future__ import annotations

import math
from random import Random

from lm_eval_icl_select.core.identity import model_names
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.selecting import SelectingTask
from lm_eval_icl_select.selection.advice import largest_pool
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.studies.context import Lab, Source
from lm_eval_icl_select.studies.experiment import Arm, Contrast, Trial, versus_random

_QUINTILES = ("bottom", "second", "middle", "fourth", "top")
_BUDGET_DIVISORS = (16, 8, 4, 2, 1)


def quintiles(lab: Lab) -> Trial:
    """Fig. 1 and Table 4: k examples drawn from each fifth of the ranking."""
    arms: list[Arm] = []
    k, contrasts = lab.k, []
    for source in lab.ranking_sources():
        ranking = source.ranking(best_first=True)[::-1]
        if len(ranking) < 5 * k:
            raise UsageError(
                f"{source.scores.task} has {len(ranking)} scored examples, so a quintile cannot "
                f"fill a prompt of {k}. {_how_to_fill_quintiles(source, k)}"
            )
        parts = {
            name: ranking[len(ranking) * place // 5 : len(ranking) * (place + 1) // 5]
            for place, name in enumerate(_QUINTILES)
        }
        parts["any"] = sorted(ranking, key=lambda row: row.example.id)
        own = {
            name: Arm(
                source.name,
                name,
                [source.labelled(Random(f"{name} {seed}").sample(rows, k)) for seed in lab.seeds],
            )
            for name, rows in parts.items()
        }
        arms += own.values()
        # Every seed draws from the same two fifths, and so shares the luck of what fell in them.
        luck, name = 2 * k / len(parts["top"]), f"{source.name}: top vs bottom"
        contrasts.append(Contrast(name, [own["top"]], [own["bottom"]], luck, [own["any"]]))
    return Trial(lab, "Quintile", arms, contrasts)


def shots(lab: Lab) -> Trial:
    """Section 4.4: one ranking at each k. A selector of whole prompts is scored at each."""
    ks = lab.spec.ks if len(lab.spec.ks) > 1 else [*_powers_of_two_below(lab.k), lab.k]
    tasks = lab.selecting_tasks()
    arms, contrasts = [], []
    for k in ks:
        random = Arm("random", str(k), lab.random.prompts(k, lab.seeds), x=k)
        for task in tasks:
            source = lab.source(task, k if SELECTORS[task.template.selector].picks_set else None)
            arms.append(Arm(source.name, str(k), source.prompts(k, lab.seeds), x=k))
            contrasts.append(
                versus_random(f"{source.name} vs random at k={k}", [arms[-1]], [random])
            )
        arms.append(random)
    name = "Examples in the prompt"
    return Trial(lab, "k", arms, contrasts, x_name=name)


def budget(lab: Lab) -> Trial:
    """Section 4.1: the picks after a sixteenth of the scoring, an eighth, and so on."""
    random, arms = _random(lab), []
    for task in lab.selecting_tasks():
        for level, source in _by_budget(lab, task).items():
            prompts, tokens = source.prompts(lab.k, lab.seeds), source.scores.made.tokens
            arms.append(Arm(source.name, level, prompts, x=tokens or None))
    contrasts = [
        versus_random(f"{arm.series} at {arm.level} vs random", [arm], [random]) for arm in arms
    ]
    return Trial(lab, "Budget", [*arms, random], contrasts, "Scoring tokens")


def transfer(lab: Lab) -> Trial:
    """Each model's picks, on this model."""
    random, found = _random(lab), []
    for task in lab.selecting_tasks():
        if not (others := lab.shelf.of_other_models(task, lab.k)):
            raise UsageError(
                f"transfer needs another model's scores for {task.task_name} at k={lab.k}, and "
                "there are none in --dir with these flags. Run icl-select score with another model."
            )
        own = lab.shelf.own(task, lab.k)
        found += [(lab.stored(task, one), one is own) for one in filter(None, [own, *others])]
    names = model_names({one.scores.identity.key: str(one.scores.identity) for one, _ in found})
    arms = []
    for source, is_own in found:
        name = "this model" if is_own else names[source.scores.identity.key]
        arms.append(Arm(source.name, name, source.prompts(lab.k, lab.seeds)))
    contrasts = [
        versus_random(f"{arm.series} of {arm.level} vs random", [arm], [random]) for arm in arms
    ]
    return Trial(lab, "Picked for", [*arms, random], contrasts)


def _how_to_fill_quintiles(source: Source, k: int) -> str:
    made = source.scores.made
    if made.pool >= 5 * k:
        fix = "Score it with more --subsets and no --budget"
    elif largest_pool(source.lookup.prompter.task, 5 * k) >= 5 * k:
        fix = f"Score a --pool of {5 * k} or more"
    else:
        fix = f"Add rows to its data until a pool of {5 * k} can be drawn"
    return f"{fix}, or pass --num_fewshot {made.scored // 5}." if made.scored >= 5 else f"{fix}."


def _random(lab: Lab) -> Arm:
    return Arm("random", "", lab.random.prompts(lab.k, lab.seeds))


def _powers_of_two_below(k: int) -> list[int]:
    return [2**power for power in range((k - 1).bit_length())]


def _by_budget(lab: Lab, task: SelectingTask) -> dict[str, Source]:
    if not SELECTORS[task.template.selector].has_length:
        return {"1": lab.source(task)}
    job = lab.job(task, num_fewshot=lab.k)
    passes = max(run.prompts for run in job.runs.values()) / len(job.planner.rows.dev)
    levels = {max(math.ceil(passes / divisor), 2): divisor for divisor in _BUDGET_DIVISORS}
    sources = {
        f"1/{divisor}".removesuffix("/1"): lab.scored_anew(task, num_fewshot=lab.k, subsets=subsets)
        for subsets, divisor in levels.items()
    }
    return {
        level: source
        for level, source in sources.items()
        if source.scores.made.scored >= lab.k or level == "1"
    }

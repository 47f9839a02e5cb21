"""Repairing a search's run log, at the cost of only its damaged measurements."""

from __future__ import annotations

from collections.abc import Sequence

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.scoring.step_runner import PromptScorer, Step
from lm_eval_icl_select.search.policy import SearchPolicy
from lm_eval_icl_select.storage.run_log import Measurement, RunLog


def repair(
    log: RunLog, policy: SearchPolicy, scorer: PromptScorer, warm_start: Sequence[Measurement]
) -> None:
    """Replay the policy over the intact measurements, and repeat the ones that are missing."""
    logger.warning("%s has damaged measurements. Repeating them.", log.path)
    intact = [measurement for _, measurement in log.intact()]
    known = {(entry.round, tuple(entry.shots), tuple(entry.queries)): entry for entry in intact}
    repaired, history = list(warm_start), policy.new_history()
    for measurement in warm_start:
        history.add(measurement)
    for number in range(1, max((entry.round or 0 for entry in intact), default=0) + 1):
        steps = [Step(*proposal) for proposal in policy.next_round(history)]
        for position, step in enumerate(steps):
            charged = [] if position else steps  # A round's first measurement carries its cost.
            logged = known.get((number, tuple(step.shots), tuple(step.queries)))
            repaired.append(logged or _repeated(scorer, number, step, charged))
            history.add(repaired[-1])
    log.rewrite([*repaired, *(entry for entry in intact if entry.round is None)])


def _repeated(
    scorer: PromptScorer, number: int, step: Step, charged: Sequence[Step]
) -> Measurement:
    """Measure a step of a round again. It carries the cost of the `charged` steps."""
    usage, tokens = Usage(), 0
    if charged:
        usage = scorer.quote(*charged)
        tokens = scorer.tokens(*charged) or usage.tokens
    changes = {"round": number, "tokens": tokens, "usage": usage}
    return scorer.measure(step).model_copy(update=changes)

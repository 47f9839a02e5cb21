"""Sentences that describe a score file, for the terminal and the report."""

from __future__ import annotations

from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.storage.score_file import ScoreFile


def describe_run(scores: ScoreFile) -> list[str]:
    """Return sentences that say what was measured and what it cost."""
    run = scores.made
    if scores.only_retrieves or (run.retrieval_pool and not run.runs):
        rows = "all {:,} spare rows" if run.whole_pool else "a pool of {:,} rows"
        return [f"Retrieves from {rows.format(run.retrieval_pool)}. It needs no measurement."]
    if scores.score_name is None and not scores.strategy:
        return [f"Drew a pool of {run.pool} examples. This selector measures nothing."]
    cost = f", using {' and '.join(run.cost)}" if run.cost else ""
    if run.output_tokens is not None:
        cost += f" ({run.tokens - run.output_tokens:,} input, {run.output_tokens:,} output)"
    if scores.strategy:
        summary = f"Tried {len(scores.strategies)} strategies{cost}."
        return [summary, _describe_choice(scores), *_describe_estimate(scores)]
    if scores.is_search:
        tried = scores.diagnostics["prompts_tried"]
        sentences = [f"Selected the best of {tried} prompts{cost}."]
        if reused := scores.diagnostics["prompts_from_log"]:
            sentences.append(f"That includes {reused} warm-start prompts and their tokens.")
        return [*sentences, *_describe_estimate(scores)]
    sentences = [f"Scored {run.scored} of {run.pool} examples{cost}."]
    if run.subsets:
        sentences.append(
            f"Measured {run.subsets} random subsets on {run.dev} dev rows. The average example "
            f"was in {run.coverage:.1f} subsets."
        )
    return [*sentences, *_describe_estimate(scores)]


def _describe_choice(scores: ScoreFile) -> str:
    """Say which strategy `auto` chose and why, and whether examples helped at all."""
    chosen, *others = scores.strategies
    text = f"Chose {chosen}, which did best on {chosen.rows} held-out rows."
    finalists = [other for other in others if other.rows == chosen.rows]
    if scores.diagnostics["is_near_tie"]:
        text = (
            f"Chose {chosen}. On {chosen.rows} held-out rows it nearly ties with the best of the "
            f"{len(finalists) + 1} finalists, and costs less for each query."
        )
    if not chosen.num_fewshot:
        return f"{text} Examples did not help this model on this task."
    gain, low, high = (
        scores.diagnostics[f"zero_shot_gain{end}"] or 0 for end in ("", "_low", "_high")
    )
    text += f" Its gain over no examples is {_gain_with_interval(scores, gain, low, high)}."
    return text if low > 0 else f"{text} That is no evidence that examples help."


def _gain_with_interval(scores: ScoreFile, gain: float, low: float, high: float) -> str:
    if scores.diagnostics.get("is_share_right", scores.made.metric is None):
        return f"{100 * gain:+.1f} points (95% CI {100 * low:+.1f} to {100 * high:+.1f})"
    return f"{gain:+.3g} in {scores.made.metric} (95% CI {low:+.3g} to {high:+.3g})"


def format_metric(scores: ScoreFile, value: float) -> str:
    """Format a value of the metric that a search or a race reports."""
    is_percent = scores.diagnostics.get("is_share_right", scores.made.metric is None)
    return f"{100 * value:.1f}%" if is_percent else f"{value:.3g}"


def _describe_estimate(scores: ScoreFile) -> list[str]:
    if not (count := scores.made.estimated_requests):
        return []
    return [
        f"The backend gave no token count for {count:,} requests, so those are estimated at four "
        "bytes to a token. A token budget charges them their upper bound."
    ]


def score_warnings(scores: ScoreFile) -> list[str]:
    """Return a warning for each reason to doubt the scores, with its remedy if there is one."""
    run, warnings = scores.made, []
    if not run.complete and scores.is_search and run.is_metered and run.budget:
        warnings.append("The budget ended the search. A larger --budget continues it.")
    elif not run.complete:
        what = "The search has not finished" if scores.is_search else "The budget ended this run"
        warnings.append(f"{what}. To continue it, rerun with a larger --budget or none.")
    if run.shortened_prompts:
        count = run.shortened_prompts
        warnings.append(f"{count:,} prompts lost examples to fit the context window.")
    if not scores.is_usable:
        flag = "--subsets" if run.complete else "--budget"
        warnings.append(f"Too few examples have scores to pick {scores.num_fewshot}. Raise {flag}.")
    distinct_scores = {example.score for example in scores.examples} - {None}
    if len(distinct_scores) == 1 and run.scored > 1 and not scores.strategy:
        advice = _how_to_get_more_evidence(scores)
        warnings.append(f"All scores are equal, so the selection is arbitrary. {advice}")
    return warnings


def describe_gain(scores: ScoreFile) -> str:
    """Describe a search's gain over random examples, as measured on its held-out dev rows."""
    diagnostics, metric = scores.diagnostics, scores.made.metric
    rows = diagnostics["held_aside_rows"] or 0
    if "gain" not in diagnostics:
        remedy = "Rerun the same command to measure it."
        if scores.made.is_metered and scores.made.budget:
            remedy = "Rerun with a larger --budget to measure it."
        if rows < 2:
            remedy = f"That takes a dev set of 4 rows or more. {how_to_enlarge_dev(scores)}"
        return f"The gain over random examples has not been measured. {remedy}"
    selected, random, gain, low, high = (
        diagnostics[name] or 0
        for name in ("held_aside_found", "held_aside_random", "gain", "gain_low", "gain_high")
    )
    calibrated = ", both calibrated" if metric == CALIBRATED_ACCURACY else ""
    baseline = "random examples"
    if scores.strategy and scores.strategy.num_fewshot != scores.num_fewshot:
        baseline = f"random {scores.num_fewshot}-shot prompts"
    text = (
        f"Expected gain over {baseline}: {_gain_with_interval(scores, gain, low, high)}. "
        f"Selected {format_metric(scores, selected)}, random "
        f"{format_metric(scores, random)}{calibrated}, on {rows} held-out rows."
    )
    if low > 0:
        return text
    return f"{text} That is no evidence of a gain. {_how_to_get_more_evidence(scores)}"


def how_to_enlarge_dev(scores: ScoreFile) -> str:
    """Return advice on getting a larger dev set, which depends on whether rows are left."""
    if scores.made.has_spare_rows:
        return "Try a larger --dev."
    return "No more rows are left for dev. Add labelled rows to its data, or use a smaller --pool."


def _how_to_get_more_evidence(scores: ScoreFile) -> str:
    if scores.is_search and scores.made.is_metered and scores.made.budget:
        return f"A longer search may gain more. {how_to_enlarge_dev(scores)}"
    if not scores.made.complete:
        return "Let the run finish, with a larger --budget or none."
    return how_to_enlarge_dev(scores) if scores.dev_rows else "Try another selector."

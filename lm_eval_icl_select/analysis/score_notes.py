"""What a score file says of itself, in words."""

from __future__ import annotations

from lm_eval_icl_select.storage.score_file import ScoreFile


def coverage(scores: ScoreFile) -> str:
    made = scores.made
    if scores.score_name is None:
        return f"a pool of {made.pool}, with nothing to measure."
    if scores.is_search:
        tried, borrowed = (scores.diagnostics[f"prompts_{name}"] for name in ("tried", "from_log"))
        reused = f" {borrowed} of them, and their tokens, are its warm start." if borrowed else ""
        return f"the best of {tried} prompts, for {made.tokens:,} tokens.{reused}"
    text = f"{made.scored} of {made.pool} examples scored for {made.tokens:,} tokens."
    if made.subsets:
        text += (
            f"\n  {made.subsets} subsets on {made.dev} dev rows, a coverage of "
            f"{made.coverage:.1f} subsets per example."
        )
    return text


def warnings_about(scores: ScoreFile) -> list[str]:
    made, warnings = scores.made, []
    if not made.complete and scores.is_search:
        warnings.append("The search could go on: it resumes with a larger --budget, or none.")
    elif not made.complete:
        warnings.append("The budget ended this run early. More, or no --budget, extends it.")
    if made.shortened_prompts:
        warnings.append(f"{made.shortened_prompts:,} prompts lost examples to fit the window.")
    if not scores.is_usable:
        flag = "--subsets" if made.complete else "--budget"
        warnings.append(f"Too few to pick {scores.num_fewshot}: raise {flag}.")
    values = {example.score for example in scores.examples} - {None}
    if len(values) == 1 < made.scored:
        warnings.append(
            f"All scores are equal, so the picks are arbitrary. {_more_evidence(scores)}"
        )
    return warnings


def how_to_enlarge_dev(scores: ScoreFile) -> str:
    if scores.made.has_spare_rows:
        return "Try a larger --dev."
    return "The task has no rows left for a larger dev set, so add labelled rows to its data."


def _more_evidence(scores: ScoreFile) -> str:
    if not scores.made.complete:
        return "Let the run finish, with a larger --budget or none."
    if not scores.dev_rows:
        return "Try another selector."
    return how_to_enlarge_dev(scores)


def stated_gain(scores: ScoreFile) -> str:
    """Of a search."""
    figures, metric = scores.diagnostics, scores.made.metric
    rows = figures["held_aside_rows"] or 0
    if "gain" not in figures:
        remedy = "The same command goes on to do so."
        if rows < 2:
            remedy = f"That takes a dev set of 4 rows or more. {how_to_enlarge_dev(scores)}"
        return f"Its gain over random examples has not been measured. {remedy}"
    is_share = figures.get("is_share_right", metric is None)
    scale, style, unit = (100, ".1f", "points") if is_share else (1, ".3g", f"in {metric}")
    found, random, gain, low, high = (
        scale * (figures[name] or 0)
        for name in ("held_aside_found", "held_aside_random", "gain", "gain_low", "gain_high")
    )
    verdict = "" if low > 0 else f" That is no evidence of a gain. {_more_evidence(scores)}"
    return (
        f"Expected gain over random examples: {gain:+{style}} {unit} (95% interval "
        f"{low:+{style}} to {high:+{style}}), from {found:{style}} against {random:{style}} on "
        f"{rows} dev rows that did not guide the search.{verdict}"
    )

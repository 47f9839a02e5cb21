"""The instruction, stop sequence, filter and metric of a task whose answers are generated.

They use only lm-eval's own filters and `exact_match`, so an exported task needs no code.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.errors import UsageError

_LIST_HEADING = "Answer with exactly one of these labels, and nothing else:\n"
_FILTER = "answer"
# The answer is the reply's first line, its first paragraph or all of it, after any blank lines.
_ANSWER_PATTERNS = (r"\S.*", r"\S.*(?:\n.*\S.*)*", r"\S[\s\S]*")
# Room for what a model puts around its answer, such as blank lines, quotes and a full stop.
_SPARE_TOKENS = 8
_MARKUP = "*`\"'"
_JINJA_OPENING = re.compile(r"\{(?=[{%#])")


def instruction(labels: Sequence[str], answer_title: str) -> str:
    """Return the task's `description`, which lists the labels if there are any."""
    if not labels:
        return f"Answer with the {answer_title.lower()}, and nothing else.\n\n"
    return _LIST_HEADING + "".join(f"{_as_literal(label)}\n" for label in labels) + "\n"


def generation_keys(answers: Sequence[str], has_labels: bool, first_title: str) -> dict[str, Any]:
    """Return the YAML's keys that say how an answer is generated, extracted and scored.

    Args:
        answers: Every correct answer. Each of them must be able to score.
        has_labels: Whether the answers are labels. Free text is compared exactly.
        first_title: The word that an example starts with, such as `Text`.
    """
    pattern = next(
        pattern
        for pattern in _ANSWER_PATTERNS
        if all(re.fullmatch(pattern, answer) for answer in answers if "\n" in answer)
    )
    # A newline alone would stop a reply that starts with one before it has said anything.
    stop = f"\n\n{first_title}:"
    if any(stop in answer for answer in answers):
        raise UsageError(
            f"An answer contains {stop!r}, so it could not be told from the next example. Rename "
            "the first --input column, in the file too."
        )
    # No token is shorter than a byte, so this is enough with any tokenizer.
    max_gen_toks = max(len(answer.encode()) for answer in answers) + _SPARE_TOKENS
    metric = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
    if has_labels:
        metric |= {"ignore_case": True, "regexes_to_ignore": _ignored_around(answers)}
    extraction = {"function": "regex", "regex_pattern": pattern, "fallback": ""}
    return {
        "generation_kwargs": {"until": [stop], "max_gen_toks": max_gen_toks, "do_sample": False},
        "filter_list": [{"name": _FILTER, "filter": [extraction, {"function": "take_first"}]}],
        "metric_list": [metric],
    }


def warn_of_stale_settings(
    config: Mapping[str, Any], choices: Sequence[str], answers: Iterable[str], config_source: str
) -> None:
    """Warn if rows or edits that came after `init` leave a correct answer unable to score.

    Args:
        config: The task's YAML, with every value as text.
        choices: The task's `doc_to_choice`, if it has one.
        answers: The correct answers of the test rows.
        config_source: The path of the YAML.
    """

    def warn(problem: str, affected: Sequence[str], fix: str) -> None:
        if affected:
            found = f"Found {len(affected)}, such as {affected[0][:60]!r}"
            logger.warning("%s. %s. In %s, %s.", problem, found, config_source, fix)

    _, heading, listed = config.get("description", "").partition(_LIST_HEADING)
    unlisted = [
        word for word in choices if heading and f"\n{_as_literal(word)}\n" not in f"\n{listed}"
    ]
    warn("The instruction does not list every choice", unlisted, "add each to `description`")

    settings, distinct = config.get("generation_kwargs") or {}, sorted(set(answers))
    until = settings.get("until", [])
    stops = [until] if isinstance(until, str) else until
    stopped = [answer for answer in distinct if any(stop in answer for stop in stops)]
    warn("An answer that contains a stop sequence cannot score", stopped, "change `until`")

    limit = settings.get("max_gen_toks", "")
    long = [answer for answer in distinct if limit.isdigit() and len(answer.encode()) > int(limit)]
    fix = "raise `max_gen_toks`, unless your model's tokenizer needs no more"
    warn(f"An answer of over {limit} bytes may be cut off", long, fix)

    steps = [step for entry in config.get("filter_list") or () for step in entry.get("filter", ())]
    for pattern in {step.get("regex_pattern") for step in steps}.intersection(_ANSWER_PATTERNS):
        cut = [answer for answer in distinct if not re.fullmatch(pattern, answer)]
        fix = f"set `regex_pattern` to '{_ANSWER_PATTERNS[-1]}'"
        warn("An answer with more lines than the filter keeps cannot score", cut, fix)


def _ignored_around(labels: Sequence[str]) -> list[str]:
    """Return patterns for the markup and full stops around a label that cannot be part of one."""
    ends = {character for label in labels for character in (label[0], label[-1])}
    before = "".join(mark for mark in _MARKUP if mark not in ends)
    stems = {label.lower().rstrip(f"{before}.") for label in labels}
    after = f"{before}." if len(stems - {""}) == len(labels) else before
    return [*([f"^[{before}]+"] if before else []), *([f"[{after}]+$"] if after else [])]


def _as_literal(text: str) -> str:
    """Return a Jinja template that renders as `text`."""
    return _JINJA_OPENING.sub("{{ '{' }}", text)

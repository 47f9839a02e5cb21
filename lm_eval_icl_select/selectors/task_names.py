"""The names of tasks that have a selector, and the messages for unknown names."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches

from lm_eval_icl_select.selectors import SELECTORS


def task_name(template: str, selector: str) -> str:
    """Return a name such as `trec_search`, or `piqa+search` for the template `piqa+`."""
    return template + selector if template.endswith("+") else f"{template}_{selector}"


def tag_name(template: str) -> str:
    """Return the lm-eval tag that groups a template's tasks."""
    return f"icl_{template}"


def explain_unknown(name: str, templates: Collection[str]) -> str:
    """Return the error message for an unknown task, with the closest known name."""
    matches = [template for template in templates if name.startswith(f"{template}_")]
    if template := max(matches, key=len, default=None):
        return f"In {name}: {explain_unknown_selector(name.removeprefix(f'{template}_'))}"
    tasks = [task_name(template, selector) for template in templates for selector in SELECTORS]
    return (
        f"Unknown task {name!r}.{_suggestion(name, tasks)} A task is TEMPLATE_SELECTOR, with a "
        f"template from {', '.join(sorted(templates))} and a selector from {', '.join(SELECTORS)}. "
        "Or it is TASK+SELECTOR, for any task or group that lm_eval has."
    )


def explain_unknown_selector(name: str) -> str:
    """Return the error message for an unknown selector, with the closest known name."""
    choices = ", ".join(SELECTORS)
    return f"Unknown selector {name!r}.{_suggestion(name, SELECTORS)} Choose from {choices}."


def _suggestion(name: str, known: Collection[str]) -> str:
    closest = get_close_matches(name, known, n=1)
    return f" Did you mean {closest[0]}?" if closest else ""

"""One-line errors in place of tracebacks, for the stock `lm_eval` command only.

A program that uses the Python API keeps its own `sys.excepthook`.
"""

from __future__ import annotations

import fnmatch
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType

from lm_eval_icl_select.errors import IclSelectError

_TASK_OR_BACKEND = ("lm_eval_icl_select.harness.task", "lm_eval_icl_select.engine.")


@cache
def print_our_errors_briefly() -> None:
    """If an `IclSelectError` ends the command, print only its message."""
    _replace_traceback(lambda error: str(error) if isinstance(error, IclSelectError) else None)


@cache
def explain_at_exit(problem: str) -> None:
    """Print `problem` in place of the traceback if `lm_eval` fails on one of our names.

    This is for an lm-eval that could not be patched, and so rejects our names as unknown.
    """
    _replace_traceback(lambda error: problem if _is_about_us(error) else None)


def _replace_traceback(message_for: Callable[[BaseException], str | None]) -> None:
    """In `lm_eval`, print `message_for(error)` for an uncaught error, unless it is None."""
    # The command is `python PATH/lm_eval`, or `python [-u] -m lm_eval`.
    if not any(Path(word).name in ("lm_eval", "lm-eval") for word in sys.orig_argv[1:4]):
        return
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(Exception):  # The program's own error must be shown whatever happens here.
            if message := message_for(error):
                print(f"\nError: {message}", file=sys.stderr)
                return
        previous(kind, error, trace)

    sys.excepthook = hook


def _is_about_us(error: BaseException) -> bool:
    """Return whether our code raised the error, or lm-eval rejected one of our names with it."""
    if _comes_from_ours(error):
        return True
    if not isinstance(error, KeyError | ValueError):
        return False
    raised_in = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    if not raised_in.f_globals["__name__"].startswith("lm_eval."):
        return False
    words = re.findall(r"[\w+*-]+", str(error))
    return "-shared'" in str(error) or any(map(_is_our_task, words))


def _is_our_task(name: str) -> bool:
    from lm_eval_icl_select.selectors import SELECTORS
    from lm_eval_icl_select.selectors.task_names import tag_name, task_name

    base, _, selector = name.rpartition("+")
    if base:
        return bool(fnmatch.filter(SELECTORS, selector))
    names = {task_name(template, end) for template in _templates() for end in ("*", *SELECTORS)}
    return name.startswith(tag_name("paper_")) or name in (*names, *map(tag_name, _templates()))


@cache
def _templates() -> list[str]:
    import yaml

    from lm_eval_icl_select._util.folders import TASK_CONFIGS

    paths = TASK_CONFIGS.glob("*.yaml")
    return [yaml.load(path.read_bytes(), yaml.BaseLoader)["icl"]["name"] for path in paths]


def _comes_from_ours(error: BaseException | None) -> bool:
    """Return whether our task class or backend raised the error. A YAML may name either."""
    if error is None:
        return False
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = any(name.startswith(_TASK_OR_BACKEND) for name in modules)
    return is_ours or _comes_from_ours(error.__cause__)

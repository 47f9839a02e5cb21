"""What the command shows of the log."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lm_eval_icl_select.collect.crew import is_leader
from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.log import logger


def _is_not_about_a_request(record: logging.LogRecord) -> bool:
    return "Task exception was never retrieved" not in str(record.msg)


@contextmanager
def showing_logs(model_args: Mapping[str, Any]) -> Iterator[None]:
    """Show our lines and lm-eval's warnings, each once, and with no secret in them."""
    shown: set[str] = set()
    stream = sys.stderr

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            from tqdm import tqdm

            line = redact(record.getMessage(), model_args)
            # A comparison would say "using FILE" for each of its hundreds of evaluations.
            if line not in shown and not getattr(record, "for_lm_eval", False):
                shown.add(line)
                tqdm.write(line, file=stream)

    handler, harness = Handler(), logging.getLogger("lm_eval")
    level, propagate = logger.level, harness.propagate
    logger.setLevel(logging.INFO if is_leader() else logging.ERROR)
    harness.addHandler(handler)
    # When one request fails for good, asyncio prints a traceback for each of those beside it.
    logging.getLogger("asyncio").addFilter(_is_not_about_a_request)
    harness.propagate = False
    try:
        yield
    finally:
        logger.setLevel(level)
        harness.removeHandler(handler)
        harness.propagate = propagate

"""What the command shows of the log, and how its output is encoded."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select._util.workers import is_main_process


@contextmanager
def _escaping_unencodable_output() -> Iterator[None]:
    """Print what the output's encoding lacks as an escape. On Windows, a file is not UTF-8."""
    streams = [
        (stream, stream.errors)
        for stream in (sys.stdout, sys.stderr)
        if isinstance(stream, io.TextIOWrapper)
    ]
    for stream, _ in streams:
        stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        for stream, errors in streams:
            stream.reconfigure(errors=errors)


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
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    harness.addHandler(handler)
    harness.propagate = False
    try:
        with _escaping_unencodable_output():
            yield
    finally:
        logger.setLevel(level)
        harness.removeHandler(handler)
        harness.propagate = propagate

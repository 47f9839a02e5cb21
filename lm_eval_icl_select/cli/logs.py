"""Logging and output encoding for the command line."""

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
    """Print a backslash escape for each character that stdout or stderr cannot encode.

    On Windows, output that is redirected to a file is not UTF-8.
    """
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
    """Print this package's log and lm-eval's warnings, each line once, with secrets masked."""
    shown: set[str] = set()
    stream = sys.stderr

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            from tqdm import tqdm

            line = redact(record.getMessage(), model_args)
            # Skip lines meant for lm_eval: `compare` would say "using FILE" hundreds of times.
            if line not in shown and not getattr(record, "for_lm_eval", False):
                shown.add(line)
                tqdm.write(line, file=stream)

    handler, lm_eval_logger = Handler(), logging.getLogger("lm_eval")
    level, propagate = logger.level, lm_eval_logger.propagate
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    lm_eval_logger.addHandler(handler)
    lm_eval_logger.propagate = False
    try:
        with _escaping_unencodable_output():
            yield
    finally:
        logger.setLevel(level)
        lm_eval_logger.removeHandler(handler)
        lm_eval_logger.propagate = propagate

"""The conversion of any backend failure into one `ModelError`, with secrets redacted."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select.errors import IclSelectError, ModelError

CHECK_THE_SERVER = "Check the server, then run the same command again. What was stored is kept."
# The modules of lm-eval that log a server's URL or its reply.
_REQUEST_LOGGERS = (
    "models.api_models",
    "models.gguf",
    "models.litellm_llms",
    "models.openai_completions",
    "utils",
)


@contextmanager
def as_model_error(summary: str, next_step: str, model_args: Mapping[str, Any]) -> Iterator[None]:
    """Re-raise third-party exceptions in the block as `ModelError`, and redact lm-eval's logs.

    Backends may raise anything, and their messages may quote a URL or an API key.

    Args:
        summary: The message's first sentence, which says what failed.
        next_step: The message's last line, which says what the user can do.
        model_args: The backend's arguments, whose secrets are redacted.
    """

    def without_secrets(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage(), model_args), ()
        return True

    loggers = [logging.getLogger(f"lm_eval.{name}") for name in _REQUEST_LOGGERS]
    for logger in loggers:
        logger.addFilter(without_secrets)
    try:
        yield
    except IclSelectError:
        raise
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}", model_args)
        raise ModelError(f"{summary}. {cause}\n{next_step}") from None
    finally:
        for logger in loggers:
            logger.removeFilter(without_secrets)

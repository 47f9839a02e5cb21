"""Report a failure of someone else's code as one error, with no secret in it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.errors import IclSelectError, ModelError


@contextmanager
def foreign_errors(what: str, next_step: str, model_args: Mapping[str, Any]) -> Iterator[None]:
    """Backends raise anything, and their messages may quote a URL or a key."""

    def without_secrets(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage(), model_args), ()
        return True

    # It logs each failed request, headers and all.
    api_logger = logging.getLogger("lm_eval.models.api_models")
    api_logger.addFilter(without_secrets)
    try:
        yield
    except IclSelectError:
        raise
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}", model_args)
        raise ModelError(f"{what}. {cause}\n{next_step}") from None
    finally:
        api_logger.removeFilter(without_secrets)

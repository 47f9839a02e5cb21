"""Rendering a prompt file's templates as lm-eval does, but in Jinja's sandbox."""

from __future__ import annotations

import functools
import re

from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment


def _regex_replace(string: str, pattern: str, repl: str, count: int = 0) -> str:
    return re.sub(pattern, repl, string, count=count)


# The settings and the one filter of `lm_eval.utils.env`. It has no loader, so it reads no file.
ENVIRONMENT = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
ENVIRONMENT.filters["regex_replace"] = _regex_replace

compiled = functools.lru_cache(256)(ENVIRONMENT.from_string)

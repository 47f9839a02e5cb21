"""Read `--model_args` and `--metadata` exactly as `lm_eval` does.

This file uses a private module of lm-eval. tests/harness/test_lm_eval_contract.py pins it.
"""

from __future__ import annotations

import argparse
import logging
from typing import Any, NoReturn

from lm_eval_icl_select.harness.compatibility import version_problem


class KeyValueAction(argparse.Action):
    """An argparse action for `key=value` lists, which never prints the values."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        if unsupported := version_problem():
            parser.exit(1, f"Error: {unsupported}\n")
        # Here, because another version of lm-eval may not have it.
        from lm_eval._cli.utils import MergeDictAction

        problem = f"--{self.dest} takes key=value pairs joined by commas, or a JSON object"

        class RedactingParser:
            # lm-eval's own message quotes the text, which may hold an API key.
            def error(self, _message: str) -> NoReturn:
                parser.error(problem)

        # It also logs both values of a key that is given twice.
        lm_eval_logger = logging.getLogger("lm_eval._cli.utils")
        was_disabled, lm_eval_logger.disabled = lm_eval_logger.disabled, True
        try:
            MergeDictAction(self.option_strings, self.dest)(RedactingParser(), *args, **kwargs)
        except (ValueError, argparse.ArgumentTypeError):
            parser.error(problem)
        finally:
            lm_eval_logger.disabled = was_disabled

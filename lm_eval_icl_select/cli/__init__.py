"""The `icl-select` command line: it parses flags, runs a command and returns an exit code."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import is_main_process, leave_process_group, process_count
from lm_eval_icl_select.cli.flags import parse
from lm_eval_icl_select.cli.logs import showing_logs
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.harness.registration import register

_SINGLE_PROCESS_COMMANDS = ("init", "export", "study", "report", "list", "clean")
_COMMANDS_WITHOUT_LM_EVAL = ("init", "report", "list", "clean")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `icl-select` with the arguments `argv`, or with those of the process.

    Returns:
        The exit code: 0 on success, 1 after an error and 130 after Ctrl-C. A malformed flag
        raises `SystemExit` with code 2.
    """
    flags = parse(argv)
    if process_count() > 1 and (flags.command in _SINGLE_PROCESS_COMMANDS or flags.dry_run):
        if not is_main_process():
            return 0
        leave_process_group()
    try:
        return _run(flags)
    except IclSelectError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = " Progress is saved: run the same command to resume."
        print(f"\nStopped.{'' if flags.command in ('list', 'clean') else advice}", file=sys.stderr)
        return 130


def _run(flags: Namespace) -> int:
    """Run the command. Modules are imported late, so that it waits only for those it needs."""
    if flags.command not in _COMMANDS_WITHOUT_LM_EVAL:
        if is_main_process():
            print("Loading lm-eval and its libraries...", file=sys.stderr)
        register()
    if flags.command in ("list", "clean"):
        from lm_eval_icl_select.cli.housekeeping import HANDLERS
    else:
        from lm_eval_icl_select.cli.handlers import HANDLERS
    warnings: list[str] = []
    if flags.config:
        from lm_eval_icl_select.cli.config import apply_config

        flags, warnings = apply_config(flags)
    with showing_logs(flags.model_args or {}):
        for warning in warnings:
            logger.warning(warning)
        return HANDLERS[flags.command](flags)

"""The `icl-select` command line: it parses flags, runs a command and returns an exit code."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from lm_eval_icl_select._util.workers import is_main_process, leave_process_group, process_count
from lm_eval_icl_select.cli.flags import parse
from lm_eval_icl_select.cli.logs import showing_logs
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.harness.registration import register

_SINGLE_PROCESS_COMMANDS = ("init", "export", "study", "report")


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
        if flags.command not in ("init", "report"):
            if is_main_process():
                print("Loading lm-eval and its libraries...", file=sys.stderr)
            register()
        # Imported late, so that `--help` and a malformed flag do not wait for SciPy.
        from lm_eval_icl_select.cli.handlers import HANDLERS

        with showing_logs(flags.model_args or {}):
            return HANDLERS[flags.command](flags)
    except IclSelectError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. Progress is saved: run the same command to resume.", file=sys.stderr)
        return 130

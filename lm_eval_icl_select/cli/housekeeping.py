"""The handlers of `list` and `clean`. They load neither lm-eval nor SciPy, to answer at once."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields

from lm_eval_icl_select.analysis.text import pluralize, printable
from lm_eval_icl_select.cli import inventory_tables as tables
from lm_eval_icl_select.cli.flag_types import spec_fields
from lm_eval_icl_select.cli.terminal import show_notes, show_text_table
from lm_eval_icl_select.commands.clean import Cleanup, clean
from lm_eval_icl_select.commands.listing import list_runs
from lm_eval_icl_select.core.housekeeping_specs import CleanSpec, ListSpec
from lm_eval_icl_select.storage.inventory import StoredFile

_KEPT_BY_STATUS = {
    "unfinished": "unfinished work, which --unfinished would delete",
    "cache": "cached embeddings, which --embeddings would delete",
    "unreadable": "unreadable",
}


def _list(flags: Namespace) -> int:
    listing = list_runs(ListSpec(**spec_fields(ListSpec, flags)))
    files = listing.files
    if flags.json:
        names = [field.name for field in fields(StoredFile) if field.repr]
        records = [{name: getattr(file, name) for name in names} for file in files]
        print(json.dumps({"format": 1, "dir": listing.dir, "files": records}, default=str))
    elif flags.files:
        print(*tables.file_lines(files), sep="\n")
    else:
        print(f"{listing.dir}: {tables.amount(files)}")
        for table in filter(None, (tables.score_table(files), tables.disk_table(files))):
            show_text_table(table)
        notes = ["Add --files for every file's path, or --models or --tasks to see fewer."]
        if replaced := [file for file in files if file.status == "replaced"]:
            notes.append(f"icl-select clean would delete {tables.amount(replaced)}.")
        show_notes(notes)
    _warn_of_unreadable(files)
    return 0


def _clean(flags: Namespace) -> int:
    spec = CleanSpec(**spec_fields(CleanSpec, flags))

    def confirm(plan: Cleanup) -> bool:
        print(f"To delete from {plan.dir}: {tables.amount(plan.files)}")
        if flags.files or len(plan.files) <= tables.MAX_ROWS:
            print("", *tables.file_lines(plan.files, plan.dir), "", sep="\n")
        else:
            show_text_table(tables.disk_table(plan.files))
            print("Add --files for every file's path.")
        _show_kept(plan, spec)
        return spec.yes or _ask(plan.files)

    cleanup = clean(spec, confirm)
    if cleanup.deleted:
        print(f"Deleted {tables.amount(cleanup.files)}.")
    elif cleanup.files:
        print("Nothing was deleted. To delete without being asked, add --yes.")
    else:
        _show_kept(cleanup, spec)
        print(f"There is nothing to delete in {cleanup.dir}.")
    return 0


HANDLERS: dict[str, Callable[[Namespace], int]] = {"list": _list, "clean": _clean}


def _ask(files: Sequence[StoredFile]) -> bool:
    """Ask whether to delete `files`. With no terminal, the answer is no."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    in_use = sum(file.status == "in use" for file in files)
    warning = f", {in_use:,} of them in use" if in_use else ""
    try:
        answer = input(f"Delete {pluralize(len(files), 'file')}{warning}? [y/N] ")
    except EOFError:
        return False
    return answer.strip().lower() in ("y", "yes")


def _show_kept(plan: Cleanup, spec: CleanSpec) -> None:
    """Say what is kept that the user may expect to go, and which flag would delete it."""

    def description(file: StoredFile) -> str:
        if file.model in plan.busy_models:
            return f"another command is writing a log of {file.model}"
        if file.protected:
            return f"protected ({file.protected})"
        if spec.all:
            return "needed by the remaining files"
        return _KEPT_BY_STATUS.get(file.status, "in use or needed")

    for text, files in tables.grouped(plan.kept, description).items():
        show_notes([f"Keeping {tables.amount(files)}: {text}."])
    _warn_of_unreadable(plan.kept)


def _warn_of_unreadable(files: Sequence[StoredFile]) -> None:
    sys.stdout.flush()
    for file in files:
        if file.status == "unreadable":
            print(f"Warning: {printable(file.reason)}", file=sys.stderr)

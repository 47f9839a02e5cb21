"""`icl-select list`: what a run directory holds, and which score files are in use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lm_eval_icl_select.core.housekeeping_specs import ListSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.inventory import StoredFile, read_inventory
from lm_eval_icl_select.storage.retention import assign_status
from lm_eval_icl_select.storage.store import Store

_MAX_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Listing:
    """The result of `list_runs`."""

    dir: Path
    """The run directory."""
    files: list[StoredFile]
    """The files of the requested models and tasks, each with its status."""


def list_runs(spec: ListSpec | None = None) -> Listing:
    """List the stored files, and say which are in use. This writes nothing and needs no model.

    Args:
        spec: The run directory, and the models and tasks to list. Default: all of `icl_runs`.

    Returns:
        The files. One that is damaged or too new is listed with the status `unreadable`.

    Raises:
        UsageError: The folder is not a run directory, or a model or task is not in it.
        StorageError: One of its folders cannot be opened.

    Example:
        >>> paths = [file.path for file in list_runs().files if file.status == "in use"]
    """
    spec = spec or ListSpec()
    store = Store(spec.dir)
    return Listing(store.root, matching_files(stored_files(store), spec))


def stored_files(store: Store) -> list[StoredFile]:
    """Return all the files with their status, or raise `UsageError` if none is this package's."""
    files = read_inventory(store)
    if not any(file.model_hash or file.kind == "embeddings" for file in files):
        fix = "Run icl-select score first, or pass the --dir that it used."
        if nested := min(store.root.glob("*/scores"), default=None):
            fix = f"Did you mean --dir {nested.parent}?"
        raise UsageError(f"There are no files of icl-select in {store.root}. {fix}")
    assign_status(files)
    return files


def matching_files(files: Sequence[StoredFile], spec: ListSpec) -> list[StoredFile]:
    """Return the files of the spec's models and tasks. A name that matches none is an error."""
    of_models = _matching(files, spec.model_patterns, "model", _model_names)
    return _matching(of_models, spec.task_patterns, "task", _task_namer(files))


def _matching(
    files: Sequence[StoredFile],
    patterns: Sequence[str],
    noun: str,
    names_of: Callable[[StoredFile], Iterable[str | None]],
) -> list[StoredFile]:
    if not patterns:
        return list(files)
    names = {file: set(filter(None, names_of(file))) for file in files}
    known, wanted = set[str]().union(*names.values()), set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            stored = sorted({getattr(file, noun) for file in files} - {None})
            more = " and others" if len(stored) > _MAX_NAMES_SHOWN else ""
            raise UsageError(
                f"No stored {noun} matches {pattern!r}. Choose from "
                f"{', '.join(stored[:_MAX_NAMES_SHOWN])}{more}."
            )
        wanted |= matches
    return [file for file in files if names[file] & wanted]


def _model_names(file: StoredFile) -> list[str | None]:
    """Return the names that select a file's model. Several checkpoints may share a name."""
    name = (file.model or "").removesuffix(f" ({file.model_hash})")
    return [file.model, name, file.model_hash]


def _task_namer(files: Sequence[StoredFile]) -> Callable[[StoredFile], list[str | None]]:
    """Return a function that gives the task and group names that select a file."""
    tasks_by_run: dict[str, list[str | None]] = defaultdict(list)
    groups: dict[object, set[str]] = defaultdict(set)
    for file in files:
        if file.group:
            groups[file.template].add(file.group.rpartition("+")[0] or file.group)
        for run in file.runs if file.kind == "scores" else ():
            tasks_by_run[run] += [file.task, file.group]

    def names_of(file: StoredFile) -> list[str | None]:
        # A damaged file has only its task's name.
        template = file.template or (file.task or "").rpartition("+")[0]
        names = [file.task, file.group, template.removesuffix("+"), *groups[file.template]]
        return names + (tasks_by_run[file.runs[0]] if file.kind == "log" else [])

    return names_of

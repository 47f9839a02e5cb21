"""The inventory of a run directory: one record for each stored file, read without a model.

storage/retention.py then decides which of the files are still needed.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.identity import ModelIdentity, model_names
from lm_eval_icl_select.errors import IclSelectError, NewerFormatError, StorageError
from lm_eval_icl_select.storage.flags_file import read_flags
from lm_eval_icl_select.storage.result_file import read_result
from lm_eval_icl_select.storage.run_log import FORMAT as LOG_FORMAT
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.score_file import ScoreFile, read_scores
from lm_eval_icl_select.storage.store import Store, file_name, read_reference
from lm_eval_icl_select.storage.study_file import read_study

Kind = Literal["scores", "log", "result", "study", "flags", "answers", "embeddings", "other"]
Status = Literal["in use", "needed", "unfinished", "replaced", "cache", "unreadable", "not ours"]

_MODEL = r"(?P<model>[^/]+)-(?P<model_hash>[0-9a-f]{8})"
_RUN = r"(?P<template>[^/]+)-(?P<run_kind>[a-z_]+)-(?P<run>[0-9a-f]{16})"
# Each kind's path in the run directory. As in `Store`, a JSON file may have been renamed.
_PATHS: dict[Kind, re.Pattern[str]] = {
    "log": re.compile(rf"logs/{_MODEL}/{_RUN}\.sqlite"),
    "scores": re.compile(rf"scores/(?:{_MODEL}|[^/]+)/(?P<task>[^/]+)/[^./][^/]*\.json"),
    "result": re.compile(rf"results/(?:{_MODEL}|[^/]+)/(?P<task>[^/]+)/[^./][^/]*\.json"),
    "study": re.compile(rf"studies/(?:{_MODEL}|[^/]+)/(?P<template>[^/]+)/[^./][^/]*\.json"),
    "flags": re.compile(rf"logs/{_MODEL}/(?P<template>[^/]+)-flags\.json"),
    "answers": re.compile(rf"logs/{_MODEL}/(?P<template>[^/]+)-answers\.json"),
    "embeddings": re.compile(r"embeddings/(?:[0-9a-f]{16}\.sqlite|locks/[0-9a-f]{2}\.lock)"),
}
_OUR_JSON_NAME = re.compile(r"(k\d+|[a-z]+)-[0-9a-f]{8,16}(-pooled)?\.json")
# The endings of the files that belong to a log or a JSON file of the same stem.
_COMPANION_ENDING = re.compile(r"(\.lock|\.damaged|\.sqlite-journal|(\.\d+)?\.tmp)$")
_STUDY_ENDING = re.compile(r"(\.svg|\.pdf|(-findings|-examples)?\.csv)$")
_SQLITE_HEADER = struct.Struct(">16sH10xI28xI")
_NOT_OURS = "this package did not write it"
_DEPTHS = {"scores": 3, "results": 3, "studies": 3, "logs": 2, "embeddings": 2}


class ScoreRecord(NamedTuple):
    """What decides whether a score file is needed. The examples are dropped, to save memory."""

    scores: ScoreFile
    """The file's content, without `examples`, `dev_rows` and `prompt`."""
    selection_hash: str
    pool_hash: str


@dataclass(eq=False)
class StoredFile:
    """One file of a run directory. A field is None if it does not apply to the file's kind."""

    path: Path
    """The file's path."""
    kind: Kind
    """What the file holds. `other` is a file or folder that this package did not write."""
    bytes: int
    """The size on disk, including `companions`."""
    status: Status = "needed"
    """Whether the file is still needed. Only a `replaced` file is deleted by default."""
    reason: str = ""
    """Why the file has that status, or why it cannot be read."""
    model: str | None = None
    """The model's name, followed by `model_hash` if another stored model has the same name."""
    model_hash: str | None = None
    """The eight hex digits that end the name of the model's folders."""
    task: str | None = None
    """The task with its selector, for a score file or a result."""
    template: str | None = None
    """The task without its selector, as it is written in file names."""
    group: str | None = None
    """The group that the task was requested through."""
    num_fewshot: int | None = None
    """The number of examples in a prompt, k."""
    pool: int | None = None
    """The number of examples in a score file's pool."""
    dev: int | None = None
    """The number of rows in a score file's dev set."""
    subsets: int | None = None
    """The number of random subsets behind a score file."""
    tokens: int | None = None
    """The tokens that a score file's runs cost."""
    requests: int | None = None
    """The requests that a score file's runs cost, if they were counted."""
    run_kind: str | None = None
    """The kind of a run log, such as `subsets` or `prompts`."""
    runs: list[str] = field(default_factory=list)
    """A log's run id, or the ids of the runs behind a score file."""
    created: datetime | None = None
    """When a score file, result or study was written."""
    companions: list[Path] = field(default_factory=list)
    """The files that go with this one, such as a log's lock or a study's CSV files."""
    protected: str | None = None
    """Why `clean` never deletes the file, even with `--all`. None if it may."""
    record: ScoreRecord | None = field(default=None, repr=False)
    tested: frozenset[str] = field(default=frozenset(), repr=False)
    """The `selection_hash` of each score file that a result or a study used."""
    modified: float = field(default=0.0, repr=False)

    @property
    def chapter(self) -> tuple[str | None, str | None]:
        """The model and the template, whose selectors share run logs, flags and answers."""
        return self.model_hash, self.template


def read_inventory(store: Store) -> list[StoredFile]:
    """Return the files in the store's own folders, including those that cannot be read."""
    found = [
        item for name, depth in _DEPTHS.items() for item in _walk(store.root / name, name, depth)
    ]
    link_targets = {os.path.realpath(entry) for _, entry, is_linked in found if is_linked}
    by_stem: dict[str, StoredFile] = {}
    names: dict[str, str] = {}
    unmatched, files = [], []
    for relative, entry, is_linked in found:
        if (file := _unread_file(relative, entry)) is None:
            unmatched.append((relative, entry))
            continue
        if is_linked or (link_targets and os.path.realpath(entry) in link_targets):
            file.protected = "a symbolic link leads to it"
        files.append(file)
        by_stem[relative.rpartition(".")[0]] = file
        try:
            if name := _read(file):
                names.setdefault(file.model_hash or "", name)
        except IclSelectError as error:
            file.status, file.reason = "unreadable", str(error)
            if file.model_hash is None:  # Such as another tool's `results` folder.
                file.kind, file.task, file.template = "other", None, None
                file.status, file.protected = "not ours", _NOT_OURS
            elif isinstance(error, NewerFormatError):
                file.protected = "a newer release wrote it"
    for relative, entry in unmatched:
        ending = _STUDY_ENDING if relative.startswith("studies/") else _COMPANION_ENDING
        stem, is_companion = ending.subn("", relative, count=1)
        size, _ = _size_and_time(entry)
        if is_companion and (owner := by_stem.get(stem)):
            owner.companions.append(owner.path.with_name(entry.name))
            owner.bytes += size
        else:
            files.append(StoredFile(Path(entry), "other", size, "not ours", protected=_NOT_OURS))
    _name_models(files, names)
    return files


def _walk(
    folder: Path, relative: str, depth: int, is_linked: bool = False
) -> Iterator[tuple[str, os.DirEntry[str], bool]]:
    """Yield each entry down to `depth`, with its relative path and whether a link led to it."""
    if not folder.is_dir():
        return
    is_linked = is_linked or folder.is_symlink()
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        # Its score files may be all that keeps some logs.
        raise StorageError(f"Cannot read {folder}: {error.strerror}. Make it readable.") from error
    for entry in entries:
        if depth > 1 and entry.is_dir():
            yield from _walk(Path(entry), f"{relative}/{entry.name}", depth - 1, is_linked)
        else:
            yield f"{relative}/{entry.name}", entry, is_linked or entry.is_symlink()


def _unread_file(relative: str, entry: os.DirEntry[str]) -> StoredFile | None:
    """Return what the path alone says about a file, or None if it is not one of our paths."""
    for kind, pattern in _PATHS.items():
        if match := pattern.fullmatch(relative):
            parts, (size, modified) = match.groupdict(), _size_and_time(entry)
            runs = [parts.pop("run")] if kind == "log" else []
            fields: dict[str, Any] = {**parts, "runs": runs, "modified": modified}
            return StoredFile(Path(entry), kind, size, **fields)
    return None


def _size_and_time(entry: os.DirEntry[str]) -> tuple[int, float]:
    try:
        return entry.stat().st_size, entry.stat().st_mtime
    except OSError:  # It is a broken link, or a running command has just removed it.
        return 0, 0.0


def _read(file: StoredFile) -> str | None:
    """Fill in `file` from its content, and return the model's name if the content has it."""
    if file.kind in ("scores", "result", "study") and not (
        file.model_hash and _OUR_JSON_NAME.fullmatch(file.path.name)
    ):
        file.protected = "it was renamed or copied here"
    model: ModelIdentity | None = None
    match file.kind:
        case "scores":
            model = _read_scores(file)
        case "result":
            result = read_result(file.path)
            file.task, file.template = result.task, file_name(result.setting.template)
            file.group = result.group.name if result.group else None
            file.num_fewshot, file.created = result.setting.num_fewshot, result.updated
            file.tested = frozenset(run.scores for _, run in result.all_evaluations)
            file.model_hash = result.setting.model_key[:8]
            return result.model
        case "study":
            study = read_study(file.path)
            model, file.template, file.created = (
                study.model,
                file_name(study.template),
                study.created,
            )
            file.num_fewshot, file.tested = (
                max(study.num_fewshot, default=None),
                frozenset(study.scores),
            )
        case "log":
            _check_log(file)
        case "flags":
            read_flags(file.path)
        case "answers":
            model = read_reference(file.path).model
    if model is None:
        return None
    file.model_hash = model.key[:8]
    return str(model)


def _read_scores(file: StoredFile) -> ModelIdentity:
    scores = read_scores(file.path).scores
    made = scores.made
    if scores.task.isascii() and file.task != file_name(scores.task):
        file.status, file.protected = "not ours", "lm_eval does not look for it in this folder"
    file.task, file.template = scores.task, file_name(scores.template_name)
    file.group, file.num_fewshot, file.created = made.part_of, scores.num_fewshot, scores.created
    file.pool, file.dev, file.subsets = made.pool, made.dev, made.subsets
    file.tokens, file.requests, file.runs = made.tokens, made.requests, made.runs
    pool_hash = digest(sorted(example.id for example in scores.examples))
    brief = scores.model_copy(update={"examples": [], "dev_rows": {}, "prompt": None})
    file.record = ScoreRecord(brief, scores.selection_hash, pool_hash)
    return scores.identity


def _check_log(file: StoredFile) -> None:
    """Raise if a log cannot be opened. Opening is slow, so one that starts as it should is not."""
    with suppress(OSError, struct.error), file.path.open("rb") as database:
        magic, page_size, pages, version = _SQLITE_HEADER.unpack(database.read(_SQLITE_HEADER.size))
        if (magic, page_size * pages, version) == (b"SQLite format 3\0", file.bytes, LOG_FORMAT):
            return
    with read_log(file.path):
        pass


def _name_models(files: list[StoredFile], names: dict[str, str]) -> None:
    """Give each file its model's unique name. A model with only logs is named after its folder."""
    for file in files:
        if file.model_hash and file.model:
            names.setdefault(file.model_hash, file.model.replace("__", "/"))
    unique_names = model_names(names)
    for file in files:
        file.model = unique_names.get(file.model_hash or "")

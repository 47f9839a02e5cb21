"""`icl-select clean`: delete the stored files that are no longer needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select.commands.listing import matching_files, stored_files
from lm_eval_icl_select.core.housekeeping_specs import CleanSpec
from lm_eval_icl_select.errors import LockError, StorageError
from lm_eval_icl_select.storage.inventory import StoredFile
from lm_eval_icl_select.storage.retention import assign_status
from lm_eval_icl_select.storage.run_log import check_not_locked
from lm_eval_icl_select.storage.store import Store


@dataclass(frozen=True)
class Cleanup:
    """The result of `clean`."""

    dir: Path
    """The run directory."""
    files: list[StoredFile]
    """The files that were deleted, or that would be."""
    kept: list[StoredFile]
    """The other files of the requested models and tasks."""
    busy_models: list[str]
    """The models whose files are all kept, because another command is writing their logs."""
    deleted: bool = False
    """Whether `files` were deleted."""

    @property
    def bytes(self) -> int:
        """The space that deleting `files` frees."""
        return sum(file.bytes for file in self.files)


def clean(
    spec: CleanSpec | None = None, confirm: Callable[[Cleanup], bool] | None = None
) -> Cleanup:
    """Find the files that are no longer needed, and delete them if that is confirmed.

    Args:
        spec: The run directory and what to delete. Default: the replaced files in `icl_runs`.
        confirm: A function that is shown what would be deleted, and returns whether to go ahead.
            Without it, `spec.yes` decides.

    Returns:
        The files, and whether they were deleted.

    Raises:
        UsageError: The folder is not a run directory, or a model or task is not in it.
        StorageError: A file cannot be locked or deleted.

    Example:
        >>> freed = clean(CleanSpec(yes=True)).bytes
    """
    spec = spec or CleanSpec()
    plan = _plan(spec)
    if not plan.files or not (confirm(plan) if confirm else spec.yes):
        return plan
    if confirm and not spec.yes:
        # While the user was deciding, another command may have put a file back in use.
        plan = _plan(spec, confirmed={file.path for file in plan.files})
    # Logs go first: after an interruption, their score files are still known to be replaced.
    for file in sorted(plan.files, key=lambda file: file.kind != "log"):
        _delete(file, plan.dir)
    return replace(plan, deleted=True)


def _plan(spec: CleanSpec, confirmed: Collection[Path] | None = None) -> Cleanup:
    """Return what `spec` would delete now, leaving out any file that is not `confirmed`."""
    store = Store(spec.dir)
    files = stored_files(store)
    matching = matching_files(files, spec)
    deletable = [file for file in matching if not file.protected]
    if spec.all:
        doomed = _all_of(deletable, files)
    else:
        statuses = ("replaced", "unfinished") if spec.unfinished else ("replaced",)
        doomed = {file for file in deletable if file.status in statuses}
    if spec.embeddings:  # The cache belongs to no one model or task.
        doomed |= {file for file in files if file.kind == "embeddings" and not file.protected}
    if confirmed is not None:
        doomed = {file for file in doomed if file.path in confirmed}
    affected = {file.model for file in doomed}
    busy = {file.model for file in files if file.model in affected and _is_locked(file)}
    doomed = {file for file in doomed if file.model not in busy}
    # Whatever the flags, a score file that stays keeps its logs.
    runs = {run for file in files if file.record and file not in doomed for run in file.runs}
    doomed -= {file for file in doomed if file.kind == "log" and file.runs[0] in runs}
    return Cleanup(
        dir=store.root,
        files=[file for file in files if file in doomed],
        kept=[file for file in matching if file not in doomed],
        busy_models=sorted(filter(None, busy)),
    )


def _all_of(matching: Sequence[StoredFile], files: Sequence[StoredFile]) -> set[StoredFile]:
    """Return the matching files, apart from the logs and records that the others still need."""
    doomed = {file for file in matching if file.kind in ("scores", "result", "study")}
    statuses = {file: (file.status, file.reason) for file in files}
    assign_status([file for file in files if file not in doomed])
    doomed |= {
        file for file in matching if file.kind == "log" and file.status not in ("in use", "needed")
    }
    for file, (status, reason) in statuses.items():  # The user is shown what each file is now.
        file.status, file.reason = status, reason
    # These serve all of a template's selectors, so they go with its last other file.
    records = {
        file for file in matching if file.kind in ("flags", "answers") or file.run_kind == "prompts"
    }
    remaining = {file.chapter for file in files if file not in doomed and file not in records}
    return doomed | {file for file in records if file.chapter not in remaining}


def _is_locked(file: StoredFile) -> bool:
    """Whether the file is a log that another command is writing."""
    if file.kind == "log" and file.path.with_suffix(".lock") in file.companions:
        try:
            check_not_locked(file.path)
        except LockError:
            raise
        except StorageError as error:
            if error.__cause__:  # The lock could not be tried, as in a read-only folder.
                raise
            return True
    return False


def _delete(file: StoredFile, root: Path) -> None:
    """Delete a file with its companions, and then any folders that this leaves empty."""
    lock = file.path.with_suffix(".lock")
    with locked(file.path, wait=False) if file.kind == "log" else nullcontext():
        for path in (file.path, *file.companions):
            try:
                if path != lock:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise StorageError(
                    f"Cannot delete {path}: {error.strerror}. Make its folder writable, and run "
                    "the same command again."
                ) from error
    with suppress(OSError):
        lock.unlink(missing_ok=True)  # Only now, because Windows cannot delete an open file.
        # A model's folder, even an empty one, tells other commands that the model is stored.
        for folder in file.path.relative_to(root).parents[:-2]:
            (root / folder).rmdir()

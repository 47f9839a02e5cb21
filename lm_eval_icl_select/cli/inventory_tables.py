"""The tables of `list` and `clean`, which fold their rows to stay short for any number of files."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.filesize import decimal

from lm_eval_icl_select.analysis.text import TextTable, pluralize, printable, short_count
from lm_eval_icl_select.storage.inventory import StoredFile

MAX_ROWS = 60
"""The number of rows above which a table is folded."""
_COLUMN_OF_KIND = {
    "scores": "Score files",
    "log": "Run logs",
    "flags": "Run logs",
    "answers": "Run logs",
    "result": "Results",
    "study": "Studies",
}
_SHARED_ROWS = {"embeddings": "(embeddings cache)", "other": "(not ours)"}
# Each way to give score files one row, from the most detailed: by file, task, group and model.
_FOLDS: tuple[Callable[[StoredFile], object], ...] = (
    lambda file: file.path,
    lambda file: (file.model, file.task, file.num_fewshot),
    lambda file: (file.model, file.group or file.task, file.num_fewshot),
    lambda file: file.model,
)


def amount(files: Sequence[StoredFile]) -> str:
    """Return the number of files and their size, as in `3 files (1.2 MB)`."""
    return f"{pluralize(len(files), 'file')} ({_size(files)})"


def grouped(
    files: Iterable[StoredFile], key: Callable[[StoredFile], object]
) -> dict[object, list[StoredFile]]:
    """Return the files by their key, in their original order."""
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups


def score_table(files: Iterable[StoredFile]) -> TextTable | None:
    """Return the table of readable score files, in the most detailed form that is short enough."""
    scores = _in_order(file for file in files if file.record)
    if not scores:
        return None
    for key in _FOLDS:
        if len(rows := grouped(scores, key).values()) <= MAX_ROWS:
            break
    cells = [_score_cells(row) for row in rows]
    headers = [header for header in cells[0] if any(row[header] for row in cells)]
    title = "Score files"
    if len(rows) < len(scores):
        title += ". In a row of several files, the sizes and the cost are of those in use."
    return TextTable(title, headers, [[row[header] for header in headers] for row in cells], 3)


def disk_table(files: Iterable[StoredFile]) -> TextTable:
    """Return each model's disk use by kind of file, with the number of files in brackets."""
    columns, rows = list(dict.fromkeys(_COLUMN_OF_KIND.values())), []
    for row in grouped(_in_order(files), lambda file: file.model or file.kind).values():
        cells = [row[0].model or _SHARED_ROWS.get(row[0].kind, "(unknown)")]
        for column in columns:
            of_kind = [file for file in row if _COLUMN_OF_KIND.get(file.kind) == column]
            count = sum(file.kind not in ("flags", "answers") for file in of_kind)
            cells.append(f"{_size(of_kind)} ({count:,})" if of_kind else "")
        rows.append([*cells, _size(row)])
    return TextTable("Disk use (number of files)", ["Model", *columns, "Total"], rows)


def file_lines(files: Iterable[StoredFile], root: Path | None = None) -> list[str]:
    """Return a line for each file, with its path relative to `root` if that is given.

    These are plain lines, because a path must not wrap, and rich is slow for thousands of rows.
    """
    lines = []
    for file in _in_order(files):
        path = file.path.relative_to(root) if root else file.path
        reason = "see the warning" if file.status == "unreadable" else file.reason
        lines.append(printable(f"{file.status:<10} {decimal(file.bytes):>10}  {path}  ({reason})"))
    return lines


def _score_cells(files: Sequence[StoredFile]) -> dict[str, str]:
    """Return the cells of a row of one or more score files, by header."""
    first, statuses = files[0], Counter(file.status for file in files)
    shown = [file for file in files if file.status == "in use"] or files
    tasks = {file.task for file in files}
    task = first.task if len(tasks) == 1 else pluralize(len(tasks), "task")
    if len(tasks) > 1 and first.group and all(file.group == first.group for file in files):
        task = f"{first.group} ({task})"
    if len(files) == 1:
        status = f"{first.status} {_distinction(first)}".strip()
    else:
        status = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    # Selectors that share a run have the same cost, which was paid once.
    runs = {tuple(file.runs): file for file in sorted(shown, key=lambda file: file.tokens or 0)}
    tokens = sum(file.tokens or 0 for file in runs.values())
    requests = sum(file.requests or 0 for file in runs.values())
    return {
        "Model": first.model or "",
        "Task": task or "",
        "Status": status,
        "k": _span(file.num_fewshot for file in shown),
        "Pool": _span(file.pool for file in shown),
        "Dev": _span(file.dev for file in shown),
        "Subsets": _span(file.subsets for file in shown),
        "Tokens": short_count(tokens) if tokens else "",
        "Requests": short_count(requests) if requests else "",
        "Disk": _size(files),
    }


def _distinction(file: StoredFile) -> str:
    """Return the settings that an evaluation must have to use a score file, such as `(chat)`."""
    assert file.record is not None
    made, format = file.record.scores.made, file.record.scores.prompt_format
    settings = {
        "chat": format.chat_template,
        "instruction": format.system_instruction,
        "gen_kwargs": made.gen_kwargs,
        "set_aside": made.set_aside,
        "pooled": made.members,
    }
    names = ", ".join(name for name, value in settings.items() if value)
    return f"({names})" if names else ""


def _span(values: Iterable[int | None]) -> str:
    """Return the values' range, such as `4` or `7-100`. Empty if there is none."""
    known = sorted(set(filter(None, values)))
    return "-".join(f"{value:,}" for value in dict.fromkeys(known[:1] + known[-1:]))


def _size(files: Iterable[StoredFile]) -> str:
    return decimal(sum(file.bytes for file in files))


def _in_order(files: Iterable[StoredFile]) -> list[StoredFile]:
    """Sort by model, with `step-500` before `step-1000`, and then by kind, task, k and status."""

    def key(file: StoredFile) -> tuple[object, ...]:
        model = re.sub(r"\d+", lambda number: number[0].zfill(12), file.model or "")
        task = file.task or file.template or ""
        return not model, model, file.kind, task, file.num_fewshot or 0, file.status

    return sorted(files, key=key)

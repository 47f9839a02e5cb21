"""The score files that `icl_scores` names: one file, or all those in a folder."""

from __future__ import annotations

import json
from functools import lru_cache
from pathlib import Path

from lm_eval_icl_select.errors import ScoresError, StorageError
from lm_eval_icl_select.storage.score_file import StoredScores, read_scores
from lm_eval_icl_select.storage.store import by_precedence


def pinned_files(icl_scores: str, task: str) -> list[StoredScores]:
    """Return the named file, or the folder's files that serve `task`, highest precedence first.

    A folder is searched at any depth and by content, so its files may have any names.
    """
    path = Path(icl_scores).expanduser()
    if not path.exists():
        raise ScoresError(
            f"Cannot read the score file or folder {path}: it does not exist. In icl_scores, name "
            "a .json file written by `icl-select score`, or a folder of them."
        )
    if not path.is_dir():
        return [read_scores(path)]
    stamps = tuple(
        (file, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)
        for file in sorted(path.rglob("[!.]*.json"))
        if file.is_file() and (stat := file.stat())
    )
    if not (files := _read_all(stamps)):
        raise ScoresError(
            f"icl_scores names the folder {path}, which holds no score file. Copy the files that "
            "icl-select score wrote into it, or the whole scores folder of its --dir."
        )
    return [file for file in files if task in (file.scores.task, *file.scores.made.members)]


@lru_cache(maxsize=1)  # Each of a group's tasks asks for the same folder.
def _read_all(stamps: tuple[tuple[Path, int, int, int], ...]) -> list[StoredScores]:
    files = []
    for path, *_ in stamps:
        try:
            files.append(read_scores(path))
        except StorageError:
            if not _is_other_json(path):
                raise  # Skipping a damaged file could put another prompt in its place.
    return by_precedence(files)


def _is_other_json(path: Path) -> bool:
    """Whether the file is valid JSON of another kind, such as a result or a leaderboard."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return not (isinstance(content, dict) and content.keys() & {"made", "ordered_set"})

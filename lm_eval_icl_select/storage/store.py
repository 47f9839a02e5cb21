"""The layout of the run directory, `--dir`: score files, run logs, results and studies."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Literal

from lm_eval_icl_select._util.files import check_writable, read_model
from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.core.identity import ModelIdentity, ReferenceAnswers
from lm_eval_icl_select.errors import IclSelectError, NewerFormatError
from lm_eval_icl_select.storage.result_file import Setting
from lm_eval_icl_select.storage.run_log import RunHeader
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores, read_scores, write_scores
from lm_eval_icl_select.storage.study_file import StudyFile

DEFAULT_DIR = "icl_runs"
DIR_VARIABLE = "ICL_SELECT_DIR"
_POOLED_ENDING = "-pooled.json"


class Store:
    """A run directory, which gives the path of each file and finds the existing ones.

    Args:
        root: The directory. Default: `$ICL_SELECT_DIR`, or `icl_runs`.
    """

    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get(DIR_VARIABLE) or DEFAULT_DIR).expanduser()

    @property
    def embeddings_dir(self) -> Path:
        """The folder of cached sentence embeddings, which all tasks and models share."""
        return self.root / "embeddings"

    def check_writable(self) -> None:
        """Raise `StorageError` unless logs and scores can be written."""
        for folder in ("logs", "scores"):
            check_writable(self.root / folder)

    def log_path(self, model: ModelIdentity, template: str, header: RunHeader) -> Path:
        """Return the path of a run's existing log, or else the path to create it at."""
        # The id covers the weights, so a log stored under another name of the model is reused.
        ending = f"-{header.kind}-{header.id}.sqlite"
        existing = self._glob("logs/*/", template, ending)
        return existing[0] if existing else self._in_logs(model, template, ending)

    def result_path(self, model: ModelIdentity, task: str, setting: Setting) -> Path:
        """Return the path of an existing result file, or else the path to create it at."""
        name = f"k{setting.num_fewshot}-{setting.hash}.json"
        if existing := self._glob("results/*/", task, f"/{name}"):
            return existing[0]
        return self.root / "results" / _model_folder(model) / file_name(task) / name

    def study_path(self, study: StudyFile) -> Path:
        variant = digest([study.study_key, study.size, study.seeds])[:8]
        folder = self.root / "studies" / _model_folder(study.model) / file_name(study.template)
        return folder / f"{study.name}-{variant}.json"

    def flags_path(self, model: ModelIdentity, template: str) -> Path:
        return self._in_logs(model, template, "-flags.json")

    def reference_path(self, model: ModelIdentity, template: str) -> Path:
        return self._in_logs(model, template, "-answers.json")

    def reference(self, model: ModelIdentity, template: str) -> ReferenceAnswers | None:
        """Return the model's stored reference answers for this template, if there are any."""
        path = self.reference_path(model, template)
        return read_reference(path) if path.is_file() else None

    def references(self, model: ModelIdentity) -> list[ReferenceAnswers]:
        """Return the reference answers of every stored model that has the same name as `model`."""
        paths = self.root.glob(f"logs/{_ascii_name(model.name)}-????????/[!.]*-answers.json")
        return [read_reference(path) for path in sorted(paths)]

    def has_files_of(self, model: ModelIdentity) -> bool:
        return any(self.root.glob(f"*/{_model_folder(model)}"))

    def logs_of(self, model: ModelIdentity, template: str) -> list[Path]:
        """Return the paths of all run logs for this model and template."""
        return self._glob(f"logs/{_model_folder(model)}/", template, "-*.sqlite")

    def paths_of(self, kind: Literal["scores", "results", "studies"]) -> list[Path]:
        """Return the paths of all files of one kind, for every model and task."""
        return sorted(self.root.glob(f"{kind}/*/*/[!.]*.json"))

    def find_log(self, run_id: str) -> Path | None:
        """Return the path of the log with this run id, if it exists."""
        return min(self.root.glob(f"logs/*/*-{file_name(run_id)}.sqlite"), default=None)

    def save(self, scores: ScoreFile) -> StoredScores:
        """Write a score file. It overwrites only a file of the same experiment and length.

        If `scores.is_chosen`, it becomes the file in use for its task.
        """
        files = self.score_files(scores.task, scores.identity, skip_damaged=True)
        files = [file for file in files if file.scores.identity.same_as(scores.identity)]
        key = _file_key(scores)
        matches = (file for file in files if _file_key(file.scores) == key)
        same = next(matches, None)
        files = by_precedence([*files, *self._rivals(scores)])
        if same and (not scores.is_chosen or (same is files[0] and same.scores.is_chosen)):
            precedence = {"created": same.scores.created, "is_chosen": same.scores.is_chosen}
            scores = scores.model_copy(update=precedence)
            return same if scores == same.scores else write_scores(same.path, scores)
        if files:
            # Another file may come from a machine whose clock is ahead.
            latest = max(file.scores.created for file in files) + timedelta(microseconds=1)
            scores = scores.model_copy(update={"created": max(scores.created, latest)})
        folder = self.root / "scores" / _model_folder(scores.identity) / file_name(scores.task)
        ending = _POOLED_ENDING if scores.made.members else ".json"
        name = f"k{scores.num_fewshot}-{digest(key)[:8]}{ending}"
        return write_scores(same.path if same else folder / name, scores)

    def score_files(
        self, task: str, model: ModelIdentity | None, skip_damaged: bool = False
    ) -> list[StoredScores]:
        """Return the score files of `task` for all models, highest precedence first.

        An unreadable file raises an error if it may be `model`'s, so that no other file is silently
        used in its place. With `skip_damaged`, only a file of a newer format does.
        """
        files = self._read(self._glob("scores/*/", task, "/[!.]*.json"), model, skip_damaged)
        return by_precedence(file for file in files if file.scores.task == task)

    def pooled_files(
        self, task: str, model: ModelIdentity | None, skip_damaged: bool = False
    ) -> list[StoredScores]:
        """Like `score_files`, for the files of the pooled groups that `task` is a member of."""
        selector = file_name(task.rpartition("+")[2])
        paths = sorted(self.root.glob(f"scores/*/*+{selector}*/[!.]*{_POOLED_ENDING}"))
        files = self._read(paths, model, skip_damaged)
        return by_precedence(file for file in files if task in file.scores.made.members)

    def _rivals(self, scores: ScoreFile) -> list[StoredScores]:
        """Return the model's files under other task names that compete for the same tasks."""
        members, model = scores.made.members, scores.identity
        files = self.pooled_files(members[0] if members else scores.task, model, True)
        files += [file for member in members for file in self.score_files(member, model, True)]
        others = (file for file in files if file.scores.task != scores.task)
        return [file for file in others if file.scores.identity.same_as(model)]

    def _read(
        self, paths: Iterable[Path], model: ModelIdentity | None, skip_damaged: bool
    ) -> list[StoredScores]:
        model_name, _, model_key = (_model_folder(model) if model else "").rpartition("-")
        files = []
        for path in paths:
            try:
                files.append(read_scores(path))
            except IclSelectError as error:
                name, _, key = path.parents[1].name.rpartition("-")
                may_be_of_model = model is None or name == model_name or key == model_key
                if may_be_of_model and (not skip_damaged or isinstance(error, NewerFormatError)):
                    raise
        return files

    def _in_logs(self, model: ModelIdentity, template: str, ending: str) -> Path:
        return self.root / "logs" / _model_folder(model) / f"{file_name(template)}{ending}"

    def _glob(self, prefix: str, task: str, suffix: str) -> list[Path]:
        """Return the paths that match `prefix`, the file name of `task`, and then `suffix`."""
        # Format 1 also allows the ASCII form of a name, which several tasks may share.
        names = dict.fromkeys([file_name(task), _ascii_name(task)])
        return [path for name in names for path in sorted(self.root.glob(prefix + name + suffix))]


def by_precedence(files: Iterable[StoredScores]) -> list[StoredScores]:
    """Return the files sorted so that the one in use is first."""
    return sorted(files, key=lambda file: (file.scores.precedence, file.path), reverse=True)


def _file_key(scores: ScoreFile) -> list[object]:
    return [scores.experiment, scores.length, *scores.picking_rule]


def read_reference(path: Path) -> ReferenceAnswers:
    """Read a file of reference answers, or raise `StorageError`."""
    fix = "Delete it and run the same command again."
    return read_model(path, ReferenceAnswers, 1, "file of reference answers", fix)


def _model_folder(model: ModelIdentity) -> str:
    return f"{_ascii_name(model.name)}-{model.key[:8]}"


def file_name(text: str) -> str:
    """Return `text` as a name that is safe on any file system. Letters of any script are kept."""
    if text.isascii():
        return _ascii_name(text)
    # A non-ASCII letter takes up to four of the 255 bytes that a name may have.
    readable = re.sub(r"[^\w.+-]+", "__", text)[-40:].strip("._")
    return f"{readable}-{digest(text)[:6]}"


def _ascii_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "__", text)[-100:].strip("._") or "unnamed"

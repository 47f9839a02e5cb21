"""Where score files, run logs, results and studies go under `--dir`."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Literal

from lm_eval_icl_select.digest import digest
from lm_eval_icl_select.errors import IclSelectError, NewerFormatError
from lm_eval_icl_select.files import check_writable
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.results import Setting
from lm_eval_icl_select.runlog import RunHeader
from lm_eval_icl_select.scores import ScoreFile, StoredScores, read_scores, write_scores
from lm_eval_icl_select.study_file import StudyFile

DEFAULT_DIR = "icl_runs"
DIR_VARIABLE = "ICL_SELECT_DIR"


class Store:
    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get(DIR_VARIABLE) or DEFAULT_DIR).expanduser()

    def check_writable(self) -> None:
        for folder in ("logs", "scores"):
            check_writable(self.root / folder)

    def log_path(self, model: ModelIdentity, template: str, header: RunHeader) -> Path:
        return self._path("logs", model, f"{file_name(template)}-{header.kind}-{header.id}.sqlite")

    def result_path(self, model: ModelIdentity, task: str, setting: Setting) -> Path:
        name = f"k{setting.num_fewshot}-{digest(setting.model_dump())}.json"
        return self._path("results", model, f"{file_name(task)}/{name}")

    def study_path(self, study: StudyFile) -> Path:
        variant = digest([study.subject, study.size, study.seeds])[:8]
        folder = self.root / "studies" / _model_folder(study.model) / file_name(study.template)
        return folder / f"{study.name}-{variant}.json"

    def flags_path(self, model: ModelIdentity, template: str) -> Path:
        return self.root / "logs" / _model_folder(model) / f"{file_name(template)}-flags.json"

    def paths_of(self, kind: Literal["scores", "results", "studies"]) -> list[Path]:
        return sorted(self.root.glob(f"{kind}/*/*/[!.]*.json"))

    def find_log(self, run_id: str) -> Path | None:
        return min(self.root.glob(f"logs/*/*-{file_name(run_id)}.sqlite"), default=None)

    def save(self, scores: ScoreFile) -> StoredScores:
        """Write `scores` as the task's newest file, unless the newest says the same already."""
        try:
            known = self.newest_first(scores.task, scores.identity)
        except NewerFormatError:
            raise
        except IclSelectError:
            known = []  # Writing again is the way to repair a damaged file.
        if newest := next(
            (one for one in known if one.scores.identity.same_as(scores.identity)), None
        ):
            if newest.scores.model_copy(update={"created": scores.created}) == scores:
                return newest
            # That file may come from a machine whose clock is ahead.
            created = max(scores.created, newest.scores.created + timedelta(microseconds=1))
            scores = scores.model_copy(update={"created": created})
        pool = sorted(example.id for example in scores.examples)
        made, format = scores.made, scores.prompt_format.model_dump()
        variant = digest([made.runs, made.score_seed, pool, format, *filter(None, [made.metric])])[
            :8
        ]
        folder = self.root / "scores" / _model_folder(scores.identity) / file_name(scores.task)
        return write_scores(folder / f"k{scores.num_fewshot}-{variant}.json", scores)

    def newest_first(self, task: str, model: ModelIdentity | None) -> list[StoredScores]:
        """Every model's files for `task`. An unreadable one raises if it may be `model`'s."""
        own_name, _, own_key = (_model_folder(model) if model else "").rpartition("-")
        found = []
        for path in self.root.glob(f"scores/*/{file_name(task)}/[!.]*.json"):
            try:
                found.append(read_scores(path))
            except IclSelectError:
                name, _, key = path.parents[1].name.rpartition("-")
                if model is None or name == own_name or key == own_key:
                    raise
        # By the time in the file: copying or checking out files changes their own.
        return sorted(found, key=lambda one: (one.scores.created, one.path), reverse=True)

    def _path(self, folder: str, model: ModelIdentity, name: str) -> Path:
        # `name` covers the weights, so a file made under another name of the model is this one.
        existing = min(self.root.glob(f"{folder}/*/{name}"), default=None)
        return existing or self.root / folder / _model_folder(model) / name


def _model_folder(model: ModelIdentity) -> str:
    return f"{file_name(model.name)}-{model.key[:8]}"


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "__", text)[-100:].strip("._") or "unnamed"

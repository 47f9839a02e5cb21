"""Read a folder, and sort what it holds by model and template."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal, TypeVar

from lm_eval_icl_select.analysis.leaderboard import Leaderboard, Standing, leaderboard_and_tables
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.harness.names import task_name
from lm_eval_icl_select.identity import model_names
from lm_eval_icl_select.last_flags import Flags, read_flags
from lm_eval_icl_select.pool import DEFAULT_SCORE_SEED
from lm_eval_icl_select.results import read_result
from lm_eval_icl_select.runlog import RunLog, read_log
from lm_eval_icl_select.scores import ScoreFile, read_scores
from lm_eval_icl_select.shell import ModelSpec, chat_flags, command
from lm_eval_icl_select.store import Store
from lm_eval_icl_select.study_file import StudyFile, read_study

Stored = TypeVar("Stored")


@dataclass(eq=False)
class Case:
    """One model on one template. Each list is newest first."""

    archive: Archive
    model_key: str
    template: str
    scores: list[ScoreFile] = field(default_factory=list)
    tables: list[list[Standing]] = field(default_factory=list)
    studies: list[StudyFile] = field(default_factory=list)

    @property
    def model(self) -> str:
        return self.archive.names[self.model_key]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.template.removesuffix('+')}"

    @cached_property
    def current(self) -> list[ScoreFile]:
        """The newest scores of each selector, k, prompt format and metric."""
        newest: dict[object, ScoreFile] = {}
        for one in self.scores:
            newest.setdefault((one.task, one.num_fewshot, one.prompt_format, one.made.metric), one)
        return [one for one in newest.values() if one.made.scored]

    def newest(self, *selectors: str) -> ScoreFile | None:
        """Of the first selector that has any, or its negative. A k of 1 says least of a prompt."""
        for name in selectors:
            files = [one for one in self.current if one.method == name]
            if files:
                return max(files, key=lambda one: (one.num_fewshot > 1, one.created))
        return None

    def is_current(self, picks_hash: str) -> bool:
        return picks_hash in self._hashes

    def command(
        self, action: str, selector: str, like: ScoreFile | None = None, **changes: object
    ) -> str:
        """With the flags of `like`, or of the newest scores. A study finds its own sizes."""
        like, flags = like or next(iter(self.current or self.scores), None), self._flags
        task = task_name(self.template, selector)
        words: dict[str, object] = {"tasks": task, **(flags.others if flags else {})}
        if like:
            made, format = like.made, like.prompt_format
            if action in ("score", "compare"):
                words |= {
                    "num_fewshot": like.num_fewshot,
                    "pool": made.pool,
                    "dev": made.dev or None,
                }
                words |= {"metric": made.metric}
            if action in ("score", "compare") and like.method == selector:
                search_seed = made.search_seed if made.search_seed != made.score_seed else None
                words |= {"subsets": made.subsets, "search_seed": search_seed}
            words |= {
                "score_seed": made.score_seed if made.score_seed != DEFAULT_SCORE_SEED else None,
                "set_aside": made.set_aside,
                **chat_flags(
                    bool(format.chat_template),
                    format.fewshot_as_multiturn,
                    format.system_instruction,
                ),
            }
        if selector != "similarity":
            words.pop("encoder", None)
        if action == "export":
            words.pop("score_seed", None)
        model = flags.model_spec if flags else ModelSpec.named(like.model if like else self.model)
        return command(f"icl-select {action}", model, {**words, "dir": self.archive.dir, **changes})

    @cached_property
    def _hashes(self) -> set[str]:
        """With --vary_score_seed, one comparison has the newest file of each seed."""
        newest: dict[object, ScoreFile] = {}
        for one in self.scores:
            made = one.made
            key = (one.task, one.num_fewshot, one.prompt_format, made.metric, made.score_seed)
            newest.setdefault(key, one)
        return {one.picks_hash for one in newest.values()}

    @cached_property
    def _flags(self) -> Flags | None:
        models = [*(one.identity for one in self.scores), *(one.model for one in self.studies)]
        for path in (self.archive.store.flags_path(one, self.template) for one in models[:1]):
            with self.archive.reading():
                return read_flags(path) if path.exists() else None
        return None


class Archive:
    def __init__(self, dir: object, store: Store) -> None:
        """`dir` is as the user gave it, for commands."""
        self.dir, self.store = dir, store
        self.problems: list[str] = []
        self._cases: dict[tuple[str, str], Case] = {}
        self._updated: dict[Case, datetime] = {}
        self._names: dict[str, str] = {}

        files = self._read_all("scores", lambda path: read_scores(path).scores)
        for one in sorted(files, key=lambda one: one.created, reverse=True):
            case = self._case(one.identity.key, str(one.identity), one.template_name, one.created)
            case.scores.append(one)
        self.board: Leaderboard
        self.board, tables = leaderboard_and_tables(self._read_all("results", read_result))
        for table in sorted(tables, key=_last_update, reverse=True):
            result, setting = table[0].result, table[0].result.setting
            case = self._case(
                setting.model_key, result.model, setting.template, _last_update(table)
            )
            case.tables.append(table)
        studies = self._read_all("studies", read_study)
        for study in sorted(studies, key=lambda one: one.created, reverse=True):
            case = self._case(study.model.key, str(study.model), study.template, study.created)
            case.studies.append(study)
        self.names = model_names(self._names)
        self.cases = sorted(self._updated, key=self._updated.__getitem__, reverse=True)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A file that cannot be read is named on the page, and the rest is still shown."""
        try:
            yield
        except IclSelectError as error:
            self.problems += [str(error)] * (str(error) not in self.problems)

    def from_log(self, run_id: str, read: Callable[[RunLog], Stored]) -> Stored | None:
        """None if the log is not there, or is damaged."""
        if path := self.store.find_log(run_id):
            with self.reading(), read_log(path) as log:
                return None if log is None else read(log)
        return None

    def _read_all(
        self, kind: Literal["scores", "results", "studies"], read: Callable[..., Stored]
    ) -> list[Stored]:
        found = []
        for path in self.store.paths_of(kind):
            with self.reading():
                found.append(read(path))
        return found

    def _case(self, model_key: str, model: str, template: str, time: datetime) -> Case:
        self._names.setdefault(model_key, model)
        case = self._cases.setdefault((model_key, template), Case(self, model_key, template))
        self._updated[case] = max(time, self._updated.get(case, time))
        return case


def _last_update(table: list[Standing]) -> datetime:
    return max(one.result.updated for one in table)

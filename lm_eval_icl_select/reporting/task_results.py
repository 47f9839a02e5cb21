"""All that is stored for one model on one template."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from lm_eval_icl_select.analysis.leaderboard import RankedResult
from lm_eval_icl_select.core.shell import ModelSpec, command, format_flags
from lm_eval_icl_select.reporting.noise_check import NoiseCheck, check
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.flags_file import Flags, encoder_path, read_flags
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.study_file import StudyFile

if TYPE_CHECKING:
    from lm_eval_icl_select.reporting.run_directory import RunDirectory

_OF_ONE_RUN = ("subsets", "budget", "warm_start", "search_seed", "encoder")


@dataclass(eq=False)
class TaskResults:
    """The scores are in order of precedence, and the other lists are newest first."""

    directory: RunDirectory
    model_key: str
    template: str
    scores: list[ScoreFile] = field(default_factory=list)
    tables: list[list[RankedResult]] = field(default_factory=list)
    studies: list[StudyFile] = field(default_factory=list)

    @property
    def model(self) -> str:
        return self.directory.names[self.model_key]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.template.removesuffix('+')}"

    @cached_property
    def current(self) -> list[ScoreFile]:
        """The scores in use for each selector, k, prompt format and metric."""
        return [one for one in self._newest_by(lambda _: None) if one.made.scored]

    def newest(self, *methods: str) -> ScoreFile | None:
        """Of the first method that has any. A k of 1 says least of a prompt."""
        for name in methods:
            if files := [one for one in self.current if one.method == name]:
                return max(files, key=lambda one: (one.num_fewshot > 1, one.precedence))
        return None

    def is_current(self, picks_hash: str) -> bool:
        return picks_hash in self._hashes

    @cached_property
    def stored_hashes(self) -> set[str]:
        """Of every score file, current or not."""
        return {one.picks_hash for one in self.scores}

    @cached_property
    def checks(self) -> list[NoiseCheck]:
        """One for each run of subsets in use. Those of one example come last."""
        runs: dict[object, ScoreFile] = {}
        for one in sorted(
            self.current, key=lambda x: (x.num_fewshot == 1, x.method != "influence")
        ):
            if one.made.subsets and len(one.made.runs) == 1:
                runs.setdefault(one.evidence, one)
        return [
            self.directory.from_log(one.made.runs[0], partial(check, one)) or NoiseCheck(one)
            for one in runs.values()
        ]

    def check_of(self, scores: ScoreFile) -> NoiseCheck:
        found = (one for one in self.checks if one.scores.evidence == scores.evidence)
        return next(found, NoiseCheck(scores))

    def command(
        self, action: str, selector: str, like: ScoreFile | None = None, **changes: object
    ) -> str:
        """With the flags of `like`, or of the scores in use. A study finds its own sizes."""
        like, flags = like or next(iter(self.current or self.scores), None), self._flags
        words: dict[str, object] = {"tasks": task_name(self.template, selector)}
        if flags:
            words |= flags.others
        if like:
            words |= {
                "set_aside": like.made.set_aside,
                "gen_kwargs": like.flags["gen_kwargs"],
                **format_flags(like.prompt_format),
            }
        if like and action in ("score", "compare"):
            of_its_run = () if like.method == selector.removesuffix("_neg") else _OF_ONE_RUN
            own = {name: value for name, value in like.flags.items() if name not in of_its_run}
            if action == "compare":  # With a length, it would score and not test the stored file.
                own |= {"subsets": None, "budget": None}
            words = own | words
        if like and "embeddings" in SELECTORS[selector].needs:
            flags_path = self.directory.store.flags_path(like.identity, self.template)
            words["encoder"] = encoder_path(flags_path, like.made.encoder)
        model = flags.model_spec if flags else ModelSpec.named(like.model if like else self.model)
        words = {"tasks": None, **words, "dir": self.directory.dir, **changes}
        return command(f"icl-select {action}", model, words)

    @cached_property
    def _hashes(self) -> set[str]:
        # With --vary_score_seed, one comparison has the newest file of each seed.
        return {one.picks_hash for one in self._newest_by(lambda one: one.made.score_seed)}

    def _newest_by(self, further_key: Callable[[ScoreFile], object]) -> list[ScoreFile]:
        newest: dict[object, ScoreFile] = {}
        for one in self.scores:
            key = one.task, one.num_fewshot, one.prompt_format, one.made.metric, further_key(one)
            newest.setdefault(key, one)
        return list(newest.values())

    @cached_property
    def _flags(self) -> Flags | None:
        models = [*(one.identity for one in self.scores), *(one.model for one in self.studies)]
        if models and (path := self.directory.store.flags_path(models[0], self.template)).exists():
            with self.directory.reading():
                return read_flags(path)
        return None

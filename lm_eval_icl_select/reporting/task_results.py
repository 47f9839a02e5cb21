"""The stored results of one model on one task template, which make one chapter of the report."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial

from lm_eval_icl_select.analysis.groups import MissingAggregate
from lm_eval_icl_select.analysis.leaderboard import RankedResult
from lm_eval_icl_select.analysis.leaderboard_layout import Rows
from lm_eval_icl_select.core.shell import ModelSpec, task_command
from lm_eval_icl_select.reporting.noise_check import NoiseCheck, check_noise
from lm_eval_icl_select.reporting.store_reader import StoreReader
from lm_eval_icl_select.retrieval.stored_encoder import stored_encoder
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.flags_file import Flags, read_flags
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.study_file import StudyFile

# These flags of a score file do not apply to a different selector.
_SELECTOR_SPECIFIC_FLAGS = ("subsets", "budget", "warm_start", "search_seed", "encoder")


@dataclass(eq=False)
class TaskResults:
    """The score files, leaderboard tables and studies of one model on one template or group.

    `scores` is in order of precedence. `tables` and `studies` are newest first.
    """

    reader: StoreReader
    model: str
    """The model's display name, which is unique within the report."""
    template: str
    updated: datetime
    scores: list[ScoreFile] = field(default_factory=list)
    tables: list[list[RankedResult]] = field(default_factory=list)
    studies: list[StudyFile] = field(default_factory=list)
    members: list[Rows] = field(default_factory=list)
    """For a group, the tables of its tasks. Its own `tables` hold the aggregates."""
    missing: list[MissingAggregate] = field(default_factory=list)
    group: str | None = None
    """For a task of a group, the group whose chapter has its test results."""

    @cached_property
    def current(self) -> list[ScoreFile]:
        """The score file in use for each selector, k, prompt format and metric."""
        return [
            file for file in self._files_in_use(per_seed=False) if file.made.scored or file.strategy
        ]

    @cached_property
    def current_hashes(self) -> set[str]:
        """The `selection_hash` of each score file that `compare` would test now."""
        # With --vary_score_seed, a comparison uses one file for each score seed.
        return {file.selection_hash for file in self._files_in_use(per_seed=True)}

    def newest(self, *methods: str) -> ScoreFile | None:
        """Return the file in use for the first of `methods` that has one.

        A file with k > 1 is preferred, because one-shot scores say the least about a prompt.
        """
        for method in methods:
            if files := [file for file in self.current if file.method == method]:
                return max(files, key=lambda file: (file.num_fewshot > 1, file.precedence))
        return None

    @cached_property
    def noise_checks(self) -> dict[object, NoiseCheck]:
        """The check of each run of subsets in use, by `ScoreFile.evidence`, with k = 1 last."""
        checks = {}
        influence_first = sorted(self.current, key=lambda file: file.method != "influence")
        for file in sorted(influence_first, key=lambda file: file.num_fewshot == 1):
            if (
                file.made.subsets
                and len(file.made.runs) == 1
                and file.measurement_key not in checks
            ):
                check = self.reader.from_log(file.made.runs[0], partial(check_noise, file))
                checks[file.measurement_key] = check or NoiseCheck(file)
        return checks

    def noise_check(self, scores: ScoreFile) -> NoiseCheck:
        """Return the check of the run behind `scores`. It is empty if there is no such run."""
        return self.noise_checks.get(scores.measurement_key, NoiseCheck(scores))

    def command(
        self, action: str, selector: str, based_on: ScoreFile | None = None, **changes: object
    ) -> str:
        """Return the `icl-select` command that runs `action` with `selector` on this task.

        Args:
            action: `score`, `compare` or `study NAME`.
            selector: The selector to name in `--tasks`.
            based_on: The score file whose flags to repeat. The default is the first one in use.
                A study gets no size flags, because it reads them from the score file itself.
            **changes: Flags that override those of `based_on`.
        """
        file = based_on or next(iter(self.current or self.scores), None)
        flags: dict[str, object] = {}
        if file and action in ("score", "compare"):
            flags = file.flags
            if file.method != selector.removesuffix("_neg"):
                flags |= dict.fromkeys(_SELECTOR_SPECIFIC_FLAGS)
            if action == "compare":  # Given a length, it would score again and not test the file.
                flags |= {"subsets": None, "budget": None}
        if file and ("embeddings" in SELECTORS[selector].needs or flags.get("encoder")):
            flags["encoder"] = stored_encoder(self.reader.store, file)
        last = self._last_flags
        others = last.others if last else {}
        return task_command(
            f"icl-select {action}",
            last.model_spec if last else ModelSpec.named(file.model if file else self.model),
            task_name(self.template, selector),
            flags | changes,
            include_path=others.get("include_path"),
            dir=self.reader.dir,
            set_aside=file.made.set_aside if file else None,
            gen_kwargs=file.made.gen_kwargs if file else None,
            chat=file.prompt_format if file else None,
            unsafe_code=others.get("confirm_run_unsafe_code", False),
        )

    def _files_in_use(self, per_seed: bool) -> list[ScoreFile]:
        files: dict[object, ScoreFile] = {}
        for file in self.scores:
            seed = file.made.score_seed if per_seed else None
            key = file.task, file.num_fewshot, file.prompt_format, file.made.metric, seed
            files.setdefault(key, file)
        return list(files.values())

    @cached_property
    def _last_flags(self) -> Flags | None:
        """The flags that this model and template were last run with, if they were recorded."""
        models = [file.identity for file in self.scores] + [study.model for study in self.studies]
        if models and (path := self.reader.store.flags_path(models[0], self.template)).exists():
            with self.reader.recording_errors():
                return read_flags(path)
        return None

"""`ScoreLookup`, which finds an evaluation's score file and checks that the file still applies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lm_eval_icl_select._util.redaction import without_url_credentials
from lm_eval_icl_select.backends.fingerprint import public_name
from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import ScoresError
from lm_eval_icl_select.prompting.builder import PromptBuilder, template_hash
from lm_eval_icl_select.prompting.objective import config_hash
from lm_eval_icl_select.retrieval.encoder import local_encoder_hash
from lm_eval_icl_select.retrieval.stored_encoder import stored_encoder
from lm_eval_icl_select.selection.mismatch import format_mismatch, mismatch, objective_mismatch
from lm_eval_icl_select.selection.score_command import score_command
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.pinned import pinned_files
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores
from lm_eval_icl_select.storage.store import Store


def supports_k(scores: ScoreFile, k: int | None) -> bool:
    """Return whether the file serves k: a ranking serves any k, a whole prompt only its own."""
    if scores.strategy:
        return k in (None, scores.strategy.num_fewshot, scores.flags["num_fewshot"])
    return k in (None, scores.num_fewshot) or not scores.ordered_set


def sorted_by_k(files: Iterable[StoredScores], k: int | None) -> list[StoredScores]:
    """Return the files that were scored at k, and then the others, keeping their order."""
    return sorted(files, key=lambda file: not is_for_k(file.scores, k))


def is_for_k(scores: ScoreFile, k: int | None) -> bool:
    """Return whether the file was scored at k or, for `auto`, has chosen that k."""
    if scores.strategy:
        return k is not None and supports_k(scores, k)
    return scores.num_fewshot == k


@dataclass(frozen=True)
class ScoreLookup:
    """The rule for which score file an evaluation uses. Every command asks this class."""

    builder: PromptBuilder
    model: ModelIdentity
    options: Options
    explicit_k: int | None
    accepts: Callable[[ScoreFile], bool] = lambda scores: True
    """A further condition on the file, such as having been made with a command's flags."""

    def find(self) -> StoredScores | None:
        """Return the score file to use, or None if the selector needs no scores and has no file.

        Raises:
            ScoresError: No file applies. The message says why, and gives the command to run.
        """
        if self.options.icl_scores:
            return self._find_pinned(self.options.icl_scores)
        task, store = self.builder.task, Store(self.options.icl_dir)
        if (stored := self.in_use()) or task.selector.score is None:
            return stored
        all_files = store.score_files(task.name, self.model)
        # A server is identified by its answers, which a changed setting also changes. So look for
        # such a setting in files with the same model name, before blaming another model.
        same_name = [file for file in all_files if file.scores.identity.may_be_same_as(self.model)]
        for file in self.model_files() or same_name:
            if cause := mismatch(self.builder, file.scores):
                self.rows(file)  # Raises first if the real cause is a changed template or row.
                self.refuse(f"{file.path} was made {cause}.", based_on=file.scores)
        missing = f"There is no score file for {task.name} and {self.model} in {store.root}."
        if all_files:
            other = (same_name or all_files)[0]
            missing += (
                f" {other.path} was made for another model, {other.scores.identity}"
                f"{self._how_it_differs(other.scores.identity)}. To use it all the same, name it "
                "with --metadata icl_scores=PATH."
            )
        self.refuse(missing, based_on=self._scores_of_sibling(store))

    def model_files(self) -> list[StoredScores]:
        """Return this model's files for the task, in order of preference."""
        task = self.builder.task

        def has_other_overrides(file: StoredScores) -> bool:
            part_of, task_config = file.scores.made.part_of, file.scores.made.task_config
            return part_of != task.group and task_config not in (None, config_hash(task))

        files = Store(self.options.icl_dir).score_files(task.name, self.model)
        files = [file for file in files if file.scores.identity.same_as(self.model)]
        files = [file for file in files if self.accepts(file.scores)]
        return sorted_by_k(sorted(files, key=has_other_overrides), self.explicit_k)

    def in_use(self) -> StoredScores | None:
        """Return the first file that suits the evaluation, preferring the requested k."""
        if self.options.icl_scores:
            return self._pinned(self.options.icl_scores)
        suitable = (file for file in self.model_files() if not mismatch(self.builder, file.scores))
        return next(suitable, None)

    def is_current(self, stored: StoredScores) -> bool:
        """Return whether the task's template and data are those that the file was made with."""
        try:
            self.rows(stored)
        except ScoresError:
            return False
        return True

    def rows(self, stored: StoredScores) -> dict[str, Row]:
        """Return the task's row for each example id in the file. Raises if any has changed."""
        scores, task = stored.scores, self.builder.task

        def refuse(cause: str) -> NoReturn:
            self.refuse(f"{stored.path} was made {cause}.", based_on=scores)

        def current_row(matches: Sequence[Row], answer: str | None) -> Row:
            if not matches:
                refuse("for other data: a row that it was measured on is gone or changed")
            row = next((row for row in matches if row.example.answer == answer), None)
            if not task.draws_by_label and (not row or answer is None):
                row = matches[0]
            text = repr((row or matches[0]).example.text[:60])
            if row is None and task.has_choices and answer not in matches[0].example.choices:
                refuse(f"for another template: {answer!r} is no longer a choice")
            if row is None:
                refuse(f"for other data: the label of {text} has changed")
            if task.splits.is_in_test_set(row):
                refuse(f"for other data: {text} is a test row, or a near copy of one")
            return row

        pool = task.splits.find_in_pool_split([example.row for example in scores.examples])
        rows = {old.id: current_row(pool.get(old.row, []), old.answer) for old in scores.examples}
        is_reworded = any(row.example.id != id for id, row in rows.items())
        if is_reworded or template_hash(task, list(rows.values())) != scores.template:
            refuse(f"for another template: the prompts of {task.name} now read differently")
        if ids := [old.id for old in scores.examples if old.text != rows[old.id].example.text]:
            refuse(f"for other data: the text of {ids[0]} was edited there. Edit the data instead")
        if cause := objective_mismatch(task, scores.made):
            refuse(cause)
        if task.selector.uses_encoder and task.selector.score:
            self._check_encoder(stored)
        dev = task.splits.find_in_dev_split(list(scores.dev_rows))
        for key, answer in scores.dev_rows.items():
            current_row(dev.get(key, []), answer)
        return rows

    def refuse(self, cause: str, based_on: ScoreFile | None, **changes: object) -> NoReturn:
        """Raise a `ScoresError` with `cause` and the command that scores for this evaluation.

        The command repeats the settings of `based_on`, except for the flags in `changes`.
        """
        line = score_command(
            self.builder, self.model, self.options, self.explicit_k, based_on, changes
        )
        raise ScoresError(f"{cause}\nTo score for this evaluation, run:\n{line}")

    def _check_encoder(self, stored: StoredScores) -> None:
        """Raise if the scores came from another encoder, or from other files in its folder."""
        made, store = stored.scores.made, Store(self.options.icl_dir)
        name = self.options.icl_encoder or stored_encoder(store, stored.scores) or ""
        if folder_hash := local_encoder_hash(name):
            is_same = folder_hash == made.encoder_hash
        else:
            is_same = public_name(name, True) == made.encoder
        if not is_same:
            name = without_url_credentials(name)
            cause = f"{stored.path} was not made with the encoder that is now at {name}."
            self.refuse(cause, based_on=stored.scores, encoder=name)

    def _pinned(self, icl_scores: str) -> StoredScores | None:
        """Return this model's pinned file, or else that of the only model that has one."""
        task, format = self.builder.task, self.builder.format
        files = pinned_files(icl_scores, task.name)
        files = [file for file in files if bool(file.scores.made.members) == bool(task.members)]
        if task.members:
            files = [file for file in files if file.scores.task == task.name]
        own = [file for file in files if file.scores.identity.may_be_same_as(self.model)]
        models = {file.scores.identity.key: file.scores.identity for file in own or files}
        if len(models) > 1 and task.selector.score:
            raise ScoresError(
                f"{icl_scores} holds score files of {task.name} for {len(models)} models "
                f"({', '.join(map(str, models.values()))}), so it does not say which prompt to use "
                f"for {self.model}. Keep the files of one model in that folder."
            )

        def preference(file: StoredScores) -> tuple[bool, ...]:
            other = file.scores.prompt_format
            is_chat_alike = bool(other.chat_template) == bool(format.chat_template)
            return is_for_k(file.scores, self.explicit_k), other == format, is_chat_alike

        return max(own or files, key=preference, default=None)

    def _find_pinned(self, icl_scores: str) -> StoredScores | None:
        task = self.builder.task
        if stored := self._pinned(icl_scores):
            return self._check_named_file(stored)
        if task.selector.score is None and Path(icl_scores).expanduser().is_dir():
            return None
        self.refuse(
            f"{icl_scores} has no scores for {task.name}. Score it, and add the new score file to "
            "the folder that icl_scores names.",
            based_on=None,
        )

    def _check_named_file(self, stored: StoredScores) -> StoredScores:
        """Return the file that `icl_scores` names, after checking its selector and format."""
        scores, selector = stored.scores, self.builder.task.template.selector
        if scores.selector != selector:
            raise ScoresError(
                f"{stored.path} holds the scores of {scores.selector}, not of {selector}. "
                f"Evaluate it with --tasks {scores.task}, or name another file in icl_scores."
            )
        # Only this model's own file must match: another model has another chat template anyway.
        cause = format_mismatch(self.builder, scores)
        if cause and scores.identity.may_be_same_as(self.model):
            self.refuse(f"{stored.path} was made {cause}.", based_on=scores)
        return stored

    def _how_it_differs(self, other: ModelIdentity) -> str:
        if other.may_be_same_as(self.model):
            return " with other answers or at another address"
        return " with other weights" if str(other) == str(self.model) else ""

    def _scores_of_sibling(self, store: Store) -> ScoreFile | None:
        """Return a score file of a selector that shares a need with this task's selector.

        Scoring with that file's flags reuses its run logs, so the suggested command copies them.
        """
        template = self.builder.task.template
        needs = set(SELECTORS[template.selector].needs)
        for name in SELECTORS:
            # Files first, so that another package's broken selector is not loaded for nothing.
            for file in store.score_files(task_name(template.name, name), self.model, True):
                is_of_model = file.scores.identity.may_be_same_as(self.model)
                if is_of_model and needs.intersection(SELECTORS[name].needs):
                    return file.scores
        return None

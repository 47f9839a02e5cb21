"""Find the score file for an evaluation, and make sure that it describes this evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lm_eval_icl_select.core.identity import ModelIdentity
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import ScoresError
from lm_eval_icl_select.prompting.builder import PromptBuilder, template_hash
from lm_eval_icl_select.prompting.objective import config_hash
from lm_eval_icl_select.selection.mismatch import mismatch, other_format, other_objective
from lm_eval_icl_select.selection.score_command import score_command
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import task_name
from lm_eval_icl_select.storage.score_file import ScoreFile, StoredScores, read_scores
from lm_eval_icl_select.storage.store import Store


def serves(scores: ScoreFile, k: int | None) -> bool:
    """Whether the file can give k examples. A ranking serves any k, a whole prompt only its own."""
    return k in (None, scores.num_fewshot) or not scores.ordered_set


def at_k_first(files: Iterable[StoredScores], k: int | None) -> list[StoredScores]:
    """The files that were scored at k, and then the others, each in their given order."""
    return sorted(files, key=lambda file: file.scores.num_fewshot != k)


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
        """The file in use. Only `random` may have none."""
        if self.options.icl_scores:
            return self._named(read_scores(Path(self.options.icl_scores).expanduser()))
        task, store = self.builder.task, Store(self.options.icl_dir)
        if (stored := self.in_use()) or task.selector.score is None:
            return stored
        everyone = store.score_files(task.name, self.model)
        # Another setting changes a server's answers too, so it is the likelier cause.
        namesakes = [file for file in everyone if file.scores.identity.may_be_same_as(self.model)]
        for file in self.own_files() or namesakes:
            if cause := mismatch(self.builder, file.scores):
                self.rows(file)  # A changed template or row would be the cause behind it.
                self.refuse(f"{file.path} was made {cause}.", like=file.scores)
        missing = f"There is no score file for {task.name} and {self.model} in {store.root}."
        if everyone:
            other = (namesakes or everyone)[0]
            missing += (
                f" {other.path} was made for another model, {other.scores.identity}"
                f"{self._how_it_differs(other.scores.identity)}. To use it all the same, name it "
                "with --metadata icl_scores=PATH."
            )
        self.refuse(missing, like=self._scores_of_sibling(store))

    def own_files(self) -> list[StoredScores]:
        """This model's files for the task, in the order in which they are considered."""
        task = self.builder.task
        group = task.requested_as if task.requested_as != task.name else None

        def has_other_overrides(file: StoredScores) -> bool:
            made = file.scores.made
            return made.part_of != group and made.task_config not in (None, config_hash(task))

        files = Store(self.options.icl_dir).score_files(task.name, self.model)
        own = [f for f in files if f.scores.identity.same_as(self.model) and self.accepts(f.scores)]
        return at_k_first(sorted(own, key=has_other_overrides), self.explicit_k)

    def in_use(self) -> StoredScores | None:
        """The first file that suits the evaluation, at the k asked for if there is one."""
        suitable = (file for file in self.own_files() if not mismatch(self.builder, file.scores))
        return next(suitable, None)

    def is_current(self, stored: StoredScores) -> bool:
        """Whether the task's template and data are still those that the file was made with."""
        try:
            self.rows(stored)
        except ScoresError:
            return False
        return True

    def rows(self, stored: StoredScores) -> dict[str, Row]:
        """The row of each example in the file, by id, as long as none of them has changed."""
        scores, task = stored.scores, self.builder.task
        reads_labels = task.draws_by_label

        def still_there(found: Mapping[str, list[Row]], key: str, answer: str | None) -> Row:
            rows = found.get(key, [])
            row = next((row for row in rows if row.example.answer == answer), None)
            if rows and not reads_labels:
                row = row if row and answer is not None else rows[0]
            if not rows:
                refuse("other data: a row that it was measured on is gone or changed")
            if row is None and task.has_choices and answer not in rows[0].example.choices:
                refuse(f"another template: {answer!r} is no longer a choice")
            if row is None:
                refuse(f"other data: the label of {rows[0].example.text[:60]!r} has changed")
            if task.splits.is_in_test_set(row):
                refuse(
                    f"other data: {row.example.text[:60]!r} is a test row, or a near copy of one"
                )
            return row

        def refuse(cause: str) -> NoReturn:
            self.refuse(f"{stored.path} was made for {cause}.", like=scores)

        found = task.splits.find_in_pool_split([example.row for example in scores.examples])
        rows = {one.id: still_there(found, one.row, one.answer) for one in scores.examples}
        reworded = any(row.example.id != id for id, row in rows.items())
        if reworded or template_hash(task, list(rows.values())) != scores.template:
            refuse(f"another template: the prompts of {task.name} now read differently")
        if edited := [one.id for one in scores.examples if one.text != rows[one.id].example.text]:
            refuse(f"other data: the text of {edited[0]} was edited there. Edit the data instead")
        if cause := other_objective(task, scores.made):
            self.refuse(f"{stored.path} was made {cause}.", like=scores)
        found = task.splits.find_in_dev_split(list(scores.dev_rows))
        for key, answer in scores.dev_rows.items():
            still_there(found, key, answer)
        return rows

    def refuse(self, cause: str, like: ScoreFile | None, **changes: object) -> NoReturn:
        """Raise with the command that scores for this evaluation, at the settings of `like`."""
        line = score_command(self.builder, self.model, self.options, self.explicit_k, like, changes)
        raise ScoresError(f"{cause}\nTo score for this evaluation, run:\n{line}")

    def _named(self, stored: StoredScores) -> StoredScores:
        scores, selector = stored.scores, self.builder.task.template.selector
        if scores.selector != selector:
            raise ScoresError(
                f"{stored.path} holds the scores of {scores.selector}, not of {selector}. "
                f"Evaluate it with --tasks {scores.task}, or name another file in icl_scores."
            )
        # Another model's file was never going to describe this one, whatever its chat template.
        if scores.identity.may_be_same_as(self.model) and (
            cause := other_format(self.builder, scores)
        ):
            self.refuse(f"{stored.path} was made {cause}.", like=scores)
        return stored

    def _how_it_differs(self, other: ModelIdentity) -> str:
        if other.may_be_same_as(self.model):
            return " with other answers or at another address"
        return " with other weights" if str(other) == str(self.model) else ""

    def _scores_of_sibling(self, store: Store) -> ScoreFile | None:
        """A file of a selector that shares this one's runs: at its settings, scoring is free."""
        template = self.builder.task.template
        needs = set(SELECTORS[template.selector].needs)
        files = (
            stored.scores
            for name in SELECTORS
            if needs & set(SELECTORS[name].needs)
            for stored in store.score_files(
                task_name(template.name, name), self.model, skip_damaged=True
            )
        )
        return next(
            (scores for scores in files if scores.identity.may_be_same_as(self.model)), None
        )

"""Find the score file for an evaluation, and make sure that it describes this evaluation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lm_eval_icl_select.errors import ScoresError
from lm_eval_icl_select.harness.names import task_name
from lm_eval_icl_select.harness.options import Options
from lm_eval_icl_select.harness.prompts import Prompter, template_hash
from lm_eval_icl_select.harness.rescoring import score_command
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.scores import ScoreFile, StoredScores, read_scores
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.store import Store


@dataclass(frozen=True)
class Lookup:
    prompter: Prompter
    model: ModelIdentity
    options: Options
    explicit_k: int | None

    def find(self) -> StoredScores | None:
        """The newest file for the k asked for, or else at any k. Only `random` may have none."""
        if self.options.icl_scores:
            return self._named(read_scores(Path(self.options.icl_scores).expanduser()))
        task, store = self.prompter.task, Store(self.options.icl_dir)
        everyone = store.newest_first(task.task_name, self.model)
        own = [one for one in everyone if one.scores.identity.same_as(self.model)]
        if usable := [one for one in own if self._has_format(one.scores)]:
            at_k = (one for one in usable if one.scores.num_fewshot == self.explicit_k)
            return next(at_k, usable[0])
        if SELECTORS[task.template.selector].score is None:
            return None
        if own:
            self._refuse_format(own[0])
        missing = f"There is no score file for {task.task_name} and {self.model} in {store.root}."
        if everyone:
            other = everyone[0].scores.identity
            changed = " with other weights" if str(other) == str(self.model) else ""
            missing += (
                f" {everyone[0].path} was made for another model, {other}{changed}. To use it all "
                "the same, name it with --metadata icl_scores=PATH."
            )
        self.refuse(missing, like=self._scores_of_sibling(store))

    def rows(self, stored: StoredScores) -> dict[str, Row]:
        """The row of each example in the file, by id, as long as none of them has changed."""
        scores, task = stored.scores, self.prompter.task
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
            if task.splits.is_tested(row):
                refuse(f"other data: {row.example.text[:60]!r} is now in the test set")
            return row

        def refuse(cause: str) -> NoReturn:
            self.refuse(f"{stored.path} was made for {cause}.", like=scores)

        found = task.splits.find_in_pool_split([example.row for example in scores.examples])
        rows = {one.id: still_there(found, one.row, one.answer) for one in scores.examples}
        reworded = any(row.example.id != id for id, row in rows.items())
        if reworded or template_hash(task, list(rows.values())) != scores.template:
            refuse(f"another template: the prompts of {task.task_name} now read differently")
        if edited := [one.id for one in scores.examples if one.text != rows[one.id].example.text]:
            refuse(f"other data: the text of {edited[0]} was edited there. Edit the data instead")
        if not self._has_objective(scores):
            refuse(
                f"another objective: the metric, filter or generation of {task.task_name} changed"
            )
        found = task.splits.find_in_dev_split(list(scores.dev_rows))
        for key, answer in scores.dev_rows.items():
            still_there(found, key, answer)
        return rows

    def refuse(self, cause: str, like: ScoreFile | None, **changes: object) -> NoReturn:
        """Raise with the command that scores for this evaluation, at the settings of `like`."""
        line = score_command(
            self.prompter, self.model, self.options, self.explicit_k, like, changes
        )
        raise ScoresError(f"{cause}\nTo score for this evaluation, run:\n{line}")

    def _named(self, stored: StoredScores) -> StoredScores:
        scores, selector = stored.scores, self.prompter.task.template.selector
        if scores.selector != selector:
            raise ScoresError(
                f"{stored.path} holds the scores of {scores.selector}, not of {selector}. "
                f"Evaluate it with --tasks {scores.task}, or name another file in icl_scores."
            )
        # Another model's file was never going to describe this one, whatever its chat template.
        if scores.identity.same_as(self.model) and not self._has_format(scores):
            self._refuse_format(stored)
        return stored

    def _has_objective(self, scores: ScoreFile) -> bool:
        task, made = self.prompter.task, scores.made
        if made.objective is None or "bypass" in task.aggregation():  # As with --predict_only.
            return True
        return made.objective == task.objective_hash(made.metric)

    def _has_format(self, scores: ScoreFile) -> bool:
        """The file of `random` is only a pool, which suits any format."""
        return not scores.made.runs or scores.prompt_format == self.prompter.format

    def _refuse_format(self, stored: StoredScores) -> NoReturn:
        self.refuse(
            f"{stored.path} was made with {stored.scores.prompt_format}, and this evaluation has "
            f"{self.prompter.format}.",
            like=stored.scores,
        )

    def _scores_of_sibling(self, store: Store) -> ScoreFile | None:
        """A file of a selector that shares this one's runs: at its settings, scoring is free."""
        template = self.prompter.task.template
        needs = set(SELECTORS[template.selector].needs)
        files = (
            stored.scores
            for name in SELECTORS
            if needs & set(SELECTORS[name].needs)
            for stored in store.newest_first(task_name(template.name, name), self.model)
        )
        return next((scores for scores in files if scores.identity.same_as(self.model)), None)

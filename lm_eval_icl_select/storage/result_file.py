"""The result file: one selector's predictions on the test rows, at each seed."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat, model_validator

from lm_eval_icl_select._util.files import read_model, replace_file
from lm_eval_icl_select._util.hashing import digest

FORMAT: Literal[1] = 1
PLAIN = "plain"
"""What a result gives as the selector of a task that has none."""


class Setting(BaseModel, frozen=True):
    """The conditions of an evaluation. Two selectors are compared only if these are equal."""

    model_key: str
    template: str
    num_fewshot: int
    variant: str
    """The options and chat flags in use, in words. Empty if there are none."""
    metric: str
    test_rows: int
    varies_score_seed: bool
    details: dict[str, Any]
    """The hashes of the rows, and all the settings that change the model's answers."""
    helpers: str | None = None
    """Hash of the code that the task's metric functions call."""

    @property
    def table(self) -> tuple[str, str, int, str]:
        """The key of the leaderboard table that this setting belongs to."""
        return self.model_key, self.template, self.num_fewshot, self.variant

    @property
    def hash(self) -> str:
        """The file's name. It omits `helpers`, since the run log lets a metric be recomputed."""
        return digest(self.model_dump(exclude={"helpers"}))


class Evaluation(BaseModel, frozen=True, populate_by_name=True):
    """One prompt's results on the test rows, at one seed."""

    scores: str
    """Hash of the scores that picked the examples."""
    scoring_tokens: int
    scoring_complete: bool
    example_ids: list[str]
    predictions: list[int]
    """The predicted choice for each test row. Empty for a task with no choices."""
    correct: Annotated[str | None, Field(alias="right", pattern="^[01]+$")] = None
    """For a binary metric, one digit for each test row: 1 if correct, and otherwise 0."""
    row_values: Annotated[list[FiniteFloat] | None, Field(alias="shares")] = None
    """For any other metric, the per-row values whose mean is the metric."""
    prompt: str | None = None
    """The prompt prefix: all the text that came before the question."""
    shortened_prompts: int | None = None
    """Test prompts that lost examples to fit the context window."""
    query_tokens: float | None = None
    """The mean number of prompt tokens that the model computed for a test row."""
    retrieval_pool: int | None = None
    """For a retrieval selector, the number of rows that it retrieved from."""
    encoder: str | None = None
    """The name of the selector's encoder, if it has one."""
    strategy: str | None = None
    """For `auto`, what it chose, such as `knn, 8-shot`."""
    neighbour_vote: float | None = None
    """For a retrieval selector, the accuracy of the retrieved examples' majority vote."""
    calibrator: dict[str, Any] | None = None
    """The fields of the `batch` or `fitted` calibrator that was fitted for this prompt."""

    @property
    def outcomes(self) -> list[float]:
        """The metric's value for each test row."""
        return self.row_values or [float(digit) for digit in self.correct or ""]


class GroupRecord(BaseModel, frozen=True):
    """The lm-eval group that a task was compared as a member of."""

    name: str
    """The group's name with the selector, such as `mmlu+search`. A plain group has no selector."""
    members: list[str]
    """The `template` of each of its tasks' settings, such as `mmlu_anatomy+`."""
    weight_by_size: bool
    """Whether the aggregate weights each task by its test rows, or all tasks equally."""
    is_defined_by_group: bool = True
    """Whether the group's YAML aggregates this metric, so that `lm_eval` prints it too."""
    test_rows: dict[str, int] = {}
    """Each member's number of test rows, so that a result with another `--limit` is not used."""


class Result(BaseModel, frozen=True):
    """The content of a result file: one selector's evaluations under one setting."""

    format: Literal[1]
    task: str
    selector: str
    model: str
    setting: Setting
    higher_is_better: bool = True
    updated: AwareDatetime
    seeds: list[int] = Field(min_length=1)
    """The seeds of the latest command. `evaluations` may hold fewer, or others too."""
    evaluations: dict[int, Evaluation]
    """The latest evaluation at each seed."""
    earlier: list[tuple[int, Evaluation]] = []
    """Evaluations of other score files, with their seeds, for reuse if those are tested again."""
    group: GroupRecord | None = None
    """The group that the latest command named this task through, if any."""
    own_num_fewshot: int | None = None
    """For a plain task, the number of examples in its prompts, if the table has another k."""
    longer_names: list[str] = []
    """`model` with one, two and three parent folders, to tell checkpoints of one name apart."""

    @model_validator(mode="after")
    def _covers_the_rows(self) -> Result:
        evaluations = self.evaluations.values()
        lengths = {
            len(rows) for run in evaluations for rows in (run.predictions, run.correct) if rows
        }
        if lengths - {self.setting.test_rows} or not all(run.outcomes for run in evaluations):
            raise ValueError("an evaluation does not cover the test rows")
        return self

    @property
    def all_evaluations(self) -> list[tuple[int, Evaluation]]:
        """The earlier evaluations and then the current ones, each with its seed."""
        return [*self.earlier, *self.evaluations.items()]

    @property
    def is_finished(self) -> bool:
        """Whether every seed of the latest command has been evaluated."""
        return all(seed in self.evaluations for seed in self.seeds)


def read_result(path: Path) -> Result:
    fix = "Delete it and run `icl-select compare` again, which evaluates that selector anew."
    return read_model(path, Result, FORMAT, "result file", fix)


def write_result(path: Path, result: Result) -> None:
    replace_file(path, (result.model_dump_json(by_alias=True) + "\n").encode())

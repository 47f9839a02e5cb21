"""Ask the model about a prompt before it is evaluated: its bias, and its best order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from scipy.special import logsumexp
from scipy.stats import entropy
from tqdm import tqdm

from lm_eval_icl_select.backends.info import remembering_tokens
from lm_eval_icl_select.backends.requests import ask
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import RowError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.task import TemplateTask

CONTENT_FREE_INPUTS = ("", "N/A", "[MASK]")


def content_free_rows(task: TemplateTask, rows: Sequence[Row]) -> list[Row]:
    """For each list of choices in `rows`, a row with its inputs replaced by each blank."""
    blanks = []
    for row in {row.example.choices: row for row in rows}.values():
        inputs = [column for column in row if _is_input(task, row, column)]
        if not inputs:
            raise UsageError(
                f"{task.task_name} has no input that can be blanked while its choices stay, so "
                "its bias cannot be measured. maxig and search work, and so does leaving out "
                "icl_calibrate."
            )
        blanks += [_blanked(task, row, inputs, text) for text in CONTENT_FREE_INPUTS]
    return blanks


def _is_input(task: TemplateTask, row: Row, column: str) -> bool:
    """Found by trying, since a template may be a function."""
    try:
        tried = [_blanked(task, row, [column], text).example for text in CONTENT_FREE_INPUTS]
    except RowError:
        return False
    keeps_choices = all(one.choices == row.example.choices for one in tried)
    return keeps_choices and any(one.text != row.example.text for one in tried)


def _blanked(task: TemplateTask, row: Row, columns: Sequence[str], text: str) -> Row:
    def blank(value: object) -> object:
        if isinstance(value, list):
            return [blank(one) for one in value]
        return text if isinstance(value, str) else value

    return Row({**row, **{column: blank(row[column]) for column in columns}}, task.to_example)


def log_biases(
    builder: PromptBuilder, shots: Sequence[Row], queries: Sequence[tuple[Row, int]]
) -> dict[Example, list[float]]:
    """For each query, log p_cf up to a constant, under as many of `shots` as it is shown."""
    cases = {(row.example.choices, shown): row for row, shown in queries}
    with remembering_tokens(builder.lm):
        prompts = [
            builder.build(shots[:shown], blank).choices
            for (_, shown), row in cases.items()
            for blank in content_free_rows(builder.task, [row])
        ]
        answers = iter(ask(builder.lm, prompts))
    biases = {
        case: logsumexp([next(answers) for _ in CONTENT_FREE_INPUTS], axis=0).tolist()
        for case in cases
    }
    return {row.example: biases[row.example.choices, shown] for row, shown in queries}


def most_even_order(
    builder: PromptBuilder, orders: Sequence[list[Row]], probes: Sequence[Row]
) -> list[Row]:
    """GlobalE (Lu et al. 2022): the order whose predicted labels have the highest entropy."""

    def measured(order: list[Row]) -> float:
        with remembering_tokens(builder.lm):
            return prediction_entropy(
                ask(builder.lm, [builder.build(order, row).choices for row in probes])
            )

    if len(orders) == 1:
        return orders[0]
    return max(tqdm(orders, desc="Probing orders", unit="order"), key=measured)


def prediction_entropy(answers: Sequence[Sequence[float]]) -> float:
    counts = Counter(values.index(max(values)) for values in answers)
    return float(entropy(sorted(counts.values())))

"""Ask the model about a prompt before it is evaluated: its bias, and its best order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from scipy.special import logsumexp
from scipy.stats import entropy
from tqdm import tqdm

from lm_eval_icl_select.harness.models import ask, remembering_tokens
from lm_eval_icl_select.harness.prompts import Prompter
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.template import TemplateTask

CONTENT_FREE_INPUTS = ("", "N/A", "[MASK]")


def content_free_rows(task: TemplateTask, rows: Sequence[Row]) -> list[Row]:
    """For each list of choices in `rows`, a row with its inputs replaced by each blank."""
    return [
        Row({**row, **dict.fromkeys(task.text_columns, text)}, task.to_example)
        for row in {row.example.choices: row for row in rows}.values()
        for text in CONTENT_FREE_INPUTS
    ]


def log_biases(
    prompter: Prompter, shots: Sequence[Row], queries: Sequence[tuple[Row, int]]
) -> dict[str, list[float]]:
    """By query id, log p_cf up to a constant, under as many of `shots` as that query is shown."""
    cases = {(row.example.choices, shown): row for row, shown in queries}
    with remembering_tokens(prompter.lm):
        prompts = [
            prompter.build(shots[:shown], blank).requests
            for (_, shown), row in cases.items()
            for blank in content_free_rows(prompter.task, [row])
        ]
        answers = iter(ask(prompter.lm, prompts))
    biases = {
        case: logsumexp([next(answers) for _ in CONTENT_FREE_INPUTS], axis=0).tolist()
        for case in cases
    }
    return {row.example.id: biases[row.example.choices, shown] for row, shown in queries}


def most_even_order(
    prompter: Prompter, orders: Sequence[list[Row]], probes: Sequence[Row]
) -> list[Row]:
    """GlobalE (Lu et al. 2022): the order whose predicted labels have the highest entropy."""

    def evenness(order: list[Row]) -> float:
        with remembering_tokens(prompter.lm):
            answers = ask(prompter.lm, [prompter.build(order, row).requests for row in probes])
        counts = Counter(values.index(max(values)) for values in answers)
        return float(entropy(sorted(counts.values())))

    if len(orders) == 1:
        return orders[0]
    return max(tqdm(orders, desc="Probing orders", unit="order"), key=evenness)

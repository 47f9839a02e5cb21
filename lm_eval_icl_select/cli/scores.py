"""The summary of a score file that `icl-select score` prints."""

from __future__ import annotations

from rich.table import Table

from lm_eval_icl_select.analysis.score_notes import describe_gain, describe_run, score_warnings
from lm_eval_icl_select.analysis.text import printable
from lm_eval_icl_select.cli.terminal import new_table, show_notes, show_table
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.score_file import ScoredExample, ScoreFile, StoredScores

_EXAMPLES_SHOWN = 5


def show_scores(stored: StoredScores) -> None:
    """Print what was measured, any warnings, and the selected or the best and worst examples."""
    scores, k = stored.scores, stored.scores.num_fewshot
    print(f"\n{scores.task}, {k}-shot, {scores.model}")
    show_notes([*describe_run(scores), *score_warnings(scores)])
    selected = scores.selected
    if scores.is_search:
        rows = [({"Position": str(index)}, example) for index, example in enumerate(selected, 1)]
        show_table(_example_table(rows))
        show_notes([describe_gain(scores)])
    else:
        for name, value in scores.diagnostics.items():
            shown = "none" if value is None else f"{value:.3g}"
            print(f"{name.replace('held_out', 'held-out').replace('_', ' ').capitalize()}: {shown}")
        if any(example.answer is None for example in selected):
            print(f"\nLabel these {k} rows. To get a test set, label some other rows too:")
            rows = [({"Location": example.place or ""}, example) for example in selected]
            show_table(_example_table(rows))
        elif scores.made.scored:
            show_table(_best_and_worst(scores))
    print(f"Scores: {stored.path}")


def _example_table(rows: list[tuple[dict[str, str], ScoredExample]]) -> Table:
    """Return a table of examples. Each row has its cells by header, then the answer and text."""
    table = new_table(*rows[0][0], "Answer", "Text")
    table.expand = True
    table.columns[-1].ratio = 1
    table.columns[-2].max_width = 16
    for cells, example in rows:
        table.add_row(*cells.values(), printable(example.answer or ""), printable(example.text))
    return table


def _best_and_worst(scores: ScoreFile) -> Table:
    best_first = ranked(scores.examples, SELECTORS[scores.selector].higher_is_better)
    scored = best_first[: scores.made.scored]
    count = min(_EXAMPLES_SHOWN, (len(scored) + 1) // 2)
    score_header = str(scores.score_name).capitalize()
    has_stderr = any(example.stderr is not None for example in scored)
    rows = []
    worst = "Worst (selected)" if SELECTORS[scores.selector].picks_worst else "Worst"
    for title, examples in (("Best", scored[:count]), (worst, scored[count:][::-1][:count])):
        for index, example in enumerate(examples):
            cells = {
                "": title if index == 0 else "",
                score_header: f"{round(example.score or 0, 4) + 0.0:.4f}",
            }
            if scores.made.subsets and has_stderr:
                cells["Stderr"] = "" if example.stderr is None else f"±{example.stderr:.3f}"
            if scores.made.subsets:
                cells["Prompts"] = str(example.count)
            rows.append((cells, example))
    return _example_table(rows)

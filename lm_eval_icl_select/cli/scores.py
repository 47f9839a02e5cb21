"""The summary of a score file that `icl-select score` prints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.table import Table

from lm_eval_icl_select.analysis.score_notes import (
    describe_gain,
    describe_run,
    format_metric,
    score_warnings,
)
from lm_eval_icl_select.analysis.text import pluralize, printable
from lm_eval_icl_select.cli.terminal import new_table, show_notes, show_table
from lm_eval_icl_select.selection.picking import ranked
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.storage.score_file import ScoredExample, ScoreFile, StoredScores

_EXAMPLES_SHOWN = 5
_MAX_MEMBERS_IN_FULL = 8


def show_score_files(files: Sequence[StoredScores]) -> None:
    """Print each file's summary. The many tasks of a large group share one table."""
    by_request = defaultdict(list)
    for stored in files:
        by_request[stored.scores.made.part_of or stored.scores.task].append(stored)
    for name, members in by_request.items():
        if len(members) > _MAX_MEMBERS_IN_FULL:
            _show_group(name, members)
        else:
            for stored in members:
                show_scores(stored)


def _show_group(name: str, members: Sequence[StoredScores]) -> None:
    print(f"\n{name}, {len(members)} tasks scored separately, {members[0].scores.model}")
    table = new_table("Task", "k", "Pool", "Dev", "Tokens")
    for scores in (stored.scores for stored in members):
        sizes = scores.num_fewshot, scores.made.pool, scores.made.dev, scores.made.tokens
        table.add_row(printable(scores.task), *(f"{size:,}" for size in sizes))
    show_table(table)
    warnings = Counter(text for stored in members for text in score_warnings(stored.scores))
    show_notes(f"In {pluralize(count, 'task')}: {text}" for text, count in warnings.items())
    print(f"Scores: {members[0].path.parents[1]}")
    print("icl-select compare measures the gain of the whole group.")


def show_scores(stored: StoredScores) -> None:
    """Print what was measured, any warnings, and the selected or the best and worst examples."""
    scores, k = stored.scores, stored.scores.num_fewshot
    print(f"\n{scores.task}, {scores.strategy or f'{k}-shot'}, {scores.model}")
    if members := scores.made.members:
        print(f"Its {len(members)} tasks share this pool, dev set and selection.")
    show_notes([*describe_run(scores), *score_warnings(scores)])
    selected = scores.selected
    if scores.strategy:
        show_table(_strategy_table(scores))
    if scores.is_search:
        rows = [({"Position": str(index)}, example) for index, example in enumerate(selected, 1)]
        if rows:
            show_table(_example_table(rows))
        if rows and (tail := (scores.strategy or scores).num_fewshot - len(rows)):
            print(f"Each query then gets {pluralize(tail, 'retrieved example')}.")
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


def _strategy_table(scores: ScoreFile) -> Table:
    """Return a table of what `auto` tried. A strategy that fell behind has fewer rows."""
    table = new_table("Strategy", "Rows", "Result", "Chosen, on those rows", "Tokens per query")
    for strategy in scores.strategies:
        values = (format_metric(scores, value) for value in (strategy.value, strategy.chosen_value))
        table.add_row(str(strategy), str(strategy.rows), *values, f"{strategy.query_tokens:,.0f}")
    return table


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

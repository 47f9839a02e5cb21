"""Print what `icl-select init` wrote."""

from __future__ import annotations

import textwrap

from lm_eval_icl_select.analysis.text import printable
from lm_eval_icl_select.commands.init import NewTask
from lm_eval_icl_select.core.shell import SMALL_MODEL, command
from lm_eval_icl_select.core.specs import InitSpec
from lm_eval_icl_select.own_data.choices import prefix_pair


def show_new_task(task: NewTask) -> None:
    _show_how_it_was_read(task)
    kind = "unlabelled rows to pick from" if task.is_unlabelled else "rows to pick and measure with"
    print(f"Wrote {task.path}: {task.train:,} {kind}, and {task.test:,} test rows.")
    labels = (f"{printable(label)} ({count:,})" for label, count in task.labels.items())
    print(textwrap.fill(f"Labels: {', '.join(labels)}", 100))
    if pair := prefix_pair(list(task.labels)):
        ending = task.choices[0].removeprefix(next(iter(task.labels)))
        print(f"Each choice ends with {ending!r}, so that {pair[1]!r} can win against {pair[0]!r}.")
    flags = {
        "include_path": task.path.parent,
        "tasks": f"{task.name}+{'cbs_maxig' if task.is_unlabelled else 'search'}",
        "pool": task.train if task.is_unlabelled and task.train > InitSpec.pool else None,
    }
    print("\nRead its prompt and edit it as you like. Then, with a model of your choice, run:")
    print(command("icl-select score", SMALL_MODEL, flags))


def _show_how_it_was_read(task: NewTask) -> None:
    options = task.read_options
    if options.sheet:
        print(f"Sheet: {options.sheet}")
    if options.encoding:
        print(f"Encoding: {options.encoding}")
    if text := task.non_ascii_text:
        first = next(index for index, character in enumerate(text) if not character.isascii())
        excerpt = text[max(first - 20, 0) : first + 40]
        print(f"It gives {excerpt!r}. If that is garbled, delete the YAML and give --encoding.")

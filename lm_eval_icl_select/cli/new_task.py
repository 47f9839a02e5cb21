"""The output of `icl-select init`: how the file was read, the new task, and the next command."""

from __future__ import annotations

import textwrap

from lm_eval_icl_select.analysis.text import printable
from lm_eval_icl_select.commands.init import NewTask
from lm_eval_icl_select.core.init_spec import InitSpec
from lm_eval_icl_select.core.shell import SMALL_MODEL, task_command
from lm_eval_icl_select.own_data.choices import prefix_pair


def show_new_task(task: NewTask) -> None:
    """Print a summary of the task that `init` wrote, and the command that scores it."""
    if sheet := task.read_options.sheet:
        print(f"Sheet: {sheet}")
    if encoding := task.read_options.encoding:
        print(f"Encoding: {encoding}")
    if text := task.non_ascii_text:
        first = next(index for index, character in enumerate(text) if not character.isascii())
        print(f"Sample text: {text[max(first - 20, 0) : first + 40]!r}")
        print("If that is garbled, delete the YAML file and run init again with --encoding.")

    kind = "unlabelled rows to select from" if task.is_unlabelled else "training rows"
    print(f"Wrote {task.path}: {task.train:,} {kind} and {task.test:,} test rows.")
    labels = (f"{printable(label)} ({count:,})" for label, count in task.labels.items())
    print(textwrap.fill(f"Labels: {', '.join(labels)}", 100))
    if pair := prefix_pair(list(task.labels)):
        ending = task.choices[0].removeprefix(next(iter(task.labels)))
        print(f"{ending!r} was added to each choice, or {pair[1]!r} could never beat {pair[0]!r}.")

    name = f"{task.name}+{'cbs_maxig' if task.is_unlabelled else 'search'}"
    flags = {"pool": task.train} if task.is_unlabelled and task.train > InitSpec.pool else {}
    print("\nCheck the prompt in that file, and edit it if needed. Then run this with your model:")
    print(task_command("icl-select score", SMALL_MODEL, name, flags, include_path=task.path.parent))

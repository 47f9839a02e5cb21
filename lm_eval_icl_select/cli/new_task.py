"""The output of `icl-select init`: how the file was read, the new task, and the next command."""

from __future__ import annotations

import textwrap

from lm_eval_icl_select.analysis.text import printable
from lm_eval_icl_select.commands.init import NewTask
from lm_eval_icl_select.core.init_spec import InitSpec
from lm_eval_icl_select.core.shell import SMALL_MODEL, task_command
from lm_eval_icl_select.core.specs import DEFAULT_NUM_FEWSHOT
from lm_eval_icl_select.own_data.choices import prefix_pair
from lm_eval_icl_select.own_data.label_stats import MAX_LABELS
from lm_eval_icl_select.own_data.reading import ReadOptions

# Enough test rows for a first comparison. A test file may hold many thousands.
_FIRST_TEST_ROWS = 200


def show_new_task(task: NewTask) -> None:
    """Print a summary of the task that `init` wrote, and the command to run next."""
    _show_reading(task.read_options, task.non_ascii_text, "", "--encoding")
    if options := task.test_read_options:
        _show_reading(options, task.test_non_ascii_text, " of the test file", "--test_encoding")
    kind = "unlabelled rows to select from" if task.is_unlabelled else "training rows"
    print(f"Wrote {task.path}: {task.train:,} {kind} and {task.test:,} test rows.")
    if task.labels:
        _show_labels(task)
    if task.max_gen_toks:
        _show_generation(task)
    print()
    if reason := _reason_to_retrieve(task):
        advice = "Retrieval is recommended: it gives each row the training rows most like it."
        print(textwrap.fill(f"{reason} {advice}", 100))
    print("Check the prompt in that file, and edit it if needed. Then run this with your model:")
    print(_next_command(task, retrieves=bool(reason)))


def _show_reading(options: ReadOptions, text: str | None, of_file: str, flag: str) -> None:
    if options.sheet:
        print(f"Sheet{of_file}: {options.sheet}")
    if options.encoding:
        print(f"Encoding{of_file}: {options.encoding}")
    if text:
        first = next(index for index, character in enumerate(text) if not character.isascii())
        print(f"Sample text: {text[max(first - 20, 0) : first + 40]!r}")
        print(f"If that is garbled, delete the YAML file and run init again with {flag}.")


def _show_labels(task: NewTask) -> None:
    labels = (f"{printable(label)} ({count:,})" for label, count in task.labels.items())
    print(textwrap.fill(f"Labels: {', '.join(labels)}", 100))
    if not task.max_gen_toks and (pair := prefix_pair(list(task.labels))):
        ending = task.choices[0].removeprefix(next(iter(task.labels)))
        print(f"{ending!r} was added to each choice, or {pair[1]!r} could never beat {pair[0]!r}.")


def _show_generation(task: NewTask) -> None:
    if task.labels:
        print("The answers are read as labels: the instruction lists them, and case is ignored.")
        print("If they are free text, delete the YAML file and run init with --answers text.")
    else:
        print("The answers are read as free text: a reply must match exactly, case included.")
        print(
            f"If they are at most {MAX_LABELS} labels, delete the YAML file and run init with "
            "--answers labels."
        )
    print(f"The model may write {task.max_gen_toks:,} tokens, which fits the longest answer.")
    print("For a chat API, use --model local-chat-completions and --apply_chat_template.")


def _reason_to_retrieve(task: NewTask) -> str | None:
    """Return why one fixed prompt suits the task badly, if it does and retrieval is possible."""
    if task.is_unlabelled:
        return None
    if not task.labels:
        return "One fixed prompt shows few of the forms that a free-text answer can take."
    if len(task.labels) > DEFAULT_NUM_FEWSHOT:
        return (
            f"One fixed prompt of {DEFAULT_NUM_FEWSHOT} examples, the default, cannot show all "
            f"{len(task.labels)} labels."
        )
    return None


def _next_command(task: NewTask, retrieves: bool) -> str:
    flags: dict[str, object] = {}
    if retrieves:
        command, selector = "compare", "bm25"
        flags["limit"] = _FIRST_TEST_ROWS if task.test > _FIRST_TEST_ROWS else None
    elif task.is_unlabelled:
        # The entropy selectors need log-probabilities, and `votek` needs none.
        command, selector = "score", "votek" if task.max_gen_toks else "cbs_maxig"
        flags["pool"] = task.train if task.train > InitSpec.pool else None
    else:
        command, selector = "score", "search"
    if task.train <= DEFAULT_NUM_FEWSHOT:
        flags["num_fewshot"] = max(task.train // 2, 1)
    name, folder = f"{task.name}+{selector}", task.path.parent
    return task_command(f"icl-select {command}", SMALL_MODEL, name, flags, include_path=folder)

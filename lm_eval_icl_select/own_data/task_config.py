"""The content of the YAML file that `init` writes."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval_icl_select._util.yaml_text import Function, as_yaml
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.own_data.choices import prefix_free
from lm_eval_icl_select.own_data.data_file import DataFile
from lm_eval_icl_select.own_data.generation import generation_keys, instruction
from lm_eval_icl_select.own_data.row_table import LABEL_COLUMN

_RESERVED = {
    LABEL_COLUMN,
    LOCATION_COLUMN,
    "self",
    "true",
    "false",
    "none",
    "range",
    "dict",
    "loop",
}
_COMMENT = """An lm-eval task. Edit it freely: `description` is an instruction above the examples,
`doc_to_text` is the prompt for a row, and `doc_to_choice` is the word for each of `labels`.
The file is read again by each command. Adding rows moves no other row between the splits."""
_FREE_TEXT_COMMENT = """An lm-eval task. Edit it freely: `description` is an instruction above the
examples, and `doc_to_text` is the prompt for a row.
The file is read again by each command. Adding rows moves no other row between the splits."""
_STOP_COMMENT = "\n`until` is how the next example starts, so keep it in step with `doc_to_text`."


def task_config(
    name: str, data_file: DataFile, splits: Mapping[str, Any], generates: bool
) -> dict[str, Any]:
    """Return the config of a multiple-choice task, or of a generation task if `generates`."""
    titles = {variable: _field_title(column) for variable, column in data_file.inputs.items()}
    question = "".join(f"{title}: {{{{{variable}}}}}\n" for variable, title in titles.items())
    labels, answer_title = data_file.labels, _field_title(data_file.label)
    if generates:
        answers = labels or [
            answer for rows in splits.values() for answer in rows[LABEL_COLUMN].unique().to_pylist()
        ]
        scoring = generation_keys(answers, bool(labels), next(iter(titles.values())))
    else:
        scoring = {
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
        }
    table = {"path": data_file.path, **data_file.model_dump(exclude_defaults=True)}
    if data_file.test_file:
        table["test_file"] = {"path": data_file.test_file.path, **table["test_file"]}
    return {
        "task": name,
        "output_type": "generate_until" if generates else "multiple_choice",
        "description": instruction(labels, answer_title) if generates else "",
        "doc_to_text": f"{question}{answer_title}:",
        **({"doc_to_choice": labels if generates else prefix_free(labels)} if labels else {}),
        # A column name and not a template, whose digits lm-eval would read as a choice's index.
        "doc_to_target": LABEL_COLUMN,
        **scoring,
        "metadata": {"version": 1.0, **({"icl_unlabelled": True} if data_file.candidates else {})},
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "custom_dataset": Function("lm_eval_icl_select.own_data.load"),
        "dataset_kwargs": {"table": table},
    }


def task_yaml(config: Mapping[str, Any]) -> str:
    """Return the YAML of a config from `task_config`, below a comment on how to edit it."""
    comment = _COMMENT if "doc_to_choice" in config else _FREE_TEXT_COMMENT
    return as_yaml(config, comment + (_STOP_COMMENT if "generation_kwargs" in config else ""))


def _field_title(column: str) -> str:
    """Return a column's title in the prompt. Braces are removed, since they are Jinja syntax."""
    return " ".join(re.sub("[{}_]", " ", column).split()).capitalize() or "Text"


def variable_names(column_names: Sequence[str]) -> list[str]:
    """Return a distinct, valid Jinja variable name for each column."""
    names: list[str] = []
    for column in column_names:
        name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", column).lower()).strip("_")
        name = name if name.isidentifier() else "text"
        while name in _RESERVED or name in names or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names

"""A task with its picked examples, as files that lm-eval reads without this package.

This file uses a private module of lm-eval. tests/harness/test_lm_eval_contract.py pins it.
"""

from __future__ import annotations

import inspect
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.contexts import context_of
from lm_eval_icl_select.harness.folders import BUILT_IN_TASKS
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.selecting import SelectingTask
from lm_eval_icl_select.identity import PromptFormat
from lm_eval_icl_select.pool import PLACE_COLUMN
from lm_eval_icl_select.yaml_text import Function, as_yaml

_DATA_KEYS = (
    *("dataset_path", "dataset_name", "dataset_kwargs", "custom_dataset", "process_docs"),
    *("training_split", "validation_split", "test_split"),
)
_FEW_SHOT_KEYS = (
    *("doc_to_text", "doc_to_choice", "doc_to_target"),
    *("gen_prefix", "fewshot_delimiter", "target_delimiter"),
)
_SECRETS = ("token", "use_auth_token", "storage_options")
_ROWS_CHECKED = 20
_LOADER = '''"""Loads the test rows that lie beside this file."""

import json
from pathlib import Path

import datasets


def load(**metadata):
    with Path(__file__).with_suffix(".jsonl").open(encoding="utf-8") as lines:
        return {"test": datasets.Dataset.from_list([json.loads(line) for line in lines])}
'''


def exported_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name) + "_export"


def task_files(task: SelectingTask, shots: Sequence[Row], comment: str) -> dict[str, str]:
    """By file name. They have been loaded, and seen to give the task's prompts."""
    name = exported_name(task.task_name)
    files: dict[str, str] = {}
    given = task.given_config
    source = Path(given["metadata"].get("config_source", ""))
    written = load_yaml(source, resolve_func=False) if source.is_file() else {}
    left_out = {"task", "task_alias", "metadata", "num_fewshot", "fewshot_split", "fewshot_config"}
    config = {"task": name, **{key: given[key] for key in given if key not in left_out}}
    if not task.loads_without_us:
        rows = (
            json.dumps(_plain(row), ensure_ascii=False, default=str) for row in task.splits.test
        )
        files |= {
            f"{name}_data.jsonl": "".join(f"{row}\n" for row in rows),
            f"{name}_data.py": _LOADER,
        }
        config = {key: value for key, value in config.items() if key not in _DATA_KEYS}
        config |= {"custom_dataset": Function(f"{name}_data.load"), "test_split": "test"}
    elif isinstance(arguments := config.get("dataset_kwargs"), dict):
        config["dataset_kwargs"] = {key: arguments[key] for key in arguments if key not in _SECRETS}
    if task.set_aside:
        config["task_alias"] = f"{name} ({task.set_aside} test rows set aside)"
    config |= {
        "num_fewshot": len(shots),
        "fewshot_config": _examples(task, shots),
        "metadata": _own_metadata(written),
    }
    try:
        files[f"{name}.yaml"] = as_yaml(_with_names(config, written, name, files), comment)
        is_same = _gives_same_prompts(task, shots, files, f"{name}.yaml")
        cause = None if is_same else "its prompts would differ"
    except Exception as error:  # From the task's own functions, or a value that YAML cannot hold.
        cause = redact(f"{type(error).__name__}: {error}", task.config.metadata or {})
    if cause:
        raise UsageError(
            f"{task.task_name} cannot be written as a standalone task ({cause}). Export its "
            "examples with --format jsonl, and put them in the task's fewshot_config.samples."
        )
    return files


def group_file(group: Any, comment: str) -> dict[str, str]:
    config: dict[str, Any] = {
        "group": (name := exported_name(group.name)),
        "task": [exported_name(child) for child in group.child_names],
    }
    aggregates = [asdict(one) for one in group.aggregate_metric_list or ()]
    config |= {"aggregate_metric_list": aggregates} if aggregates else {}
    files: dict[str, str] = {}
    return {f"{name}.yaml": as_yaml(_with_names(config, {}, name, files), comment), **files}


def _examples(task: SelectingTask, shots: Sequence[Row]) -> dict[str, Any]:
    templates = {key: getattr(task.fewshot_cfg, key) for key in _FEW_SHOT_KEYS}
    own = {key: one for key, one in templates.items() if one != getattr(task.config, key)}
    samples, target = [_plain(row) for row in shots], task.fewshot_cfg.doc_to_target
    answers = [task.doc_to_target(row, target) for row in shots]
    if answers != [ConfigurableTask.doc_to_target(task, row, target) for row in shots]:
        own["doc_to_target"] = "{{shown_answer}}"
        samples = [{**row, "shown_answer": one} for row, one in zip(samples, answers, strict=True)]
    return {"sampler": "first_n", **own, "samples": samples}


def _plain(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != PLACE_COLUMN}


def _own_metadata(written: Mapping[str, Any]) -> dict[str, Any]:
    """As in the YAML. The loaded task's also holds `model_args`, and so any API key."""
    own = written["metadata"] if isinstance(written.get("metadata"), dict) else {}
    return {key: value for key, value in own.items() if not str(key).startswith("icl_")}


def _with_names(value: Any, written: Any, prefix: str, files: dict[str, str]) -> Any:
    """Replace each function by its name. `written` is the same part of the YAML, unresolved."""
    if isinstance(value, Mapping):
        known = written if isinstance(written, Mapping) else {}
        return {key: _with_names(one, known.get(key), prefix, files) for key, one in value.items()}
    if isinstance(value, list | tuple):
        known = dict(enumerate(written)) if isinstance(written, list) else {}
        return [_with_names(one, known.get(at), prefix, files) for at, one in enumerate(value)]
    if not callable(value):
        return value
    if inspect.isfunction(value) and value.__name__ in value.__globals__:
        module, function = value.__module__, value.__name__
        file = Path(value.__code__.co_filename)
        is_beside_yaml = "__mtime__" in value.__globals__
    else:  # Such as a partial, which only the YAML can name.
        module, _, function = Path(written).name.rpartition(".")
        file = Path(written).parent / f"{module.replace('.', '/')}.py"
        is_beside_yaml = file.is_file()
    if is_beside_yaml and file.resolve().is_relative_to(BUILT_IN_TASKS):
        parts = file.resolve().relative_to(BUILT_IN_TASKS).with_suffix("").parts
        module = ".".join(["lm_eval", "tasks", *parts])
    elif is_beside_yaml:
        module = f"{prefix}_{file.stem}"
        files[f"{module}.py"] = file.read_text(encoding="utf-8")
    return Function(f"{module}.{function}")


def _gives_same_prompts(
    task: SelectingTask, shots: Sequence[Row], files: Mapping[str, str], main: str
) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        config = load_yaml(Path(folder, main))
        if task.loads_without_us:  # It may need the secrets that were left out.
            config["dataset_kwargs"] = task.config.dataset_kwargs
        plain = ConfigurableTask(config=config)
    docs = plain.eval_docs
    return len(docs) == len(task.splits.test) and all(
        plain.fewshot_context(docs[at], len(shots), gen_prefix=plain.doc_to_prefix(docs[at]))
        == context_of(task, shots, row, PromptFormat(), None)
        for at, row in enumerate(task.splits.test[:_ROWS_CHECKED])
    )

"""Writing a task and its selected examples as files that lm-eval reads without this package.

This file uses a private module of lm-eval. tests/harness/test_lm_eval_contract.py pins it.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import redact
from lm_eval_icl_select._util.yaml_text import Function, as_yaml
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.core.example import LOCATION_COLUMN
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.exporting import calibrated_task, check
from lm_eval_icl_select.exporting.code_copy import CodeCopy
from lm_eval_icl_select.prompting.contexts import context_of
from lm_eval_icl_select.prompting.task import FewShotTask

_DATA_KEYS = (
    *("dataset_path", "dataset_name", "dataset_kwargs", "custom_dataset", "process_docs"),
    *("training_split", "validation_split", "test_split"),
)
_FEW_SHOT_KEYS = (
    *("doc_to_text", "doc_to_choice", "doc_to_target"),
    *("gen_prefix", "fewshot_delimiter", "target_delimiter"),
)
_SECRETS = ("token", "use_auth_token", "storage_options")
_LOADER = '''"""Loads the test rows that lie beside this file."""

import json
from pathlib import Path

import datasets


def load(**metadata):
    with Path(__file__).with_suffix(".jsonl").open(encoding="utf-8") as lines:
        return {"test": datasets.Dataset.from_list([json.loads(line) for line in lines])}
'''


def exported_name(name: str, suffix: str = "export") -> str:
    """Return the name of the exported task or group, such as `piqa_search_export`."""
    return re.sub(r"[^\w-]+", "_", name) + f"_{suffix}"


def task_files(
    task: FewShotTask, shots: Sequence[Row], comment: str, calibrator: Calibrator | None
) -> dict[str, bytes]:
    """Return the standalone task's files by relative path, after checking its prompts."""
    source = Path(task.given_config["metadata"].get("config_source", ""))
    written = load_yaml(source, resolve_func=False) if source.is_file() else {}
    name = exported_name(task.name)
    # If plain lm-eval finds other test rows, as after an unseeded shuffle, ours are written out.
    for writes_rows in (False, True) if task.loads_without_plugin else (True,):
        code = CodeCopy(name, source.resolve().parent if source.is_file() else None)
        try:
            config = _name_functions(_config(task, shots, written, writes_rows), written, code)
            files = _row_files(task) if writes_rows else {}
            if calibrator:
                config["class"] = Function(f"{name}_calibration.CalibratedTask")
                files |= _calibration_files(name, calibrator)
            files[f"{name}.yaml"] = as_yaml(config, comment).encode()
            cause = _difference(task, shots, files, code, writes_rows)
        except check.CheckError as error:
            cause = str(error)
        except Exception as error:  # From the task's own functions, or a value YAML cannot hold.
            cause = f"{type(error).__name__}: {error}"
        if cause is None:
            if writes_rows and task.loads_without_plugin:
                logger.info("%s: lm-eval would load other test rows, so they are written.", name)
            return files | _code_files(code)
    advice = "Export its examples with --format jsonl, and put them in its fewshot_config.samples."
    if code.withheld:
        advice = (
            f"A file that may hold a secret is never copied: {', '.join(map(str, code.withheld))}. "
            "Read a secret from an environment variable, and rename a file that holds none."
        )
    cause = redact(str(cause), task.config.metadata or {})
    raise UsageError(f"{task.name} cannot be written as a standalone task ({cause}). {advice}")


def group_file(group: Any, comment: str) -> dict[str, bytes]:
    """Return the files of an exported lm-eval group, by relative path."""
    name, members = exported_name(group.name), list(map(exported_name, group.child_names))
    config: dict[str, Any] = {"group": name, "task": members}
    aggregates = [asdict(aggregate) for aggregate in group.aggregate_metric_list or ()]
    if aggregates:
        config["aggregate_metric_list"] = aggregates
    code = CodeCopy(name, None)
    text = as_yaml(_name_functions(config, {}, code), comment)
    return {f"{name}.yaml": text.encode(), **_code_files(code)}


def _config(
    task: FewShotTask, shots: Sequence[Row], written: Mapping[str, Any], writes_rows: bool
) -> dict[str, Any]:
    """Return the exported task's config.

    `written` is the source YAML, with functions unresolved.
    """
    name, task_config = exported_name(task.name), task.given_config
    left_out = {"task", "task_alias", "metadata", "num_fewshot", "fewshot_split", "fewshot_config"}
    config = {"task": name, **{key: task_config[key] for key in task_config if key not in left_out}}
    if writes_rows:
        config = {key: value for key, value in config.items() if key not in _DATA_KEYS}
        config |= {"custom_dataset": Function(f"{name}_data.load"), "test_split": "test"}
    elif isinstance(arguments := config.get("dataset_kwargs"), dict):
        config["dataset_kwargs"] = {key: arguments[key] for key in arguments if key not in _SECRETS}
    if task.gen_kwargs:
        config["generation_kwargs"] = task.config.generation_kwargs
    if task.set_aside:
        config["task_alias"] = f"{name} ({task.set_aside} test rows set aside)"
    return config | {
        "num_fewshot": len(shots),
        "fewshot_config": _examples(task, shots),
        "metadata": _own_metadata(written),
    }


def _row_files(task: FewShotTask) -> dict[str, bytes]:
    """Return a JSON Lines file of the test rows, and a module that loads it."""
    name = exported_name(task.name)
    rows = map(_data_columns, task.splits.test)
    lines = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return {f"{name}_data.jsonl": lines.encode(), f"{name}_data.py": _LOADER.encode()}


def _calibration_files(name: str, calibrator: Calibrator) -> dict[str, bytes]:
    """Return a JSON file of the calibration, and the module of the task class that applies it."""
    return {
        f"{name}_calibration.json": (json.dumps(asdict(calibrator)) + "\n").encode(),
        f"{name}_calibration.py": Path(calibrated_task.__file__).read_bytes(),
    }


def _code_files(code: CodeCopy) -> dict[str, bytes]:
    """Return the copied code, and warn of each file that was withheld."""
    for path in code.withheld:
        logger.warning(
            f"{path} may hold a secret, so it is not copied. If the metric needs it, copy it to "
            f"the same relative path under {code.folder} in the export."
        )
    return code.files()


def _examples(task: FewShotTask, shots: Sequence[Row]) -> dict[str, Any]:
    """Return the `fewshot_config` that shows exactly `shots`, in order."""
    templates = {key: getattr(task.fewshot_config, key) for key in _FEW_SHOT_KEYS}
    overrides = {
        key: value for key, value in templates.items() if value != getattr(task.config, key)
    }
    samples, target = [_data_columns(row) for row in shots], task.fewshot_config.doc_to_target
    answers = [task.lm_eval_task.doc_to_target(row, target) for row in shots]
    if answers != [ConfigurableTask.doc_to_target(task.lm_eval_task, row, target) for row in shots]:
        overrides["doc_to_target"] = "{{shown_answer}}"
        for sample, answer in zip(samples, answers, strict=True):
            sample["shown_answer"] = answer
    return {"sampler": "first_n", **overrides, "samples": samples}


def _data_columns(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != LOCATION_COLUMN}


def _own_metadata(written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the YAML's metadata. The loaded task's also holds `model_args`, and so any API key."""
    metadata = written["metadata"] if isinstance(written.get("metadata"), dict) else {}
    return {key: value for key, value in metadata.items() if not str(key).startswith("icl_")}


def _name_functions(value: Any, written: Any, code: CodeCopy) -> Any:
    """Replace each function by its name. `written` is the same part of the YAML, unresolved."""
    if isinstance(value, Mapping):
        known = written if isinstance(written, Mapping) else {}
        return {key: _name_functions(item, known.get(key), code) for key, item in value.items()}
    if isinstance(value, list | tuple):
        known = dict(enumerate(written)) if isinstance(written, list) else {}
        return [_name_functions(item, known.get(index), code) for index, item in enumerate(value)]
    return code.add_function(value, written) if callable(value) else value


def _difference(
    task: FewShotTask,
    shots: Sequence[Row],
    files: Mapping[str, bytes],
    code: CodeCopy,
    writes_rows: bool,
) -> str | None:
    """Load the export, and return how it differs from the task, or None if it does not.

    The data files that the export opens are added to `code`.
    """
    arguments = {} if writes_rows else task.config.dataset_kwargs or {}
    secrets = {key: arguments[key] for key in _SECRETS if key in arguments}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {**files, **code.files()}.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        yaml_path = Path(folder, f"{exported_name(task.name)}.yaml")
        if code:
            copied = Path(folder, code.folder)
            actual, opened = check.describe_in_new_process(yaml_path, secrets, copied, code.root)
            for name in opened:
                code.add_data(name)
        else:
            actual = check.describe_export(yaml_path, secrets)
    test = task.splits.test
    checked = test[: check.WHOLE_PROMPTS_CHECKED]
    prompts = (context_of(task, shots, row, PromptFormat(), None) for row in checked)
    expected = check.describe(task.lm_eval_task, map(_data_columns, test), prompts)
    if (actual.rendered, actual.prompts) != (expected.rendered, expected.prompts):
        return "its prompts would differ"
    # A metric may read a column that no prompt shows.
    return None if writes_rows or actual.rows == expected.rows else "its test rows would differ"

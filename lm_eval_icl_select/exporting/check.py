"""The check of an export: it loads the task with plain lm-eval and hashes its test set.

A task with its own code is loaded in a new process, where an already imported module cannot hide a
missing file. That process runs this file as its program, so this file imports nothing from this
package. It uses a private module of lm-eval, which tests/harness/test_lm_eval_contract.py pins.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lm_eval.utils
import numpy as np
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

WHOLE_PROMPTS_CHECKED = 20
"""The number of rows whose whole prompt is compared. All rows have the same examples."""
_SECRET = re.compile(
    r"(^|/)(\.|id_(rsa|ed25519)|(hf_|access_|auth_)?(token|key)(\.\w+)?$)|\.(env|pem|key|p12|pfx)$"
    r"|(?<![a-z])(secrets?|credentials?|passwords?|api_?keys?|service.account)(?![a-z])",
    re.IGNORECASE,
)
# `lm_eval` does not import from the working folder, so the check must not either.
_LAUNCHER = (
    "import runpy, sys; sys.path[:] = [*filter(None, sys.path), sys.argv[2]]; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


class CheckError(Exception):
    """The exported task failed in the new process. The message includes the error's type."""


class TestSetHashes(NamedTuple):
    """Hashes of a task's test rows, for comparing an exported task with the original."""

    rows: list[str]
    """A hash of each raw document."""
    rendered: list[str]
    """A hash of each row's rendered question, choices and target."""
    prompts: list[str]
    """A hash of the whole prompt, for the first `WHOLE_PROMPTS_CHECKED` rows."""


def may_hold_secret(relative_path: str) -> bool:
    """Return whether a file is hidden, or has a name typical of files of keys and passwords."""
    return _SECRET.search(relative_path) is not None


def describe(task: Any, docs: Iterable[Mapping[str, Any]], prompts: Iterable[Any]) -> TestSetHashes:
    """Hash the documents, their rendering by lm-eval's stock methods, and the prompts."""
    rows, rendered = [], []
    for doc in docs:
        choices = task.config.doc_to_choice and ConfigurableTask.doc_to_choice(task, doc)
        text = ConfigurableTask.doc_to_text(task, doc)
        rows.append(_hash(doc))
        rendered.append(_hash([text, choices, ConfigurableTask.doc_to_target(task, doc)]))
    return TestSetHashes(rows, rendered, list(map(_hash, prompts)))


def describe_export(yaml_path: Path, secrets: Mapping[str, Any]) -> TestSetHashes:
    """Load an exported task in this process, and hash its test set.

    `secrets` are the `dataset_kwargs` that were left out of the YAML.
    """
    config = load_yaml(yaml_path)
    if secrets:
        config["dataset_kwargs"] = {**config["dataset_kwargs"], **secrets}
    with _as_on_another_machine():
        task = config.get("class", ConfigurableTask)(config=config)
        docs = list(task.eval_docs)
        prompts = (
            task.fewshot_context(doc, config["num_fewshot"], gen_prefix=task.doc_to_prefix(doc))
            for doc in docs[:WHOLE_PROMPTS_CHECKED]
        )
        return describe(task, docs, prompts)


def describe_in_new_process(
    yaml_path: Path, secrets: Mapping[str, Any], copies: Path, originals: Path
) -> tuple[TestSetHashes, list[str]]:
    """Run `describe_export` in a new process.

    Returns:
        The hashes, and the files under `originals` that the task opened and `copies` lacked.

    Raises:
        CheckError: The task failed to load or to render.
    """
    reply = yaml_path.with_suffix(".reply")
    request = [str(yaml_path), secrets, str(copies.resolve()), str(originals), str(reply)]
    process = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, __file__, str(Path(lm_eval.__file__).parents[1])],
        input=json.dumps(request, default=str).encode(),
        capture_output=True,
        env={**os.environ, "ICL_SELECT_DISABLE": "1"},
    )
    if not reply.exists():
        raise CheckError(process.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    result = json.loads(reply.read_text(encoding="utf-8"))
    if "error" in result:
        raise CheckError(result["error"].replace(str(copies.resolve()), str(originals)))
    return TestSetHashes(*result["description"]), result["opened"]


@contextmanager
def _as_on_another_machine() -> Iterator[None]:
    """Disable the `datasets` cache and the random seeds, to expose rows that depend on them."""
    was_caching, states = datasets.is_caching_enabled(), (random.getstate(), np.random.get_state())
    datasets.disable_caching()
    random.seed()
    np.random.seed()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if was_caching:
            datasets.enable_caching()


def _hash(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda other: type(other).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _copy_when_opened(copies: Path, originals: Path) -> list[str]:
    """Install a hook that copies each missing file from `originals` just before it is opened.

    Returns:
        A list to which the hook appends the name of each file that it copies.
    """
    opened: list[str] = []

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100 (It drops `..`.)
        writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or path.suffix == ".pyc" or not path.is_relative_to(copies) or path.exists():
            return
        name = path.relative_to(copies).as_posix()
        if (originals / name).is_file() and not may_hold_secret(name):
            opened.append(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(originals / name, path)

    sys.addaudithook(on_event)
    return opened


def _main() -> None:
    yaml_path, secrets, copies, originals, reply = json.load(sys.stdin)
    opened = _copy_when_opened(Path(copies), Path(originals))
    # lm-eval compiles a template anew for each row, which would take most of the time.
    lm_eval.utils.env.from_string = functools.cache(lm_eval.utils.env.from_string)
    result: dict[str, object]
    try:
        result = {"description": describe_export(Path(yaml_path), secrets), "opened": opened}
    except Exception as error:  # From the task's own functions.
        result = {"error": f"{type(error).__name__}: {error}"}
    Path(reply).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    _main()

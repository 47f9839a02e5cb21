"""Under an lm-eval that we do not know, others' tasks run untouched and ours fail in one line."""

import os
import subprocess
import sys
from pathlib import Path

import lm_eval
import pytest

from lm_eval_icl_select import register
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness import catalog, compatibility, registration

CHECKOUT = Path(__file__).parents[2]
CHANGES = {
    "version": ("__init__.py", 'importlib.metadata.version("lm_eval")', '"0.7.1"'),
    "signature": (
        "tasks/manager.py",
        "def _load_spec(self, spec",
        "def _load_spec(self, extra, spec",
    ),
}
# Each failure goes to `sys.excepthook`, as it would if it ended the `lm_eval` command.
PROGRAM = """
import sys
sys.orig_argv = ["python", "-m", "lm_eval"]
import lm_eval
from lm_eval.tasks import TaskManager

def run(task, model="dummy"):
    print(task, model, end=": ", file=sys.stderr)
    try:
        manager = TaskManager(include_path="tasks", include_defaults=False)
        lm_eval.simple_evaluate(model=model, tasks=[task], task_manager=manager)
    except Exception:
        sys.excepthook(*sys.exc_info())

assert list(TaskManager(include_path="tasks", include_defaults=False).load("mine")["tasks"])
print([hasattr(f, "__wrapped__") for f in (TaskManager.__init__, TaskManager._load_spec)])
print("ours:", file=sys.stderr)
for task in ("mine+search", "trec_search", "icl_trec", "toy_influence"):
    run(task)
run("mine", "hf-shared")
print("theirs:", file=sys.stderr)
run("misspelt_search")
"""


def changed_lm_eval(folder, file, old, new):
    """A copy made of links, but for one changed file."""
    source = Path(lm_eval.__file__).parent
    for relative in (".", "tasks"):
        (folder / "lm_eval" / relative).mkdir(parents=True, exist_ok=True)
        for path in (source / relative).iterdir():
            if path.name not in ("tasks", "__pycache__"):
                (folder / "lm_eval" / relative / path.name).symlink_to(path)
    text = (source / file).read_text()
    assert old in text
    (folder / "lm_eval" / file).unlink()
    text = text.replace(old, new)
    if "extra" in new:
        text = text.replace("self._load_spec(", "self._load_spec(None, ")
    (folder / "lm_eval" / file).write_text(text)
    return folder


@pytest.mark.parametrize("change", CHANGES)
def test_only_our_names_fail_and_each_with_one_line(toy, plain, change):
    plain.save()
    folders = [
        changed_lm_eval(plain.root / "other", *CHANGES[change]),
        CHECKOUT,
        CHECKOUT / "startup",
    ]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[False, False]\n", done.stderr
    before, _, rest = done.stderr.partition("ours:")
    ours, _, theirs = rest.partition("theirs:")
    assert "icl_select" not in before + theirs
    assert "KeyError" in theirs
    assert "Traceback" not in ours
    errors = [line for line in ours.splitlines() if "Error: lm_eval_icl_select does not" in line]
    assert len(errors) == 5
    cause = "0.7.1" if change == "version" else "_load_spec"
    assert all(cause in line and "pip install" in line for line in errors)


@pytest.mark.parametrize(
    ("version", "is_known"),
    [("0.4.11", False), ("0.4.12", True), ("0.4.20.post1", True), ("0.5.0.dev1", False)],
)
def test_register_refuses_a_version_outside_the_requirement(monkeypatch, version, is_known):
    monkeypatch.setattr(lm_eval, "__version__", version)
    if is_known:
        register()
    else:
        with pytest.raises(UsageError, match=f"lm-eval {version}.*pip install"):
            register()


def test_the_advice_is_the_requirement_that_pip_holds_us_to():
    requirement = compatibility.REQUIREMENT.replace("lm-eval", "lm-eval[hf]")
    assert f'"{requirement}"' in (CHECKOUT / "pyproject.toml").read_text()


def test_a_failure_half_way_is_silent_until_a_task_of_ours_is_wanted(monkeypatch, capsys):
    register()
    manager, explained = sys.modules["lm_eval.tasks.manager"], []
    monkeypatch.setattr(registration, "_problem", None)
    monkeypatch.setattr(manager, "_icl_select_extended", False)
    monkeypatch.delattr(catalog, "extend_task_manager")
    monkeypatch.setattr(registration, "explain_at_exit", explained.append)
    registration.extend(manager)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(UsageError, match="extend_task_manager") as raised:
        register()
    assert explained == [str(raised.value)]

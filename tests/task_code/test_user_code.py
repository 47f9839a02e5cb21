"""The hash of the code that a task's functions call. lm-eval's own loader imports each file."""

import itertools
import sys
from textwrap import dedent

import pytest
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_icl_select.task_code.hashing import code_hash

ON_PATH = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent))\n"
CLEAN = "def clean(text):\n    return text.strip('EDIT')\n"
METRIC = "def judge(doc, results):\n    return clean(results[0])\n"
METRIC_USING_MODULE = "def judge(doc, results):\n    return cleaning.clean(results[0])\n"

# In each, EDIT marks code that `utils.judge` depends on.
USED = {
    "helper": {"utils.py": CLEAN + METRIC},
    "constant behind a helper": {
        "utils.py": "MARKS = 'EDIT'\ndef clean(text, marks=MARKS): return text\n" + METRIC
    },
    "table filled later": {
        "utils.py": "TABLE = {}\nTABLE.update(a='EDIT')\nclean = TABLE.get\n" + METRIC
    },
    "registry": {
        "utils.py": """
        STEPS = []
        def step(function): STEPS.append(function)
        @step
        def strip(text): return text.strip('EDIT')
        def judge(doc, results): return [run(results) for run in STEPS]
        """
    },
    "imported name": {
        "utils.py": ON_PATH + "from cleaning import clean\n" + METRIC,
        "cleaning.py": CLEAN,
    },
    "star import": {
        "utils.py": ON_PATH + "from cleaning import *\n" + METRIC,
        "cleaning.py": CLEAN,
    },
    "imported module": {
        "utils.py": ON_PATH + "import cleaning\n" + METRIC_USING_MODULE,
        "cleaning.py": CLEAN,
    },
    "import that has not run": {
        "utils.py": """
        def judge(doc, results):
            import os, sys
            sys.path.append(os.path.join(os.path.dirname(__file__), "lib"))
            from cleaning import clean
            return clean(results[0])
        """,
        "lib/cleaning.py": CLEAN,
    },
    "package": {
        "utils.py": ON_PATH + "import cleaning\n" + METRIC_USING_MODULE,
        "cleaning/__init__.py": "from .text import clean\n",
        "cleaning/text.py": CLEAN,
    },
    "importlib": {
        "utils.py": ON_PATH
        + "import importlib\ncleaning = importlib.import_module('cleaning')\n"
        + METRIC_USING_MODULE,
        "cleaning.py": CLEAN,
    },
    "partial": {
        "utils.py": CLEAN + METRIC + "import functools\njudge = functools.partial(judge, None)\n"
    },
    "lambda": {"utils.py": CLEAN + "judge = lambda doc, results: clean(results[0])\n"},
    "closure": {
        "utils.py": "def make(marks): return lambda text: text.strip(marks)\njudge = make('EDIT')\n"
    },
    "decorated": {"utils.py": "import functools\n" + CLEAN + "@functools.cache\n" + METRIC},
    "decorator that hides the function": {
        "utils.py": "def logged(f): return lambda *a: f(*a)\n" + CLEAN + "@logged\n" + METRIC
    },
    "base class": {
        "utils.py": "class Base:\n    marks = 'EDIT'\nclass judge(Base):\n    pass\n",
    },
    "object": {
        "utils.py": ON_PATH + "from cleaning import Judge\njudge = Judge('EDIT')\n",
        "cleaning.py": """
        class Judge:
            def __init__(self, marks): self.marks = marks
            def __call__(self, text): return text.strip(self.marks)
        """,
    },
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files to a new folder, and loads `utils.judge` as a new process would."""
    numbers, path = itertools.count(), list(sys.path)

    def forget():
        for name in [name for name in sys.modules if name.startswith(("cleaning", str(tmp_path)))]:
            del sys.modules[name]

    def load(files, edit="."):
        forget()
        monkeypatch.setattr(sys, "path", list(path))
        folder = tmp_path / str(next(numbers))
        for name, text in {**files, "t.yaml": "metric: [{f: !function utils.judge}]"}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(dedent(text).replace("EDIT", edit))
        return load_yaml(folder / "t.yaml")

    yield load
    forget()


@pytest.mark.parametrize("files", USED.values(), ids=USED)
def test_the_hash_follows_the_code_in_use_and_not_its_folder(load, files):
    first = code_hash(load(files))
    assert first is not None
    assert code_hash(load(files)) == first
    assert code_hash(load(files, edit="!")) != first


def test_comments_and_unrelated_code_leave_the_hash_alone(load):
    plain = code_hash(load({"utils.py": CLEAN + METRIC}))
    noisy = """
    import json
    LIMIT = 3
    def text(): return LIMIT  # Named as the helper's argument is.
    def judge(doc, results):
        return clean(results[0])
    def clean(text):
        "Without the full stop."
        return text.strip(  "." )
    if __name__ == "__main__":
        clean = print
    """
    assert code_hash(load({"utils.py": noisy})) == plain


def test_a_filled_cache_leaves_the_hash_alone(load):
    config = load({"utils.py": "SEEN = {}\ndef judge(text): return SEEN.setdefault(text, 1)\n"})
    before = code_hash(config)
    config["metric"][0]["f"]("sea")
    assert code_hash(config) == before is not None


def test_there_is_no_hash_without_a_helper(load):
    source = "import re\nimport numpy as np\ndef judge(x): return np.mean(re.findall('a', x))\n"
    assert code_hash(load({"utils.py": source + CLEAN})) is None
    assert code_hash([{"metric": "acc", "aggregation": [max, dedent, pytest.approx]}]) is None

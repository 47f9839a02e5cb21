"""The Python API leaves the process as it found it."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
from pathlib import Path
import lm_eval.utils

def state():
    return sys.excepthook, sys.stderr, dict(vars(lm_eval.utils.env))

before = state()
from tests.support.models import ScriptedLM
from tests.support.toy import Toy

class Watching(ScriptedLM):
    def loglikelihood(self, requests):
        assert state() == before
        return super().loglikelihood(requests)

toy = Toy(Path.cwd(), "unused")
assert not toy.compare(Watching(), "toy_influence").failures
toy.evaluate(Watching(), limit=2)
assert state() == before
"""


def test_scoring_comparing_and_evaluating_change_no_hook_stream_or_template_environment():
    setup = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})"
    done = subprocess.run([sys.executable, "-c", setup + PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

import math
import time

import pytest

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.scoring.budget import Budget


@pytest.mark.parametrize(("text", "tokens"), [("2M", 2e6), ("1.5k", 1500), ("300", 300), (7, 7)])
def test_tokens(text, tokens):
    assert Budget.starting_now(text) == Budget(tokens, math.inf)


@pytest.mark.parametrize(("text", "seconds"), [("10min", 600), ("90s", 90), ("0.5 h", 1800)])
def test_time(text, seconds, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    assert Budget.starting_now(text) == Budget(math.inf, 100 + seconds)


@pytest.mark.parametrize("text", ["10m", "0", "-5k", "soon", "", "1e9", "5minreq", "0req"])
def test_anything_else_is_refused_and_not_guessed(text):
    with pytest.raises(UsageError, match=r"2M.*10min"):
        Budget.starting_now(text)


@pytest.mark.parametrize("text", ["5000req", "5kreq", "5k req", "5000 requests"])
def test_requests(text):
    assert Budget.starting_now(text) == Budget(requests=5000)

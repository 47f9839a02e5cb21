import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.search import gaussian_process
from lm_eval_icl_select.search.kernel import Comparer
from lm_eval_icl_select.search.problem import Problem

POOL = [Example(str(index), ("x", "y", "z"), index % 3) for index in range(12)]


def prompts(random, count, k=4):
    return list({tuple(random.permutation(12)[:k].tolist()) for _ in range(count)})


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 3))
def test_the_fit_by_rows_equals_one_gaussian_process_over_all_answers(seed, k, width):
    random = np.random.default_rng(seed)
    known, new = prompts(random, 9, k), prompts(random, 3, k)
    likeness = Comparer(Problem(POOL, Metric(POOL)), known)
    rows = [
        {int(one): random.normal(size=width) for one in random.permutation(len(known))[:size]}
        for size in (1, 3, 5, 5)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian_process, "_SHARED_VARIANCES", np.array([2.0]))
        patch.setattr(gaussian_process, "_NOISES", [0.1])
        patch.setattr(gaussian_process, "_LABEL_WEIGHTS", [4])
        fitted = gaussian_process.GaussianProcess(likeness(known), rows)

    row, prompt = np.array([(at, one) for at, seen in enumerate(rows) for one in seen]).T
    usual = np.array([np.mean(list(seen.values()), axis=0) for seen in rows])
    answers = np.array([value for seen in rows for value in seen.values()]) - usual[row]
    same = row[:, None] == row

    def covariance(prompts, same_row, noise=0):
        examples, labels = (part[:, prompt] for part in likeness(prompts))
        own = examples + labels + noise + gaussian_process._USUAL_VARIANCE
        return 2 * (examples + 4 * labels + noise) + same_row * own

    among = covariance([known[one] for one in prompt], same, 0.1 * (prompt[:, None] == prompt))
    weights = np.linalg.solve(among, answers)
    for at in range(len(rows)):
        expected = usual[at] + covariance(new, row == at) @ weights
        assert fitted.predict(likeness(new))[:, at] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("shared", "carried_over"), [(3, 1), (0, 0)])
def test_one_row_predicts_the_others_only_if_rows_are_seen_to_move_together(shared, carried_over):
    random = np.random.default_rng(0)
    known = prompts(random, 40)
    among = Comparer(Problem(POOL, Metric(POOL)), known)(known)
    answers = shared * random.normal(size=(len(known), 1, 1)) + random.normal(
        size=(len(known), 20, 1), scale=0.3
    )

    def predicted(first_answer):
        rows = [{one: answers[one, row] for one in range(1, len(known))} for row in range(20)]
        rows[0][0] = np.array([first_answer])
        return gaussian_process.GaussianProcess(among, rows).predict_known(among)[0, 1:].mean()

    assert predicted(0.5) - predicted(-0.5) == pytest.approx(carried_over, abs=0.15)

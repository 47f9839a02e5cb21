import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.search import gaussian_process
from lm_eval_icl_select.search.kernel import PromptKernel
from lm_eval_icl_select.search.problem import SearchProblem

POOL = [Example(str(index), ("x", "y", "z"), index % 3) for index in range(12)]


def prompts(random, count, k=4):
    return list({tuple(random.permutation(12)[:k].tolist()) for _ in range(count)})


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 3))
def test_the_fit_by_rows_equals_one_gaussian_process_over_all_answers(seed, k, width):
    random = np.random.default_rng(seed)
    known, new = prompts(random, 9, k), prompts(random, 3, k)
    kernel = PromptKernel(SearchProblem(POOL, Metric(POOL)), known)
    rows = [
        {int(index): random.normal(size=width) for index in random.permutation(len(known))[:size]}
        for size in (1, 3, 5, 5)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian_process, "_SHARED_SCALES", np.array([2.0]))
        patch.setattr(gaussian_process, "_NUGGETS", [0.1])
        patch.setattr(gaussian_process, "_LABEL_WEIGHTS", [4])
        fitted = gaussian_process.GaussianProcess(kernel(known), rows)

    row, prompt = np.array(
        [(row_index, index) for row_index, observed in enumerate(rows) for index in observed]
    ).T
    row_means = np.array([np.mean(list(observed.values()), axis=0) for observed in rows])
    answers = np.array([value for observed in rows for value in observed.values()]) - row_means[row]
    same = row[:, None] == row

    def covariance(prompts, same_row, nugget=0):
        examples, labels = (part[:, prompt] for part in kernel(prompts))
        per_row = examples + labels + nugget + gaussian_process._ROW_MEAN_VARIANCE
        return 2 * (examples + 4 * labels + nugget) + same_row * per_row

    gram = covariance([known[index] for index in prompt], same, 0.1 * (prompt[:, None] == prompt))
    weights = np.linalg.solve(gram, answers)
    for row_index in range(len(rows)):
        expected = row_means[row_index] + covariance(new, row == row_index) @ weights
        assert fitted.predict(kernel(new))[:, row_index] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("shared", "carried_over"), [(3, 1), (0, 0)])
def test_one_row_predicts_the_others_only_if_rows_are_seen_to_move_together(shared, carried_over):
    random = np.random.default_rng(0)
    known = prompts(random, 40)
    gram = PromptKernel(SearchProblem(POOL, Metric(POOL)), known)(known)
    answers = shared * random.normal(size=(len(known), 1, 1)) + random.normal(
        size=(len(known), 20, 1), scale=0.3
    )

    def predicted(first_answer):
        rows = [{index: answers[index, row] for index in range(1, len(known))} for row in range(20)]
        rows[0][0] = np.array([first_answer])
        return gaussian_process.GaussianProcess(gram, rows).predict_known(gram)[0, 1:].mean()

    assert predicted(0.5) - predicted(-0.5) == pytest.approx(carried_over, abs=0.15)

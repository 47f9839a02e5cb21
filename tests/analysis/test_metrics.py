import math

import numpy as np
import pytest

from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import BiasedLM


def test_probability_is_computed_from_the_log_of_accuracy(toy, tmp_path):
    by_accuracy = toy.score(BiasedLM(), subsets=40)
    lm = BiasedLM()
    influence, datamodel = (
        toy.score(lm, task, subsets=40, metric="probability")
        for task in ("toy_influence", "toy_datamodel")
    )
    assert lm.calls == []
    assert by_accuracy.path.exists() and by_accuracy.path != influence.path
    assert toy.evaluate(lm).record["score_file_sha256"] == influence.sha256

    with read_log(next(tmp_path.glob("icl_runs/logs/*/*.sqlite"))) as log:
        header, runs = log.header, list(log.first(40))
    signs = [1 - 2 * query.label for query in header.queries]
    means = np.array(
        [
            np.mean(
                [
                    1 / (1 + math.exp(s * (b - a)))
                    for s, (a, b) in zip(signs, run.values, strict=True)
                ]
            )
            for run in runs
        ]
    )
    shown = np.array([[index in run.shots for index in range(12)] for run in runs])
    ids = [example.id for example in header.pool]
    expected = [means[column].mean() - means[~column].mean() for column in shown.T]
    assert {example.id: example.score for example in influence.scores.examples} == pytest.approx(
        dict(zip(ids, expected, strict=True))
    )
    weights = {example.id: example.score for example in datamodel.scores.examples}
    residuals = means - shown @ [weights[id] for id in ids]
    assert np.abs((shown - shown.mean(0)).T @ residuals / 40).max() < 1.1e-4


def test_the_leaderboard_keeps_the_two_metrics_apart(toy):
    toy.compare(BiasedLM())
    rows = toy.compare(BiasedLM(), scoring={"metric": "probability"}).leaderboard.rows
    assert sorted(row.variant for row in rows) == ["", ""] + ["scored by probability"] * 2


def test_an_unknown_metric_is_refused(toy):
    with pytest.raises(UsageError, match="Choose from acc, probability"):
        toy.score(BiasedLM(), metric="prob")

import re
from pathlib import Path

import lm_eval
import numpy as np
import pytest
from hypothesis import given
from lm_eval.models.huggingface import HFLM
from sentence_transformers import SentenceTransformer

from lm_eval_icl_select import ModelSpec, ScoreSpec, score
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.selectors.base import Recorded
from lm_eval_icl_select.selectors.maxig import template_calibrators
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.texts import texts_that_start_alike

pytestmark = pytest.mark.real_model

# From an independent implementation. p_cf depends on the model and template, and on no data.
TEMPLATE_BIAS = {
    "openai-community/gpt2": {
        "sst2": [0.422, 0.578],
        "trec": [0.772, 0.031, 0.024, 0.130, 0.024, 0.018],
    },
    "HuggingFaceTB/SmolLM2-135M": {
        "sst2": [0.438, 0.562],
        "trec": [0.691, 0.178, 0.086, 0.016, 0.006, 0.023],
    },
}


@pytest.fixture(scope="module", params=TEMPLATE_BIAS)
def lm(request):
    return HFLM(request.param, dtype="float32", device="cpu")


@pytest.mark.parametrize("template", ["sst2", "trec"])
def test_template_bias_matches_the_reference(hub, tmp_path, lm, template):
    score(lm, ScoreSpec(f"{template}_cbs_maxig", pool=4))
    with read_log(next(tmp_path.glob("icl_runs/logs/*/*content_free*.sqlite"))) as log:
        (bias,) = template_calibrators(Recorded(log.header.queries, lambda: log.first(1))).values()
    assert np.exp(bias.log_bias) == pytest.approx(TEMPLATE_BIAS[lm.pretrained][template], abs=6e-4)


@given(texts_that_start_alike())
def test_remembered_tokens_are_those_of_the_harness(lm, texts):
    shared = SharedPrefixLM.from_hflm(lm)
    with shared.caching_tokens():
        remembered = [list(shared.token_ids(text)) for text in texts]
    assert remembered == [lm.tok_encode(text) for text in texts]


def test_scores_are_used_and_both_backends_agree(hub, lm):
    task = "openbookqa_influence"
    (stored,) = score(lm, ScoreSpec(task, num_fewshot=3, pool=8, dev=4, subsets=4))

    def answers(model):
        output = lm_eval.simple_evaluate(
            model=model, tasks=[task], task_manager=task_manager(), limit=3
        )
        assert output["configs"][task]["icl_select"]["score_file_sha256"] == stored.sha256
        return [
            value for sample in output["samples"][task] for value, _ in sample["filtered_resps"]
        ]

    shared, stock = SharedPrefixLM.from_hflm(lm), answers(lm)
    assert len(stock) == 3 * 4
    assert answers(shared) == pytest.approx(stock, abs=1e-3)
    assert shared.shares_prefixes(), "otherwise the stock path was compared with itself"


def test_similarity_is_the_mean_cosine_of_a_real_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    (stored,) = score(ModelSpec("dummy"), ScoreSpec("demo_similarity", encoder=name))
    dev = load_tasks(ScoreSpec(["demo_similarity"]))[0].splits.draw(24, 32, 42, True).dev
    encoder, examples = SentenceTransformer(name), stored.scores.examples
    cosines = encoder.similarity(
        encoder.encode([example.text for example in examples]),
        encoder.encode([row.example.text for row in dev]),
    )
    assert [example.score for example in examples] == pytest.approx(
        cosines.mean(1).tolist(), abs=1e-5
    )
    assert examples[0].score > examples[-1].score


def test_the_python_examples_in_the_manual_run(capsys):
    manual = (Path(__file__).parents[1] / "docs" / "python.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.S)), {})
    printed = capsys.readouterr().out
    assert "words+random 0." in printed or "words+random 1." in printed
    assert printed.endswith("['user', 'assistant', 'user', 'assistant', 'user']\n")

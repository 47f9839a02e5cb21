import errno
import os
import sqlite3
import time

import pytest
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select import estimate, score
from lm_eval_icl_select.errors import ModelError, StorageError, UsageError
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import ScriptedLM, in_memory, tiny_model


class FailingLM(ScriptedLM):
    """Answers `calls` times, and from then on does what `fault` does."""

    def __init__(self, calls, fault):
        super().__init__()
        self.good_calls, self.fault = calls, fault

    def answer(self, *args):
        return super().answer(*args) if len(self.calls) <= self.good_calls else self.fault()


def uninterrupted(toy, **flags):
    return toy.score(ScriptedLM(), dir="reference", **flags).scores.examples


def test_planted_influences_are_recovered(toy):
    flags = {"pool": 20, "dev": 40, "subsets": None}
    texts = [row["text"] for row in toy.load().splits.draw(20, 0, 42, True).pool]
    effects = {**dict.fromkeys(texts[:4], 0.11), **dict.fromkeys(texts[4:8], -0.11)}
    lm = ScriptedLM(effects)
    examples = toy.score(lm, **flags).scores.examples
    toy.score(lm, "toy_influence_neg", **flags)

    planted = [
        effects.get(example.text.removeprefix("Note: ").partition("\n")[0], 0)
        for example in examples
    ]
    assert planted == [0.11] * 4 + [0] * 12 + [-0.11] * 4
    assert all(
        abs(example.score - effect) < 3 * example.stderr
        for example, effect in zip(examples, planted, strict=True)
    )
    assert sum(example.count for example in examples) == 30 * 20
    assert toy.evaluate(lm).accuracy >= 0.8
    assert toy.evaluate(lm, "toy_influence_neg").accuracy <= 0.2


def test_selectors_share_their_runs(toy):
    lm = ScriptedLM()
    papers = [name for name in SELECTORS if "search" not in SELECTORS[name].needs]
    assert len(score(lm, toy.spec(selectors=papers))) == 22
    # Subsets, each example alone, and one batch each of zero-shot, content-free and perplexity.
    assert len(lm.calls) == 12 + 12 + 3
    score(lm, toy.spec(selectors=papers, num_fewshot=1, subsets=5))
    assert len(lm.calls) == 12 + 12 + 3


def test_more_subsets_extend_a_run_and_fewer_are_read_from_it(toy):
    lm = ScriptedLM()
    toy.score(lm, subsets=5)
    assert toy.score(lm, subsets=9).scores.examples == uninterrupted(toy, subsets=9)
    assert toy.score(lm, subsets=7).scores.examples == uninterrupted(toy, subsets=7)
    assert len(lm.calls) == 9


def test_the_default_number_of_subsets_never_shortens_a_longer_run(toy):
    longer = toy.score(ScriptedLM(), subsets=100)
    assert toy.score(ScriptedLM(), subsets=None).sha256 == longer.sha256


def test_the_same_command_again_leaves_the_file_as_it_is(toy):
    assert toy.score(ScriptedLM()).sha256 == toy.score(ScriptedLM()).sha256


def test_a_log_is_shared_only_by_runs_with_the_same_results(toy, tiny_path):
    def run_id(flags=(), **arguments):
        lm = HFLM(tiny_path, device="cpu", **arguments)
        return toy.score(lm, **{"subsets": 2, **dict(flags)}).scores.made.runs[0]

    first = run_id()
    assert run_id({"subsets": 3}, batch_size=4) == first
    others = [
        run_id(dtype="bfloat16"),
        run_id(max_length=300),
        run_id({"score_seed": 1}),
        run_id({"num_fewshot": 3}),
        run_id({"dev": 7}),
        run_id({"apply_chat_template": True}),
        run_id({"system_instruction": "Hi"}),
    ]
    toy.config["fewshot_delimiter"] = "\n"
    toy.save()
    assert len({first, *others, run_id()}) == len(others) + 2


def test_the_fast_path_gives_the_scores_of_the_stock_path_for_fewer_tokens(toy):
    class Stock(HFLM):
        def _model_call(self, inps):
            return super()._model_call(inps)

    fast, stock = (
        score(in_memory(tiny_model(), backend), toy.spec("toy_influence,toy_cbs_maxig"))
        for backend in (HFLM, Stock)
    )
    for ours, theirs in zip(fast, stock, strict=True):
        expected = {example.id: example.score for example in theirs.scores.examples}
        assert {example.id: example.score for example in ours.scores.examples} == pytest.approx(
            expected, abs=1e-4
        )
    assert 3 * fast[0].scores.made.tokens < stock[0].scores.made.tokens


def test_scoring_does_not_read_the_answer_cache(toy):
    toy.score(CachingLM(ScriptedLM(), "answers.db"))
    other = ScriptedLM(pretrained="other")
    toy.score(CachingLM(other, "answers.db"))
    assert len(other.calls) == 12


def test_a_token_budget_stops_at_the_same_step_when_resumed(toy):
    each = toy.score(ScriptedLM(), dir="reference").scores.made.tokens // 12
    toy.score(ScriptedLM(), subsets=3)
    for _ in range(2):
        made = toy.score(ScriptedLM(), budget=6 * each - 1).scores.made
        assert (made.subsets, made.tokens, made.complete) == (5, 5 * each, False)
        assert made.coverage == pytest.approx(5 * 4 / 12)
    with pytest.raises(UsageError, match=f"needs about {2 * each:,} tokens"):
        toy.score(ScriptedLM(), budget=10, score_seed=1)


def test_a_time_budget_is_not_overrun_and_is_shared_by_the_runs(toy, monkeypatch):
    lm = ScriptedLM()
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(lm.calls))
    written = score(lm, toy.spec("toy_influence,toy_maxig", budget="7.5min"))
    assert [stored.scores.made.complete for stored in written] == [False, True]
    assert (written[0].scores.made.subsets, len(lm.calls)) == (6, 7)


def test_a_budget_may_leave_part_of_the_pool_without_entropies(toy):
    scores = toy.score(ScriptedLM(), "toy_maxig", pool=50, budget=300).scores
    assert [example.score is not None for example in scores.examples] == [True] * 24 + [False] * 26


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: float("nan"), "non-finite"),
        (lambda: float("-inf"), "non-finite"),
        (lambda: 0.0, "no log-probability for some tokens"),
        (lambda: 1 / 0, "ZeroDivisionError(?s:.*)same command resumes"),
    ],
)
def test_a_failing_model_loses_only_the_subset_in_hand(toy, fault, message):
    with pytest.raises(ModelError, match=message):
        toy.score(FailingLM(5, fault))
    assert not list(toy.root.glob("icl_runs/scores/*"))
    lm = ScriptedLM()
    assert toy.score(lm).scores.examples == uninterrupted(toy)
    assert len(lm.calls) == 7


def test_a_second_run_on_one_log_is_refused_and_the_first_goes_on(toy):
    first = ScriptedLM()
    answer = first.loglikelihood

    def start_another(requests):
        if len(first.calls) == 3:
            with pytest.raises(StorageError, match="Another run is writing"):
                toy.score(ScriptedLM(), "toy_influence_neg")
        return answer(requests)

    first.loglikelihood = start_another
    assert toy.score(first).scores.examples == uninterrupted(toy)


def test_a_disk_that_fills_up_loses_nothing(toy, monkeypatch):
    toy.score(ScriptedLM(), subsets=3)
    connect = sqlite3.connect

    def with_no_room(path, **settings):
        connection = connect(path, **settings)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    lm = ScriptedLM()
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", with_no_room)
        with pytest.raises(StorageError, match=r"disk is full.*Free some space"):
            toy.score(lm, subsets=60)
    assert toy.score(lm, subsets=60).scores.examples == uninterrupted(toy, subsets=60)
    assert len(lm.calls) == 60 - 3 + 1


def test_a_failed_write_leaves_the_old_score_file_whole(toy, monkeypatch):
    old = toy.score(ScriptedLM(), subsets=3)
    content = old.path.read_bytes()

    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(StorageError, match="No space left"):
        toy.score(ScriptedLM())
    assert [path.read_bytes() for path in old.path.parent.iterdir()] == [content]


def test_a_folder_that_cannot_be_written_is_refused_before_the_model_works(toy):
    (toy.root / "file").touch()
    lm = ScriptedLM()
    with pytest.raises(StorageError, match=r"Cannot write to file.*--dir"):
        toy.score(lm, dir="file")
    assert lm.calls == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pool": 4}, "a pool of at least 5"),
        ({"pool": 1000}, "leaves no rows for dev"),
        ({"subsets": 1}, "--subsets must be"),
        ({"num_fewshot": 0}, "--num_fewshot must be"),
    ],
)
def test_sizes_that_cannot_work_are_refused(toy, flags, message):
    with pytest.raises(UsageError, match=message):
        toy.score(ScriptedLM(), **flags)


def test_a_data_set_with_too_few_rows_gives_what_it_has_and_says_so(toy, caplog):
    assert toy.score(ScriptedLM(), dev=500).scores.made.dev == 48
    assert "dev set has 48 rows, not 500" in caplog.text


def test_a_dry_run_predicts_what_is_left_and_writes_nothing(toy):
    (before,) = estimate(ScriptedLM(), toy.spec()).costs
    assert not (toy.root / "icl_runs").exists()
    spent = toy.score(ScriptedLM(), subsets=5).scores.made.tokens
    (after,) = estimate(ScriptedLM(), toy.spec()).costs
    assert (before.steps, before.logged, after.logged) == (12, 0, 5)
    assert before.tokens == spent + after.tokens == toy.score(ScriptedLM()).scores.made.tokens


def test_a_dry_run_scales_the_time_of_a_few_rows_to_the_whole_run(toy, monkeypatch):
    lm = ScriptedLM()
    monkeypatch.setattr(time, "monotonic", lambda: sum(5.0 + len(call) for call in lm.calls))
    (cost,) = estimate(lm, toy.spec(dev=40)).costs
    assert cost.seconds == pytest.approx(12 * (5 + 80))
    assert sum(map(len, lm.calls)) < 20

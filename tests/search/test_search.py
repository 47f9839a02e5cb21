import math
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from lm_eval_icl_select import estimate, read_scores, score
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ModelError, ScoresError, UsageError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import BiasedLM, ScriptedLM, in_memory, tiny_model
from tests.support.toy import toy_rows

SIZES = {"pool": 20, "dev": 16}


def search(toy, lm=None, **flags):
    return toy.score(lm or BiasedLM(), "toy_search", **{**SIZES, "subsets": 24, **flags}).scores


def outcome(scores):
    return scores.ordered_set, scores.examples, scores.diagnostics, scores.made


def logged(tmp_path):
    with read_log(next(tmp_path.glob("icl_runs/logs/*/*-search-*.sqlite"))) as log:
        return log.header, list(log.first(len(log)))


def test_it_finds_planted_examples_and_an_order_without_bias_for_20_percent_of_the_cost(toy):
    toy.rows = {"train": toy_rows("train", 90), "test": toy_rows("test", 100)}
    toy.config["icl"]["test"] = 100
    toy.save()
    sharp = [row["text"] for row in toy.load().splits.draw(32, 0, 42, True).pool[:6]]
    lm, flags = BiasedLM(sharp), {"pool": 32, "dev": 48, "subsets": None}
    scores = search(toy, lm, **flags)

    assert toy.evaluate(lm, "toy_search").accuracy >= 0.97
    assert scores.diagnostics["held_aside_random"] < 0.8
    assert scores.diagnostics["gain_low"] > 0
    assert scores.made.tokens <= toy.score(lm, **flags).scores.made.tokens / 5


def test_the_prompt_was_measured_and_every_seed_evaluates_it_in_that_order(toy):
    lm = BiasedLM()
    scores = search(toy, lm)
    for seed in (1, 2):
        evaluation = toy.evaluate(BiasedLM(), "toy_search", fewshot_random_seed=seed)
        assert evaluation.record["example_ids"] == scores.ordered_set
    prefix = evaluation.contexts[0].rpartition("Note:")[0]
    measured_on = {context for context in lm.contexts if context.startswith(prefix)}
    assert len(measured_on) == scores.diagnostics["guide_rows"] + 8 >= 20

    shuffled = toy.evaluate(BiasedLM(), "toy_search", {"icl_order": "shuffle"}).record
    assert shuffled["example_ids"] != scores.ordered_set


def test_no_prompt_is_tried_on_one_of_its_own_examples_or_on_a_test_row(toy):
    lm = BiasedLM()
    search(toy, lm)
    for context in lm.contexts:
        notes = re.findall(r"Note: (\w+)", context)
        assert len(set(notes)) == 5
        assert all(note.startswith("train") for note in notes)


def test_another_k_is_refused_with_the_command(toy):
    search(toy, search_seed=7)
    with pytest.raises(ScoresError, match=r"--num_fewshot 3 --pool 20 --dev 16 --search_seed 7"):
        toy.evaluate(BiasedLM(), "toy_search", num_fewshot=3)


def test_the_held_out_rows_change_the_gain_and_nothing_else(toy, tmp_path):
    first = search(toy)
    header, measurements = logged(tmp_path)
    held = {header.queries[query].text for query in measurements[-1].queries}

    class WrongOnThem(BiasedLM):
        def answer(self, context, choice, doc):
            sign = -1 if f"Note: {doc['text']}\nKind:" in held else 1
            return sign * super().answer(context, choice, doc)

    second = search(toy, WrongOnThem(), dir="other")
    assert len(held) == 8
    assert second.examples == first.examples
    assert second.diagnostics["gain"] == pytest.approx(-first.diagnostics["gain"]) != 0


def test_the_seed_decides_the_search_and_leaves_the_rows_alone(toy):
    first, other = search(toy), search(toy, search_seed=1)
    assert outcome(search(toy, dir="again")) == outcome(first)
    assert other.ordered_set != first.ordered_set
    assert other.dev_rows == first.dev_rows


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("call", [1, 3, 19])
def test_it_resumes_to_the_same_result(toy, fault, call):
    with pytest.raises((KeyboardInterrupt, ModelError)):
        search(toy, BiasedLM(fail_at=call, fault=fault))
    assert outcome(search(toy)) == outcome(search(toy, dir="reference"))


def test_ctrl_c_leaves_the_best_prompt_so_far_with_its_gain(toy, tmp_path):
    with pytest.raises(KeyboardInterrupt) as stopped:
        search(toy, BiasedLM(fail_at=10))
    (stored,) = stopped.value.written
    scores = read_scores(stored.path).scores
    assert (scores.diagnostics["prompts_tried"], scores.made.complete) == (9, False)
    assert "gain" in scores.diagnostics
    assert toy.evaluate(BiasedLM(), "toy_search").record["example_ids"] == scores.ordered_set


def test_a_shorter_search_is_the_start_of_a_longer_one(toy):
    short, long = search(toy, subsets=14), search(toy, subsets=28)
    assert outcome(long) == outcome(search(toy, subsets=28, dir="reference"))
    lm = BiasedLM()
    assert outcome(search(toy, lm, subsets=14)) == outcome(short)
    assert lm.calls == []


def test_the_default_never_replaces_a_longer_search(toy):
    longer = search(toy, subsets=45)
    assert search(toy, subsets=None).made.tokens == longer.made.tokens


@pytest.mark.parametrize("budget", [4_000, 9_000, 30_000])
def test_a_token_budget_is_used_and_never_passed(toy, budget):
    lm = BiasedLM()
    scores = search(toy, lm, subsets=1000, budget=budget)
    sent = sum(len("".join(request).split()) - 1 for call in lm.calls for request in call)
    assert 0.6 * budget < sent == scores.made.tokens <= budget
    assert "gain" in scores.diagnostics


def test_a_budget_too_small_for_two_prompts_is_refused(toy):
    with pytest.raises(UsageError, match="too small"):
        search(toy, budget=100)


def test_a_time_budget_that_is_over_still_leaves_a_prompt(toy):
    scores = search(toy, subsets=None, budget="0.001s")
    assert (scores.diagnostics["prompts_tried"], len(scores.ordered_set)) == (2, 4)


def test_it_stops_early_and_claims_nothing_when_examples_make_no_difference(toy, caplog):
    class Deaf(BiasedLM):
        def answer(self, context, choice, doc):
            return super().answer("", choice, doc)

    scores = search(toy, Deaf(), subsets=100_000)
    assert scores.made.complete
    assert scores.diagnostics["prompts_tried"] < 200
    assert scores.diagnostics["gain_low"] < scores.diagnostics["gain"] == 0
    assert "stopped early" in caplog.text


@pytest.mark.parametrize(("pool", "k", "dev"), [(1, 1, 1), (2, 2, 2), (3, 1, 5), (4, 3, 4)])
def test_it_ends_when_every_prompt_has_been_tried(toy, pool, k, dev):
    scores = search(toy, pool=pool, dev=dev, num_fewshot=k, subsets=1000)
    assert scores.diagnostics["prompts_tried"] <= math.perm(pool, k)
    assert len(scores.ordered_set) == k


def test_a_warm_start_copies_logged_subsets_and_adds_nothing_to_them(toy):
    with pytest.raises(UsageError, match=r"0 are logged.*--selectors influence --subsets 30"):
        search(toy, subsets=10, warm_start=30)
    papers = toy.spec(selectors="influence,datamodel,best_set", subsets=30, **SIZES)
    before = score(BiasedLM(), papers)
    scores = search(toy, subsets=10, warm_start=30)
    assert scores.made.runs != search(toy, subsets=10).made.runs
    assert scores.diagnostics["prompts_from_log"] == 30
    assert scores.made.tokens > before[0].scores.made.tokens

    lm = BiasedLM()
    assert [stored.sha256 for stored in score(lm, papers)] == [stored.sha256 for stored in before]
    assert lm.calls == []
    toy.score(lm, subsets=40, **SIZES)
    assert outcome(search(toy, subsets=10, warm_start=30)) == outcome(scores)


def test_neither_another_selector_nor_a_budget_that_is_never_reached_changes_it(toy):
    alone = search(toy, subsets=None, dir="alone")
    for budget in (None, "1B", "100h"):
        spec = toy.spec(selectors="influence,search", subsets=None, budget=budget, **SIZES)
        beside = score(BiasedLM(), replace(spec, dir=f"beside {budget}"))[1].scores
        assert outcome(beside) == outcome(alone)
    assert outcome(search(toy, subsets=None, dir="beside None")) == outcome(alone)


def test_a_token_budget_gives_the_same_prompt_after_a_longer_search(toy):
    search(toy, subsets=45)
    lm = BiasedLM()
    assert outcome(search(toy, lm, budget=5_000)) == outcome(search(toy, budget=5_000, dir="new"))
    assert len(lm.calls) <= 1  # Its best prompt may not have met the held-out rows yet.


@pytest.mark.parametrize("number", [0, 7, 17, 18, -1])
def test_a_damaged_measurement_is_the_only_one_repeated(toy, tmp_path, number):
    whole = search(toy)
    number %= len(logged(tmp_path)[1])
    with closing(sqlite3.connect(next(tmp_path.glob("icl_runs/logs/*/*.sqlite")))) as log, log:
        log.execute("UPDATE measurements SET body = x'00' WHERE number = ?", (number,))
    lm = BiasedLM()
    assert outcome(search(toy, lm)) == outcome(whole)
    assert len(lm.calls) == 1


def test_a_backend_that_cannot_count_tokens_is_limited_by_prompts(toy):
    lm = BiasedLM()
    lm.tok_encode = None
    search(toy, lm, subsets=20)
    assert 250 < len(lm.contexts) / 2 <= 20 * 16


def test_it_works_where_each_question_has_its_own_number_of_choices(toy):
    for rows in toy.rows.values():
        for index, row in enumerate(rows):
            row["options"] = ["calm", "rough", f"odd{index}"][: 2 + index % 2]
    toy.config["doc_to_choice"] = "options"
    toy.save()
    good = [row["text"] for row in toy.load().splits.draw(20, 0, 42, True).pool[:5]]
    lm = ScriptedLM(dict.fromkeys(good, 0.16))
    search(toy, lm, subsets=60)
    assert toy.evaluate(lm, "toy_search").accuracy >= 0.9


def test_a_round_pays_once_for_the_examples_that_its_prompts_share(toy, tmp_path):
    lm = in_memory(tiny_model())
    sent = []
    lm.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: sent.append(inputs[0].numel())
    )
    scores = search(toy, lm, subsets=30)
    _, measurements = logged(tmp_path)
    assert any(measurement.tokens == 0 for measurement in measurements)
    # The engine's start-up check sends a few more.
    assert scores.made.tokens <= sum(sent) < 1.05 * scores.made.tokens


def test_compare_evaluates_its_one_prompt_once(toy):
    lm = BiasedLM()
    rows = toy.compare(lm, "toy_search", seeds=3).leaderboard.rows
    assert sum("Note: test" in call[0][0] for call in lm.calls) == 3 + 1
    (row,) = (row for row in rows if row.selector == "search")
    assert set(row.by_seed.values()) == {toy.evaluate(lm, "toy_search").accuracy}


def test_the_dry_run_gives_the_cost_and_then_nothing(toy):
    spec = toy.spec("toy_search", subsets=24, **SIZES)
    (before,) = estimate(BiasedLM(), spec).costs
    assert 0.85 * before.tokens < search(toy).made.tokens <= before.tokens
    assert estimate(BiasedLM(), spec).costs[0].tokens == 0


def test_the_command_ends_with_the_prompt_and_what_is_known_of_its_gain(toy, tiny_path, capsys):
    flags = ["-a", f"pretrained={tiny_path}", "--include_path", str(toy.tasks), "-t", "toy_search"]
    assert main(["score", *flags]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert re.search(r"gain over random examples: \S+ points \(95% CI .* 4 held-out rows", printed)
    assert "no evidence of a gain" in printed

    assert main(["score", *flags, "--dev", "2"]) == 0
    assert "has not been measured. That takes a dev set of 4" in capsys.readouterr().out

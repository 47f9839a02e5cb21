"""To `ScriptedLM` a word is a token: an example costs 8, and a query with its answer 7."""

import pytest

from lm_eval_icl_select.errors import WindowError
from lm_eval_icl_select.storage.run_log import read_log
from tests.support.models import ScriptedLM, in_memory, tiny_model


def fitting(examples):
    return ScriptedLM(max_length=8 * examples + 7 + 1)


def lengthen(toy, row, words):
    row["text"] += " fog" * words
    toy.save()


def test_the_default_becomes_the_largest_k_that_fits_and_both_commands_say_so(toy, caplog):
    warning = "the default of 4 examples does not fit the model's context window. Using 3,"
    assert toy.score(fitting(3)).scores.num_fewshot == 3
    assert warning in caplog.text
    for task in ("toy_influence", "toy_random"):
        caplog.clear()
        evaluation = toy.evaluate(fitting(3), task)
        assert (evaluation.n_shot, evaluation.record["shortened_prompts"]) == (3, 0)
        assert warning in caplog.text


@pytest.mark.parametrize("k", [4, 10**9])
def test_an_explicit_k_that_cannot_fit_names_the_largest_that_can(toy, k):
    toy.score(fitting(3))
    with pytest.raises(WindowError, match="--num_fewshot 3"):
        toy.score(fitting(3), num_fewshot=k)
    with pytest.raises(WindowError, match="--num_fewshot 3"):
        toy.evaluate(fitting(3), num_fewshot=k)


def test_a_context_window_too_small_for_one_example_is_an_error(toy):
    with pytest.raises(WindowError, match="not even one"):
        toy.score(fitting(0))


def test_a_long_test_query_loses_whole_examples_and_is_counted(toy):
    lengthen(toy, toy.rows["test"][0], 9)
    evaluation = toy.evaluate(fitting(4), "toy_random")
    assert evaluation.record["prompts_by_shots"] == {"4": 19, "2": 1}
    assert (evaluation.n_shot, evaluation.record["shortened_prompts"]) == (4, 1)
    (short,) = [context for context in evaluation.contexts if "test0 " in context]
    full = next(context for context in evaluation.contexts if context != short)
    assert short.split("###")[:-1] == full.split("###")[:2]


def test_n_shot_is_what_most_prompts_really_held(toy):
    for row in toy.rows["test"]:
        lengthen(toy, row, 1)
    evaluation = toy.evaluate(fitting(4), "toy_random")
    assert (evaluation.n_shot, evaluation.record["num_fewshot"]) == (3, 4)


def test_a_long_dev_query_is_logged_with_the_examples_it_saw(toy):
    toy.config["icl"]["dev"] = 48
    lengthen(toy, toy.rows["train"][0], 3)
    assert any("train0 " in row["text"] for row in toy.load().splits.draw(12, 48, 42, True).dev)
    lm = fitting(4)
    assert toy.score(lm).scores.made.shortened_prompts == 12
    with read_log(next(toy.root.glob("icl_runs/logs/*/*.sqlite"))) as log:
        logged = [shown for measurement in log.first(12) for shown in measurement.shown]
    assert logged == [context.count("###") for context in lm.contexts[::2]]
    assert max(len(context.split()) for context in lm.contexts) < lm.max_length


def test_a_query_too_long_by_itself_is_refused_and_not_cut(toy):
    lengthen(toy, toy.rows["test"][0], 100)
    with pytest.raises(WindowError, match="even with no examples"):
        toy.evaluate(fitting(4), "toy_random")


def test_the_limit_is_exactly_where_stock_hf_starts_to_cut(toy, caplog):
    model = tiny_model()
    lengthen(toy, toy.rows["test"][0], 60)
    roomy = toy.evaluate(in_memory(model), "toy_random", num_fewshot=1)
    longest = max(len(in_memory(model).tok_encode("".join(args))) for args in roomy.requests)
    for max_length, shortened in ((longest - 1, 0), (longest - 2, 1)):
        tight = toy.evaluate(in_memory(model, max_length=max_length), "toy_random", num_fewshot=1)
        assert tight.record["shortened_prompts"] == shortened
    assert "Truncating" not in caplog.text

"""The retrieval selectors, `search_knn` and `votek`, through the real harness."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import transformers

from lm_eval_icl_select import ExportSpec, compare, estimate, export
from lm_eval_icl_select.errors import IclSelectError, ScoresError, UsageError
from lm_eval_icl_select.harness.loading import load_tasks
from lm_eval_icl_select.prompting.inputs import query_examples
from lm_eval_icl_select.selection import retrieval
from tests.support.models import BiasedLM, ScriptedLM
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import LABELS

RETRIEVERS = ["bm25", "knn", "dpp", "coverage"]


def notes(context):
    """The texts of a prompt's examples, and then its query's."""
    return re.findall(r"Note: (.*)\n", context)


def plant_neighbours(task):
    """Three training rows share more and more rare words with the first test row."""
    task.rows["test"][0]["text"] = "amber basalt cobalt dune"
    for index, text in (
        (7, "amber x y z"),
        (30, "amber basalt y z"),
        (55, "amber basalt cobalt z"),
    ):
        task.rows["train"][index]["text"] = text
    task.save()
    return ["amber x y z", "amber basalt y z", "amber basalt cobalt z", "amber basalt cobalt dune"]


def prompt_of(contexts, query):
    return next(notes(context) for context in contexts if notes(context)[-1] == query)


@pytest.mark.parametrize("name", RETRIEVERS)
def test_it_needs_no_scoring_and_compare_gives_lm_evals_figure(toy, name):
    evaluated, compared = BiasedLM(), BiasedLM()
    run = toy.evaluate(evaluated, f"toy_{name}", {"icl_encoder": toy.encoder})
    done = toy.compare(compared, f"toy_{name}", report=True)

    (row,) = [row for row in done.leaderboard.rows if row.selector == name]
    assert row.by_seed == {42: run.accuracy, 51: run.accuracy}
    assert set(evaluated.contexts) <= set(compared.contexts)
    assert row.retrieval_pool == run.record["retrieval_pool"] == 60
    assert len({note for context in run.contexts for note in notes(context)[:-1]}) > 12
    assert row.query_tokens == 2 * len(run.contexts[0].split())

    labels = [re.findall(r"Kind: (\w+)", context)[::-1] for context in run.contexts]
    votes = [Counter(shown).most_common(1)[0][0] for shown in labels]
    truth = [LABELS[sample["doc"]["label"]] for sample in run.output["samples"][f"toy_{name}"]]
    correct = sum(vote == label for vote, label in zip(votes, truth, strict=True))
    assert row.neighbour_vote == run.record["neighbour_vote"] == correct / 20
    page = done.report.read_text()
    assert "Retrieval pool" in page and "retrieved from 60 rows" in page


def test_the_most_similar_example_is_last_and_is_dropped_last(toy):
    expected = plant_neighbours(toy)
    run = toy.evaluate(ScriptedLM(), "toy_bm25", num_fewshot=3)
    assert prompt_of(run.contexts, expected[-1]) == expected

    toy.rows["test"][0]["text"] += " and more" * 3
    toy.save()
    run = toy.evaluate(ScriptedLM(max_length=34), "toy_bm25", num_fewshot=3)
    query = toy.rows["test"][0]["text"]
    assert prompt_of(run.contexts, query) == [*expected[1:3], query]
    assert run.record["shortened_prompts"] == 1


def test_log_samples_has_each_prompts_example_ids(toy):
    task = toy.load("toy_bm25")
    texts = {row.example.id: row["text"] for row in task.splits.whole_pool(100).pool}
    for name in ("toy_bm25", "toy_random"):
        for sample in toy.evaluate(ScriptedLM(), name).output["samples"][name]:
            shown = notes(sample["arguments"][0][0])[:-1]
            assert [texts[id] for id in sample["example_ids"]] == shown


@pytest.mark.parametrize("name", RETRIEVERS)
def test_limit_seed_and_the_order_of_the_rows_change_no_prompt(toy, name):
    options = {"icl_encoder": toy.encoder}
    whole = toy.evaluate(ScriptedLM(), f"toy_{name}", options).contexts
    toy.rows["train"].reverse()
    toy.save()
    options["icl_dir"] = "no_cached_embeddings"
    limited = toy.evaluate(ScriptedLM(), f"toy_{name}", options, limit=3, fewshot_random_seed=9)
    assert limited.contexts == whole[:3]


@pytest.mark.parametrize(("fixture", "name"), [("toy", "toy_bm25"), ("plain", "mine+bm25")])
def test_no_test_row_or_near_copy_is_retrieved(request, fixture, name):
    task = request.getfixturevalue(fixture)
    for row in task.rows["test"]:
        task.rows["train"] += [row, {**row, "text": f"Hello, {row['text'].upper()}"}]
    task.save()
    run = task.evaluate(ScriptedLM(), name)
    assert run.record["retrieval_pool"] == 60
    assert all(note.startswith("train") for c in run.contexts for note in notes(c)[:-1])


def test_a_dev_row_is_left_out_of_its_own_prompt_when_calibration_is_fitted(toy):
    lm = BiasedLM()
    toy.evaluate(lm, "toy_bm25", {"icl_calibrate": "fitted"})
    prompts = [notes(context) for context in lm.contexts if notes(context)[-1].startswith("train")]
    assert len({prompt[-1] for prompt in prompts}) == 20
    assert all(len(prompt) == 5 and prompt[-1] not in prompt[:-1] for prompt in prompts)


def test_pool_narrows_it_and_otherwise_added_rows_are_used(toy):
    toy.score(ScriptedLM(), "toy_bm25")
    expected = plant_neighbours(toy)
    run = toy.evaluate(ScriptedLM(), "toy_bm25", num_fewshot=3)
    assert prompt_of(run.contexts, expected[-1]) == expected

    listed = {example.id for example in toy.score(ScriptedLM(), "toy_bm25", pool=6).scores.examples}
    samples = toy.evaluate(ScriptedLM(), "toy_bm25").output["samples"]["toy_bm25"]
    assert len(listed) == 6
    assert {id for sample in samples for id in sample["example_ids"]} <= listed


def test_compare_narrows_it_only_if_pool_is_given(toy):
    toy.score(ScriptedLM(), "toy_influence", pool=10)
    for scoring, size in (({"subsets": None}, 60), ({"subsets": None}, 60), ({"pool": 10}, 10)):
        rows = toy.compare(ScriptedLM(), "toy_influence,toy_bm25", scoring).leaderboard.rows
        pools = {row.selector: row.retrieval_pool for row in rows}
        assert pools == {"random": None, "influence": None, "bm25": size}


@pytest.mark.parametrize(("fixture", "name"), [("toy", "toy_bm25"), ("plain", "mine+bm25")])
def test_past_the_limit_it_takes_a_sample_and_says_so(request, fixture, name, monkeypatch, caplog):
    monkeypatch.setattr(retrieval, "MAX_RETRIEVAL_POOL", 25)
    task = request.getfixturevalue(fixture)
    task.rows["train"][0]["text"] += " new data"  # Splits are shared while they are in memory.
    task.save()
    assert task.evaluate(ScriptedLM(), name).record["retrieval_pool"] == 25
    assert "sample of 25 rows" in caplog.text


def test_it_works_on_a_generation_task(plain):
    plain.save(**GENERATING)
    expected = plant_neighbours(plain)
    lm = WritingLM()
    plain.run(lm, ["mine+bm25"], num_fewshot=3)
    assert prompt_of(lm.contexts, expected[-1]) == expected
    done = plain.compare(lm, "mine+knn,mine+search_knn", {"pool": None})
    assert not done.failures
    assert [row.retrieval_pool for row in done.leaderboard.rows].count(60) == 2


@pytest.mark.parametrize(
    ("template", "functions"),
    [
        ("Note: {{text}}\n{% if text %}calm or rough?{% endif %} Kind:", ""),
        ("text", ""),
        ("!utils.ask", "def ask(doc):\n    return f\"Note: {doc['text']}\\nIs it calm?\"\n"),
    ],
)
def test_the_compared_text_has_neither_the_templates_words_nor_the_label(
    plain, template, functions
):
    for row in (*plain.rows["train"], *plain.rows["test"]):
        row["name"] = LABELS[row["label"]]
    plain.save(functions, doc_to_text=template)
    (task,) = load_tasks(plain.spec("mine+bm25"))
    inputs = [query.input for query in query_examples(task, task.splits.test)]
    assert inputs == [row["text"] for row in plain.rows["test"]]


def test_search_knn_searches_a_block_with_the_tail_in_place(toy):
    lm, options = BiasedLM(), {"icl_encoder": toy.encoder}
    scores = toy.score(lm, "toy_search_knn", num_fewshot=8).scores
    measured = [notes(context) for context in lm.contexts]
    assert all(len(set(prompt)) == 9 for prompt in measured)
    assert len({tuple(prompt[6:8]) for prompt in measured}) > 8

    run = toy.evaluate(BiasedLM(), "toy_search_knn")
    nearest = toy.evaluate(BiasedLM(), "toy_knn", options, num_fewshot=8).contexts
    block = [notes(example.text + "\n")[0] for example in scores.selected]
    assert (len(block), run.n_shot) == (6, 8)
    for context, knn in zip(run.contexts, nearest, strict=True):
        tail = [note for note in notes(knn)[:-1] if note not in block][-2:]
        assert notes(context)[:-1] == block + tail

    lm.calls.clear()
    assert toy.score(lm, "toy_search_knn", num_fewshot=8).scores == scores
    assert lm.calls == []
    with pytest.raises(ScoresError, match="says nothing about prompts of 6"):
        toy.evaluate(lm, "toy_search_knn", num_fewshot=6)


def test_search_knn_with_one_example_has_only_a_block(toy):
    rows = toy.compare(BiasedLM(), "toy_search_knn,toy_search", num_fewshot=[1]).leaderboard.rows
    by_selector = {row.selector: (row.mean, row.neighbour_vote) for row in rows}
    assert by_selector["search_knn"] == by_selector["search"]


def test_a_dry_run_embeds_and_writes_nothing(toy):
    forecast = estimate(ScriptedLM(), toy.compare_spec("toy_knn,toy_search_knn"))
    assert not forecast.failures and all(cost.tokens for cost in forecast.costs)
    assert not Path("icl_runs").exists()


def test_votek_asks_the_model_nothing(toy):
    lm = ScriptedLM()
    scores = toy.score(lm, "toy_votek").scores
    assert (lm.calls, scores.made.scored, scores.dev_rows) == ([], 12, {})


def test_bad_input_names_its_cause_before_the_model_is_asked(toy):
    lm = ScriptedLM()
    for action, message in (
        (lambda: toy.evaluate(lm, "toy_bm25", num_fewshot=61), "only 60 are in the pool"),
        (lambda: toy.score(lm, "toy_bm25", num_fewshot=7, pool=6), "a larger --pool"),
        (lambda: toy.score(lm, "toy_bm25", pool=100_001), "at most 100,000 rows"),
        (lambda: toy.score(lm, "toy_search_knn", warm_start=4), "Leave out --warm_start"),
        (lambda: toy.score(lm, "toy_search_knn", encoder=str(toy.tasks)), "encoder"),
        (lambda: toy.evaluate(lm, "toy_knn", {"icl_encoder": str(toy.tasks)}), "icl_encoder"),
        (lambda: export(ExportSpec(toy.spec("toy_knn"), format="text")), "for each query"),
    ):
        with pytest.raises(IclSelectError, match=message):
            action()
    (failure,) = toy.compare(lm, "toy_bm25", metadata={"icl_order": "ranked"}, limit=1).failures
    assert "for each query" in failure.message


def test_an_empty_pool_is_refused(plain):
    for row in plain.rows["train"]:
        row["label"] = -1
    plain.save()
    with pytest.raises(UsageError, match="no labelled row to retrieve"):
        plain.run(ScriptedLM(), ["mine+bm25"], {"icl_unlabelled": True})


def test_a_dry_run_prices_retrieved_prompts_and_the_fit_and_then_knows_that_they_are_done(toy):
    lm, spec = ScriptedLM(), toy.compare_spec("toy_bm25", metadata={"icl_calibrate": "batch"})
    costs = estimate(lm, spec).costs
    lm.calls.clear()
    compare(lm, spec)
    assert sum(cost.requests for cost in costs) == len(lm.contexts)
    assert [cost.run for cost in costs].count("toy test, 4-shot, 4 retrieved") == 2
    assert sum(cost.requests for cost in estimate(lm, spec).costs) == 0


def test_a_dev_row_does_not_retrieve_its_near_copies(toy):
    toy.rows["train"] += [{**row, "text": f"Hi team, {row['text']}"} for row in toy.rows["train"]]
    toy.save()
    lm = BiasedLM()
    toy.evaluate(lm, "toy_bm25", {"icl_calibrate": "fitted"}, limit=1)
    for *shown, query in map(notes, lm.contexts):
        assert len(shown) == 4
        assert query.removeprefix("Hi team, ") not in [t.removeprefix("Hi team, ") for t in shown]


@pytest.fixture
def encoders(toy):
    """Two different encoders, in folders with the same name."""
    first, second = (shutil.copytree(toy.encoder, toy.root / run / "final") for run in "AB")
    model = transformers.BertModel.from_pretrained(second)
    model.embeddings.word_embeddings.weight.data.neg_()
    model.save_pretrained(second)
    return str(first), str(second)


def test_encoders_whose_folders_have_the_same_name_are_told_apart(toy, encoders):
    lm, (first, second) = ScriptedLM(), encoders
    toy.score(lm, "toy_knn", encoder=first)
    before = toy.evaluate(lm, "toy_knn").contexts
    toy.score(lm, "toy_votek", encoder=second)
    assert toy.evaluate(lm, "toy_knn").contexts == before
    assert toy.evaluate(lm, "toy_knn", {"icl_encoder": second}).contexts != before

    done = toy.compare(lm, "toy_votek", {"encoder": first, "subsets": None})
    assert len({stored.scores.made.encoder_hash for stored in done.scores} - {None}) == 1
    assert len(list(Path("icl_runs").glob("scores/*/toy_votek/*.json"))) == 2


@pytest.mark.parametrize("name", ["toy_votek", "toy_search_knn"])
def test_scores_are_refused_for_another_or_a_retrained_encoder(toy, encoders, name):
    lm, (first, second) = ScriptedLM(), encoders
    toy.score(lm, name, encoder=first)
    nearest = toy.evaluate(lm, "toy_knn", {"icl_encoder": first}).contexts
    with pytest.raises(ScoresError, match=f"--encoder {second}"):
        toy.evaluate(lm, name, {"icl_encoder": second})

    shutil.copytree(second, first, dirs_exist_ok=True)
    with pytest.raises(ScoresError, match="was not made with the encoder"):
        toy.evaluate(lm, name)
    assert toy.evaluate(lm, "toy_knn", {"icl_encoder": first}).contexts != nearest


def test_selectors_that_read_no_labels_share_the_table_of_the_others(plain):
    for row in plain.rows["train"][10:]:
        row["label"] = 0  # So that a stratified pool differs from a plain one.
    plain.save()
    rows = plain.compare(BiasedLM(), "mine+votek,mine+maxig,mine+bm25").leaderboard.rows
    assert {(row.selector, row.variant) for row in rows} == {
        (name, "") for name in ("random", "votek", "maxig", "bm25")
    }

"""A missing value is never shown as None, and a text that says None is."""

import pytest

from lm_eval_icl_select.errors import ScoresError, UsageError
from tests.support.plain import GENERATING, WritingLM, requests_of

FUNCTIONS = """
def answer(doc): return f" {doc['word']}"
def default(doc): return "None" if doc["word"] is None else doc["word"]
def text(doc): return f"Note: {doc['text']} {doc['word']}\\nKind:"
def guarded(doc): return f"None? {doc['text']} {'' if doc['word'] is None else doc['word']}"
"""


@pytest.fixture
def gappy(plain):
    """Of 60 training rows, 20 have no word and 20 have the word None."""
    for index, row in enumerate(plain.rows["train"]):
        row["word"] = [None, "None", "calm"][index % 3]
    for row in plain.rows["test"]:
        row["word"] = "calm"
    return plain


def drawn_words(plain):
    drawn = plain.load("mine+search").splits.draw(30, 30, 42, True)
    return sorted(str(row["word"] or "missing") for row in [*drawn.pool, *drawn.dev])


@pytest.mark.parametrize(
    "changes",
    [
        {"doc_to_target": "{{word}}"},
        {"doc_to_target": "It is {{word | upper}}."},
        {"doc_to_target": "{{[word]}}"},
        {"doc_to_target": "!utils.answer"},
        {"doc_to_target": "{{word}}", "doc_to_choice": ["None", "calm"]},
        {"doc_to_text": "{{text ~ word}}"},
        {"doc_to_text": "!utils.text"},
        {"doc_to_choice": "['{{word}}', 'rough']", "doc_to_target": "label"},
        {"fewshot_split": "train", "fewshot_config": {"doc_to_target": "as {{word}}"}},
    ],
)
def test_rows_with_a_missing_value_are_skipped_and_the_word_none_is_kept(gappy, changes):
    gappy.save(FUNCTIONS, **{**GENERATING, **changes})
    pool = gappy.load("mine+search").splits.draw(60, 0, 42, True).pool
    assert sorted(str(row["word"] or "missing") for row in pool) == ["None"] * 20 + ["calm"] * 20


@pytest.mark.parametrize(
    "changes",
    [
        {"doc_to_target": "{{word or 'None'}}"},
        {"doc_to_target": "{{'None' if word is none else word}}"},
        {"doc_to_target": "!utils.default"},
        {"doc_to_text": "None? {{text}}{% if word is not none %} {{word}}{% endif %}"},
        {"doc_to_text": "!utils.guarded"},
    ],
)
def test_a_template_that_provides_for_a_missing_value_keeps_its_rows(gappy, changes):
    gappy.save(FUNCTIONS, **{**GENERATING, **changes})
    assert drawn_words(gappy).count("missing") == 20


def test_nan_is_missing_too(plain):
    functions = """
def weigh(rows):
    return rows.map(lambda row, at: {"kilos": at + 0.5 if at % 4 else float("nan")}, True)
"""
    plain.save(
        functions, **{**GENERATING, "doc_to_target": "{{kilos}}"}, process_docs="!utils.weigh"
    )
    assert len(plain.load("mine+search").splits.draw(60, 0, 42, True).pool) == 45


def test_a_papers_template_keeps_a_missing_input_out_of_pool_and_dev(toy):
    for row in toy.rows["train"][:30]:
        row["text"] = None
    toy.save()
    drawn = toy.load().splits.draw(20, 20, 42, True)
    assert [bool(row["text"]) for row in [*drawn.pool, *drawn.dev]] == [True] * 30


def test_scores_whose_example_shows_a_missing_value_are_refused(gappy):
    gappy.save(**GENERATING, fewshot_split="train")
    gappy.score(WritingLM(), "mine+influence")
    gappy.save(fewshot_config={"doc_to_target": "{{word}}"})
    with pytest.raises(ScoresError, match="other data"):
        gappy.evaluate(WritingLM(), "mine+influence")


def test_the_test_set_stays_whole_and_its_gaps_are_counted(gappy, caplog):
    gappy.rows["test"][3]["word"] = None
    gappy.save(**{**GENERATING, "doc_to_target": "{{word}}"})
    assert len(gappy.load("mine+search").splits.test) == 20
    assert "1 test rows lack a value" in caplog.text


def test_a_column_that_is_missing_throughout_is_an_error_whose_advice_works(gappy):
    functions = "def blank(rows): return rows.map(lambda row: {'hint': None})"
    gappy.save(functions, process_docs="!utils.blank", doc_to_text="{{hint}} {{text}}")
    with pytest.raises(UsageError, match=r"missing value as None.*column or ''"):
        drawn_words(gappy)
    gappy.save(doc_to_text="{{hint or ''}} {{text}}")
    assert len(drawn_words(gappy)) == 60


def test_samples_with_optional_keys_read_as_in_plain_lm_eval(plain):
    samples = [
        {"text": "first buoy", "label": 0},
        {"text": "second buoy", "label": 1, "hint": "Look west.", "depth": 2},
        {"text": "third buoy", "label": 0, "hint": None, "depth": 2.5},
        {"text": 4, "label": 1},
    ]
    optional = "{% if hint is defined and hint %}{{hint}} {% endif %}{{depth | default('')}}"
    plain.save(
        **GENERATING,
        doc_to_text=optional + "Note: {{text}}\nKind:",
        fewshot_config={"sampler": "first_n", "samples": samples},
    )
    output = plain.run(WritingLM(), ["mine", "mine+random"], num_fewshot=4, limit=1)
    stock, ours = (
        sorted(requests_of(output, task)[0][0][0].split("\n###\n"))
        for task in ("mine", "mine+random")
    )
    assert ours == stock
    assert "Look west. 2Note: second buoy\nKind: rough" in ours

import re
import zlib
from collections import Counter

import pytest

from lm_eval_icl_select import CompareSpec, ScoreSpec, compare
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import ScriptedLM

INFLUENCES, MAXIG = "\n###\n", "\n\n"
OWN = ["water", 'it\'s "tea"', "{{sand}}", "7"]
NLI = "Ferry @ sailed.\nquestion: It left. True, False, or Neither?\nanswer:"
BOOLQ = "Mill @ stands.\nquestion: is it old?\nanswer:"
# The prompt of a row named @, its choices, the separator, and the default k.
EXPECTED = {
    "superglue_rte": (
        "Ferry @ sailed.\nquestion: It left.. true or false?\nanswer:",
        ["true", "false"],
        INFLUENCES,
        12,
    ),
    "superglue_boolq": (BOOLQ, ["no", "yes"], INFLUENCES, 10),
    "superglue_wic": (
        "We run @.\nA long run.\nquestion: Is the word 'run' used in the same sense in the two "
        "sentences above?\nanswer:",
        ["false", "true"],
        INFLUENCES,
        32,
    ),
    "superglue_wsc": (
        "Passage: Ann met @. She smiled.\nQuestion: In the passage above, does the pronoun 'She' "
        "refer to Ann?\nAnswer:",
        ["false", "true"],
        INFLUENCES,
        32,
    ),
    "superglue_cb": (
        "Ferry @ sailed.\nquestion: It left.. true, false, or neither?\nanswer:",
        ["true", "false", "neither"],
        INFLUENCES,
        4,
    ),
    "piqa": ("Goal: Open @\nAnswer:", OWN[:2], INFLUENCES, 38),
    "arc_challenge": ("Question: Why @?\nAnswer:", OWN, INFLUENCES, 46),
    "arc_easy": ("Question: Why @?\nAnswer:", OWN, INFLUENCES, 52),
    "hellaswag": ("Context: Baking: Cook @ pours\nAnswer:", OWN, INFLUENCES, 18),
    "openbookqa": ("Context: Kettle @ boils\nAnswer:", OWN, INFLUENCES, 52),
    "sst2": ("Review: film @ ran long .\nSentiment:", ["Negative", "Positive"], MAXIG, 1),
    "agnews": (
        "Article: film @ ran long .\nAnswer:",
        ["World", "Sports", "Business", "Technology"],
        MAXIG,
        1,
    ),
    "trec": (
        "Question: What is @ ?\nAnswer Type:",
        ["Number", "Location", "Person", "Description", "Entity", "Abbreviation"],
        MAXIG,
        1,
    ),
    "dbpedia": (
        "Article: Hill @ is high.\nAnswer:",
        [
            *("Company", "School", "Artist", "Athlete", "Politician", "Transportation"),
            *("Building", "Nature", "Village", "Animal", "Plant", "Album", "Film", "Book"),
        ],
        MAXIG,
        1,
    ),
    "cb": (
        "Ferry @ sailed.\nquestion: It left.. True, False, or Neither?\nanswer:",
        ["True", "False", "Neither"],
        MAXIG,
        1,
    ),
    "rte": (
        "Ferry @ sailed.\nquestion: It left. True or False?\nanswer:",
        ["True", "False"],
        MAXIG,
        1,
    ),
    "mnli": (NLI, ["True", "Neither", "False"], MAXIG, 1),
    "snli": (NLI, ["True", "Neither", "False"], MAXIG, 1),
    "boolq": (BOOLQ, ["no", "yes"], MAXIG, 1),
}
INSTRUCTIONS = {
    "trec": "Classify the questions based on whether their answer type is a Number, Location, "
    "Person, Description, Entity, or Abbreviation.\n\n",
    "dbpedia": "Classify the documents based on whether they are about a Company, School, Artist, "
    "Athlete, Politician, Transportation, Building, Nature, Village, Animal, Plant, Album, Film, "
    "or Book.\n\n",
}


def test_the_papers_tags_hold_their_templates_with_their_selectors():
    index = task_manager().task_index
    assert index["icl_paper_influences"].tags == {
        f"{name}_influence" for name, expected in EXPECTED.items() if expected[2] == INFLUENCES
    }
    assert index["icl_paper_maxig"].tags == {
        f"{name}_cbs_maxig" for name, expected in EXPECTED.items() if expected[2] == MAXIG
    }


@pytest.mark.parametrize("template", EXPECTED)
def test_prompts_are_the_papers(hub, template):
    text, choices, separator, k = EXPECTED[template]
    (task,) = load_tasks(ScoreSpec([f"{template}_random"]))
    pool = task.splits.draw(40, 0, 42, stratified=True).pool
    # In the made-up rows, the number in a row's name gives its label.
    labels = 3 if template.startswith("arc") else len(choices)
    numbers = [int(re.search(r"tr(\d+)", row.example.text)[1]) for row in pool]
    assert [row.example.label for row in pool] == [number % labels for number in numbers]
    assert all(row["label"] != -1 for row in [*pool, *task.splits.test] if "label" in row)

    row = next(row for row in pool if row.example.label == 1)
    requests = PromptBuilder(task, ScriptedLM(), PromptFormat()).render([row], row)
    context = f"{INSTRUCTIONS.get(template, '')}{text} {choices[1]}{separator}{text}"
    assert [(re.sub(r"tr\d+", "@", request.args[0]), request.args[1]) for request in requests] == [
        (context, f" {choice}") for choice in choices
    ]
    assert task.config.num_fewshot == k


class AnyTaskLM(ScriptedLM):
    def answer(self, context, choice, doc):
        return -1 - zlib.crc32((context + choice).encode()) / 2**32


@pytest.mark.parametrize("template", EXPECTED)
def test_every_selector_scores_and_evaluates_on_every_template(hub, tiny_encoder, template):
    scoring = ScoreSpec(f"icl_{template}", pool=8, dev=4, subsets=6, encoder=tiny_encoder)
    done = compare(AnyTaskLM(), CompareSpec(scoring, num_fewshot=[2], seeds=1, limit=3))
    assert done.failures == []
    assert {row.task for row in done.leaderboard.rows} == {
        f"{template}_{name}" for name in SELECTORS
    }


def test_rte_has_the_sizes_sources_and_balance_of_the_paper(hub):
    (task,) = load_tasks(ScoreSpec(["superglue_rte_influence"]))
    drawn = task.splits.draw(400, 200, 42, stratified=True)

    def sources(rows):
        return Counter(row["premise"].split()[1][:2] for row in rows)

    assert sources(drawn.pool) == {"tr": 400}
    assert sources(drawn.dev) == {"va": 200}
    assert sources(task.test_docs) == {"va": 30, "tr": 470}
    for rows in (drawn.pool, drawn.dev, task.splits.test, task.splits.test[:10]):
        assert 2 * sum(row["label"] for row in rows) == len(rows)


def test_text_that_looks_like_a_template_stays_text(toy):
    for row in toy.rows["train"]:
        row["text"] += " {{ 7 * 7 }} {% raw %} \\n 'é' \"[1]\""
    toy.save()
    toy.score(ScriptedLM())
    context = toy.evaluate(ScriptedLM()).contexts[0]
    assert context.count(" {{ 7 * 7 }} {% raw %} \\n 'é' \"[1]\"\nKind: ") == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"doc_to_text": "{{txt}}"}, "uses the column 'txt', but its data has text, label"),
        ({"dataset_path": "/no/such/folder"}, "Cannot load the data set"),
        ({"output_type": "generate_until"}, "output_type: multiple_choice"),
        ({"icl": {"name": "toy"}}, "`icl` block"),
    ],
)
def test_a_faulty_template_is_named(toy, change, message):
    toy.config |= change
    toy.save()
    with pytest.raises(UsageError, match=message):
        toy.load()

import re
from collections import Counter

import lm_eval
import pytest

from lm_eval_icl_select import ScoreSpec, score
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.harness.prompts import Prompter
from lm_eval_icl_select.identity import PromptFormat
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import ScriptedLM, in_memory, tiny_model

# For a row whose second choice is right, shown as an example and then asked. @ is its name.
EXPECTED = {
    "superglue_rte": (
        "Ferry @ sailed.\nquestion: It left port.. true or false?\nanswer: false\n###\n"
        "Ferry @ sailed.\nquestion: It left port.. true or false?\nanswer:",
        [" true", " false"],
    ),
    "openbookqa": (
        'Context: Kettle @ boils\nAnswer: it\'s "tea"\n###\nContext: Kettle @ boils\nAnswer:',
        [" water", ' it\'s "tea"', " {{sand}}", " 7"],
    ),
    "sst2": (
        "Review: film @ ran long .\nSentiment: Positive\n\nReview: film @ ran long .\nSentiment:",
        [" Negative", " Positive"],
    ),
    "trec": (
        "Classify the questions based on whether their answer type is a Number, Location, Person, "
        "Description, Entity, or Abbreviation.\n\n"
        "Question: What is @ ?\nAnswer Type: Location\n\nQuestion: What is @ ?\nAnswer Type:",
        [" Number", " Location", " Person", " Description", " Entity", " Abbreviation"],
    ),
}


@pytest.mark.parametrize("template", EXPECTED)
def test_prompts_are_the_papers(hub, template):
    (task,) = load_tasks([f"{template}_random"])
    pool = task.splits.draw(30, 0, 42, stratified=True).pool
    row = next(row for row in pool if row.example.label == 1)
    requests = Prompter(task, ScriptedLM(), PromptFormat()).render([row], row)
    context, choices = EXPECTED[template]
    assert [(re.sub(r"tr\d+", "@", one.args[0]), one.args[1]) for one in requests] == [
        (context, choice) for choice in choices
    ]


@pytest.mark.parametrize("template", EXPECTED)
def test_every_selector_scores_and_evaluates_on_every_template(hub, template):
    lm = in_memory(tiny_model(), batch_size=8)
    written = score(lm, ScoreSpec(f"icl_{template}", num_fewshot=2, pool=8, dev=4, subsets=6))
    output = lm_eval.simple_evaluate(
        model=lm, tasks=[f"icl_{template}"], task_manager=task_manager(), limit=2
    )
    assert {one.scores.task for one in written} == {f"{template}_{name}" for name in SELECTORS}
    for stored in written:
        record = output["configs"][stored.scores.task]["icl_select"]
        assert record["score_file_sha256"] == stored.sha256
        assert output["n-shot"][stored.scores.task] == len(record["example_ids"]) == 2


def test_rte_has_the_sizes_sources_and_balance_of_the_paper(hub):
    (task,) = load_tasks(["superglue_rte_influence"])
    drawn = task.splits.draw(400, 200, 42, stratified=True)

    def sources(rows):
        return Counter(row["premise"].split()[1][:2] for row in rows)

    assert sources(drawn.pool) == {"tr": 400}
    assert sources(drawn.dev) == {"va": 200}
    assert sources(task.eval_docs) == {"va": 30, "tr": 470}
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

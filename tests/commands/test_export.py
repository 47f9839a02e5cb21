import json

import pytest

from lm_eval_icl_select import ExportSpec, export
from lm_eval_icl_select.errors import ScoresError, UsageError
from tests.support.models import BiasedLM, ScriptedLM
from tests.support.plain import requests_of


def exported(toy, format, task="mine+influence", model=None, **flags):
    return export(ExportSpec(toy.spec(task), format, **flags), model)


def test_text_rows_and_messages_are_the_examples_that_lm_eval_shows(plain):
    plain.save(description="Judge the sea.\n", gen_prefix="So")
    plain.score(BiasedLM(), "mine+influence", system_instruction="Be brief.")
    evaluation = plain.evaluate(
        BiasedLM(), "mine+influence", fewshot_random_seed=5, system_instruction="Be brief."
    )
    text = exported(plain, "text", seed=5).text
    assert evaluation.contexts[0] == f"{text}Note: {plain.rows['test'][0]['text']}\nKind: So"

    rows = [json.loads(line) for line in exported(plain, "jsonl", seed=5).text.splitlines()]
    assert [row["id"] for row in rows] == evaluation.record["example_ids"]
    assert all(row["row"] in plain.rows["train"] for row in rows)

    system, *turns = json.loads(exported(plain, "messages", seed=5).text)
    assert system == {"role": "system", "content": "Be brief.\n###\nJudge the sea.\n"}
    assert turns == [
        {"role": role, "content": content}
        for row in rows
        for role, content in (("user", row["text"]), ("assistant", f"So {row['answer']}"))
    ]


@pytest.mark.parametrize("options", [{}, {"icl_labels": "random"}, {"icl_order": "probe"}])
def test_a_papers_template_exports_with_its_test_set_and_add_ons(toy, plain, options):
    toy.save()
    lm = BiasedLM()
    toy.score(lm)
    done = exported(toy, "yaml", "toy_influence", lm, metadata=options)
    ours = toy.evaluate(lm, metadata=options).output
    stock = plain.run(lm, done.tasks, folder="icl_export")
    assert requests_of(stock, done.tasks[0]) == requests_of(ours, "toy_influence")
    assert not any("lm_eval_icl_select" in path.read_text() for path in done.files)


def test_it_never_guesses_between_models_or_exports_without_scores(plain):
    with pytest.raises(ScoresError, match=r"no score file.*\n.*\n.*--tasks mine\+influence"):
        exported(plain, "text")
    other = ScriptedLM(pretrained="other")
    plain.score(BiasedLM(), "mine+influence")
    stored = plain.score(other, "mine+influence")
    with pytest.raises(ScoresError, match=r"both other .* and scripted"):
        exported(plain, "text")
    by_file = exported(plain, "text", metadata={"icl_scores": stored.path})
    assert by_file.text == exported(plain, "text", model=other).text
    assert by_file.text != exported(plain, "text", model=BiasedLM()).text


def test_a_task_that_plain_lm_eval_would_cut_is_not_exported(plain):
    plain.rows["test"][3]["text"] += " long" * 40
    plain.save()
    lm = ScriptedLM(max_length=60)
    plain.score(lm, "mine+influence")
    with pytest.raises(UsageError, match=r"1 prompts .* would cut them"):
        exported(plain, "yaml", model=lm)


def test_it_writes_no_secret_no_test_question_and_nothing_over_the_task(plain):
    plain.save(dataset_kwargs={"token": "hf_secret"}, description="On {{text}}. ")
    (path,) = exported(plain, "yaml", "mine+random").files
    assert "hf_secret" not in path.read_text()
    with pytest.raises(UsageError, match="changes with the question"):
        exported(plain, "messages", "mine+random")
    with pytest.raises(UsageError, match="another --output_path"):
        exported(plain, "yaml", "mine+random", output_path=plain.tasks / "mine.yaml")

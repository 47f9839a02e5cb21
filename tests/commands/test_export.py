import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select import ExportSpec, ModelSpec, export
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.prompting.contexts import prompt_prefix
from lm_eval_icl_select.storage.score_file import write_scores
from tests.support.models import CHAT_TEMPLATE, BiasedLM, ScriptedLM, save_tiny
from tests.support.plain import GENERATING, WritingLM, requests_of

# Every way of reaching another file that the export must follow, in one task.
HELPERS = {
    "utils.py": """
import json, sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))
from sea_words import headline
import sea_rules.marks

def text(doc):
    from sea_late import ending
    opening = Path(__file__).with_suffix(".txt").read_text()
    return opening + headline(doc["text"]) + sea_rules.marks.MARK + ending()

def judge(doc, results):
    from sea_judging import likeliest
    weights = json.loads((HERE / "tables" / f"weights{doc['label']}.json").read_text())
    return {"acc": weights["right"] * (likeliest(results) == doc["label"])}

def connect():
    return (HERE / ".env").read_text(), (HERE / "api_key.txt").read_text()
""",
    "utils.txt": "Log: ",
    "sea_words.py": "def headline(text): return text.title()\n",
    "sea_late.py": "def ending(): return ' Kind:'\n",
    "sea_judging.py": "def likeliest(results): return int(results[1][0] > results[0][0])\n",
    "sea_rules/__init__.py": "",
    "sea_rules/marks.py": "from .signs import MARK\n",
    "sea_rules/signs.py": "MARK = '!'\n",
    "tables/weights0.json": '{"right": 0.5}',
    "tables/weights1.json": '{"right": 0.25}',
}
NOT_TO_COPY = {".env": "KEY=1", "api_key.txt": "1", "diary.txt": "", "sea_unused.py": ""}
NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('Not supported') }}{% endif %}"
    + CHAT_TEMPLATE
)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def _forget_helpers(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("sea_")]:
        del sys.modules[name]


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
def test_a_papers_template_exports_with_its_test_set_and_options(toy, plain, options):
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
    with pytest.raises(UsageError, match=r"some prompts .* would cut them"):
        exported(plain, "yaml", model=lm)


def test_it_writes_no_secret_no_test_question_and_nothing_over_the_task(plain):
    plain.save(dataset_kwargs={"token": "hf_secret"}, description="On {{text}}. ")
    (path,) = exported(plain, "yaml", "mine+random").files
    assert "hf_secret" not in path.read_text()
    with pytest.raises(UsageError, match="changes with the question"):
        exported(plain, "messages", "mine+random")
    with pytest.raises(UsageError, match="another --output_path"):
        exported(plain, "yaml", "mine+random", output_path=plain.tasks / "mine.yaml")


def test_the_printed_command_gives_the_measured_figure_with_the_tasks_own_files_gone(plain, capsys):
    model = save_tiny(plain.root / "checkpoints" / "last", dtype="bfloat16")
    plain.save(
        dataset_path="json",
        dataset_kwargs={"data_files": {split: f"data/{split}.jsonl" for split in plain.rows}},
        doc_to_text="!utils.text",
        process_results="!utils.judge",
        unsafe_code=True,
    )
    write_files(plain.tasks, HELPERS | NOT_TO_COPY)
    scored = ModelSpec("hf-shared", {"pretrained": model, "max_length": 400, "device": "cpu"})
    plain.score(scored, "mine+influence", dev=2, subsets=4, confirm_run_unsafe_code=True)
    lm = HFLM(model, device="cpu", dtype="float32")
    ours = plain.run(lm, ["mine+influence"], confirm_run_unsafe_code=True)["samples"]

    assert main(["export", "--include_path", "tasks", "--tasks", "mine+influence"]) == 0
    copies = Path("icl_export/mine_influence_export_files")
    copied = {path.relative_to(copies).as_posix() for path in copies.rglob("*") if path.is_file()}
    assert copied == HELPERS.keys()

    program, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert "max_length=400" in arguments[arguments.index("--model_args") + 1]
    shutil.rmtree(plain.tasks)
    done = subprocess.run(
        [sys.executable, "-m", program, *arguments, "--log_samples", "-o", "out"],
        env={**os.environ, "ICL_SELECT_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = next(Path("out").glob("*/samples*")).read_text().splitlines()
    for stock, sample in zip(map(json.loads, lines), ours["mine+influence"], strict=True):
        assert stock["arguments"]["gen_args_0"]["arg_0"] == sample["arguments"][0][0]
        assert float(stock["resps"][0][0][0]) == pytest.approx(sample["resps"][0][0][0], abs=1e-3)
        assert stock["acc"] == sample["acc"]


def test_a_module_that_is_imported_already_cannot_stand_in_for_a_missing_file(plain):
    functions = """
import importlib, os, sys
sys.path.insert(0, os.path.dirname(__file__))
def text(doc): return importlib.import_module("_".join(["sea", "words"])).headline(doc["text"])
"""
    plain.save(functions, doc_to_text="!utils.text")
    write_files(plain.tasks, {"sea_words.py": HELPERS["sea_words.py"]})
    with pytest.raises(UsageError, match=r"No module named 'sea_words'.*--format jsonl"):
        exported(plain, "yaml", "mine+random")
    assert not Path("icl_export").exists()


def test_test_rows_that_plain_lm_eval_would_draw_anew_are_written_out(plain):
    functions = """
import os
def process(rows):
    # Only the last rows change, and in a way that no seed fixes.
    change = lambda row, index: {"text": row["text"] + (f" {os.getpid()}" if index > 24 else "")}
    return rows.map(change, with_indices=True)
"""
    plain.rows["test"] += [{"text": f"late {index}", "label": 0} for index in range(8)]
    plain.save(functions, process_docs="!utils.process")
    done = exported(plain, "yaml", "mine+random")
    assert "mine_random_export_data.jsonl" in [path.name for path in done.files]
    ours = plain.run(BiasedLM(), ["mine+random"], num_fewshot=4)
    stock = plain.run(BiasedLM(), done.tasks, folder="icl_export")
    assert requests_of(stock, done.tasks[0]) == requests_of(ours, "mine+random")


def test_generation_settings_from_the_command_line_are_written_into_the_task(plain):
    plain.save(**GENERATING)
    done = export(ExportSpec(plain.spec("mine+random", gen_kwargs={"max_gen_toks": 9})))
    stock = plain.run(WritingLM(), done.tasks, folder="icl_export")
    assert requests_of(stock, done.tasks[0])[0][0][1]["max_gen_toks"] == 9


@pytest.mark.parametrize("multiturn", [True, False])
@pytest.mark.parametrize("template", [CHAT_TEMPLATE, NO_SYSTEM_ROLE], ids=["system", "no system"])
def test_messages_are_those_that_the_model_was_shown(plain, template, multiturn):
    model = Path(save_tiny(plain.root / "model"))
    (model / "chat_template.jinja").write_text(template)
    plain.save(description="Judge the sea.\n")
    chat = {"apply_chat_template": True, "fewshot_as_multiturn": multiturn}
    stored = plain.score(ModelSpec.named(str(model)), "mine+influence", dev=2, subsets=4, **chat)
    lm = HFLM(str(model), device="cpu")
    evaluation = plain.evaluate(lm, "mine+influence", limit=1, **chat)

    text = export(ExportSpec(plain.spec(**chat), "messages"), lm).text
    messages, question = json.loads(text), f"Note: {plain.rows['test'][0]['text']}\nKind:"
    if multiturn:
        messages.append({"role": "user", "content": ""})
    messages[-1]["content"] += question
    rendered = lm.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert rendered == evaluation.contexts[0]
    assert exported(plain, "messages").text == text

    # With the model gone, the score file's own prompt tells.
    task, scores = plain.load("mine+influence"), stored.scores
    rows = task.splits.find_in_pool_split([example.row for example in scores.examples])
    by_id = {row.example.id: row for found in rows.values() for row in found}
    shots = [by_id[name] for name in evaluation.record["example_ids"]]
    prompt = prompt_prefix(task, shots, scores.prompt_format, lm)
    assert json.loads(prompt) == json.loads(text)
    write_scores(stored.path, scores.model_copy(update={"prompt": prompt}))
    shutil.rmtree(model)
    assert exported(plain, "messages").text == text

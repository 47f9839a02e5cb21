"""A loaded prompt against the requests that the real harness logged."""

import csv
import json

import pytest

from lm_eval_icl_select import ExportSpec, InitSpec, ModelSpec, ScoreSpec, export, init, load_prompt
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.base import FixedShots, Selector
from tests.support.models import CHAT_TEMPLATE, BiasedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import LABELS, toy_rows

NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('Not supported') }}{% endif %}"
    + CHAT_TEMPLATE
)
ELABORATE = {
    "description": "Judge the {{text.split()[1]}}.",
    "gen_prefix": "So {{text[:2]}}",
    "doc_to_text": "Note: {{text | regex_replace('e+', 'E')}}\nKind:",
    "target_delimiter": "\t",
    "fewshot_config": {"doc_to_text": "Old: {{text}}\n", "fewshot_delimiter": "\n--\n"},
}


class ChatLM(WritingLM):
    tokenizer_name = "chat"

    def chat_template(self, chat_template=False):
        return "json"

    def apply_chat_template(self, messages, add_generation_prompt=True):
        return json.dumps(messages)


class TerseLM(BiasedLM):
    def answer(self, context, choice, doc):
        return -len(choice) / 10


def exported(plain, task, lm=None, metadata=None, num_fewshot=4, **flags):
    spec = ExportSpec(
        plain.spec(task, **flags), "prompt", metadata=metadata or {}, num_fewshot=num_fewshot
    )
    (path,) = export(spec, lm).files
    return path


def samples(plain, lm, task, metadata=None, num_fewshot=4, **flags):
    return plain.run(lm, [task], metadata, num_fewshot=num_fewshot, **flags)["samples"][task]


def assert_same_requests(prompt, logged, row=lambda doc: {"text": doc["text"]}, as_json=False):
    assert logged
    for sample in logged:
        new = row(sample["doc"])
        context = json.dumps(prompt.messages(new)) if as_json else prompt.text(new)
        assert [(context, ending) for ending in prompt.continuations(new)] == sample["arguments"]


@pytest.mark.parametrize("selector", ["random", "bm25", "coverage", "knn", "dpp", "search_knn"])
def test_each_selector_gives_the_evaluated_prompts(plain, selector):
    plain.save(description="Judge the sea.\n")
    task, options = f"mine+{selector}", {"icl_encoder": plain.encoder, "icl_labels": "random"}
    if selector == "search_knn":
        plain.score(BiasedLM(), task)
    path = exported(plain, task, metadata=options)
    prompt = load_prompt(path, encoder=plain.encoder if SELECTORS[selector].uses_encoder else None)
    assert_same_requests(prompt, samples(plain, BiasedLM(), task, options), lambda doc: doc["text"])
    assert (prompt.labels, prompt.columns) == (LABELS, ["text"])
    assert str(plain.root.parent) not in path.read_text()


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"num_fewshot": 0},
        {"apply_chat_template": True, "fewshot_as_multiturn": True},
        {"apply_chat_template": True, "fewshot_as_multiturn": False},
    ],
)
@pytest.mark.parametrize("changes", [{}, ELABORATE], ids=["simple", "elaborate"])
def test_every_part_of_a_template_and_every_chat_format(plain, flags, changes):
    plain.save(**changes)
    flags = {**flags, "system_instruction": "Be brief."}
    prompt = load_prompt(exported(plain, "mine+bm25", ChatLM(), **flags))
    logged = samples(plain, ChatLM(), "mine+bm25", **flags)
    assert_same_requests(prompt, logged, as_json="apply_chat_template" in flags)


@pytest.mark.parametrize("task", ["piqa_bm25", "arc_easy_random", "dbpedia_coverage"])
def test_the_papers_templates(plain, hub, task):
    prompt = load_prompt(exported(plain, task))
    logged = samples(plain, TerseLM(), task, limit=8)
    assert_same_requests(prompt, logged, lambda doc: {name: doc[name] for name in prompt.columns})
    for sample in logged:
        choices = [ending.strip() for _, ending in sample["arguments"]]
        logprobs = [value for value, _ in sample["filtered_resps"]]
        assert prompt.predict(logprobs, sample["doc"]) == min(choices, key=len)


def test_a_generation_task_has_its_stop_sequences_and_no_secret(plain):
    plain.save(**GENERATING, functions="def answer(doc): return 'a ' + str(doc['label'])")
    settings = {**GENERATING["generation_kwargs"], "api_key": "sesame"}
    plain.save(doc_to_target="!utils.answer", generation_kwargs=settings)
    path = exported(plain, "mine+bm25", gen_kwargs={"until": "END"})
    prompt = load_prompt(path)
    for sample in samples(plain, WritingLM(), "mine+bm25"):
        assert prompt.text(sample["doc"]["text"]) == sample["arguments"][0][0]
    assert (prompt.stop, prompt.labels) == (["END"], None)
    assert prompt.generation_kwargs == {"max_gen_toks": 4, "do_sample": False}
    with pytest.raises(UsageError, match="not multiple-choice"):
        prompt.predict([-1, -2])


def test_a_row_of_the_users_own_file_is_cleaned_as_it_was_for_the_evaluation(plain):
    rows = [
        {
            "Sea State ": f"  {row['text']}\r\n{{{{7*7}}}} ",
            "label": "",
            "Kind": ["up", "upper"][i % 2],
        }
        for i, row in enumerate(toy_rows("own", 60))
    ]
    with (plain.root / "own.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    init(InitSpec("own.csv", input="sea state,label", label="Kind", output_path=plain.tasks))

    prompt = load_prompt(exported(plain, "own+bm25"))
    logged = samples(plain, TerseLM(), "own+bm25")
    assert_same_requests(prompt, logged, lambda doc: rows[int(doc["place_in_file"][4:]) - 2])
    assert "{{7*7}}" in prompt.text(rows[0])
    assert prompt.text(rows[0] | {"label": float("nan")}) == prompt.text(rows[0])
    assert (prompt.labels, prompt.continuations()) == (["up", "upper"], [" up.", " upper."])
    assert prompt.predict({"upper": -1, "up": -2}) == "upper"


@pytest.mark.parametrize(
    ("task", "method"),
    [("mine+random", "contextual"), ("mine+random", "batch"), ("mine+bm25", "fitted")],
)
def test_predictions_give_the_harnesss_calibrated_accuracy(plain, task, method):
    class SkewedLM(BiasedLM):
        def answer(self, context, choice, doc):
            return super().answer(context, choice, doc) + 3 * (choice == " calm")

    plain.save()
    options = {"icl_calibrate": method}
    prompt = load_prompt(exported(plain, task, SkewedLM(), options))
    logged = samples(plain, SkewedLM(), task, options)
    assert any(sample["acc"] != sample["acc_calibrated"] for sample in logged)
    for sample in logged:
        logprobs = [value for value, _ in sample["filtered_resps"]]
        label = prompt.predict(logprobs)
        assert (label == LABELS[sample["doc"]["label"]]) == sample["acc_calibrated"]
        assert prompt.predict({"rough": logprobs[1], "calm": logprobs[0]}) == label
        assert prompt.probabilities(logprobs)[label] > 0.5


@pytest.mark.parametrize(
    ("task", "flags"),
    [("mine+random", {}), ("mine+bm25", {"apply_chat_template": True, "system_instruction": "Go"})],
)
def test_prompts_lose_the_examples_that_they_lost_in_the_evaluation(plain, task, flags):
    window = 330 if flags else 150
    for index, words in enumerate((window // 4, window // 2)):
        plain.rows["test"][index]["text"] += " sea" * words
    plain.save()
    lm = in_memory(tiny_model(num_hidden_layers=1), max_length=window)
    lm.tokenizer.chat_template = NO_SYSTEM_ROLE
    path = exported(plain, task, lm, **flags)
    with pytest.raises(UsageError, match=r"lost examples .* tokenizer="):
        load_prompt(path)
    prompt = load_prompt(path, tokenizer=lm.tokenizer)
    logged = samples(plain, lm, task, limit=4, **flags)
    assert len({sample["arguments"][0][0].count("Note:") for sample in logged}) > 1
    assert_same_requests(prompt, logged)
    assert prompt.messages("fog")[0]["role"] == "user"
    with pytest.raises(WindowError, match="no examples"):
        prompt.text("sea " * window)
    if not flags:
        with pytest.raises(UsageError, match="own contextual calibration"):
            exported(plain, task, lm, {"icl_calibrate": "contextual"})


def test_a_prompt_that_may_be_too_long_gets_a_warning(plain, caplog):
    plain.save()
    prompt = load_prompt(exported(plain, "mine+random", BiasedLM()))
    prompt.text("fog")
    assert "may not fit" not in caplog.text
    prompt.text("fog " * 5000)
    assert "may not fit" in caplog.text


def test_each_task_of_a_tag_gets_a_file(plain):
    plain.save(tag="both")
    plain.write("other", {**plain.config, "task": "other", "description": "Other.\n"})
    spec = ScoreSpec("both+random", include_path=plain.tasks)
    files = export(ExportSpec(spec, "prompt", output_path="out")).files
    assert [load_prompt(path).text("fog")[:5] for path in files] == ["Note:", "Other"]
    with pytest.raises(UsageError, match="give a folder"):
        export(ExportSpec(spec, "prompt", output_path="out.json"))


@pytest.mark.parametrize(
    ("task", "changes", "metadata", "message"),
    [
        ("mine+random", {"doc_to_text": "!utils.text"}, {}, "doc_to_text .* is Python code"),
        ("mine+random", {"process_docs": "!utils.shout"}, {}, "rewrites the column 'text'"),
        ("mine+bm25", {}, {"icl_calibrate": "contextual"}, "icl_calibrate=batch or fitted"),
        ("mine+theirs", {}, {}, "with its own code"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_before_the_model_is_loaded(
    plain, monkeypatch, task, changes, metadata, message
):
    theirs = Selector(None, None, (), policy=lambda pool, k, seed: FixedShots(pool[:k]))
    entry = type("Entry", (), {"load": staticmethod(lambda: theirs)})
    monkeypatch.setitem(SELECTORS._entries, "theirs", entry)
    functions = (
        "def text(doc): return doc['text']\n"
        "def shout(rows): return rows.map(lambda doc: {'text': doc['text'].upper()})"
    )
    plain.save(functions, **changes)
    with pytest.raises(UsageError, match=message):
        exported(plain, task, ModelSpec("no-such-backend", {}), metadata)


def test_a_template_that_the_sandbox_does_not_run_is_refused(plain):
    plain.save(doc_to_text="{{text.__str__()}}")
    with pytest.raises(UsageError, match=r"cannot be written as a prompt file .*SecurityError"):
        exported(plain, "mine+random")
    assert not (plain.root / "icl_export").exists()


def test_a_column_that_process_docs_adds_is_asked_for(plain, caplog):
    functions = "def add(rows): return rows.map(lambda doc: {'loud': doc['text'].upper()})"
    plain.save(functions, process_docs="!utils.add", doc_to_text="Note: {{loud}}\nKind:")
    assert load_prompt(exported(plain, "mine+random")).columns == ["loud"]
    assert "adds the columns loud" in caplog.text

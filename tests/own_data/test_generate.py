"""`init --generate`: tasks whose answers the model writes, and the advice to retrieve."""

import csv
import random
import re
import shlex
from pathlib import Path

import pytest
from lm_eval.api.model import LM
from lm_eval.utils import apply_template

from lm_eval_icl_select import ExportSpec, InitSpec, ScoreSpec, export, init
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.core.specs import DEFAULT_NUM_FEWSHOT
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.own_data.generation import instruction
from tests.support.plain import requests_of
from tests.support.server import ModelServer

pytestmark = pytest.mark.usefixtures("plain")
FORMS = [f"f ( x _ {n} ) ." for n in range(24)]


def save(answers, count=24):
    rows = {f"note {n}": answers[n % len(answers)] for n in range(count)}
    with Path("notes.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "kind"), *rows.items()])
    return rows


def make(**flags):
    return init(InitSpec("notes.csv", "text", "kind", **{"generate": True, **flags}))


class ReplyingLM(LM):
    """It writes `reply(correct answer)`, one byte for each token, until it has to stop."""

    def __init__(self, rows, reply=lambda answer: f" {answer}\n\nText: more\nKind: more"):
        super().__init__()
        self.rows, self.reply = rows, reply

    def generate_until(self, requests):
        replies = []
        for request in requests:
            settings = request.args[1]
            text = self.reply(self.rows[request.doc["text"]]).encode()
            # Past its limit, a model may be cut off part of the way through the stop sequence.
            text = text[: settings["max_gen_toks"]].decode(errors="ignore")
            replies.append(text.split(settings["until"][0])[0])
        return replies

    loglikelihood = loglikelihood_rolling = None


def accuracy(plain, lm, task="notes", folder="."):
    output = plain.run(lm, [task], folder=folder, num_fewshot=2)
    return output["results"][task]["exact_match,answer"]


@pytest.mark.parametrize(
    ("labels", "reply", "expected"),
    [
        (["Billing", "Tech"], lambda label: f"\n\n {label.upper()}.\nBecause", 1),
        (["Billing", "Tech"], lambda label: f"**{label}**.", 1),
        (["Billing", "Tech"], lambda label: f"Not {label}", 0),
        (["Billing", "Tech"], lambda label: "Billing, Tech", 0),
        (["U.S.", "Other"], lambda label: label.rstrip(".") + ".", 1),
        (["C", "C++"], {"C": "C++", "C++": "C"}.get, 0),
        (["C", "C++"], lambda label: f"{label.lower()}.", 1),
        (["A", "A*"], {"A": "A*", "A*": "A"}.get, 0),
        (["a", "a."], {"a": "a.", "a.": "a"}.get, 0),
        (["1", "-1"], {"1": "-1", "-1": "1"}.get, 0),
        (["2", "1", "10"], lambda label: f" {label}.", 1),
    ],
)
def test_a_label_scores_however_it_is_dressed_and_no_other_does(plain, labels, reply, expected):
    rows = save(labels)
    make(choices=labels)
    assert accuracy(plain, ReplyingLM(rows, reply)) == expected


@pytest.mark.parametrize(
    "answers",
    [
        FORMS,
        [f"{n:03}" for n in range(24)],
        [f"[{n}, '{{{{x}}}}']" for n in range(24)],
        [f"{'答' * 40}{n}" for n in range(24)],
        [f"SELECT {n}\n  FROM t" for n in range(24)],
        [f"def f():\n    pass\n\n\nf({n})" + "!" * (n == 0) * 20 for n in range(24)],
        [f"one\n\ntwo {n:02}" for n in range(24)],
    ],
    ids=lambda answers: ascii(answers[1][:12]),
)
def test_every_free_text_answer_can_score(plain, answers):
    rows = save(answers)
    assert make(test=20).labels == {}
    assert accuracy(plain, ReplyingLM(rows)) == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(str.upper, 0), (lambda form: form[:-2], 0), (str, 1), (lambda form: f"\n {form} \nSo", 1)],
)
def test_free_text_must_match_in_case_and_punctuation(plain, reply, expected):
    rows = save(FORMS)
    make()
    assert accuracy(plain, ReplyingLM(rows, reply)) == expected


@pytest.mark.parametrize(
    ("answers", "count", "flags", "labels"),
    [
        (["a", "b", "c"], 6, {}, 3),
        (FORMS, 240, {}, 24),
        (FORMS, 8, {}, 0),
        (FORMS, 48, {}, 0),
        (FORMS, 48, {"answers": "labels"}, 24),
        (FORMS, 48, {"answers": "labels", "generate": False}, 24),
        (["a", "b"], 24, {"answers": "text"}, 0),
        (["a\nb", "c"], 24, {}, 0),
        (["f(X) " * 20, "f(x) " * 20], 24, {}, 0),
    ],
)
def test_labels_are_told_from_free_text_unless_the_user_says(answers, count, flags, labels):
    save(answers, count)
    assert len(make(**flags).labels) == labels


@pytest.mark.parametrize(
    ("answers", "flags", "message"),
    [
        (FORMS, {"generate": False}, "look like free text.*add --generate"),
        (FORMS, {"generate": False, "answers": "text"}, "needs --generate"),
        (FORMS, {"answers": "words"}, "labels or text"),
        ([str(n) for n in range(240)], {"answers": "labels"}, "200 .* which is the limit"),
        ([""], {"answers": "text"}, "0 rows with an answer"),
        (["a\n\nText: b", "c"], {}, "could not be told from the next example"),
    ],
)
def test_what_cannot_make_a_task_is_refused(answers, flags, message):
    save(answers, len(answers))
    with pytest.raises(UsageError, match=message):
        make(**flags)


def test_a_text_with_two_answers_is_not_tested_and_blank_answers_are_left_out(caplog):
    save(FORMS)
    Path("test.csv").write_text("text,kind\na,f(X)\nA,f(x)\nb,\nc,#N/A\nd,g\n")
    assert make(test_file="test.csv").test == 1
    assert "row 2 ('f(X)') and row 3 ('f(x)')" in caplog.text


def test_the_instruction_shows_any_label_as_it_is():
    draw = random.Random(0)
    parts = [*"{}%#' a", "{{", "{% endraw %}"]
    for _ in range(100):
        labels = ["".join(draw.choices(parts, k=5)) for _ in range(2)]
        assert apply_template(instruction(labels, "Kind"), {}).splitlines()[1:3] == labels


def test_random_examples_are_balanced_and_an_export_has_the_same_prompts(plain):
    rows = save(["2", "2", "2", "2", "{{x}}", "1"], 48)
    make()
    ours = plain.run(ReplyingLM(rows), ["notes+random"], folder=".", num_fewshot=3)
    for ((context, _),) in requests_of(ours, "notes+random"):
        assert "nothing else:\n1\n2\n{{x}}\n\nText: " in context
        shown = re.findall(r"Text: (.*)\nKind: (.+)", context)
        assert sorted(label for _, label in shown) == ["1", "2", "{{x}}"]
        assert all(rows[text] == label for text, label in shown)

    export(
        ExportSpec(ScoreSpec(["notes+random"], include_path=".", num_fewshot=3), output_path="out")
    )
    theirs = plain.run(ReplyingLM(rows), ["notes_random_export"], folder="out")
    assert requests_of(theirs, "notes_random_export") == requests_of(ours, "notes+random")
    assert theirs["results"]["notes_random_export"]["exact_match,answer"] == 1


def test_free_text_works_with_retrieval_and_in_an_export(plain):
    rows = save([f"{n:03}" for n in range(24)])
    make()
    assert accuracy(plain, ReplyingLM(rows), "notes+bm25") == 1
    export(
        ExportSpec(ScoreSpec(["notes+random"], include_path=".", num_fewshot=2), output_path="out")
    )
    assert accuracy(plain, ReplyingLM(rows), "notes_random_export", "out") == 1


def test_a_chat_api_is_scored_and_evaluated(plain):
    save(["C", "C++", "C", "C"])
    make(test=4)
    server = ModelServer(None)
    server.fault = lambda _: {"choices": [{"index": 0, "message": {"content": "\nc."}}]}
    arguments = f"model=chat,base_url=http://127.0.0.1:{server.port}/v1/chat/completions"
    model = ["--model", "local-chat-completions", "--model_args", arguments]
    task = ["--include_path", ".", "--tasks", "notes+search", "--apply_chat_template"]
    tasks = ["notes", "notes+search", "notes+bm25"]
    try:
        assert main(["score", *model, *task, "--dev", "4", "--subsets", "4"]) == 0
        output = plain.run(
            model[1], tasks, folder=".", model_args=arguments, apply_chat_template=True
        )
    finally:
        server.stop()
    assert [output["results"][task]["exact_match,answer"] for task in tasks] == [0.75] * 3
    instruction = server.payloads[-1]["messages"][0]
    assert (instruction["role"], instruction["content"].split()[-2:]) == ("system", ["C", "C++"])


@pytest.mark.parametrize(
    ("later", "warning"),
    [("x" * 99, "raise `max_gen_toks`"), ("a\nb", "more lines"), ("a\n\nText: b", "`until`")],
)
def test_a_later_answer_that_cannot_score_is_reported(plain, caplog, later, warning):
    rows = save(FORMS)
    make()
    accuracy(plain, ReplyingLM(rows))
    assert warning not in caplog.text
    accuracy(plain, ReplyingLM(save([later])))
    assert warning in caplog.text


def test_a_reworded_choice_that_the_instruction_lacks_is_reported(plain, caplog):
    rows = save(["no", "not sure"])
    path = make().path
    accuracy(plain, ReplyingLM(rows))
    assert "does not list" not in caplog.text
    path.write_text(path.read_text().replace("- not sure", "- sure", 1))
    accuracy(plain, ReplyingLM(rows))
    assert "does not list every choice. Found 1, such as 'sure'" in caplog.text


@pytest.mark.parametrize(
    ("answers", "count", "flags", "selector"),
    [
        (FORMS[:DEFAULT_NUM_FEWSHOT], 24, [], "search"),
        (FORMS[: DEFAULT_NUM_FEWSHOT + 1], 24, [], "bm25"),
        (FORMS, 6, ["--generate"], "bm25"),
        ([""], 24, ["--generate", "--choices", *"abcdef"], "votek"),
    ],
)
def test_the_recommended_command_works(
    tiny_path, tiny_encoder, capsys, answers, count, flags, selector
):
    save(answers, count)
    assert main(["init", "notes.csv", "--input", "text", "--label", "kind", *flags]) == 0
    output = capsys.readouterr().out
    assert ("recommended" in output) == (selector == "bm25")
    _, *words = shlex.split(
        re.sub(r"pretrained=\S+", f"pretrained={tiny_path}", output.splitlines()[-1])
    )
    assert f"notes+{selector}" in words
    smaller = {"bm25": ["--limit", "1", "--seeds", "1"], "votek": ["--encoder", tiny_encoder]}
    assert main([*words, *smaller.get(selector, ["--dry_run"])]) == 0

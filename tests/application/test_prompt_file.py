"""Loading a prompt file: the pinned samples, damaged files, bad rows and untrusted content."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import lm_eval.utils
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select import load_prompt
from lm_eval_icl_select.application.prompt_file import Template
from lm_eval_icl_select.application.rows import Query
from lm_eval_icl_select.application.templates import ENVIRONMENT
from lm_eval_icl_select.errors import NewerFormatError, RowError, StorageError, UsageError

CHECKOUT = Path(__file__).parents[2]
PINNED = CHECKOUT / "tests" / "formats" / "1-prompt"
EVALUATED = json.loads((PINNED / "evaluated.json").read_text())
SAMPLE = PINNED / "retrieval.json"


def edited(**changes):
    """Write the sample with some keys replaced. A mapping is merged into the old one."""
    fields = json.loads(SAMPLE.read_text())
    for key, value in changes.items():
        fields[key] = fields[key] | value if isinstance(value, dict) else value
    Path("edited.json").write_text(json.dumps(fields))
    return "edited.json"


def with_encoder(name, is_folder=False):
    size = len(json.loads(SAMPLE.read_text())["retrieval"]["pool"])
    embeddings = base64.b64encode(np.ones(size, "<f2").tobytes()).decode()
    encoder = {"name": name, "is_folder": is_folder, "version": "0a", "dimensions": 1}
    return edited(retrieval={"method": "knn", "encoder": encoder | {"embeddings": embeddings}})


def test_the_files_of_format_1_give_what_was_evaluated():
    prompt = load_prompt(SAMPLE)
    for sample in EVALUATED["retrieval.json"]:
        text = prompt.text(sample["row"])
        assert [[text, ending] for ending in prompt.continuations()] == sample["requests"]
        assert prompt.predict(sample["logprobs"]) == sample["prediction"]
    prompt = load_prompt(PINNED / "chat.json")
    for sample in EVALUATED["chat.json"]:
        ((messages, settings),) = sample["requests"]
        assert prompt.messages(sample["row"]) == json.loads(messages)
        assert {"until": prompt.stop, **prompt.generation_kwargs} == settings


def test_using_a_prompt_imports_no_model_library():
    program = (
        f"import sys; sys.path.insert(0, {str(CHECKOUT)!r})\n"
        "from lm_eval_icl_select import load_prompt\n"
        f"prompt = load_prompt({str(SAMPLE)!r})\n"
        "prompt.text('fog'), prompt.predict([-1, -2])\n"
        "import lm_eval_icl_select.application.pool_encoder\n"
        "print({'lm_eval', 'torch', 'datasets', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "scores"},
        {"labels": ["one"]},
        {"calibration": {"weights": [[1.0], [1.0]]}},
        {"calibration": {"log_bias": [0, float("nan")]}},
        {"template": {"doc_to_text": "{{ text"}},
        {"template": {"doc_to_choice": None}},
        {"retrieval": {"method": "knn"}},
        {"retrieval": {"method": "os.system"}},
        {"retrieval": {"pool": []}},
    ],
)
def test_a_damaged_file_gets_one_error(changes):
    with pytest.raises(StorageError, match=r"edited.json is damaged .* --format prompt\.$"):
        load_prompt(edited(**changes))


def test_a_missing_cut_or_newer_file_gets_one_error():
    with pytest.raises(StorageError, match="Cannot read the prompt file"):
        load_prompt("cut.json")
    Path("cut.json").write_bytes(SAMPLE.read_bytes()[:500])
    with pytest.raises(StorageError, match="is damaged"):
        load_prompt("cut.json")
    with pytest.raises(NewerFormatError, match="Upgrade"):
        load_prompt(edited(format=2, later_key=1))


@pytest.mark.parametrize(
    "template",
    [
        "{{ text.__class__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ '{0.__class__}'.format(text) }}",
        "{{ ('{0.__class__}' | attr('format'))(text) }}",
        "{% include 'edited.json' %}",
        "{{ text.read_text() }}",
    ],
)
def test_a_template_reaches_no_internals_no_file_and_no_method_of_the_callers_objects(template):
    prompt = load_prompt(edited(template={"doc_to_text": template}))
    with pytest.raises(RowError, match="fails on this row"):
        prompt.text({"text": Path("edited.json")})


def test_the_file_cannot_name_a_local_encoder(tiny_encoder):
    Path("owner/model").mkdir(parents=True)
    for name in (tiny_encoder, "owner/model"):
        with pytest.raises(UsageError, match="must come from the Hub"):
            load_prompt(with_encoder(name))
    with pytest.raises(UsageError, match="encoder=FOLDER"):
        load_prompt(with_encoder(tiny_encoder, is_folder=True))
    with pytest.raises(UsageError, match="does not hold the files"):
        load_prompt(with_encoder("encoder", is_folder=True), encoder=tiny_encoder)


def test_the_sandbox_has_the_filters_and_settings_of_lm_eval():
    theirs = lm_eval.utils.env
    for name in ("filters", "tests", "globals", "extensions"):
        assert getattr(ENVIRONMENT, name).keys() == getattr(theirs, name).keys()
    for name in ("undefined", "keep_trailing_newline", "trim_blocks", "lstrip_blocks"):
        assert getattr(ENVIRONMENT, name) == getattr(theirs, name)


TEXTS = st.lists(st.sampled_from(["{{7*7}}", "{%", "'", '"', "\\", "]", "\r\n", "1", "é"])).map(
    "".join
)


@given(TEXTS, TEXTS)
def test_a_rows_text_stays_text(first, second):
    template = Template(
        columns={"a": "a", "b": "b"},
        doc_to_text="{{a}}",
        doc_to_choice="{{[a, b]}}",
        target_delimiter=" ",
        fewshot_delimiter="\n",
    )
    query = Query(template, {"a": first, "b": np.str_(second)})
    assert (query.question, query.choices) == (first, [first, second])


def test_a_row_of_the_pool_is_not_its_own_example():
    text = json.loads(SAMPLE.read_text())["retrieval"]["pool"][0]["input"]
    assert load_prompt(SAMPLE).text(text).count(text) == 1


@pytest.mark.parametrize("row", [{"txt": "fog"}, ["fog"], None])
def test_a_row_without_the_column_is_refused(row):
    with pytest.raises(RowError, match="the columns 'text'"):
        load_prompt(SAMPLE).text(row)


@pytest.mark.parametrize(
    "logprobs",
    [[-1], [0.3, 0.7], [-1, float("nan")], [-1, None], {"calm": -1}, {"calm": -1, "Rough": -2}],
)
def test_bad_log_probabilities_are_refused(logprobs):
    with pytest.raises(UsageError, match="log-probabilit"):
        load_prompt(SAMPLE).predict(logprobs)


def test_a_format_that_was_not_evaluated_is_never_given_silently(caplog):
    with pytest.raises(UsageError, match=r"Call messages\(row\)"):
        load_prompt(PINNED / "chat.json").text("fog")
    roles = [message["role"] for message in load_prompt(SAMPLE).messages("fog")]
    assert roles == ["system", "user", "assistant", "user", "assistant", "user"]
    assert "evaluated as text" in caplog.text

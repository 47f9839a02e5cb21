import os
import re
import shlex
import shutil

import pytest
import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select.cli import main
from lm_eval_icl_select.errors import ScoresError, StorageError
from tests.support.models import ScriptedLM, in_memory, save_tiny, tiny_model


def printed_command(error):
    return shlex.split(re.search(r"^    icl-select (.*)$", str(error), re.M | re.S)[1])


def test_with_no_score_file_the_printed_command_makes_one(toy, tiny_path):
    arguments = {"pretrained": tiny_path, "max_length": 400}
    settings = {
        "model_args": arguments,
        "metadata": {**arguments, "icl_dir": "my runs"},
        "num_fewshot": 1,
        "apply_chat_template": True,
        "fewshot_as_multiturn": False,
        "system_instruction": '-Say "it\'s" $HOME',
        "limit": 2,
        "device": "cpu",
    }
    with pytest.raises(ScoresError, match="no score file") as missing:
        toy.evaluate("hf", **settings)
    assert main(printed_command(missing.value)) == 0
    assert toy.evaluate("hf", **settings).record["score_file"].startswith("my runs")


def test_the_printed_command_reuses_the_runs_of_a_sibling_selector(toy):
    toy.score(ScriptedLM(), pool=10, dev=4, num_fewshot=2, score_seed=5)
    flags = "--num_fewshot 2 --pool 10 --dev 4 --subsets 12 --score_seed 5"
    with pytest.raises(ScoresError, match=flags):
        toy.evaluate(ScriptedLM(), "toy_influence_neg")


def test_the_newest_file_for_k_is_taken_or_else_the_newest_of_all(toy):
    oldest = toy.score(ScriptedLM(), num_fewshot=2)
    for_two = toy.score(ScriptedLM(), num_fewshot=2, score_seed=1)
    newest = toy.score(ScriptedLM(), num_fewshot=3)
    os.utime(oldest.path, (4e9, 4e9))  # As a checkout would.

    def taken(k):
        evaluation = toy.evaluate(ScriptedLM(), num_fewshot=k)
        return evaluation.record["score_file_sha256"], evaluation.n_shot

    assert taken(2) == (for_two.sha256, 2)
    assert taken(None) == (newest.sha256, 3)
    assert taken(5) == (newest.sha256, 5)
    assert toy.score(ScriptedLM(), num_fewshot=2).path == oldest.path
    assert toy.evaluate(ScriptedLM()).record["score_file"] == str(oldest.path)


def test_each_model_gets_its_own_scores(toy):
    files = {name: toy.score(ScriptedLM(pretrained=name)) for name in ("a/m", "a__m", "../m")}
    for name, stored in files.items():
        record = toy.evaluate(ScriptedLM(pretrained=name)).record
        assert record["score_file_sha256"] == stored.sha256
        assert stored.path.resolve().is_relative_to(toy.root / "icl_runs" / "scores")


def test_another_models_scores_are_used_only_when_named(toy):
    stored = toy.score(ScriptedLM(pretrained="small"))
    large, named = ScriptedLM(pretrained="large"), {"icl_scores": str(stored.path)}
    with pytest.raises(ScoresError, match=r"another model, small.*icl_scores"):
        toy.evaluate(large)
    assert toy.evaluate(large, metadata=named).record["scored_model"] == "small"
    with pytest.raises(ScoresError, match="scores of influence, not of maxig"):
        toy.evaluate(large, "toy_maxig", named)
    with pytest.raises(ScoresError, match="Cannot read"):
        toy.evaluate(large, metadata={"icl_scores": "gone.json"})


def test_a_model_is_known_by_its_weights_and_not_by_its_path_or_dtype(toy, tmp_path):
    path = save_tiny(tmp_path / "checkpoint")
    stored = toy.score(HFLM(path, device="cpu"))
    assert str(tmp_path) not in stored.path.read_text()
    moved = shutil.copytree(path, tmp_path / "moved")
    rounded = HFLM(str(moved), dtype="bfloat16", device="cpu")
    for same in (rounded, in_memory(tiny_model().to(torch.float16))):
        assert toy.evaluate(same, limit=1).record["score_file_sha256"] == stored.sha256

    save_tiny(path, seed=1)
    with pytest.raises(ScoresError, match="checkpoint with other weights"):
        toy.evaluate(HFLM(path, device="cpu"))
    with pytest.raises(ScoresError, match="another model"):
        toy.evaluate(in_memory(tiny_model(seed=1)))


@pytest.mark.parametrize(
    "format",
    [{"apply_chat_template": True}, {"system_instruction": "Be brief."}],
)
def test_scores_made_without_a_chat_template_or_instruction_do_not_describe_one(toy, format):
    lm = in_memory(tiny_model())
    plain = toy.score(lm)
    with pytest.raises(ScoresError, match=rf"made with no chat template,(?s:.*)--{min(format)}"):
        toy.evaluate(lm, **format)
    toy.score(lm, **format)
    assert toy.evaluate(lm, limit=1).record["score_file_sha256"] == plain.sha256


@pytest.mark.parametrize(
    "change",
    [
        {"doc_to_text": "Memo: {{text}}\nKind:"},
        {"doc_to_choice": ["still", "wild"]},
        {"fewshot_delimiter": "\n\n"},
        {"description": "Sort them.\n"},
    ],
)
def test_scores_for_another_template_are_refused(toy, change):
    toy.score(ScriptedLM())
    toy.config |= change
    toy.save()
    with pytest.raises(ScoresError, match=r"another template(?s:.*)icl-select score"):
        toy.evaluate(ScriptedLM())


@pytest.mark.parametrize("part", ["pool", "dev"])
@pytest.mark.parametrize("change", ["text", "label", "moved to test"])
def test_scores_for_other_data_are_refused(toy, part, change):
    toy.score(ScriptedLM())
    scored = getattr(toy.load().splits.draw(12, 8, 42, True), part)[0]
    row = next(row for row in toy.rows["train"] if row == scored)
    if change == "moved to test":
        toy.rows["test"][0] = row
    else:
        row[change] = "edited" if change == "text" else 1 - row["label"]
    toy.save()
    with pytest.raises(ScoresError, match=r"other data(?s:.*)icl-select score"):
        toy.evaluate(ScriptedLM())


def test_swapping_the_labels_in_an_instruction_changes_the_template(toy):
    toy.config["description"] = "Say calm for sun, and rough for storms.\n"
    toy.save()
    before = toy.score(ScriptedLM()).scores.made.runs
    toy.config["description"] = "Say rough for sun, and calm for storms.\n"
    toy.save()
    with pytest.raises(ScoresError, match="another template"):
        toy.evaluate(ScriptedLM())
    assert toy.score(ScriptedLM()).scores.made.runs != before


def test_random_keeps_its_pool_and_k_in_any_prompt_format(toy):
    stored = toy.score(ScriptedLM(), "toy_random", pool=6, num_fewshot=2)
    evaluation = toy.evaluate(ScriptedLM(), "toy_random", system_instruction="Be brief.")
    assert (evaluation.record["score_file_sha256"], evaluation.n_shot) == (stored.sha256, 2)


def test_an_example_edited_in_the_score_file_is_not_silently_ignored(toy):
    path = toy.score(ScriptedLM()).path
    path.write_text(path.read_text().replace("Note: ", "Note: very ", 1))
    with pytest.raises(ScoresError, match="was edited there"):
        toy.evaluate(ScriptedLM())


def test_scores_survive_reordered_rows_and_added_rows_and_columns(toy):
    toy.score(ScriptedLM())
    before = toy.evaluate(ScriptedLM()).contexts
    toy.rows["train"].append({"text": "new", "label": 0})
    toy.rows = {
        split: [{**row, "extra": 1} for row in rows[::-1]] for split, rows in toy.rows.items()
    }
    toy.save()
    assert toy.evaluate(ScriptedLM()).contexts == before


def test_k_above_the_scored_examples_is_refused(toy):
    scored = toy.score(ScriptedLM(), subsets=2, num_fewshot=2).scores.made.scored
    with pytest.raises(ScoresError, match=f"only {scored} have a score.*--num_fewshot {scored}"):
        toy.evaluate(ScriptedLM(), num_fewshot=scored + 1)
    with pytest.raises(ScoresError, match=r"only 12 are in the pool(?s:.*)--pool 26"):
        toy.evaluate(ScriptedLM(), "toy_random", num_fewshot=13)


def test_a_damaged_file_is_not_skipped_for_an_older_one(toy):
    toy.score(ScriptedLM(), num_fewshot=2)
    other = toy.score(ScriptedLM(pretrained="other"))
    newest = toy.score(ScriptedLM())
    newest.path.write_text("<<<<<<< HEAD")
    with pytest.raises(StorageError, match=f"{newest.path.name} is damaged"):
        toy.evaluate(ScriptedLM())
    record = toy.evaluate(ScriptedLM(pretrained="other")).record
    assert record["score_file_sha256"] == other.sha256

    lm = ScriptedLM()
    assert toy.score(lm).scores.examples == newest.scores.examples
    assert lm.calls == []


def test_the_folder_can_come_from_the_environment(toy, monkeypatch):
    monkeypatch.setenv("ICL_SELECT_DIR", "elsewhere")
    toy.score(ScriptedLM())
    assert toy.evaluate(ScriptedLM()).record["score_file"].startswith("elsewhere")

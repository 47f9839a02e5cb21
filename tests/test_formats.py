"""Files in tests/formats were written by a release. Every later one must open and use them."""

import codecs
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lm_eval_icl_select import read_scores
from lm_eval_icl_select.errors import StorageError
from lm_eval_icl_select.storage.run_log import read_log
from lm_eval_icl_select.storage.study_file import read_study
from tests.support.models import ScriptedLM
from tests.support.page import Page
from tests.support.plain import GENERATING, WritingLM

FORMAT_1 = Path(__file__).parent / "formats" / "1"


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "icl_runs"))


@pytest.fixture
def score_file(stored):
    return next(stored.glob("scores/*/toy_influence/*.json"))


@pytest.fixture
def log_file(stored):
    return next(stored.glob("logs/*/*subsets*.sqlite"))


def alter(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize("task", ["toy_influence", "toy_cbs_maxig"])
def test_format_1_is_evaluated_with_and_its_logs_give_the_same_scores(toy, stored, task):
    old = read_scores(next(stored.glob(f"scores/*/{task}/*.json")))
    assert toy.evaluate(ScriptedLM(), task).record["score_file_sha256"] == old.sha256
    lm = ScriptedLM()
    new = toy.score(lm, task).scores
    assert lm.calls == []
    assert {example.id: example.score for example in new.examples} == pytest.approx(
        {example.id: example.score for example in old.scores.examples}
    )


@pytest.mark.parametrize("task", ["mine+search", "mine+influence"])
def test_format_1_of_a_search_and_of_a_generating_task_is_used_as_it_is(plain, tmp_path, task):
    plain.save(**GENERATING)
    shutil.copytree(FORMAT_1.with_name("1-generating"), tmp_path / "icl_runs")
    old = read_scores(next(tmp_path.glob(f"icl_runs/scores/*/{task}/*.json")))
    record = plain.run(WritingLM(), [task])["configs"][task]["icl_select"]
    assert record["score_file_sha256"] == old.sha256
    lm = WritingLM()
    new = plain.score(lm, task).scores
    assert lm.calls == []
    assert [example.id for example in new.examples] == [
        example.id for example in old.scores.examples
    ]


def test_format_1_results_are_reused(toy, stored):
    lm = ScriptedLM()
    done = toy.compare(lm, report=True)
    assert len(done.leaderboard.rows) == 2
    assert Page(done.report).prompts[0].count("Note: train") == 4
    assert lm.calls == []


def test_format_1_of_a_study_and_of_its_log_is_used_as_it_is(toy, tmp_path):
    shutil.copytree(FORMAT_1.with_name("1-studies"), tmp_path / "icl_runs")
    old, lm = read_study(next(tmp_path.glob("icl_runs/studies/*/*/*.json"))), ScriptedLM()
    new = toy.study(lm, "top", count=2, seeds=2)
    assert lm.calls == []
    assert [point.by_seed for point in new.points] == [point.by_seed for point in old.points]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    ],
)
def test_a_score_file_saved_by_another_program_reads_the_same(score_file, resave):
    before = read_scores(score_file).scores
    score_file.write_bytes(resave(score_file.read_text()))
    assert read_scores(score_file).scores == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields: json.dumps(fields)[:-40],
        lambda fields: "",
        lambda fields: "[]",
        lambda fields: json.dumps({**fields, "examples": []}),
        lambda fields: json.dumps({**fields, "examples": fields["examples"] * 2}),
        lambda fields: json.dumps({**fields, "dev_rows": {"not a key": "calm"}}),
        lambda fields: json.dumps(
            {**fields, "examples": [{**fields["examples"][0], "score": float("nan")}]}
        ),
    ],
)
def test_a_damaged_score_file_is_named_with_the_fix(score_file, damage):
    score_file.write_text(damage(json.loads(score_file.read_text())))
    with pytest.raises(StorageError, match=rf"{score_file.name} is damaged.*icl-select score"):
        read_scores(score_file)


def test_a_score_file_that_lost_examples_is_refused(toy, score_file):
    fields = json.loads(score_file.read_text())
    score_file.write_text(json.dumps({**fields, "examples": fields["examples"][1:]}))
    with pytest.raises(StorageError, match="11 of its 12 examples"):
        toy.evaluate(ScriptedLM())


def test_newer_files_are_refused_and_left_alone(toy, score_file, log_file):
    score_file.write_text('{"format": 2}')
    with pytest.raises(StorageError, match=r"format 2.*Upgrade"):
        toy.evaluate(ScriptedLM())
    with pytest.raises(StorageError, match=r"format 2.*Upgrade"):
        toy.score(ScriptedLM())
    assert score_file.read_text() == '{"format": 2}'

    alter(log_file, "PRAGMA user_version = 2")
    with pytest.raises(StorageError, match=r"format 2.*Upgrade"), read_log(log_file):
        pass


def test_a_log_that_is_no_database_is_named_and_left_alone(toy, log_file):
    log_file.write_bytes(content := b"not a database" * 99)
    with pytest.raises(StorageError, match=rf"{log_file.name} is damaged.*move it away"):
        toy.score(ScriptedLM())
    assert log_file.read_bytes() == content


def test_a_log_under_another_runs_name_is_refused(toy, stored, log_file):
    shutil.copy(next(stored.glob("logs/*/*zero_shot*.sqlite")), log_file)
    with pytest.raises(StorageError, match="renamed"):
        toy.score(ScriptedLM())

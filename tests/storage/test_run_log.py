"""A run log keeps what it can, and names the true cause of what it cannot."""

import errno
import fcntl
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lm_eval_icl_select import estimate
from lm_eval_icl_select.errors import StorageError
from tests.support.models import ScriptedLM

PAGE = 4096


def log_of(toy):
    return next(toy.root.glob("icl_runs/logs/*/*.sqlite"))


def alter(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM measurements WHERE number = 3",
        "UPDATE measurements SET body = substr(body, 1, 40) WHERE number = 0",
        "UPDATE measurements SET body = 'text' WHERE number = 11",
    ],
)
def test_one_damaged_measurement_is_the_only_one_repeated(toy, statement):
    whole = toy.score(ScriptedLM())
    alter(log_of(toy), statement)
    with pytest.raises(StorageError, match="repeats only that one"):
        estimate(ScriptedLM(), toy.spec())
    lm = ScriptedLM()
    assert toy.score(lm).sha256 == whole.sha256
    assert len(lm.calls) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: -3 * PAGE] + bytes(PAGE) + content[-2 * PAGE :],
        lambda content: content[:-PAGE],
    ],
)
def test_a_damaged_page_loses_only_the_measurements_on_it(toy, damage):
    whole = toy.score(ScriptedLM(), subsets=80)
    path = log_of(toy)
    path.write_bytes(damage(path.read_bytes()))
    lm = ScriptedLM()
    assert toy.score(lm, subsets=80).sha256 == whole.sha256
    assert 0 < len(lm.calls) < 20


def test_a_study_repeats_only_its_damaged_measurement(toy):
    whole = toy.study(ScriptedLM(), "labels", "toy_random")
    alter(log_of(toy), "UPDATE measurements SET body = x'00' WHERE number = 2")
    lm = ScriptedLM()
    assert toy.study(lm, "labels", "toy_random").points == whole.points
    assert len(lm.calls) == 1


def refuse_flock(patch):
    works = fcntl.flock

    def flock(descriptor, operation):
        locks = Path("icl_runs").glob("**/*.lock")
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in locks):
            raise OSError(errno.ENOLCK, "No locks available")
        works(descriptor, operation)

    patch.setattr(fcntl, "flock", flock)


def refuse_sqlite_locks(patch):
    class Unlockable(sqlite3.Connection):
        def execute(self, *_):
            raise sqlite3.OperationalError("disk I/O error")

    connect = sqlite3.connect
    patch.setattr(sqlite3, "connect", lambda path, **_: connect(path, factory=Unlockable))


@pytest.mark.parametrize("refuse", [refuse_flock, refuse_sqlite_locks])
def test_a_file_system_without_locks_is_named_as_the_cause(toy, monkeypatch, refuse):
    toy.score(ScriptedLM(), subsets=3)
    content = log_of(toy).read_bytes()
    refuse(monkeypatch)
    with pytest.raises(StorageError, match=r"not damaged.*may not support locks.*--dir"):
        toy.score(ScriptedLM())
    assert log_of(toy).read_bytes() == content

"""`list` and `clean`, checked against what lm_eval, compare and the report really use."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from lm_eval.tasks import TaskManager

from lm_eval_icl_select import CompareSpec, ReportSpec, ScoreSpec, compare, report
from lm_eval_icl_select._util.files import locked
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.commands.clean import clean
from lm_eval_icl_select.commands.listing import list_runs
from lm_eval_icl_select.core.housekeeping_specs import CleanSpec, ListSpec
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.storage.store import Store
from tests.support.models import BiasedLM, ScriptedLM
from tests.support.plain import GENERATING, WritingLM

ROOT = Path("icl_runs")


def on_disk(root=ROOT):
    return {path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock"}


def in_use():
    files = list_runs().files
    return {file.path for file in files if (file.kind, file.status) == ("scores", "in use")}


def log_of(stored):
    return Store().find_log(stored.scores.made.runs[0])


def picked(toy, lm, task, metadata=None, **settings):
    output = toy.run(lm, [task], metadata, limit=1, **settings)
    (config,) = output["configs"].values()
    return Path(config["icl_select"]["score_file"])


class OtherTokenizerLM(ScriptedLM):
    def tok_encode(self, text):
        return [token + 1 for token in super().tok_encode(text)]


@pytest.fixture
def rescored(toy):
    """A replaced score file and the one in use, each with a log of its own."""
    return toy.score(ScriptedLM(), pool=10), toy.score(ScriptedLM())


@pytest.fixture(autouse=True)
def _without_built_in_tasks(monkeypatch):
    def without_built_in_tasks(**settings):  # A group makes the loader index them, which is slow.
        return TaskManager(**{**settings, "include_defaults": False})

    monkeypatch.setattr("lm_eval_icl_select.harness.loading.TaskManager", without_built_in_tasks)


def test_a_pooled_file_and_its_members_own_are_in_use_and_go_with_their_group(plain):
    plain.write("yours", {**plain.config, "task": "yours", "description": "Hi. "})
    plain.write("team", {"group": "team", "task": ["mine", "yours"]})
    lm, group = ScriptedLM(), "team+influence"
    plain.score(lm)
    old = plain.score(lm, group, pooled=True, dev=6)
    plain.score(lm, group, pooled=True)
    picks = {picked(plain, lm, "mine+influence", {"icl_pooled": value}) for value in (True, False)}
    assert in_use() == picks
    compare(
        lm, CompareSpec(ScoreSpec(group, include_path=plain.tasks), seeds=1, limit=2, report=False)
    )
    assert {file.path for file in clean(CleanSpec(unfinished=True)).files} == {
        old.path,
        log_of(old),
    }
    clean(CleanSpec(tasks="team", all=True, yes=True))
    assert on_disk() == {*ROOT.glob("leaderboard.*")}


def test_the_files_in_use_are_exactly_those_that_lm_eval_picks(plain):
    lm, task = ScriptedLM(), "mine+influence"
    plain.write("team", {"group": "team", "task": [{"task": "mine", "description": "Hi. "}]})
    plain.score(lm, pool=10)
    plain.score(lm, dev=6, metric="probability")
    plain.score(lm)
    plain.score(lm, num_fewshot=2, score_seed=1)
    plain.score(lm, num_fewshot=2)
    plain.score(lm, system_instruction="Be brief.")
    plain.score(OtherTokenizerLM(), pool=9)
    plain.score(ScriptedLM(pretrained="other"))
    plain.score(lm, "team+influence")
    plain.compare(lm, task, {"pool": 11}, seeds=1, limit=2)

    def picks():
        return [
            picked(plain, lm, task, num_fewshot=4),
            picked(plain, lm, task, num_fewshot=2),
            picked(plain, lm, task, system_instruction="Be brief."),
            picked(plain, OtherTokenizerLM(), task),
            picked(plain, ScriptedLM(pretrained="other"), task),
            picked(plain, lm, "team+influence"),
            picked(plain, lm, "mine+random"),
        ]

    before = picks()
    assert len(set(before)) == 7
    assert in_use() == set(before)
    assert [file.kind for file in clean(CleanSpec(yes=True)).files].count("scores") == 2
    assert picks() == before


def test_each_generation_setting_has_a_file_in_use(plain):
    plain.save(**GENERATING)
    lm, settings = WritingLM(), {"max_gen_toks": 9}
    for flags in ({"dev": 6}, {}, {"gen_kwargs": settings}):
        plain.score(lm, **flags)
    picks = {picked(plain, lm, "mine+influence", gen_kwargs=given) for given in (None, settings)}
    assert in_use() == picks
    assert len(picks) == 2


def test_after_clean_the_same_commands_give_the_same_figures_without_the_model(toy):
    def run(lm):
        toy.score(lm, "toy_search", warm_start=6, subsets=6, dev=6)
        toy.score(lm)
        compared = toy.compare(lm, scoring={"pool": 9}, seeds=1, limit=4)
        study = toy.study(lm, "top", "toy_one_shot", {"dev": 4}, count=2, seeds=1, limit=2)
        return compared.leaderboard, study.points

    toy.score(ScriptedLM(), "toy_cbs_maxig", pool=8)
    toy.score(ScriptedLM(), "toy_cbs_maxig")
    warm_start = log_of(toy.score(ScriptedLM(), dev=6))
    figures = run(ScriptedLM())

    def tables():
        return re.findall(r"<table.*?</table>", report(ReportSpec()).path.read_text(), re.S)

    page = tables()
    cleanup = clean(CleanSpec(yes=True, unfinished=True))
    assert {file.task for file in cleanup.files} >= {"toy_cbs_maxig", "toy_influence"}
    assert warm_start.exists()
    assert tables() == page != []
    assert run(lm := ScriptedLM()) == figures
    assert lm.calls == []


def test_it_deletes_only_when_confirmed_and_frees_what_it_said(rescored, capsys, monkeypatch):
    (old, _), before = rescored, on_disk()
    doomed = {old.path, log_of(old)}
    size = sum(path.stat().st_size for path in doomed)
    assert not clean().deleted
    assert main(["clean"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in (old.path.name, f"{size / 1000:.1f} kB", "--yes"))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    for answer, left in (("", before), ("y", before - doomed)):
        monkeypatch.setattr("builtins.input", lambda _, answer=answer: answer)
        assert main(["clean"]) == 0
        assert on_disk() == left


def test_a_file_that_is_put_back_in_use_during_the_question_stays(toy, rescored):
    before = on_disk()
    clean(confirm=lambda _: bool(toy.score(ScriptedLM(), pool=10)))
    assert on_disk() == before


def test_an_interrupted_run_or_extension_is_kept_unless_asked(toy):
    old = toy.score(BiasedLM(), pool=10)
    toy.score(BiasedLM())
    for flags in ({"pool": 10, "subsets": 30}, {"pool": 11}):
        with pytest.raises(KeyboardInterrupt):
            toy.score(BiasedLM(fail_at=3), **flags)
    assert [file.path for file in clean(CleanSpec(yes=True)).files] == [old.path]
    assert [file.kind for file in clean(CleanSpec(unfinished=True)).files] == ["log", "log"]


def test_the_scores_of_an_interrupted_comparison_are_kept(toy):
    toy.score(lm := BiasedLM())
    with pytest.raises(KeyboardInterrupt):
        toy.compare(BiasedLM(fail_at=len(lm.calls) + 1), scoring={"pool": 10}, limit=2)
    assert len(list(ROOT.glob("scores/*/toy_influence/*"))) == 2
    assert clean().files == []


def test_nothing_of_a_model_is_deleted_while_a_command_writes_its_log(rescored):
    with locked(log_of(rescored[1]), wait=False):
        for spec in (CleanSpec(yes=True), CleanSpec(models="scripted", all=True, yes=True)):
            cleanup = clean(spec)
            assert (cleanup.files, cleanup.busy_models) == ([], ["scripted"])


@pytest.mark.parametrize("content", ["{", '{"format": 99}'])
def test_an_unreadable_file_is_named_and_keeps_its_models_files(rescored, capsys, content):
    broken = rescored[1].path.with_name("k4-00000000.json")
    broken.write_text(content)
    log_of(rescored[1]).write_bytes(log_of(rescored[1]).read_bytes()[:5000])
    before = on_disk()
    assert main(["list"]) == main(["clean", "--unfinished", "--yes"]) == 0
    printed, warnings = capsys.readouterr()
    assert "in use" in printed
    assert str(broken) in warnings
    assert str(log_of(rescored[1])) in warnings
    assert on_disk() == before
    clean(CleanSpec(models="scripted", all=True, yes=True))
    assert broken.exists() == ("99" in content)


def test_other_files_renamed_files_and_links_are_never_deleted(toy, rescored):
    old, new = rescored
    others = [new.path.with_suffix(".csv"), ROOT / "logs/notes.txt", ROOT / "results/a/b/c.json"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    renamed = old.path.rename(old.path.with_name("best.json"))
    toy.score(ScriptedLM(pretrained="linked"), dir="elsewhere")
    for folder in Path("elsewhere").glob("*/linked-*"):
        (ROOT / folder.relative_to("elsewhere")).symlink_to(folder.resolve())
    outside = on_disk(Path("elsewhere"))
    clean(CleanSpec(models="*", all=True, yes=True))
    assert not new.path.exists()
    assert all(path.exists() for path in (*others, renamed, log_of(old), *outside))


def test_all_drops_a_task_but_not_a_shared_log_and_a_model_without_a_trace(toy):
    toy.compare(ScriptedLM(pretrained="step-1"), seeds=1, limit=2)
    influence = toy.score(ScriptedLM())
    toy.score(ScriptedLM(), "toy_influence_neg")
    before = on_disk()
    assert main(["clean", "--models", "scripted", "--tasks", "toy_influence", "--all", "-y"]) == 0
    assert on_disk() == before - {influence.path}
    assert main(["clean", "--models", "step-*", "--all", "--yes"]) == 0
    assert not list(ROOT.glob("*/step-1*"))
    assert main(["clean", "--tasks", "toy", "--all", "--yes"]) == 0
    assert not list(ROOT.glob("*/*"))


def test_the_cache_of_embeddings_is_deleted_only_on_request(toy):
    toy.evaluate(ScriptedLM(), "toy_knn", {"icl_encoder": toy.encoder}, limit=1)
    assert {file.status for file in list_runs().files} == {"cache"}
    assert not clean(CleanSpec(yes=True)).deleted
    clean(CleanSpec(embeddings=True, yes=True))
    assert on_disk() == set()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dir": "."}, "Did you mean --dir icl_runs"),
        ({"dir": "missing"}, "no files of icl-select"),
        ({"all": True}, "name the --models or --tasks"),
        ({"models": [""], "tasks": "toy", "all": True}, "--models is empty"),
        ({"models": "script"}, "Choose from scripted"),
    ],
)
def test_a_wrong_folder_or_name_is_an_error(flags, message):
    shutil.copytree(Path(__file__).parents[1] / "formats/1", ROOT)
    with pytest.raises(UsageError, match=message):
        clean(CleanSpec(yes=True, **flags))


def test_many_files_fold_into_a_short_table_and_json_has_them_all(toy, capsys):
    stored = toy.score(ScriptedLM(), dir="first").scores
    made = stored.made.model_copy(update={"part_of": "exam+influence"})
    for step in (1000, 500):
        for subject in range(31):
            changes = {"model": f"step-{step}", "task": f"part{subject}+influence", "made": made}
            path = ROOT / f"scores/step-{step}-{step:08}/{changes['task']}/k4-00000000.json"
            path.parent.mkdir(parents=True)
            path.write_text(stored.model_copy(update=changes).model_dump_json())
    assert main(["list"]) == 0
    rows = re.findall(
        r"(step-\d+) +exam\+influence \(31 tasks\) +31 in use", capsys.readouterr().out
    )
    assert rows == ["step-500", "step-1000"]
    assert main(["list", "--json", "--tasks", "exam"]) == 0
    files = json.loads(capsys.readouterr().out)["files"]
    assert {Path(file["path"]): file["bytes"] for file in files} == {
        path: path.stat().st_size for path in on_disk()
    }
    spec = ListSpec(models="step-500")
    assert len(list_runs(spec).files) == 31
    assert len(list_runs(replace(spec, tasks="part1?")).files) == 10


def test_neither_command_loads_a_heavy_library():
    shutil.copytree(Path(__file__).parents[1] / "formats/1-studies", ROOT)
    program = (
        "import sys; from lm_eval_icl_select.cli import main\n"
        "assert main(['list']) == main(['clean']) == 0\n"
        "assert not {'torch', 'lm_eval', 'scipy', 'numpy', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)

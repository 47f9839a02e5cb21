import pytest
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory

from lm_eval_icl_select import ScoreSpec, register
from lm_eval_icl_select._util.folders import TASK_CONFIGS
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness import catalog, loading
from lm_eval_icl_select.harness.catalog import selection_entries
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.selectors import SELECTORS


@pytest.fixture(scope="module")
def everything():
    return task_manager(built_in=True)


def test_every_yaml_is_found_under_its_name_and_none_clashes_with_a_built_in(everything):
    ours = selection_entries(task_manager())
    assert {path.stem for path in TASK_CONFIGS.glob("*.yaml")} <= ours.keys()
    assert selection_entries(everything).keys() == ours.keys()
    assert ours.keys() <= set(everything.all_subtasks) | set(everything.all_tags)


def test_a_glob_gives_ours_only_if_it_matches_nothing_else(everything):
    ours = selection_entries(everything)
    assert everything.match_tasks(["trec_*"]) == sorted(f"trec_{name}" for name in SELECTORS)
    for pattern in ("openbookqa_*", "*", "sst2*"):
        matched = everything.match_tasks([pattern])
        assert matched
        assert not ours.keys() & set(matched)
    assert everything.match_tasks(["sst2*", "sst2_random"]) == ["sst2", "sst2_random"]


def test_a_glob_means_the_same_to_icl_select(everything, monkeypatch):
    monkeypatch.setattr(loading, "task_manager", lambda *args, **kwargs: everything)
    assert len(load_tasks(ScoreSpec(["demo_*"]))) == len(SELECTORS)
    with pytest.raises(UsageError, match="matches other lm-eval tasks"):
        load_tasks(ScoreSpec(["openbookqa_*"]))


def test_a_users_task_of_the_same_name_wins(tmp_path):
    (tmp_path / "mine.yaml").write_text("task: sst2_random\n")
    manager = task_manager(tmp_path)
    assert manager.task_index["sst2_random"].yaml_path == tmp_path / "mine.yaml"
    assert "sst2_random" not in manager.task_index["icl_sst2"].tags


def test_selectors_replace_those_of_the_named_tasks():
    tasks = load_tasks(ScoreSpec(["icl_demo", "demo_random"], selectors=["maxig", "influence"]))
    assert [task.name for task in tasks] == ["demo_maxig", "demo_influence"]


@pytest.mark.parametrize(
    ("tasks", "selectors", "message"),
    [
        (["sst2_influnce"], [], "Unknown selector 'influnce'. Did you mean influence"),
        (["tec_random"], [], "Unknown task 'tec_random'. Did you mean trec_random"),
        (["sst2_random"], ["best"], "Unknown selector 'best'.*cbs_maxig"),
    ],
)
def test_an_unknown_name_lists_the_known_ones(tasks, selectors, message):
    with pytest.raises(UsageError, match=message):
        load_tasks(ScoreSpec(tasks, selectors))


def test_lm_eval_explains_an_unknown_selector_too(caplog):
    assert task_manager().match_tasks(["sst2_influnce"]) == []
    assert "Did you mean influence" in caplog.text


def test_registering_again_changes_nothing():
    register()
    before = TaskManager.__init__
    register()
    assert TaskManager.__init__ is before


def test_a_fault_of_ours_leaves_the_other_tasks_working(tmp_path, monkeypatch, caplog):
    (tmp_path / "mine.yaml").write_text("task: mine\n")
    monkeypatch.setattr(catalog, "SELECTORS", None)
    assert task_manager(tmp_path).all_tasks == ["mine"]
    assert "could not add its tasks" in caplog.text


def test_a_manager_keeps_its_factory_and_ours_load_through_any(plain):
    class OwnFactory(TaskFactory):
        pass

    plain.write("pair", {"group": "pair", "task": ["demo_random", "demo_maxig"]})
    manager = task_manager(plain.tasks)
    assert type(manager._factory) is TaskFactory
    manager._factory = OwnFactory()
    tasks = manager.load(["pair"])["tasks"]
    assert [task.few_shot.template.selector for task in tasks.values()] == ["random", "maxig"]


def test_a_plus_after_a_template_points_to_the_underscore(caplog):
    assert task_manager().match_tasks(["trec+search"]) == []
    assert "Write trec_search, not trec+search" in caplog.text
    with pytest.raises(UsageError, match="Write trec_search"):
        load_tasks(ScoreSpec("trec+search"))

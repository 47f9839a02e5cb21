import logging
import pickle
from functools import cache
from pathlib import Path

import datasets
import lm_eval.evaluator
import pytest
from hypothesis import settings
from lm_eval.tasks import _index

from lm_eval_icl_select._util.folders import TASK_CONFIGS
from tests.support.group import Group
from tests.support.hub import write_hub
from tests.support.models import save_tiny, save_tiny_encoder
from tests.support.plain import Plain
from tests.support.toy import Toy

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_harness(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("datasets")
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.delenv("ICL_SELECT_DIR", raising=False)
        # It runs `pip list` for every evaluation.
        patch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)
        _cache_installed_yaml(patch)
        yield


def _cache_installed_yaml(patch):
    """Parse lm-eval's thousands of task files, and ours, once and not for each `TaskManager`."""
    roots = (f"{Path(_index.__file__).parent}/", f"{TASK_CONFIGS}/")

    def cached(function):
        @cache
        def pickled(path, **settings):
            result = function(path, **settings)
            return pickle.dumps(result if isinstance(result, dict) else list(map(str, result)))

        def wrapper(path, **settings):
            if not f"{path}/".startswith(roots):
                return function(path, **settings)
            result = pickle.loads(pickled(path, **settings))
            return result if isinstance(result, dict) else map(Path, result)

        return wrapper

    patch.setattr(_index, "load_yaml", cached(_index.load_yaml))
    files = cached(_index.TaskIndex._iter_yaml_files)
    patch.setattr(_index.TaskIndex, "_iter_yaml_files", staticmethod(files))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, logger="lm_eval.icl_select")


@pytest.fixture
def toy(tmp_path, tiny_encoder):
    return Toy(tmp_path, tiny_encoder)


@pytest.fixture
def plain(tmp_path, tiny_encoder):
    return Plain(tmp_path, tiny_encoder)


@pytest.fixture
def tiny_default_encoder(tiny_encoder, monkeypatch):
    """Keep a command that takes no `--encoder` from downloading the default one."""
    for module in ("scoring.plan", "selection.retrieval"):
        monkeypatch.setattr(f"lm_eval_icl_select.{module}.DEFAULT_RETRIEVAL_ENCODER", tiny_encoder)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("models") / "encoder")


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def _hub_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_hub(root)
    return root


@pytest.fixture
def hub(tmp_path, _hub_folder):
    """`datasets` prefers a local folder to the Hub id of the same name."""
    for owner in _hub_folder.iterdir():
        (tmp_path / owner.name).symlink_to(owner)


@pytest.fixture
def group(tmp_path, tiny_encoder):
    return Group(tmp_path, tiny_encoder)

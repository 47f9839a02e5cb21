"""Install into a new environment and run the stock command from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PACKAGED = (
    "lm_eval_icl_select",
    "startup",
    "task_configs",
    "pyproject.toml",
    "README.md",
    "LICENSE",
)
FINDS_TASKS = (
    "from lm_eval.tasks import TaskManager\n"
    "print('trec_influence' in TaskManager(include_defaults=False).all_tasks)"
)


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def install(how, root):
    source = root / "source"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(
            CHECKOUT / name, source / name
        )
    venv.create(root / "env", symlinks=True)
    python = root / "env" / "bin" / "python"
    # A plain path lends this environment's libraries, without running its .pth files.
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(packages, "zz_libraries.pth").write_text(sysconfig.get_path("purelib"))

    target = ["--editable", source]
    if how == "wheel":  # By way of the source archive, as a release is built.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", root, source)
        target = list(root.glob("*.whl"))
    if how == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            run("git", *words, cwd=source)
        target = [f"git+{source.as_uri()}"]
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, *target)
    if how != "editable":
        shutil.rmtree(source)
    return python


@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_the_stock_command_finds_the_tasks_and_the_backend(how, tmp_path_factory, tiny_path):
    root = tmp_path_factory.mktemp(how)
    python = install(how, root)
    flags = f"--model hf-shared -a pretrained={tiny_path} --tasks demo_random --limit 2 -o out"
    run(python, "-m", "lm_eval", *flags.split())
    results = json.loads(next(Path("out").glob("*/results*.json")).read_text())
    assert len(results["configs"]["demo_random"]["icl_select"]["example_ids"]) == 4
    where = run(python, "-c", "import lm_eval_icl_select as package; print(package.__file__)")
    assert where.startswith(str(root))
    assert run(python.with_name("icl-select"), "--version")


def test_simple_evaluate_finds_the_tasks_with_no_import_of_ours(tiny_path):
    program = (
        "from lm_eval import simple_evaluate\n"
        f"output = simple_evaluate(model='hf', model_args='pretrained={tiny_path}',"
        " tasks=['demo_random'], limit=1, device='cpu')\n"
        "print(output['n-shot'])"
    )
    assert run(sys.executable, "-c", program).endswith("{'demo_random': 4}")


def test_the_hook_loads_nothing_until_lm_eval_is_imported():
    program = "import sys; print([name for name in sys.modules if 'lm_eval' in name])"
    assert run(sys.executable, "-c", program) == "['_lm_eval_icl_select_hook']"


def test_the_hook_can_be_turned_off_and_register_does_its_job():
    program = (
        f"{FINDS_TASKS}\nimport lm_eval_icl_select; lm_eval_icl_select.register()\n{FINDS_TASKS}"
    )
    environment = {**os.environ, "ICL_SELECT_DISABLE": "1"}
    assert run(sys.executable, "-c", program, env=environment).split() == ["False", "True"]


def test_a_broken_package_does_not_break_lm_eval():
    program = f"import sys; sys.modules['lm_eval_icl_select'] = None\n{FINDS_TASKS}"
    assert run(sys.executable, "-c", program) == "False"


def test_reading_scores_and_selecting_load_no_model_library():
    program = (
        "import sys, lm_eval_icl_select.storage.store, lm_eval_icl_select.selection.picking\n"
        "from lm_eval_icl_select.selectors import SELECTORS; dict(SELECTORS)\n"
        "print({'torch', 'sklearn', 'lm_eval'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", program) == "set()"

import shlex

import pytest

from lm_eval_icl_select.core.shell import task_command
from lm_eval_icl_select.core.specs import ScoreSpec


@pytest.mark.parametrize(
    ("program", "folder_flags"),
    [
        ("icl-select score", "--dir runs --set_aside 9"),
        ("lm_eval", "--metadata icl_dir=runs,icl_set_aside=9"),
    ],
)
def test_settings_carry_over_in_each_programs_own_spelling(program, folder_flags):
    line = task_command(
        program,
        None,
        "mine+search",
        {"num_fewshot": 3, "gen_kwargs": "stale=1"},
        include_path="tasks",
        dir="runs",
        set_aside=9,
        gen_kwargs={"max_gen_toks": 5},
        chat=ScoreSpec("mine+search", apply_chat_template=True, fewshot_as_multiturn=False),
        unsafe_code=True,
    )
    assert shlex.split(line) == shlex.split(
        f"{program} --include_path tasks --tasks mine+search --num_fewshot 3 "
        f"--gen_kwargs max_gen_toks=5 {folder_flags} --apply_chat_template "
        "--fewshot_as_multiturn false --confirm_run_unsafe_code"
    )

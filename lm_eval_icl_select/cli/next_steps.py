"""The `lm_eval` commands that `score`, `demo` and `export` print as the user's next step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.backends.registry import SHARED_BACKENDS
from lm_eval_icl_select.core.shell import ModelSpec, task_command
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.storage.score_file import StoredScores

if TYPE_CHECKING:
    from lm_eval_icl_select.commands.export import Exported


def show_evaluation_command(
    model: ModelSpec,
    spec: ScoreSpec,
    score_files: Sequence[StoredScores],
    extra_flags: Mapping[str, object],
) -> None:
    """Print the command that evaluates the tasks of `score_files`, if any of them is usable."""
    usable = [stored.scores for stored in score_files if stored.scores.is_usable]
    tasks = dict.fromkeys(scores.made.part_of or scores.task for scores in usable)
    if not tasks:
        return
    line = task_command(
        "lm_eval",
        model,
        ",".join(tasks),
        {"num_fewshot": spec.num_fewshot, **extra_flags},
        include_path=spec.include_path,
        dir=spec.dir,
        set_aside=spec.set_aside,
        gen_kwargs=spec.gen_kwargs,
        chat=spec,
        unsafe_code=spec.confirm_run_unsafe_code,
    )
    hint = ""
    if (shared := f"{model.model}-shared") in SHARED_BACKENDS:
        speed = "faster on a vLLM server" if "completions" in shared else "faster"
        hint = f" (--model {shared} gives the same numbers {speed})"
    print(f"\nTo evaluate the selected examples{hint}, run:\n{line}")


def show_exported(exported: Exported, model: ModelSpec | None) -> None:
    """Print the files that `export` wrote and, for a task, the command that evaluates it."""
    print(f"Wrote {', '.join(map(str, exported.files))}")
    if not exported.tasks:
        return
    model = exported.model_spec or model
    print("\nTo evaluate the exported task, with or without this package installed, run:")
    if model is None:
        print("  (No model was scored, so replace MODEL with the name of yours.)")
    line = task_command(
        "lm_eval",
        model or ModelSpec.named("MODEL"),
        ",".join(exported.tasks),
        {},
        include_path=exported.files[0].parent,
        chat=exported.prompt_format,
        unsafe_code=exported.runs_unsafe_code,
    )
    print(line)

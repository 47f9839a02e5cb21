"""Print the command to run next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lm_eval_icl_select.core.shell import (
    ModelSpec,
    as_argument,
    chat_flags,
    command,
    format_flags,
)
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.storage.score_file import StoredScores

if TYPE_CHECKING:
    from lm_eval_icl_select.commands.export import Exported


def show_evaluation(
    model: ModelSpec,
    spec: ScoreSpec,
    written: Sequence[StoredScores],
    passed_on: Mapping[str, object],
) -> None:
    usable = [stored.scores for stored in written if stored.scores.is_usable]
    tasks = list(dict.fromkeys(scores.made.part_of or scores.task for scores in usable))
    if not tasks:
        return
    flags = {
        "tasks": ",".join(tasks),
        "include_path": spec.include_path,
        "num_fewshot": spec.num_fewshot,
        **chat_flags(spec.apply_chat_template, spec.fewshot_as_multiturn, spec.system_instruction),
        "metadata": as_argument(
            {**({"icl_dir": spec.dir} if spec.dir else {}), **spec.task_metadata}
        ),
        "gen_kwargs": as_argument(spec.gen_kwargs or {}),
        "confirm_run_unsafe_code": spec.confirm_run_unsafe_code,
        **passed_on,
    }
    if model.model == "hf":
        print("\nTo evaluate (--model hf-shared gives the same numbers sooner), run:")
    else:
        print("\nTo evaluate, run:")
    print(command("lm_eval", model, flags))


def show_exported(exported: Exported, model: ModelSpec | None) -> None:
    print(f"Wrote {', '.join(map(str, exported.files))}")
    if not exported.tasks:
        return
    flags = {
        "include_path": exported.files[0].parent,
        "tasks": ",".join(exported.tasks),
        **format_flags(exported.prompt_format),
        "confirm_run_unsafe_code": exported.runs_unsafe_code,
    }
    model = exported.model_spec or model
    print("\nTo evaluate, with or without this package, run:")
    if model is None:
        print("  (No model was scored, so put yours in the place of MODEL.)")
    print(command("lm_eval", model or ModelSpec.named("MODEL"), flags))

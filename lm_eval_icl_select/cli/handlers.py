"""One handler for each subcommand: it builds the spec, calls the Python API and prints the result.

Those of `list` and `clean` are in housekeeping.py, which loads faster.
Each handler returns the exit code. Modules that load a model library are imported where they are
used, or through the package's lazy attributes, because `report` must run without them.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import lm_eval_icl_select as api
from lm_eval_icl_select.cli import next_steps, output
from lm_eval_icl_select.cli.config import show_config_command
from lm_eval_icl_select.cli.costs import show_costs
from lm_eval_icl_select.cli.flag_types import spec_fields
from lm_eval_icl_select.cli.scores import show_score_files, show_scores
from lm_eval_icl_select.core.shell import SMALL_MODEL, ModelSpec, command
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.storage.score_file import StoredScores

_DEMO_NOTE = """
The demo's messages are model-written and model-labelled. Guessing gives 25% accuracy.
`auto` chooses between `search`, retrieval and no examples. `search` optimises one prompt as a
whole. `influence` takes the examples with the highest scores, and `influence_neg` the lowest."""


def _score(flags: Namespace) -> int:
    from lm_eval_icl_select.backends.loading import with_defaults
    from lm_eval_icl_select.scoring.execution import Interrupted

    spec = api.ScoreSpec(**spec_fields(api.ScoreSpec, flags))
    model = with_defaults(_model_spec(flags))
    if flags.dry_run:
        show_costs(api.estimate(model, spec).costs, spec.budget)
        return 0
    limit = f"{flags.limit:.15g}" if flags.limit else None
    evaluation_flags = {"seed": flags.seed, "output_path": flags.output_path, "limit": limit}

    def show(score_files: Sequence[StoredScores]) -> None:
        show_score_files(score_files)
        if flags.config:
            show_config_command(flags, model, score_files)
        else:
            next_steps.show_evaluation_command(model, spec, score_files, evaluation_flags)

    try:
        show(api.score(model, spec))
    except Interrupted as interruption:
        show(interruption.written)
        raise
    return 0


def _compare(flags: Namespace) -> int:
    model, spec = _model_spec(flags), api.CompareSpec(**_evaluation_fields(api.CompareSpec, flags))
    if flags.dry_run:
        forecast = api.estimate(model, spec)
        show_costs(forecast.costs, flags.budget)
        return output.show_failures(forecast.failures)
    comparison = api.compare(model, spec)
    output.show_comparison(comparison)
    return output.show_failures(comparison.failures)


def _study(flags: Namespace) -> int:
    model, spec = _model_spec(flags), api.StudySpec(**_evaluation_fields(api.StudySpec, flags))
    if flags.dry_run:
        show_costs(api.estimate(model, spec).costs, flags.budget)
        return 0
    for study in api.study(model, spec):
        output.show_study(study)
    print("\nTo add the study to the report, run:")
    print(command("icl-select report", None, {"dir": flags.dir}))
    return 0


def _report(flags: Namespace) -> int:
    report = api.report(api.ReportSpec(**spec_fields(api.ReportSpec, flags)))
    print(f"Wrote {report.path}")
    if report.figures:
        print(f"Wrote {len(report.figures)} figures to {report.figures[0].parent}")
    for problem in report.problems:
        print(f"Error: {problem}", file=sys.stderr)
    return 1 if report.problems else 0


def _demo(flags: Namespace) -> int:
    from lm_eval_icl_select.backends.loading import with_defaults
    from lm_eval_icl_select.commands.demo import demo, demo_spec

    model = _model_spec(flags)
    if model.model == SMALL_MODEL.model:
        model = replace(model, model_args={**SMALL_MODEL.model_args, **model.model_args})
    model = with_defaults(model)
    comparison = demo(model, flags.dir)
    auto_files = [stored for stored in comparison.scores if stored.scores.selector == "auto"]
    for stored in auto_files:
        show_scores(stored)
    output.show_comparison(comparison)
    print(_DEMO_NOTE)
    next_steps.show_evaluation_command(model, demo_spec(flags.dir).scoring, auto_files, {})
    return output.show_failures(comparison.failures)


def _export(flags: Namespace) -> int:
    scoring = _scoring_without_k(flags)
    model = _model_spec(flags) if flags.model_args else None
    exported = api.export(api.ExportSpec(scoring, **spec_fields(api.ExportSpec, flags)), model)
    if exported.files:
        next_steps.show_exported(exported, model)
    else:
        sys.stdout.buffer.write((exported.text or "").encode())  # UTF-8, whatever the locale.
    return 0


def _init(flags: Namespace) -> int:
    from lm_eval_icl_select.cli.new_task import show_new_task

    show_new_task(api.init(api.InitSpec(**spec_fields(api.InitSpec, flags))))
    return 0


HANDLERS: dict[str, Callable[[Namespace], int]] = {
    "score": _score,
    "compare": _compare,
    "study": _study,
    "report": _report,
    "demo": _demo,
    "export": _export,
    "init": _init,
}


def _model_spec(flags: Namespace) -> ModelSpec:
    return ModelSpec(**spec_fields(ModelSpec, flags))


def _evaluation_fields(spec_class: type[Any], flags: Namespace) -> dict[str, Any]:
    """Return the fields of a `CompareSpec` or a `StudySpec`."""
    seeds = {} if flags.seed is None else {"seeds": [flags.seed]}
    return {**spec_fields(spec_class, flags), **seeds, "scoring": _scoring_without_k(flags)}


def _scoring_without_k(flags: Namespace) -> ScoreSpec:
    """Return the scoring spec of a command whose own spec holds `--num_fewshot`."""
    values: dict[str, Any] = {**spec_fields(api.ScoreSpec, flags), "num_fewshot": None}
    return api.ScoreSpec(**values)

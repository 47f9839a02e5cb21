"""The `icl-select` command: flags in, exit codes out."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from lm_eval_icl_select._util.workers import go_alone, is_main_process, process_count
from lm_eval_icl_select.cli.flags import parse
from lm_eval_icl_select.cli.logs import showing_logs
from lm_eval_icl_select.core.shell import SMALL_MODEL, ModelSpec, command
from lm_eval_icl_select.core.specs import (
    PAPER_SEEDS,
    CompareSpec,
    ExportSpec,
    InitSpec,
    ReportSpec,
    ScoreSpec,
    StudySpec,
)
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.harness.registration import register

if TYPE_CHECKING:
    from lm_eval_icl_select.storage.score_file import StoredScores


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse(argv)
    if process_count() > 1 and (
        flags.command in ("init", "export", "study", "report") or getattr(flags, "dry_run", False)
    ):
        if not is_main_process():
            return 0
        go_alone()
    try:
        if flags.command != "report":
            register()
        with showing_logs(getattr(flags, "model_args", None) or {}):
            return _COMMANDS[flags.command](flags)
    except IclSelectError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. What was measured is kept: the same command resumes.", file=sys.stderr)
        return 130


# The commands import lm-eval, which takes seconds that `--help` and a bad flag should not pay.
def _score(flags: argparse.Namespace) -> int:
    model, spec = _model_spec(flags), _score_spec(flags, flags.num_fewshot)

    from lm_eval_icl_select.backends.loading import with_defaults
    from lm_eval_icl_select.cli import next_steps, output, scores
    from lm_eval_icl_select.commands.estimate import estimate
    from lm_eval_icl_select.commands.score import score
    from lm_eval_icl_select.scoring.execution import Interrupted

    model = with_defaults(model)
    if flags.dry_run:
        output.show_costs(estimate(model, spec).costs, spec.budget)
        return 0
    passed_on = {name: getattr(flags, name) for name in ("seed", "output_path")}
    passed_on["limit"] = flags.limit and f"{flags.limit:.15g}"

    def show(written: Sequence[StoredScores]) -> None:
        for stored in written:
            scores.show_scores(stored)
        next_steps.show_evaluation(model, spec, written, passed_on)

    try:
        show(score(model, spec))
    except Interrupted as interruption:
        show(interruption.written)
        raise
    return 0


def _compare(flags: argparse.Namespace) -> int:
    model = _model_spec(flags)
    spec = CompareSpec(
        _score_spec(flags, None),
        num_fewshot=flags.num_fewshot,
        seeds=_seeds(flags),
        vary_score_seed=flags.vary_score_seed,
        limit=flags.limit,
        metadata=flags.metadata or {},
        output_path=flags.output_path,
        report=not flags.no_report,
    )

    from lm_eval_icl_select.cli import output
    from lm_eval_icl_select.commands.compare import compare
    from lm_eval_icl_select.commands.estimate import estimate

    if flags.dry_run:
        forecast = estimate(model, spec)
        output.show_costs(forecast.costs, flags.budget)
        failures = forecast.failures
    else:
        comparison = compare(model, spec)
        output.show_comparison(comparison)
        failures = comparison.failures
    output.show_failures(failures)
    return int(bool(failures))


def _study(flags: argparse.Namespace) -> int:
    model = _model_spec(flags)
    spec = StudySpec(
        flags.name,
        _score_spec(flags, None),
        num_fewshot=flags.num_fewshot,
        seeds=_seeds(flags),
        limit=flags.limit,
        count=flags.count,
        figures=flags.figures,
        output_path=flags.output_path,
    )

    from lm_eval_icl_select.cli import output
    from lm_eval_icl_select.commands.estimate import estimate
    from lm_eval_icl_select.commands.study import study

    if flags.dry_run:
        output.show_costs(estimate(model, spec).costs, flags.budget)
        return 0
    for one in study(model, spec):
        output.show_study(one)
    print(
        f"\nTo add it to the report, run:\n{command('icl-select report', None, {'dir': flags.dir})}"
    )
    return 0


def _report(flags: argparse.Namespace) -> int:
    from lm_eval_icl_select.commands.report import report

    written = report(ReportSpec(flags.dir, flags.output_path, flags.figures))
    print(f"Wrote {written.path}")
    if written.figures:
        print(f"Wrote {len(written.figures)} figures to {written.figures[0].parent}")
    for problem in written.problems:
        print(f"Error: {problem}", file=sys.stderr)
    return int(bool(written.problems))


def _demo(flags: argparse.Namespace) -> int:
    from lm_eval_icl_select.backends.loading import with_defaults
    from lm_eval_icl_select.cli import next_steps, output, scores
    from lm_eval_icl_select.commands.demo import demo, demo_spec

    model = _model_spec(flags)
    if model.model == SMALL_MODEL.model:
        model = replace(model, model_args={**SMALL_MODEL.model_args, **model.model_args})
    model = with_defaults(model)
    comparison = demo(model, flags.dir)
    searches = [one for one in comparison.scores if one.scores.is_search]
    for stored in searches:
        scores.show_scores(stored)
    output.show_comparison(comparison)
    print("\nThe messages are model-written and model-labelled, and chance is 25%.")
    print("search measures whole prompts. influence takes the examples that scored best, and")
    print("influence_neg the worst.")
    next_steps.show_evaluation(model, demo_spec(flags.dir).scoring, searches, {})
    output.show_failures(comparison.failures)
    return int(bool(comparison.failures))


def _export(flags: argparse.Namespace) -> int:
    scoring = _score_spec(flags, flags.num_fewshot)
    spec = ExportSpec(scoring, flags.format, flags.seed, flags.metadata or {}, flags.output_path)

    from lm_eval_icl_select.cli import next_steps
    from lm_eval_icl_select.commands.export import export

    model = _model_spec(flags) if flags.model_args else None
    exported = export(spec, model)
    if exported.files:
        next_steps.show_exported(exported, model)
    else:
        sys.stdout.buffer.write((exported.text or "").encode())  # The same bytes in any locale.
    return 0


def _init(flags: argparse.Namespace) -> int:
    spec = InitSpec(**{field.name: getattr(flags, field.name) for field in fields(InitSpec)})

    from lm_eval_icl_select.cli.new_task import show_new_task
    from lm_eval_icl_select.commands.init import init

    show_new_task(init(spec))
    return 0


_COMMANDS = {
    "score": _score,
    "compare": _compare,
    "study": _study,
    "report": _report,
    "demo": _demo,
    "export": _export,
    "init": _init,
}


def _model_spec(flags: argparse.Namespace) -> ModelSpec:
    return ModelSpec(flags.model, flags.model_args or {}, flags.device, flags.batch_size)


def _seeds(flags: argparse.Namespace) -> int | list[int]:
    if flags.seed is not None:
        return [flags.seed]
    return len(PAPER_SEEDS) if flags.seeds is None else int(flags.seeds)


def _score_spec(flags: argparse.Namespace, k: int | None) -> ScoreSpec:
    given = {one.name: getattr(flags, one.name) for one in fields(ScoreSpec) if one.name in flags}
    return ScoreSpec(**{**given, "num_fewshot": k})

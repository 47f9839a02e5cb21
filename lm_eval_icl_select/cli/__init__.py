"""The `icl-select` command: flags in, exit codes out."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from lm_eval_icl_select.cli.flags import parse
from lm_eval_icl_select.commands.spec import ScoreSpec
from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.errors import IclSelectError
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.shell import ModelSpec


def main(argv: Sequence[str] | None = None) -> int:
    flags = parse(argv)
    model = ModelSpec(flags.model, flags.model_args or {}, flags.device, flags.batch_size)
    try:
        with _logging(model.model_args):
            {"score": _score, "demo": _demo}[flags.command](model, flags)
    except IclSelectError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped. What was measured is kept: the same command resumes.", file=sys.stderr)
        return 130
    return 0


# The commands import lm-eval, which takes seconds that `--help` and a bad flag should not pay.
def _score(model: ModelSpec, flags: argparse.Namespace) -> None:
    spec = ScoreSpec(**{field.name: getattr(flags, field.name) for field in fields(ScoreSpec)})

    from lm_eval_icl_select.cli import output
    from lm_eval_icl_select.commands.estimate import estimate
    from lm_eval_icl_select.commands.score import score
    from lm_eval_icl_select.harness.models import with_defaults

    model = with_defaults(model)
    if flags.dry_run:
        output.show_costs(estimate(model, spec), spec)
        return
    written = score(model, spec)
    for stored in written:
        output.show_scores(stored)
    passed_on = {name: getattr(flags, name) for name in ("limit", "seed", "output_path")}
    output.show_next_command(model, spec, written, passed_on)


def _demo(model: ModelSpec, flags: argparse.Namespace) -> None:
    from lm_eval_icl_select.cli import output
    from lm_eval_icl_select.commands.demo import DEFAULT_MODEL, demo
    from lm_eval_icl_select.harness.models import with_defaults

    if model.model == DEFAULT_MODEL.model:
        model = replace(model, model_args={**DEFAULT_MODEL.model_args, **model.model_args})
    model = with_defaults(model)
    result = demo(model, flags.dir)
    output.show_scores(result.influences)
    output.show_demo(result)
    spec = ScoreSpec(result.influences.scores.task, dir=flags.dir)
    output.show_next_command(model, spec, [result.influences], {})


@contextmanager
def _logging(model_args: Mapping[str, Any]) -> Iterator[None]:
    """Show our lines and lm-eval's warnings, each once, and with no secret in them."""
    shown: set[str] = set()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            from tqdm import tqdm

            line = redact(record.getMessage(), model_args)
            if line not in shown:
                shown.add(line)
                tqdm.write(line, file=sys.stderr)

    handler, harness = Handler(), logging.getLogger("lm_eval")
    level, propagate = logger.level, harness.propagate
    logger.setLevel(logging.INFO)
    harness.addHandler(handler)
    harness.propagate = False
    try:
        yield
    finally:
        logger.setLevel(level)
        harness.removeHandler(handler)
        harness.propagate = propagate

"""The flags. Those that lm-eval has keep its grammar, such as `--tasks a b` and `--tasks a,b`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.specs import (
    DEFAULT_ENCODER,
    DEFAULT_FEWSHOT_SEED,
    EXPORT_FORMATS,
    FIGURE_FORMATS,
    PAPER_SEEDS,
    REPORT_NAME,
    STUDIES,
    InitSpec,
)
from lm_eval_icl_select.harness.arguments import KeyValueAction


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="icl-select",
        description="Measure which few-shot examples help a model, for use in lm_eval.",
    )
    parser.add_argument("--version", action="version", version=version("lm_eval_icl_select"))
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Measure what the tasks' selectors need and write score files. Resumes."
    score = commands.add_parser("score", help=summary, description=summary)
    _add_model(score)
    _add_tasks(score, k={"type": int, "metavar": "K"})
    _add_scoring(score)
    _add_passed_on(score)

    summary = "Test prompts against random examples over several seeds. Scores what is missing."
    compare = commands.add_parser("compare", help=summary, description=summary)
    _add_model(compare)
    _add_tasks(compare, k={"type": _numbers, "metavar": "K,K", "default": []})
    _add_scoring(compare, "scoring (with none of these, the stored prompt is tested)")
    _add_comparison(compare)

    summary = "Write one HTML page from what is stored. It needs no model and no network."
    _add_report(commands.add_parser("report", help=summary, description=summary))

    summary = "Run one of the papers' experiments on the stored scores. Resumes."
    study = commands.add_parser(
        "study",
        help=summary,
        description="\n".join([summary, "", *(f"  {x:<10} {why}" for x, why in STUDIES.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    study.add_argument("name", choices=STUDIES, metavar="NAME", help="one of those above")
    _add_model(study)
    _add_tasks(study, k={"type": _numbers, "metavar": "K", "default": []})
    _add_scoring(study, "scoring (what is not given is as in the score file in use)")
    _add_study(study)

    summary = "Write the picked examples in a form that needs nothing of this package."
    export = commands.add_parser("export", help=summary, description=summary)
    _add_export(export)
    _add_tasks(export, k={"type": int, "metavar": "K"}, crosses=False)
    _add_model(export, "model (needed only if several were scored, or to check the window)")

    summary = "Write an lm-eval task for your own CSV, Excel, JSON or Parquet file."
    _add_init(commands.add_parser("init", help=summary, description=summary))

    summary = "Compare a few selectors on a small built-in data set."
    _add_model(commands.add_parser("demo", help=summary, description=summary))

    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        # Only the flags' names: the value of a misspelt --model_args may hold an API key.
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        what = f"flag {', '.join(names)}" if names else "argument"
        parser.exit(2, f"Error: unknown {what}. See icl-select {flags.command} --help.\n")
    # As in lm-eval 0.4, a template's name only turns the chat template on.
    flags.apply_chat_template = bool(getattr(flags, "apply_chat_template", False))
    return flags


def _add_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", help="of scores and logs (default: $ICL_SELECT_DIR or icl_runs)")


def _add_model(parser: argparse.ArgumentParser, title: str = "model") -> None:
    _add_dir(parser)
    add = parser.add_argument_group(title).add_argument
    add("--model", "-M", default="hf", help="an lm-eval backend (default: hf)")
    add(
        "--model_args",
        "-a",
        nargs="+",
        action=KeyValueAction,
        metavar="KEY=VALUE",
        help="such as pretrained=gpt2",
    )
    add("--device", help="default: the best one present")
    add("--batch_size", "-b", help="for a model that cannot share prefixes")


def _add_tasks(parser: argparse.ArgumentParser, k: dict[str, Any], crosses: bool = True) -> None:
    add = parser.add_argument_group("tasks").add_argument
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add(
        "--tasks",
        "-t",
        required=True,
        help="such as piqa+search; also groups, tags and globs",
        **names,
    )
    if crosses:
        add("--selectors", default=[], help="use these on the tasks' templates", **names)
    add("--num_fewshot", "-f", help="default: the task's, if it fits", **k)
    add("--include_path", metavar="DIR", help="a folder of further task YAMLs")
    add("--apply_chat_template", nargs="?", const=True, metavar="NAME", help="as in lm_eval")
    add(
        "--fewshot_as_multiturn",
        type=lambda text: text.lower() in ("true", "1", "yes"),
        nargs="?",
        const=True,
        default=True,
        metavar="BOOL",
        help="default: true, with a chat template",
    )
    add(
        "--set_aside",
        type=int,
        metavar="N",
        help="take rows from a test set, if there are no others",
    )
    add("--confirm_run_unsafe_code", action="store_true", help="as in lm_eval")
    add("--system_instruction", metavar="TEXT", help="as in lm_eval")
    add("--gen_kwargs", nargs="+", action=KeyValueAction, metavar="KEY=VALUE", help="as in lm_eval")


def _add_scoring(parser: argparse.ArgumentParser, title: str = "scoring") -> None:
    add = parser.add_argument_group(title).add_argument
    add("--pool", type=int, metavar="N", help="candidate examples (default: the paper's, or 100)")
    add("--dev", type=int, metavar="N", help="rows to measure each subset on")
    add(
        "--subsets",
        type=int,
        metavar="M",
        help="default: 30 x pool / k, and a fifth of that cost for search; more extends a run",
    )
    add("--budget", help="stop early, after so many tokens (2M) or so much time (10min)")
    add(
        "--score_seed",
        type=int,
        help=f"draws pool, dev and subsets (default: {DEFAULT_SCORE_SEED})",
    )
    add("--search_seed", type=int, help="varies search on the same rows (default: --score_seed)")
    add("--warm_start", type=int, metavar="M", help="start search from M subsets of influence")
    add("--metric", help="one of the task's, or probability (default: the task's first)")
    add("--encoder", default=DEFAULT_ENCODER, help="for similarity (default: %(default)s)")
    add("--dry_run", action="store_true", help="print the cost and write nothing")


def _add_passed_on(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "evaluation", "These change no score. They go into the lm_eval command printed at the end."
    ).add_argument
    add("--limit", "-L", type=float, metavar="N", help="test rows")
    add("--seed", help="orders the examples, and makes the picks of random")
    add("--output_path", "-o", metavar="PATH", help="where lm_eval saves its results")


def _add_evaluation(parser: argparse.ArgumentParser) -> Callable[..., object]:
    group = parser.add_argument_group("evaluation")
    seeds = group.add_mutually_exclusive_group().add_argument
    seeds("--seeds", type=int, metavar="N", help=f"how many seeds (default: {len(PAPER_SEEDS)})")
    seeds("--seed", type=_fewshot_seed, help="this seed alone")
    group.add_argument("--limit", "-L", type=float, metavar="N", help="test rows")
    return group.add_argument


def _add_comparison(parser: argparse.ArgumentParser) -> None:
    add = _add_evaluation(parser)
    add("--vary_score_seed", action="store_true", help="draw a new pool and score for each seed")
    _add_metadata(add, "icl_calibrate, icl_order, icl_balance or icl_labels, for every selector")
    add("--output_path", "-o", metavar="PATH", help="for leaderboard and report (default: --dir)")
    add("--no_report", action="store_true", help="do not end by writing the report")


def _add_study(parser: argparse.ArgumentParser) -> None:
    add = _add_evaluation(parser)
    add("--count", type=int, metavar="N", help="examples for top and position, or patterns")
    add("--figures", choices=FIGURE_FORMATS, help="save the figure too")
    add("--output_path", "-o", metavar="PATH", help="a folder or file for data and figure")


def _add_report(parser: argparse.ArgumentParser) -> None:
    _add_dir(parser)
    add = parser.add_argument
    add("--output_path", "-o", metavar="PATH", help=f"default: {REPORT_NAME}")
    add(
        "--figures",
        choices=FIGURE_FORMATS,
        help="save each figure too, in a folder beside the page",
    )


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=EXPORT_FORMATS, default="yaml", help="default: a standalone task")
    add("--output_path", "-o", metavar="PATH", help="default: icl_export for yaml, or else print")
    add("--seed", type=_fewshot_seed, default=DEFAULT_FEWSHOT_SEED, help="as in lm_eval")
    _add_metadata(add, "icl_ options, as in lm_eval")


def _add_init(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("file")
    add("--input", required=True, metavar="COLUMN", help="what the model reads", **several)
    add("--label", metavar="COLUMN", help="the right answers (default with --choices: label)")
    add("--name", help="the task's (default: the file's)")
    add("--choices", default=[], metavar="LABEL", help="needed for unlabelled rows", **several)
    add("--test", type=int, metavar="N", help="test rows (default: a quarter, up to 1,000)")
    add(
        "--pool",
        type=int,
        default=InitSpec.pool,
        metavar="N",
        help="unlabelled rows to pick from (default: %(default)s)",
    )
    add("--encoding", metavar="NAME", help="of a text file, such as cp1252 (default: detected)")
    add("--output_path", "-o", metavar="PATH", help="a folder or a .yaml file (default: here)")


def _add_metadata(add: Callable[..., object], help: str) -> None:
    add("--metadata", nargs="+", action=KeyValueAction, metavar="KEY=VALUE", help=help)


def _numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give whole numbers, as in 4,8") from None


def _fewshot_seed(text: str) -> int:
    """lm-eval takes one seed, or four of which the last picks the examples."""
    parts = text.split(",")
    if len(parts) not in (1, 4):
        raise argparse.ArgumentTypeError("give one seed, or use --seeds for several")
    return _numbers(parts[-1])[0]

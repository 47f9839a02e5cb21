"""The flags and help text of `icl-select`.

A flag that lm-eval also has keeps lm-eval's syntax, such as `--tasks a b` and `--tasks a,b`.
"""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from lm_eval_icl_select.cli.flag_types import (
    KEY_VALUES,
    LIST,
    OPTIONAL_VALUE,
    SWITCH,
    adder,
    fewshot_seed,
    integers,
)
from lm_eval_icl_select.core import specs
from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.init_spec import InitSpec
from lm_eval_icl_select.errors import IclSelectError

_COMMANDS = {
    "score": "Score candidate examples with a model, and save the selection for lm_eval.",
    "compare": "Compare selectors with random examples on the test set, scoring if needed.",
    "report": "Write an HTML report of the stored results. Needs no model or network.",
    "study": "Run one of the papers' experiments on the stored scores.",
    "export": "Write the selected examples in a form that works without this package.",
    "init": "Create an lm-eval task from your own CSV, Excel, JSON or Parquet file.",
    "demo": "Compare auto and other selectors on a built-in task, with SmolLM2-135M by default.",
    "list": "Show what is stored, and which score files are in use. Needs no model.",
    "clean": "Show the stored files that are no longer needed, and delete them if you confirm.",
}
_DIR_HELP = "Folder for score files and run logs (default: $ICL_SELECT_DIR, or icl_runs)"
_LIMIT_HELP = "Number or fraction of test rows to evaluate (default: all)"
_BASELINE_HELP = "Selector or task that differences are measured from (default: random)"
_FIGURES_HELP = "Also save each figure in this format (default: no figure files)"


class _Parser(argparse.ArgumentParser):
    """A parser whose help ends with the selectors for `score`, and with the studies for `study`."""

    def format_help(self) -> str:
        text = super().format_help()
        # Describing the selectors imports them, so it is done only when help is printed.
        if self.prog.endswith(" score"):
            text += _listing("selectors (as in --tasks piqa+auto)", _selector_descriptions())
        elif self.prog.endswith(" study"):
            text += _listing("studies", specs.STUDIES)
        return text


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the parsed flags. Exits after `--help`, and with code 2 after a malformed flag."""
    description = "Select the few-shot examples that help a model most, for use in lm_eval."
    epilog = "New here? Run `icl-select demo`. To resume an interrupted command, run it again."
    parser = _Parser(prog="icl-select", description=description, epilog=epilog)
    parser.add_argument("--version", action="version", version=version("lm_eval_icl_select"))
    parser.set_defaults(dry_run=False, model_args=None, config=None)
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    score, compare, report, study, export, init, demo, listing, clean = (
        subparsers.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    )

    study.add_argument("name", choices=specs.STUDIES, metavar="NAME", help="A study listed below")
    for command in (score, compare, study, demo):
        _add_model(command)
    _add_model(export, "Needed only if several models were scored, or to check that prompts fit.")
    for command in (score, compare, study, export):
        _add_tasks(command)
    _add_scoring(score, "Examples are drawn from a pool, and prompts are measured on dev rows.")
    _add_scoring(compare, "With none of these flags, the stored selection is tested.")
    _add_scoring(study, "A flag that is left out takes its value from the score file in use.")
    _add_forwarded(score)
    _add_comparison(compare)
    _add_study(study)
    _add_report(report)
    _add_export(export)
    _add_init(init)
    _add_list(listing)
    _add_clean(clean)

    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        # Print only the flags' names: the value of a misspelt --model_args may hold an API key.
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        what = f"flag {', '.join(names)}" if names else "argument"
        parser.exit(2, f"Error: unknown {what}. See icl-select {flags.command} --help.\n")
    if flags.command in ("score", "compare", "study", "export") and not (
        flags.tasks or flags.config
    ):
        subparsers.choices[flags.command].error("give --tasks, or a --config file that has tasks")
    if getattr(flags, "apply_chat_template", None):
        flags.apply_chat_template = True  # As in lm-eval 0.4, a template's name only turns it on.
    return flags


def _add_model(parser: argparse.ArgumentParser, note: str | None = None) -> None:
    adder(parser)("--config -C FILE", "A YAML file for lm_eval run --config. Flags override it")
    adder(parser)("--dir DIR", _DIR_HELP)
    add = adder(parser.add_argument_group("model", note))
    add("--model -M NAME", "The lm-eval backend, such as hf or vllm (default: hf)")
    add("--model_args -a KEY=VALUE", "Backend arguments, such as pretrained=gpt2", **KEY_VALUES)
    add("--device NAME", "Device to run on, such as cuda:0 (default: the best available)")
    add(
        "--batch_size -b N",
        "Batch size if prefixes cannot be shared (default: auto for hf and vllm)",
    )


def _add_tasks(parser: argparse.ArgumentParser) -> None:
    command, add = parser.prog.split()[-1], adder(parser.add_argument_group("tasks"))
    add("--tasks -t NAME", "Tasks, as in piqa+auto, or groups or globs", **LIST)
    if command != "export":
        add("--selectors NAME", "Selectors for each task (default: the one in its name)", **LIST)
    default_k = (
        "the task's, if it fits" if command == "score" else "the score file's, or the task's"
    )
    usage, parse_k = ("K[,K...]", integers) if command in ("compare", "study") else ("K", int)
    add(f"--num_fewshot -f {usage}", f"Examples per prompt (default: {default_k})", type=parse_k)
    add("--include_path DIR", "Folder with your own task YAML files (default: none)")
    add("--apply_chat_template NAME", "Format prompts as chat (default: off)", **OPTIONAL_VALUE)
    add(
        "--fewshot_as_multiturn BOOL",
        "With a chat template, give each example its own turn (default: true)",
        type=lambda text: text.lower() in ("true", "1", "yes"),
        **OPTIONAL_VALUE,
    )
    add("--system_instruction TEXT", "System prompt to put before the examples (default: none)")
    add("--gen_kwargs KEY=VALUE", "Generation settings (default: the task's)", **KEY_VALUES)
    add("--set_aside N", "Move N test rows to the pool and dev set (default: none)", type=int)
    add("--pooled", "One pool, dev set and selection for a whole group (default: off)", **SWITCH)
    add("--confirm_run_unsafe_code", "Allow tasks that run code (default: off)", **SWITCH)


def _add_scoring(parser: argparse.ArgumentParser, note: str) -> None:
    add = adder(parser.add_argument_group("scoring", note))
    add(
        "--pool N",
        "Number of candidate examples (default: the paper's, or 100; for retrieval, all rows)",
        type=int,
    )
    add("--dev N", "Number of rows to measure prompts on (default: the paper's, or 100)", type=int)
    add(
        "--subsets N",
        "Number of random prompts to measure, or for search, a token limit equal to their cost. "
        "Raise it to extend a run (default: 30 * pool / num_fewshot, and 20%% of that for search)",
        type=int,
    )
    add("--budget LIMIT", "Cap on tokens (2M), requests (5000req) or time (10min) (default: none)")
    add(
        "--score_seed N",
        f"Seed that draws the pool, dev rows and subsets (default: {DEFAULT_SCORE_SEED})",
        type=int,
    )
    add("--search_seed N", "Seed of the prompts search tries (default: --score_seed)", type=int)
    add("--warm_start N", "Start the search from N influence subsets (default: none)", type=int)
    add(
        "--metric NAME",
        "A metric of the task, probability or acc_calibrated (default: the task's first)",
    )
    add(
        "--encoder NAME",
        "Embedding model (default: e5-small-v2, and all-roberta-large-v1 for similarity)",
    )
    add("--dry_run", "Print the estimated cost, and write nothing", **SWITCH)


def _add_forwarded(parser: argparse.ArgumentParser) -> None:
    """Add the lm_eval flags that `score` accepts in order to print a complete command."""
    note = "These flags change no score. They go into the lm_eval command that score prints."
    add = adder(parser.add_argument_group("evaluation", note))
    add("--limit -L N", _LIMIT_HELP, type=float)
    add("--seed N", "Seed of the example order and of random examples (default: lm_eval's)")
    add("--output_path -o PATH", "Where lm_eval saves its results (default: not saved)")


def _add_evaluation(parser: argparse.ArgumentParser) -> Callable[..., None]:
    """Add the flags that `compare` and `study` share, and return the adder for their group."""
    group = parser.add_argument_group("evaluation")
    add, add_exclusive = adder(group), adder(group.add_mutually_exclusive_group())
    add_exclusive("--seeds N", f"Number of seeds (default: {len(specs.PAPER_SEEDS)})", type=int)
    add_exclusive("--seed N", "Evaluate with this one seed instead", type=fewshot_seed)
    add("--limit -L N", _LIMIT_HELP, type=float)
    return add


def _add_comparison(parser: argparse.ArgumentParser) -> None:
    add = _add_evaluation(parser)
    add("--baseline NAME", _BASELINE_HELP)
    add("--vary_score_seed", "Draw and score a new pool per seed (default: off)", **SWITCH)
    options = "Options for every selector, such as icl_calibrate=fitted or icl_scores=FOLDER"
    add("--metadata KEY=VALUE", options, **KEY_VALUES)
    add("--output_path -o PATH", "Folder or file for the leaderboard and report (default: --dir)")
    add("--no_report", "Do not write the HTML report", action="store_false", dest="report")


def _add_study(parser: argparse.ArgumentParser) -> None:
    add = _add_evaluation(parser)
    count = "Examples or patterns to try (default: 10 for top, 100 for position, 16 for patterns)"
    add("--count N", count, type=int)
    add("--figures", _FIGURES_HELP, choices=specs.FIGURE_FORMATS)
    add("--output_path -o PATH", "Folder or file for data and figures (default: studies in --dir)")


def _add_report(parser: argparse.ArgumentParser) -> None:
    add = adder(parser)
    add("--dir DIR", _DIR_HELP)
    add("--output_path -o PATH", f"HTML file or folder to write (default: {specs.REPORT_NAME})")
    add("--baseline NAME", _BASELINE_HELP)
    add("--figures", _FIGURES_HELP, choices=specs.FIGURE_FORMATS)


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = adder(parser)
    formats = "A task, prompt text, example rows, chat messages or a prompt file (default: yaml)"
    add("--format", formats, choices=specs.EXPORT_FORMATS)
    add(
        "--output_path -o PATH",
        "Where to write (default: icl_export for yaml and prompt, or stdout)",
    )
    seed = f"Seed of the example order, as in lm_eval (default: {specs.DEFAULT_FEWSHOT_SEED})"
    add("--seed N", seed, type=fewshot_seed)
    add("--metadata KEY=VALUE", "Selection options, such as icl_calibrate=fitted", **KEY_VALUES)


def _add_init(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="The data file, with one row for each example")
    add = adder(parser)
    add("--input COLUMN", "Columns with the text that the model reads", required=True, **LIST)
    add("--label COLUMN", "Column with the correct answers (default with --choices: label)")
    add("--name NAME", "Name of the new task (default: the file's name)")
    add("--choices LABEL", "All labels, needed for unlabelled data (default: the file's)", **LIST)
    add("--test N", "Test rows (default: all of --test_file, or a quarter up to 1,000)", type=int)
    add("--test_file FILE", "A separate file of test rows (default: split the data file)")
    add("--generate", "Have the model write its answer as text (default: off)", **SWITCH)
    add("--answers KIND", "What the answers are: labels or text (default: detected)")
    add("--pool N", f"Unlabelled rows to select from (default: {InitSpec.pool})", type=int)
    add("--encoding NAME", "Encoding of a text file, such as cp1252 (default: detected)")
    add("--test_encoding NAME", "Encoding of the test file (default: detected, or --encoding)")
    add("--output_path -o PATH", "Folder or .yaml file to write (default: the current folder)")


def _add_filters(parser: argparse.ArgumentParser) -> Callable[..., None]:
    """Add the flags that `list` and `clean` share, and return the parser's adder."""
    add = adder(parser)
    add("--dir DIR", _DIR_HELP)
    add("--models NAME", "Only these models, by name, hash or glob (default: all)", **LIST)
    add("--tasks -t NAME", "Only these tasks or groups, by name or glob (default: all)", **LIST)
    return add


def _add_list(parser: argparse.ArgumentParser) -> None:
    add = _add_filters(parser)
    add("--files", "Print every file, with its path and why it is kept", **SWITCH)
    add("--json", "Print every file as JSON", **SWITCH)


def _add_clean(parser: argparse.ArgumentParser) -> None:
    add = _add_filters(parser)
    add("--unfinished", "Also delete interrupted runs and logs with no score file", **SWITCH)
    add("--embeddings", "Also delete the cache of embeddings", **SWITCH)
    add("--all", "Delete all the files of --models or --tasks, even those in use", **SWITCH)
    add("--files", "Print every file to delete, however many there are", **SWITCH)
    add("--yes -y", "Delete without asking", **SWITCH)


def _selector_descriptions() -> dict[str, str]:
    from lm_eval_icl_select.selectors import SELECTORS

    descriptions = {}
    for name in SELECTORS:
        try:
            descriptions[name] = SELECTORS[name].description
        except IclSelectError:
            descriptions[name] = "(Failed to load. Use it in --tasks to see the error.)"
    return descriptions


def _listing(title: str, descriptions: Mapping[str, str]) -> str:
    """Format names and their descriptions as one more section of the help."""
    lines = (
        textwrap.fill(f"  {name:<21} {text}", 100, subsequent_indent=" " * 24)
        for name, text in descriptions.items()
    )
    return "\n".join([f"\n{title}:", *lines, ""])

"""One `--config` file for `icl-select` and `lm_eval run`."""

import json
import shlex
import sys
from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from lm_eval.__main__ import cli_evaluate
from lm_eval._cli.run import Run
from lm_eval.config.evaluate_config import EvaluatorConfig

from lm_eval_icl_select.cli import main
from lm_eval_icl_select.cli.config import apply_config
from lm_eval_icl_select.cli.flags import parse
from lm_eval_icl_select.harness.config_file import IGNORED_KEYS, ConfigFile
from lm_eval_icl_select.harness.loading import task_manager
from tests.support.plain import GENERATING, WritingLM

CONFIG = ["--config", "eval.yaml"]


def write(**config):
    Path("eval.yaml").write_text(yaml.safe_dump(config))


def configured(command, *flags):
    return apply_config(parse([*command.split(), *CONFIG, *flags]))


@pytest.fixture
def run_printed(monkeypatch, capsys):
    """Return a function that runs the lm_eval command that `score` printed."""

    def without_built_in_tasks(include_path, metadata):  # Indexing them takes seconds.
        return manager(include_path=include_path, include_defaults=False, metadata=metadata)

    manager = type(task_manager())
    monkeypatch.setattr("lm_eval.tasks.TaskManager", without_built_in_tasks)

    def run():
        (line,) = (line for line in capsys.readouterr().out.splitlines() if "  lm_eval " in line)
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        cli_evaluate()
        return line.strip(), json.loads(max(Path("out").glob("*/results*.json")).read_text())

    return run


def test_every_key_of_lm_eval_is_either_read_or_ignored():
    keys = {field.name for field in fields(EvaluatorConfig)}
    assert keys <= IGNORED_KEYS | set(ConfigFile.model_fields)


def test_one_file_gives_compare_the_figure_of_lm_eval(toy, tiny_path, run_printed):
    write(
        model_args=f"pretrained={tiny_path},dtype=float32",
        device="cpu",
        max_batch_size=4,
        tasks="toy_influence",
        include_path="tasks",
        num_fewshot=3,
        limit=12,
        seed=[0, 1, 2, 9],
        apply_chat_template=True,
        fewshot_as_multiturn=False,
        system_instruction="Be brief.",
        output_path="out",
        log_samples=True,
        metadata={"icl_dir": "runs", "icl_calibrate": "batch"},
    )
    assert main(["score", *CONFIG, "--subsets", "8"]) == 0
    line, output = run_printed()
    assert line == "lm_eval run --config eval.yaml"
    assert main(["compare", *CONFIG, "--no_report"]) == 0
    (result,) = Path("runs").glob("results/*/toy_influence/*.json")
    (evaluation,) = json.loads(result.read_text())["evaluations"].values()
    assert (
        evaluation["example_ids"] == output["configs"]["toy_influence"]["icl_select"]["example_ids"]
    )
    figure = output["results"]["toy_influence"]["acc_calibrated,none"]
    assert evaluation["right"].count("1") / 12 == pytest.approx(figure)
    assert not Path("icl_runs").exists()
    assert len(list(Path("out").iterdir())) == 1


def test_the_printed_command_has_the_flags_that_override_the_file(toy, tiny_path, run_printed):
    metadata = {"icl_dir": "runs", "icl_scores": "pinned", "icl_calibrate": True}
    write(
        model_args={"pretrained": tiny_path}, device="cpu", tasks=["toy_random"], metadata=metadata
    )
    flags = "--include_path tasks --selectors influence --subsets 6 -f 2 -L 2 --dir new -o out"
    assert main(["score", *CONFIG, *flags.split()]) == 0
    line, output = run_printed()
    assert "dtype=float32" in line
    assert output["n-shot"] == {"toy_influence": 2}
    assert output["configs"]["toy_influence"]["icl_select"]["score_file"].startswith("new")
    assert "acc_calibrated,none" in output["results"]["toy_influence"]


def test_gen_kwargs_reach_the_model_in_every_command(plain, monkeypatch):
    class Recorder(WritingLM):
        def generate_until(self, requests):
            limits.update(request.args[1]["max_gen_toks"] for request in requests)
            return super().generate_until(requests)

    limits = set()
    monkeypatch.setattr("lm_eval_icl_select.backends.registry.backend_class", lambda _: Recorder)
    plain.save(**GENERATING)
    write(
        model="dummy",
        tasks=["mine+influence"],
        include_path="tasks",
        num_fewshot=2,
        limit=2,
        gen_kwargs={"max_gen_toks": 5},
    )
    flags = [*CONFIG, "--gen_kwargs", "max_gen_toks=7"]
    for command in (
        "score --pool 6 --dev 4 --subsets 8",
        "compare --seeds 1 --no_report",
        "study top --count 2 --seeds 1",
    ):
        limits.clear()
        assert main([*command.split(), *flags]) == 0
        assert limits == {7}
    assert main(["export", *flags]) == 0
    assert "max_gen_toks: 7" in next(Path("icl_export").glob("*.yaml")).read_text()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model_args pretrained=b --tasks c --num_fewshot 0 --seed 3",
        "--fewshot_as_multiturn false --gen_kwargs top_p=0.5 --metadata icl_order=ranked",
    ],
)
@pytest.mark.parametrize("seed", [7, [1, 2, 3, 4]])
def test_flags_override_the_file_as_they_do_in_lm_eval(flags, seed):
    write(
        model="vllm",
        model_args="pretrained=a,revision='1',seed=2",
        tasks=["a", "b"],
        num_fewshot=4,
        batch_size="auto",
        seed=seed,
        apply_chat_template=True,
        fewshot_as_multiturn=True,
        gen_kwargs={"until": ["\n"]},
        confirm_run_unsafe_code=True,
        metadata={"icl_balance": True},
    )
    parser = ArgumentParser()
    Run(parser.add_subparsers())
    theirs = EvaluatorConfig.from_cli(parser.parse_args(["run", *CONFIG, *flags.split()]))
    ours, _ = configured("export", *flags.split())
    for key in (set(vars(ours)) & set(ConfigFile.model_fields)) - {"seed", "metadata", "device"}:
        assert getattr(ours, key) == getattr(theirs, key), key
    assert ours.seed == theirs.seed[3]
    assert ours.model_args | ours.metadata == theirs.metadata


def test_the_metadata_becomes_flags_and_what_is_left_out_is_named():
    options = {"icl_scores": "pinned", "icl_pooled": True, "icl_set_aside": 9}
    with_flags = {"icl_dir": "runs", "icl_encoder": "e"}
    write(tasks=["a"], seed=5, output_path="out", metadata={**options, **with_flags, "size": 1})
    flags, _ = configured("score")
    assert (flags.dir, flags.set_aside, flags.encoder, flags.pooled) == ("runs", 9, "e", True)
    flags, warnings = configured("compare", "--seeds", "3", "--encoder", "mine")
    assert (flags.dir, flags.encoder, flags.metadata) == ("runs", "mine", options)
    assert (flags.seed, flags.output_path) == (None, None)
    assert "does not apply size" in "".join(warnings)
    assert "does not apply icl_scores, size" in "".join(configured("study top")[1])
    assert "drops icl_dir" in "".join(configured("compare", "--metadata", "icl_order=ranked")[1])
    assert configured("demo")[0].dir is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file"),
        ("tasks: [a]\nmodel_args: {api_key: hunter2: x}", "at line 2"),
        ("- hunter2", "not a YAML mapping"),
        ("tasks: [a]\nmodel_args: [api_key=hunter2]", "Correct model_args"),
        ("tasks: [a]\nsk-hunter2: 1", "has a key"),
        ("tasks: [a]\npool: 9", "goes on the command line"),
        ("model: hf", "has no tasks"),
        ("tasks: [a]\nseed: [1, 2]", "Correct seed"),
        ("tasks: [a]\nsamples: {a: [0]}", "has samples"),
        ("tasks: [a]\nmetadata: {icl_calibrat: true}", "Unknown option"),
        ("tasks: [a]\ngen_kwargs: {api_key: hunter2}", "cannot hold api_key"),
    ],
)
def test_a_bad_file_gives_one_error_and_shows_no_secret(capsys, text, message):
    if text:
        Path("eval.yaml").write_text(text)
    assert main(["compare", *CONFIG]) == 1
    printed = "".join(capsys.readouterr())
    assert message in printed
    assert "hunter2" not in printed

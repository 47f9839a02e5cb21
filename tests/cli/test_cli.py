import json
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from lm_eval_icl_select import read_scores
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.selectors import ENTRY_POINT_GROUP, SELECTORS
from lm_eval_icl_select.storage.run_log import read_log


@pytest.fixture
def command(toy, tiny_path):
    return [
        *("score", "--model", "hf", "--model_args", f"pretrained={tiny_path}"),
        *("--include_path", str(toy.tasks), "--tasks", "toy_influence"),
    ]


def scores_in(folder):
    return read_scores(next(folder.glob("scores/*/*/*.json"))).scores


def test_it_ends_with_the_best_and_worst_examples_and_a_command_that_works(
    toy, command, capsys, tmp_path
):
    folder = tmp_path / "it's, here"
    flags = ["--subsets", "9", "-f", "3", "--dir", str(folder), "--limit", "2", "-o", "out"]
    assert main([*command, *flags, "--apply_chat_template"]) == 0
    printed, progress = capsys.readouterr()
    scored = [example for example in scores_in(folder).examples if example.score is not None]
    lines = printed.splitlines()
    assert scored[0].text.split()[1] in next(line for line in lines if "Best" in line)
    assert scored[-1].text.split()[1] in next(line for line in lines if "Worst" in line)
    assert "was in 2.2 subsets" in printed
    assert "9/9 [" in progress

    program, *arguments = shlex.split(lines[-1])
    assert "dtype=float32" in lines[-1]
    subprocess.run([sys.executable, "-m", program, *arguments], check=True, capture_output=True)
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    selected = results["configs"]["toy_influence"]["icl_select"]["example_ids"]
    assert set(selected) == {example.id for example in scored[:3]}
    assert results["n-shot"] == {"toy_influence": 3}


def test_killed_and_run_again_it_ends_with_the_same_scores(toy, command):
    command += ["--subsets", "150"]
    program = "import sys; from lm_eval_icl_select.cli import main; sys.exit(main())"

    def logged():
        with read_log(next(toy.root.glob("icl_runs/logs/*/*.sqlite"), toy.root)) as log:
            return len(log) if log is not None else 0

    process = subprocess.Popen([sys.executable, "-c", program, *command], stderr=subprocess.DEVNULL)
    while (before := logged()) < 10 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert before <= logged() < 150

    assert main(command) == main([*command, "--dir", "reference"]) == 0
    assert scores_in(toy.root / "icl_runs").examples == scores_in(toy.root / "reference").examples


def test_a_dry_run_prints_subsets_tokens_and_time(toy, command, capsys):
    assert main([*command, "toy_cbs_maxig", "--dry_run"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("90 subsets", "Tokens", "Estimated time", "Total"))
    assert not (toy.root / "icl_runs").exists()


def test_text_in_the_table_stays_text(toy, command, capsys):
    for row in toy.rows["train"]:
        row["text"] = f"[/red] :smile: \x1b[2J {row['text']}"
    toy.save()
    assert main([*command, "--subsets", "4"]) == 0
    printed = capsys.readouterr().out
    assert "[/red] :smile:" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "nothing"], "Unknown task 'nothing'"),
        (["--model", "gpt2"], "Unknown --model 'gpt2'"),
        (["--model_args", "pretrained=/no/such/model"], "Cannot load the model"),
        (["--budget", "10m"], "Cannot read --budget"),
        (["--pool", "0"], "--pool must be"),
    ],
)
def test_bad_input_gives_one_error_and_exit_code_1(command, capsys, flags, message):
    assert main([*command, *flags]) == 1
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Error: ")]
    assert len(errors) == 1
    assert message in errors[0]


@pytest.mark.parametrize(
    "flags", [["--model_args", "sk-hunter2"], ["--modelargs", "token=sk-hunter2"]]
)
def test_a_mistyped_flag_does_not_echo_a_key(command, capsys, flags):
    with pytest.raises(SystemExit) as stopped:
        main([*command, *flags])
    assert stopped.value.code == 2
    assert "hunter2" not in capsys.readouterr().err


@pytest.mark.usefixtures("tiny_default_encoder")
def test_the_demo_leads_with_auto_and_compares_other_selectors(tiny_path, capsys, tmp_path):
    assert main(["demo", "--model_args", f"pretrained={tiny_path}"]) == 0
    printed, logged = capsys.readouterr()
    assert printed.lstrip().startswith("demo_auto, ")
    assert "--tasks demo_auto " in printed
    assert "To go back" not in logged
    rows = json.loads((tmp_path / "icl_runs/demo/leaderboard.json").read_text())["rows"]
    selectors = {row["selector"] for row in rows}
    assert {"auto", "search", "influence", "random", "influence_neg"} <= selectors
    assert {row["num_fewshot"] for row in rows} == {4}
    for row in rows:
        assert re.search(rf"^ {row['selector']}( \(.*\))? +{100 * row['mean']:.1f} ", printed, re.M)
    assert "model-written and model-labelled" in printed
    assert "vs random (95% CI" in (tmp_path / "icl_runs/demo/report.html").read_text()


def test_compare_prints_a_table_of_100_columns_and_fails_only_for_what_failed(toy, command, capsys):
    flags = ["toy_similarity", "toy_cbs_max_entropy", "-f", "2,3", "--seeds", "2", "--subsets", "8"]
    command = ["compare", *command[1:], *flags, "-o", "out/board.json"]
    assert main([*command, "--dry_run", "--encoder", toy.encoder]) == 0
    assert "8 evaluations" in capsys.readouterr().out

    assert main([*command, "--encoder", "/no/such/encoder"]) == 1
    printed, errors = capsys.readouterr()
    assert (
        "Error in toy_similarity at k=2, toy_similarity at k=3: Cannot load the encoder" in errors
    )
    assert printed.count("\n cbs_max_entropy ") == 3
    assert "…" not in printed
    assert max(map(len, printed.splitlines())) <= 100
    assert {path.suffix for path in toy.root.glob("out/board.*")} == {
        ".json",
        ".md",
        ".csv",
        ".html",
    }
    assert printed.endswith("Report: out/board.html\n")
    assert main([*command, "--encoder", toy.encoder, "--no_report"]) == 0
    assert "Report:" not in capsys.readouterr().out


def test_a_key_that_is_given_twice_is_not_printed(capsys, caplog):
    arguments = ["-a", "api_key=first-secret", "-a", "api_key=second-secret"]
    assert main(["score", *arguments, "-M", "nothing", "-t", "demo_random"]) == 1
    assert "secret" not in caplog.text + "".join(capsys.readouterr())


def test_the_help_of_score_describes_each_selector_and_survives_a_broken_one(monkeypatch, capsys):
    for name, target in (("mine", "my_selectors:MINE"), ("broken", "no_such_module:SELECTOR")):
        monkeypatch.setitem(SELECTORS._entries, name, EntryPoint(name, target, ENTRY_POINT_GROUP))
    mine = replace(SELECTORS["random"], description="Picks 100% of my favourites.")
    monkeypatch.setitem(sys.modules, "my_selectors", SimpleNamespace(MINE=mine))
    with pytest.raises(SystemExit) as stopped:
        main(["score", "--help"])
    assert stopped.value.code == 0
    listing = capsys.readouterr().out.partition("\nselectors")[2]
    assert re.findall(r"^  (\w+)", listing, re.M) == list(SELECTORS)
    assert re.search("mine +Picks 100% of my favourites", listing)
    assert re.search(r"broken +\(Failed to load", listing)


def test_no_help_loads_a_model_library():
    program = (
        "import contextlib, sys; from lm_eval_icl_select.cli import main\n"
        "for name in 'score compare report study export init demo'.split():\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)

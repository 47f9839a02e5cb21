"""Run the manual's commands, page by page, with a tiny model, made-up rows and small sizes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from lm_eval.__main__ import cli_evaluate

from lm_eval_icl_select.cli import main
from tests.support.models import save_tiny

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# Bash expands each line. These stand-ins then list the words, and no other program can be found.
STAND_INS = r"""
set -e
record() { printf '%s\0' "$@" END; }
launch() { while [ "$1" != lm_eval_icl_select ]; do shift; done; shift; record icl-select "$@"; }
icl-select() { record icl-select "$@"; }
lm_eval() { record lm_eval "$@"; }
make() { record make "$@"; }
python() { record python "$@"; }
torchrun() { launch "$@"; }
accelerate() { launch "$@"; }
srun() { eval "$3"; }
pip() { :; }
scontrol() { :; }
head() { :; }
PATH=
"""
SMALLER = {
    "score": "--dev 4 --subsets 24",
    "compare": "--dev 4 --subsets 24 --limit 2 --seeds 1",
    "study": "--limit 2 --seeds 1",
}
TAKE_DAYS = re.compile("llama|opt-|gpt-j|neox|gpt2-xl|superglue_rte")


def commands_in(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    done = subprocess.run(["bash", "-c", STAND_INS + "".join(blocks)], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return [one.split("\0")[:-1] for one in done.stdout.decode().split("END\0")[:-1]]


def made_small(words, model, encoder):
    command, line = words[1], " ".join(words)
    words = [re.sub(r"pretrained=.+", f"pretrained={model}", word) for word in words]
    if words[0] == "lm_eval":
        return (*words, "--limit", "2", "--device", "cpu", "--output_path", "evaluated")
    if command == "demo":
        return (*words, "--model_args", f"pretrained={model}")
    if command in SMALLER:
        words += [*SMALLER[command].split(), "--encoder", encoder]
        words += ["--dry_run", "--num_fewshot", "2"] * bool(TAKE_DAYS.search(line))
    return tuple(words)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "roomy"
    return save_tiny(folder, max_position_embeddings=2048, num_hidden_layers=1)


@pytest.mark.parametrize(
    "page", [one for one in PAGES if "```bash" in one.read_text("utf-8")], ids=lambda one: one.name
)
def test_the_commands_on_a_page_work_in_order(page, hub, model, tiny_encoder, monkeypatch):
    # For F1, lm_eval resamples 100,000 times.
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)
    teams = ("billing", "shipping", "account")
    rows = [f"Ticket {number},{teams[number % 3]}" for number in range(60)]
    Path("tickets.csv").write_text("\n".join(["text,category", *rows]))
    Path("inbox.csv").write_text("\n".join(["text", *(row.split(",")[0] for row in rows)]))
    Path("benchmarks").symlink_to(CHECKOUT / "benchmarks")
    commands = commands_in(page)
    assert commands
    for words in dict.fromkeys(made_small(one, model, tiny_encoder) for one in commands):
        program, *arguments = words
        if program == "icl-select":
            assert main(arguments) == 0, words
        elif program == "lm_eval":
            monkeypatch.setattr(sys, "argv", list(words))
            cli_evaluate()
            results = json.loads(max(Path("evaluated").glob("*/results*.json")).read_text())
            assert {*results["results"]} == {*arguments[arguments.index("--tasks") + 1].split(",")}
        elif program == "make":
            assert f"\n{arguments[0]}:" in (CHECKOUT / "Makefile").read_text()
        else:  # A benchmark takes hours.
            assert Path(arguments[0]).is_file()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.is_file(), (page.name, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                anchors = [
                    re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
                ]
                assert anchor in anchors, (page.name, link)

"""Run the manual's commands, page by page, with a tiny model, made-up rows and small sizes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lm_eval.__main__ import cli_evaluate

from lm_eval_icl_select.cli import main
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import save_tiny
from tests.support.server import ModelServer

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES_WITH_COMMANDS = [page for page in PAGES if "```bash" in page.read_text(encoding="utf-8")]
# Bash expands each line. These stand-ins then list the words, and no other program can be found.
STAND_INS = r"""
set -e
record() { printf '%s\0' "$@" END; }
launch() { while [ "$1" != lm_eval_icl_select ]; do shift; done; shift; record icl-select "$@"; }
icl-select() { record icl-select "$@"; }
lm_eval() { record lm_eval "$@"; }
cp() { record cp "$@"; }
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
    """Return the words of each command in the page's bash blocks, as the shell expands them."""
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    shell = subprocess.run(["bash", "-c", STAND_INS + "".join(blocks)], capture_output=True)
    assert (shell.returncode, shell.stderr) == (0, b"")
    return [command.split("\0")[:-1] for command in shell.stdout.decode().split("END\0")[:-1]]


def made_small(words, model, encoder, server_url):
    """Return the command with the tiny model, the test's own server and small sizes."""
    command, line = words[1], " ".join(words)
    words = [re.sub(r"pretrained=.+", f"pretrained={model}", word) for word in words]
    on_server = f"model={model},base_url={server_url}"
    words = [on_server if "base_url=" in word else word for word in words]
    if words[0] == "lm_eval":
        return (*words, "--limit", "2", "--device", "cpu", "--output_path", "evaluated")
    if command == "demo":
        return (*words, "--model_args", f"pretrained={model}")
    if command == "compare" and "icl_scores" in line:  # It takes no scoring flags.
        return (*words, "--limit", "2", "--seeds", "1")
    if command in SMALLER:
        words += [*SMALLER[command].split(), "--encoder", encoder]
        if TAKE_DAYS.search(line):
            words += ["--dry_run", "--num_fewshot", "2"]
    return tuple(words)


def write_data_files():
    """Write the user's files that the manual's commands read."""
    teams = ("billing", "shipping", "account")
    texts = [f"Ticket {number}" for number in range(60)]
    rows = [f"{text},{teams[number % 3]}" for number, text in enumerate(texts)]
    tickets = "\n".join(["text,category", *rows])
    Path("tickets.csv").write_text(tickets)
    Path("excel.csv").write_text(tickets.replace(",", ";"), encoding="cp1252")
    Path("inbox.csv").write_text("\n".join(["text", *texts]))


def install_selectors(page, monkeypatch):
    """Install the page's Python blocks as a package, with the entry points that the page shows."""
    text = page.read_text(encoding="utf-8")
    metadata = Path("plugin/my_selectors-1.dist-info").resolve()
    metadata.mkdir(parents=True)
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))
    (metadata.parent / "my_selectors.py").write_text(code)
    (metadata / "METADATA").write_text("Name: my_selectors\nVersion: 1\n")
    toml = "".join(re.findall(r"```toml\n(.*?)```", text, re.S))
    entry_points = toml.replace("project.entry-points.", "").replace('"', "")
    (metadata / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.delitem(sys.modules, "my_selectors", raising=False)
    monkeypatch.setattr(SELECTORS, "_entries", type(SELECTORS)()._entries)


@pytest.fixture(scope="module")
def server_url():
    # The manual's only command for a server is a dry run, so the server needs no model.
    server = ModelServer(None)
    yield f"http://127.0.0.1:{server.port}/v1/completions"
    server.stop()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "roomy"
    return save_tiny(folder, max_position_embeddings=2048, num_hidden_layers=1)


@pytest.mark.usefixtures("tiny_default_encoder")
@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_on_a_page_work_in_order(
    page, hub, model, tiny_encoder, server_url, monkeypatch
):
    # For F1, lm_eval resamples 100,000 times.
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)
    write_data_files()
    if page.name == "writing-a-selector.md":
        install_selectors(page, monkeypatch)
    Path("benchmarks").symlink_to(CHECKOUT / "benchmarks")
    commands = [made_small(words, model, tiny_encoder, server_url) for words in commands_in(page)]
    assert commands or page.name == "installation.md"  # It only has pip's command.
    for words in dict.fromkeys(commands):
        program, *arguments = words
        if program == "icl-select":
            assert main(arguments) == 0, words
        elif program == "lm_eval":
            monkeypatch.setattr(sys, "argv", list(words))
            cli_evaluate()
            results = json.loads(max(Path("evaluated").glob("*/results*.json")).read_text())
            assert {*results["results"]} == {*arguments[arguments.index("--tasks") + 1].split(",")}
        elif program == "cp":
            shutil.copytree(*arguments[-2:])
        elif program == "make":
            assert f"\n{arguments[0]}:" in (CHECKOUT / "Makefile").read_text()
        else:  # A benchmark takes hours.
            assert Path(arguments[0]).is_file()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES, CHECKOUT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.is_file(), (page.name, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                anchors = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
                ]
                assert anchor in anchors, (page.name, link)

"""Real processes on the loopback address, against one process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lm_eval_icl_select import read_scores
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.storage.run_log import read_log


@pytest.fixture
def flags(toy, tiny_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return ["--model_args", f"pretrained={tiny_path}", "--include_path", str(toy.tasks)]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def scores_in(folder):
    files = (read_scores(path).scores for path in Path(folder).glob("scores/*/*/*.json"))
    return {
        stored.task: (
            stored.made.tokens,
            [(example.id, pytest.approx(example.score, abs=1e-5)) for example in stored.examples],
        )
        for stored in files
    }


def test_compare_under_torchrun_gives_what_one_process_gives(flags, port, tiny_encoder):
    tasks = "toy_influence,toy_cbs_maxig,toy_search,toy_search_knn,toy_knn"
    sizes = ["--subsets", "7", "--seeds", "3", "--budget", "15000", "--encoder", tiny_encoder]
    command = ["compare", *flags, "--tasks", tasks, *sizes]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", "2"]
    address = ["--master_addr", "127.0.0.1", "--master_port", port]
    done = subprocess.run(
        [sys.executable, *launcher, *address, "-m", "lm_eval_icl_select", *command, "--dir", "two"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.count("Saved as") == 1
    assert "Searching: 100%" in done.stderr

    assert main([*command, "--dir", "one"]) == 0
    assert scores_in("two") == scores_in("one")
    boards = [json.loads(Path(name, "leaderboard.json").read_text()) for name in ("one", "two")]
    assert boards[0] == boards[1]
    assert len(boards[0]["rows"]) == 6


def test_a_killed_worker_loses_only_its_work_in_hand_and_one_process_resumes(flags, port, tmp_path):
    def start(rank):
        """As `accelerate launch --cpu` does on each machine, and each in a folder of its own."""
        (folder := tmp_path / f"machine{rank}").mkdir()
        rank_env = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        rendezvous_env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "ACCELERATE_USE_CPU": "true",
        }
        return subprocess.Popen(
            [sys.executable, "-m", "lm_eval_icl_select", *command, "--subsets", "5000"],
            env={**os.environ, **rank_env, **rendezvous_env},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=(folder / "errors").open("w"),
        )

    def logged():
        for path in tmp_path.glob("machine0/icl_runs/logs/*/*.sqlite"):
            with read_log(path) as log:
                return len(log) if log else 0
        return 0

    command = ["score", *flags, "--tasks", "toy_influence"]
    main_process, worker = start(0), start(1)
    try:
        while (before := logged()) < 6 and main_process.poll() is None:
            time.sleep(0.05)
        worker.send_signal(signal.SIGKILL)
        assert main_process.wait(120) == 1
    finally:
        main_process.kill()
        worker.kill()
    assert "with any number of processes" in (tmp_path / "machine0/errors").read_text()
    assert not (tmp_path / "machine1/icl_runs").exists()
    assert logged() >= before >= 6

    command += ["--subsets", str(logged() + 3)]
    assert main([*command, "--dir", "machine0/icl_runs"]) == main([*command, "--dir", "one"]) == 0
    assert scores_in("machine0/icl_runs") == scores_in("one")


def test_under_a_launcher_one_process_makes_the_dry_run_and_vllm_is_refused(
    flags, monkeypatch, capsys
):
    def run(rank, *more):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}.items():
            monkeypatch.setenv(name, value)
        return main(["score", *flags, "--tasks", "toy_influence", *more]), capsys.readouterr()

    assert "spreads itself" in run("0", "--model", "vllm")[1].err
    assert run("1", "--dry_run") == (0, ("", ""))
    assert "Nothing was written" in run("0", "--dry_run")[1].out
    assert "WORLD_SIZE" not in os.environ

"""CPU time and peak memory of each step from a large CSV file to an exported prompt."""

from __future__ import annotations

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

_LABELS = ("billing", "shipping", "account", "technical")
_TASK = ("--include_path", ".", "--tasks", "tickets+search")
STEPS = {
    "init": ("init", "tickets.csv", "--input", "text", "--label", "category"),
    # The least that a search measures, so that the model's time hides nothing.
    "score": ("score", "-a", "pretrained=gpt2", *_TASK, "--dev", "4", "--subsets", "2"),
    "export": ("export", *_TASK, "--format", "text"),
}


def write_file(path: Path, rows: int) -> None:
    draw = random.Random(0)
    words = [f"word{number}" for number in range(5_000)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "category"])
        for number in range(rows):
            writer.writerow([number, " ".join(draw.choices(words, k=15)), draw.choice(_LABELS)])


def measure(arguments: tuple[str, ...], folder: Path) -> str:
    program = Path(sys.executable).with_name("icl-select")
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([program, *arguments], cwd=folder, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"icl-select {' '.join(arguments)} failed.")
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1_000, 100_000, 1_000_000])
    print(f"| Rows | File | {' | '.join(STEPS)} |\n{'|--:' * (len(STEPS) + 2)}|")
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            write_file(file := Path(name, "tickets.csv"), rows)
            figures = " | ".join(measure(step, file.parent) for step in STEPS.values())
            print(f"| {rows:,} | {file.stat().st_size / 2**20:.1f} MiB | {figures} |", flush=True)

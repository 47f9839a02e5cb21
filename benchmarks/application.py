"""The CPU time that an application takes to load a prompt file, and to build one row's prompt.

    python benchmarks/application.py PROMPT.json ROWS.csv

Run it in a new process, since it also times the imports. The rows are sent one at a time.
"""

from __future__ import annotations

import argparse
import csv
import resource
import statistics
import sys
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", type=Path, help="A file from export --format prompt")
    parser.add_argument("rows", type=Path, help="A CSV file of new rows, in UTF-8")
    flags = parser.parse_args()
    with flags.rows.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))

    start = time.process_time()
    from lm_eval_icl_select import load_prompt

    prompt = load_prompt(flags.prompt)
    print(f"Import and load: {time.process_time() - start:.2f} s")

    build, times = prompt.messages if prompt.is_chat else prompt.text, []
    for row in rows:
        start = time.process_time()
        build(row)
        times.append(1000 * (time.process_time() - start))
    first, *later = times
    median, slow = statistics.median(later), statistics.quantiles(later, n=100)[-1]
    print(f"First row: {first:.2f} ms")
    print(f"Other {len(later):,} rows: median {median:.2f} ms, 99th percentile {slow:.2f} ms")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"File: {flags.prompt.stat().st_size / 1e6:.2f} MB. Peak memory: {peak:.0f} MiB")
    print(f"Model libraries imported: {sorted({'lm_eval', 'torch'} & set(sys.modules))}")


if __name__ == "__main__":
    main()

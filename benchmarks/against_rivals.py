"""Measure the planned cells that rivals/results.jsonl lacks, and print the benchmark's tables.

    python benchmarks/against_rivals.py [--models M ...] [--data_sets D ...] [--report]

It needs `pip install dspy==3.4.1`. Run it in a folder that holds banking77_train.csv,
banking77_test.csv, cogs_train.csv and cogs_test.csv. Several processes may run at once, on
different data sets. After a change to a method, delete its lines from rivals/results.jsonl.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from rivals.data import DATA_SETS
from rivals.methods import FEW_ROWS, METHODS, Cell, CellRunner
from rivals.plan import CHAT, LARGE, SMALL, planned
from rivals.tables import Results, as_markdown

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select.backends import loading

RESULTS = Path(__file__).parent / "rivals" / "results.jsonl"


def read_results(path: Path) -> Results:
    results: Results = defaultdict(dict)
    for line in path.read_text().splitlines() if path.exists() else ():
        record = json.loads(line)
        results[Cell(*map(record.pop, Cell._fields))][record.pop("method")] = record
    return results


@lru_cache(maxsize=1)
def load_model(name: str) -> Any:
    spec = ModelSpec("hf", {"pretrained": name, "dtype": "float32"}, batch_size=8)
    return loading.load_model(loading.with_defaults(spec))


def measure(cell: Cell, name: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Return a method's stored result on a cell, after measuring it if there is none."""
    if stored := read_results(flags.results)[cell].get(name):
        return stored
    method, dspy_tokens = METHODS[name], None
    if method.budget:
        dspy_tokens = measure(cell._replace(labelled=FEW_ROWS), "dspy", flags)["selection_tokens"]
    if not method.k and cell != (first := cell._replace(pool=1, labelled=FEW_ROWS)):
        result = measure(first, name, flags)  # Zero-shot uses no labelled row.
    else:
        result = CellRunner(load_model(cell.model), cell, flags.dir).measure(method, dspy_tokens)
    with flags.results.open("a") as file:
        file.write(json.dumps({**cell._asdict(), "method": name, **result}) + "\n")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[SMALL, CHAT, LARGE])
    parser.add_argument("--data_sets", nargs="+", choices=DATA_SETS)
    parser.add_argument("--pools", nargs="+", type=int)
    parser.add_argument("--labelled", nargs="+", choices=["few", "all"])
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--dir", type=Path, default=Path("rival_runs"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--report", action="store_true", help="Print the tables, measuring nothing")
    flags = parser.parse_args()
    filters = flags.models, flags.data_sets, flags.pools, flags.labelled, flags.methods
    for cell, name in () if flags.report else planned():
        values = cell.model, cell.data_set, cell.pool, "few" if cell.labelled else "all", name
        if all(not kept or value in kept for value, kept in zip(values, filters, strict=True)):
            measure(cell, name, flags)
    results = read_results(flags.results)
    missing = sum(name not in results.get(cell, ()) for cell, name in planned())
    print(f"{as_markdown(results)}\n\n{missing} planned measurements have not been made.")


if __name__ == "__main__":
    main()

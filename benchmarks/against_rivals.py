"""Measure the cells that rivals/results.jsonl lacks, and print the tables of docs/rivals.md.

    python benchmarks/against_rivals.py [--models M ...] [--data_sets D ...] [--report]

It needs `pip install dspy==3.4.1`. Run it in a folder that holds banking77_train.csv,
banking77_test.csv, cogs_train.csv and cogs_test.csv. Several processes may run at once, on
different data sets.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from rivals.data import DATA_SETS
from rivals.methods import FEW_ROWS, METHODS, Cell, CellRunner, applies
from rivals.tables import Results, as_markdown

from lm_eval_icl_select import ModelSpec
from lm_eval_icl_select.backends import loading

RESULTS = Path(__file__).parent / "rivals" / "results.jsonl"
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": list(DATA_SETS),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ["trec", "sst2"],
    "HuggingFaceTB/SmolLM2-1.7B": ["trec"],
}


def cells(flags: argparse.Namespace) -> Iterator[Cell]:
    for model in flags.models:
        for pool in flags.pools:
            for name in (name for name in MODELS[model] if name in flags.data_sets):
                for labelled in flags.labelled:
                    yield Cell(model, name, pool, FEW_ROWS if labelled == "few" else None)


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
    result = CellRunner(load_model(cell.model), cell, flags.dir).measure(method, dspy_tokens)
    with flags.results.open("a") as file:
        file.write(json.dumps({**cell._asdict(), "method": name, **result}) + "\n")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("models", MODELS), ("data_sets", DATA_SETS), ("methods", METHODS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--labelled", nargs="+", choices=["few", "all"], default=["few", "all"])
    parser.add_argument("--pools", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--dir", type=Path, default=Path("rival_runs"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--report", action="store_true", help="Print the tables, measuring nothing")
    flags = parser.parse_args()
    for cell in () if flags.report else cells(flags):
        for name in flags.methods:
            if applies(METHODS[name], cell):
                measure(cell, name, flags)
    print(as_markdown(read_results(flags.results)))


if __name__ == "__main__":
    main()

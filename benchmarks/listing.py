"""Time `icl-select list` on a run directory, and on a copy of it for many checkpoints.

    python benchmarks/listing.py icl_runs --checkpoints 20

The directory should hold one model. Each copy of its files gets another name and weight hash.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from lm_eval_icl_select._util.hashing import digest

REPEATS = 5


def copy_for_checkpoints(source: Path, target: Path, checkpoints: int) -> None:
    """Copy the score files, results and logs of `source` once for each checkpoint."""
    for step in range(1, checkpoints + 1):
        name = f"checkpoint-{500 * step}"
        key = digest(name)
        for folder in (
            path for kind in ("scores", "results", "logs") for path in source.glob(f"{kind}/*")
        ):
            copy = shutil.copytree(folder, target / folder.parent.name / f"{name}-{key[:8]}")
            for path in copy.glob("*/*.json"):
                content = json.loads(path.read_bytes()) | {"model": name}
                if "weights" in content:
                    content["weights"]["files"] = key
                else:
                    content["setting"]["model_key"] = key
                path.write_text(json.dumps(content, indent=1))


def time_listing(folder: Path) -> None:
    """Print the first line of `list`, and the median wall time and mean CPU time it takes."""
    command, seconds = (
        [sys.executable, "-m", "lm_eval_icl_select", "list", "--dir", str(folder)],
        [],
    )
    cpu_before = _cpu_seconds()
    for _ in range(REPEATS):
        started = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds.append(time.perf_counter() - started)
    cpu = (_cpu_seconds() - cpu_before) / REPEATS
    print(f"{output.splitlines()[0]}: {median(seconds):.2f} s, {cpu:.2f} s of CPU")


def _cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--checkpoints", type=int, default=20)
    flags = parser.parse_args()
    time_listing(flags.dir)
    with tempfile.TemporaryDirectory() as target:
        copy_for_checkpoints(flags.dir, Path(target), flags.checkpoints)
        time_listing(Path(target))


if __name__ == "__main__":
    main()

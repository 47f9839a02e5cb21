from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.selectors.base import Evidence, Recorded
from lm_eval_icl_select.storage.run_log import Measurement


def evidence_of(pool_size, runs, need="subsets"):
    """Each run is (shots, whether each dev row was correct, and perhaps how many shots it saw)."""
    measurements = [
        Measurement(
            shots=list(shots),
            queries=list(range(len(correct))),
            shown=shown[0] if shown else [len(shots)] * len(correct),
            values=[[-1, -2] if is_correct else [-2, -1] for is_correct in correct],
            tokens=0,
            seconds=0,
        )
        for shots, correct, *shown in runs
    ]
    pool = [Example(str(index), ("x", "y"), 0) for index in range(pool_size)]
    dev = [Example(f"q{index}", ("x", "y"), 0) for index in range(len(runs[0][1]))]
    return Evidence(pool, {need: Recorded(dev, lambda: measurements)})

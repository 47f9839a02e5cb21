"""A reproducible way to run a task's `process_docs`, whatever the command or cache.

Some of these functions shuffle each row's choices. `datasets` caches their output under a key that
ignores the random state, so whichever process ran first would otherwise decide the rows, for the
plain task too.
"""

from __future__ import annotations

import copy
import functools
import pickle
import random
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import datasets
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from lm_eval_icl_select._util.hashing import digest

ProcessDocs = Callable[[datasets.Dataset], datasets.Dataset]
_SEEDED_GENERATORS: dict[type, Callable[[int], object]] = {
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}


class EvaluatedSplit(NamedTuple):
    """The processed rows of the split that a task is evaluated on."""

    rows: datasets.Dataset
    is_random: bool
    """Whether the rows depend on the state of a random generator."""


def process_split(
    rows: datasets.Dataset, process: ProcessDocs | None, seed_offset: int = 0
) -> datasets.Dataset:
    """Process `rows` under lm-eval's default seeds, with a cache separate from the plain task's."""
    if process is None:
        return rows
    with default_seeds(seed_offset), _fresh_generators(process):
        return process(_with_fingerprint(rows, ["icl_select", rows._fingerprint, seed_offset]))


def process_evaluated_split(
    rows: datasets.Dataset, process: ProcessDocs | None, process_fewshot: Callable[[], object]
) -> EvaluatedSplit:
    """Return the rows that plain lm-eval would test, at its default seeds and with an empty cache.

    `process_fewshot` repeats the processing that lm-eval does first, since that may advance the
    random state.
    """
    if process is None:
        return EvaluatedSplit(rows, is_random=False)
    processed = process_split(rows, process)
    # A cached result draws no random number, so only a second seed shows whether they matter.
    if _are_equal(processed, process_split(rows, process, seed_offset=1)):
        return EvaluatedSplit(processed, is_random=bool(_module_generators(process)))
    with default_seeds(), _fresh_generators(process), ExitStack() as restore:
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            restore.callback(datasets.enable_caching)
        process_fewshot()
        before = _global_state()
        plain_rows = process(rows)
        if _global_state() == before:
            # Its randomness is not from a seeded generator, so only the cache can reproduce it.
            return EvaluatedSplit(processed, is_random=True)
    return EvaluatedSplit(_with_fingerprint(plain_rows, [processed._fingerprint]), is_random=True)


@contextmanager
def default_seeds(offset: int = 0) -> Iterator[None]:
    """Seed the global generators as `lm_eval` does by default, and restore them afterwards."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(DEFAULT_RANDOM_SEED + offset)
        np.random.seed(DEFAULT_OTHER_SEED + offset)
        if torch := sys.modules.get("torch"):  # A task that uses it has imported it.
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED + offset)
        yield


def _global_state() -> bytes:
    """Return a snapshot of the global random generators."""
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state().tolist() if torch else None
    return pickle.dumps([random.getstate(), np.random.get_state(), torch_state])


@contextmanager
def _fresh_generators(process: ProcessDocs) -> Iterator[None]:
    """Temporarily reset the module-level generators of `process`, such as GPQA's `rng`."""
    namespace, originals = _namespace(process), _module_generators(process)
    # Only lm-eval's loader sets __mtime__. A script or a package is not safe to run again.
    file = namespace["__file__"] if "__mtime__" in namespace else None
    for name, generator in originals.items():
        namespace[name] = copy.deepcopy(_initial_generator(file, name, generator))
    try:
        yield
    finally:
        namespace.update(originals)


def _namespace(process: Any) -> dict[str, Any]:
    while isinstance(process, functools.partial):
        process = process.func
    return getattr(process, "__globals__", {})


def _module_generators(process: ProcessDocs) -> dict[str, object]:
    namespace = _namespace(process)
    return {name: value for name, value in namespace.items() if type(value) in _SEEDED_GENERATORS}


@functools.lru_cache(maxsize=64)
def _initial_generator(file: str | None, name: str, generator: object) -> object:
    """Return the generator as its module creates it, or with a fixed seed if that is unseeded."""
    seeded = _SEEDED_GENERATORS[type(generator)](DEFAULT_RANDOM_SEED)
    if file is None:
        return seeded
    with default_seeds():
        first, second = (runpy.run_path(file).get(name) for _ in range(2))
    return first if pickle.dumps(first) == pickle.dumps(second) else seeded


def _with_fingerprint(rows: datasets.Dataset, source: object) -> datasets.Dataset:
    """Return `rows` with a new fingerprint, which `datasets` derives its cache keys from."""
    return rows.select(range(len(rows)), new_fingerprint=digest(source))


def _are_equal(first: datasets.Dataset, second: datasets.Dataset) -> bool:
    left, right = first.with_format("arrow")[:], second.with_format("arrow")[:]
    # To Arrow, NaN differs from NaN.
    return bool(left.equals(right)) or repr(left.to_pydict()) == repr(right.to_pydict())

"""CPU time to check a training set for near copies of a test set, and how many it finds."""

from __future__ import annotations

import argparse
import itertools
import string
import time
from collections.abc import Callable
from random import Random

from lm_eval_icl_select.data.deduplication import NearDuplicateIndex

PLANTED = 1_000
_random = Random(0)
_WORDS = ["".join(_random.choices(string.ascii_lowercase, k=3 + n % 5)) for n in range(30_000)]
_HAN = [chr(0x4E00 + offset) for offset in range(3_000)]
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def sentence(length: int) -> str:
    return " ".join(_random.choices(_WORDS, cum_weights=_ZIPF, k=length)).capitalize() + "."


def passage() -> str:
    return " ".join(sentence(20) for _ in range(4))


def chinese() -> str:
    return "".join(_random.choices(_HAN, cum_weights=_ZIPF[: len(_HAN)], k=30)) + "。"


def arithmetic() -> str:
    terms = (f"{_random.randrange(10)} {_random.choice('+-*')}" for _ in range(8))
    return f"What is {' '.join(terms)} {_random.randrange(10)}?"


def lettered() -> str:
    return sentence(15) + "".join(f"\n{letter}. {sentence(4)}" for letter in "ABCD")


_INSTRUCTION = passage()
_PASSAGES = [passage() for _ in range(5_000)]
SHAPES: dict[str, Callable[[], str]] = {
    "15 words": lambda: sentence(15),
    "100 words": lambda: f"{passage()} {sentence(20)}",
    "8 words after an 80-word instruction": lambda: f"{_INSTRUCTION}\n{sentence(8)}",
    "5,000 passages, with many questions": lambda: f"{_random.choice(_PASSAGES)}\n{sentence(8)}",
    "Four lettered options": lettered,
    "Arithmetic, with 13 symbols": arithmetic,
    "30 Chinese characters": chinese,
}
_EDITS: list[Callable[[str], str]] = [
    str.upper,
    lambda text: f"Re: {text}",
    lambda text: text.rstrip(".?。"),
    lambda text: f"“{text}”",
]


def measure(make_text: Callable[[], str], candidates: int, test_rows: int) -> str:
    test = [make_text() for _ in range(test_rows)]
    copies = [_random.choice(_EDITS)(text) for text in _random.choices(test, k=PLANTED)]
    others = [make_text() for _ in range(candidates - PLANTED)]
    started = time.process_time()
    index = NearDuplicateIndex((f"Text: {text}\nAnswer:", ()) for text in test)
    indexed = time.process_time()
    detected, flagged = (
        sum(index.has_duplicate_of(f"Text: {text}\nAnswer:") for text in texts)
        for texts in (copies, others)
    )
    checked = time.process_time()
    return f"{indexed - started:.1f} s | {checked - indexed:.1f} s | {detected:,} | {flagged:,}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=100_000)
    parser.add_argument("--test", type=int, default=10_000)
    flags = parser.parse_args()
    print(f"| Rows | Index | Check | Found of {PLANTED:,} copies | Others flagged |")
    print("|---|--:|--:|--:|--:|")
    for name, make_text in SHAPES.items():
        print(f"| {name} | {measure(make_text, flags.candidates, flags.test)} |", flush=True)

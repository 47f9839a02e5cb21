"""Splitting text into the words that BM25 and coverage match.

No stop word is dropped, since words such as "who" and "not" often carry the label.
"""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_WORD = regex.compile(
    rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}--\p{{Variation_Selector}}]+"
    rf"|[{_UNSPACED}--\p{{P}}]\p{{M}}*|\p{{So}}",
    regex.VERSION1,
)
# Korean has spaces, but joins particles to its words, so pairs of syllables match better.
_PAIR = regex.compile(
    rf"(?:[[{_UNSPACED}\p{{Hangul}}]&&\p{{L}}]\p{{M}}*+){{2}}",
    regex.VERSION1,
)
_ASCII_WORDS = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(128)}


def words(text: str) -> list[str]:
    """Return a text's case-folded words, numbers and emoji, in order.

    In a script without spaces, such as Chinese or Thai, each character is a word.
    """
    if text.isascii():  # The same result, several times as fast.
        return text.translate(_ASCII_WORDS).split()
    return list(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def words_and_pairs(text: str) -> list[str]:
    """Return `words`, and each pair of adjacent characters in a script without spaces."""
    if text.isascii():
        return words(text)
    return [*words(text), *_PAIR.findall(unicodedata.normalize("NFKC", text), overlapped=True)]


def number_terms(
    texts: Iterable[str], split: Callable[[str], list[str]]
) -> tuple[list[list[int]], dict[str, int]]:
    """Return each text as a list of term ids, and the id of each term."""
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    return [list(map(vocabulary.__getitem__, split(text))) for text in texts], dict(vocabulary)

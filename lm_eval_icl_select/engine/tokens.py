"""A tokenisation cache for texts with a common prefix, which tokenises that prefix only once.

Two strings that are tokenised separately can differ from their concatenation at the join. In
byte-pair encoding (BPE), though, a token sequence is correct if each adjacent pair in it is, which
allows two shortcuts. Neither holds for unigram models, in which a late character can move every
boundary of a long word.

1. Suffix cache. A suffix that starts at a space and follows the same token always has the same
   ids. So a question is tokenised once in a run, whichever examples come before it.
2. Splicing. For a new suffix, the tails of this text and of the previous text are tokenised from
   the same index, well inside their common prefix. The ids are spliced only where both tails and
   the whole previous text agree on a run of tokens. Otherwise the text is tokenised whole.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable

from lm_eval_icl_select.engine.plan import TokenIds, common_prefix_length

_OVERLAP_CHARACTERS = 192
_AGREEING_TOKENS = 16
_MAX_CACHED_SUFFIX_TOKENS = 2_000_000


class SuffixCache(dict[tuple[int, str], TokenIds]):
    """The ids of suffixes, keyed by the preceding token and the suffix's text.

    It outlives a `TokenCache`, and empties itself when it is full.
    """

    _tokens = 0

    def add(self, previous_token: int, text: str, ids: TokenIds) -> None:
        self._tokens += len(ids)
        if self._tokens > _MAX_CACHED_SUFFIX_TOKENS:
            self.clear()
            self._tokens = len(ids)
        self[previous_token, text] = ids


class TokenCache:
    """A caching wrapper around `encode`. Callers must not change the arrays that it returns."""

    def __init__(self, encode: Callable[[str], list[int]], suffixes: SuffixCache | None) -> None:
        """`suffixes` is None unless the tokenizer uses BPE, which turns both shortcuts off."""
        self._encode = encode
        self._suffix_cache = suffixes
        self._ids: dict[str, TokenIds] = {}
        self._previous = ""
        self._cuts: list[int] = []
        """The lengths of the previous text's prefixes whose ids are cached, in increasing order."""

    def __call__(self, text: str) -> TokenIds:
        if (ids := self._ids.get(text)) is None:
            ids = self._ids[text] = self._encode_new(text)
            self._previous = text
        return ids

    def _encode_new(self, text: str) -> TokenIds:
        """Encode an uncached text, cutting it where it departs from the previous text."""
        if self._suffix_cache is None:
            return self._encode_whole(text)
        shared = common_prefix_length(self._previous, text)
        cut = _last_word_start(text, min(shared + 1, len(text) - 1))
        del self._cuts[bisect_left(self._cuts, cut) :]
        if 2 * cut <= len(text):
            return self._encode_whole(text)
        if (start := text[:cut]) not in self._ids:
            self._ids[start] = self._encode_from_last_cut(start, cut)
        self._cuts.append(cut)
        return self._encode_from_last_cut(text, shared)

    def _encode_from_last_cut(self, text: str, shared: int) -> TokenIds:
        """Encode a text as its longest cached prefix plus a suffix, which may be cached too.

        `shared` is the length of its common prefix with the previous text.
        """
        if self._suffix_cache is None or not self._cuts:
            return self._encode_by_splicing(text, shared) or self._encode_whole(text)
        start, end = self._ids[text[: self._cuts[-1]]], text[self._cuts[-1] :]
        if (suffix_ids := self._suffix_cache.get((start[-1], end))) is not None:
            return start + suffix_ids
        whole = self._encode_by_splicing(text, shared) or self._encode_whole(text)
        if whole[: len(start)] == start:
            self._suffix_cache.add(start[-1], end, whole[len(start) :])
        return whole

    def _encode_by_splicing(self, text: str, shared: int) -> TokenIds | None:
        """Splice the text's tail onto the previous text's ids. None if unsafe or no faster."""
        # Rounded down, so that the next text is likely to start its tail at the same index.
        start = (shared // _OVERLAP_CHARACTERS - 1) * _OVERLAP_CHARACTERS
        if 2 * start <= len(text):
            return None
        whole, old_tail = self._ids[self._previous], self._encode_whole(self._previous[start:])
        new_tail = self._encode_whole(text[start:])
        join = common_prefix_length(old_tail, new_tail) - _AGREEING_TOKENS
        if join < 0 or whole[join - len(old_tail) :] != old_tail[join:]:
            return None
        return whole[: join - len(old_tail)] + new_tail[join:]

    def _encode_whole(self, text: str) -> TokenIds:
        if text not in self._ids:
            self._ids[text] = array("i", self._encode(text))
        return self._ids[text]


def _last_word_start(text: str, end: int) -> int:
    """Return the index of the last single space before `end`, or 0.

    Every pre-tokenizer starts a new word at such a space.
    """
    while (end := text.rfind(" ", 1, end)) > 0:
        if not text[end - 1].isspace() and text[end + 1 : end + 2].strip():
            return end
    return 0

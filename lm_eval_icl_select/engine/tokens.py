"""Tokenise many texts that start alike, without tokenising that start again each time.

Pieces tokenised apart can differ at the join. In a byte-pair encoding, though, a sequence is right
if each neighbouring pair in it is, which allows two short cuts. Neither holds for unigram models,
in which a late character can move every boundary of a long word.

An ending that has been seen before, from a space on and after the same token, has the same ids.
So a question is tokenised once in a run, whichever examples come before it.

For a new ending, the ends of this text and of the one before are tokenised from the same place,
well inside what they share. The ids are joined only where both ends, and the whole text before,
agree on a run of tokens. Otherwise the text is tokenised whole.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable

from lm_eval_icl_select.engine.plan import Ids, shared_length

_OVERLAP_CHARACTERS = 192
_AGREEING_TOKENS = 16
_MOST_ENDING_TOKENS = 2_000_000


class Endings(dict[tuple[int, str], Ids]):
    """The ids of a text's end, by the token before it. They outlive a `TokenMemo`."""

    _tokens = 0

    def learn(self, before: int, text: str, ids: Ids) -> None:
        self._tokens += len(ids)
        if self._tokens > _MOST_ENDING_TOKENS:
            self.clear()
            self._tokens = len(ids)
        self[before, text] = ids


class TokenMemo:
    """Its arrays are shared, so callers must not change them."""

    def __init__(self, encode: Callable[[str], list[int]], endings: Endings | None) -> None:
        """`endings` is None unless the tokenizer is a byte-pair encoding."""
        self._encode = encode
        self._endings = endings
        self._ids: dict[str, Ids] = {}
        self._previous = ""
        self._cuts: list[int] = []
        """The lengths of the starts of the previous text whose ids are known."""

    def __call__(self, text: str) -> Ids:
        if (ids := self._ids.get(text)) is None:
            ids = self._ids[text] = self._new(text)
            self._previous = text
        return ids

    def _new(self, text: str) -> Ids:
        if self._endings is None:
            return self._plain(text)
        shared = shared_length(self._previous, text)
        cut = _last_word_start(text, min(shared + 1, len(text) - 1))
        del self._cuts[bisect_left(self._cuts, cut) :]
        if 2 * cut <= len(text):
            return self._plain(text)
        if (start := text[:cut]) not in self._ids:
            self._ids[start] = self._from_last_cut(start, cut)
        self._cuts.append(cut)
        return self._from_last_cut(text, shared)

    def _from_last_cut(self, text: str, shared: int) -> Ids:
        if self._endings is None or not self._cuts:
            return self._joined(text, shared) or self._plain(text)
        start, end = self._ids[text[: self._cuts[-1]]], text[self._cuts[-1] :]
        if (ending := self._endings.get((start[-1], end))) is not None:
            return start + ending
        whole = self._joined(text, shared) or self._plain(text)
        if whole[: len(start)] == start:
            self._endings.learn(start[-1], end, whole[len(start) :])
        return whole

    def _joined(self, text: str, shared: int) -> Ids | None:
        # Rounded down, so that the next text is likely to start its end at the same place.
        start = (shared // _OVERLAP_CHARACTERS - 1) * _OVERLAP_CHARACTERS
        if 2 * start <= len(text):
            return None
        whole, old_end = self._ids[self._previous], self._plain(self._previous[start:])
        new_end = self._plain(text[start:])
        join = shared_length(old_end, new_end) - _AGREEING_TOKENS
        if join < 0 or whole[join - len(old_end) :] != old_end[join:]:
            return None
        return whole[: join - len(old_end)] + new_end[join:]

    def _plain(self, text: str) -> Ids:
        if text not in self._ids:
            self._ids[text] = array("i", self._encode(text))
        return self._ids[text]


def _last_word_start(text: str, end: int) -> int:
    """The last lone space before `end`, or 0. Every pre-tokenizer starts afresh at one."""
    while (end := text.rfind(" ", 1, end)) > 0:
        if not text[end - 1].isspace() and text[end + 1 : end + 2].strip():
            return end
    return 0

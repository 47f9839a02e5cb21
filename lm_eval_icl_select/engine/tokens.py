"""Tokenise many texts that start alike, without tokenising that start again each time.

Pieces tokenised apart can differ at the join, so the pieces overlap. The ends of this text and
of the one before are tokenised from the same place, well inside what they share. The ids are
joined only where both ends, and the whole text before, agree on a run of tokens. Otherwise the
text is tokenised whole.

That holds for byte-pair encodings, where a sequence is right if each neighbouring pair in it is.
It does not for unigram models, in which a late character can move every boundary of a long word.
"""

from __future__ import annotations

from collections.abc import Callable

from lm_eval_icl_select.engine.plan import shared_length

_OVERLAP_CHARACTERS = 192
_AGREEING_TOKENS = 16


class TokenMemo:
    def __init__(self, encode: Callable[[str], list[int]], is_byte_pair: bool) -> None:
        self._encode = encode
        self._may_join = is_byte_pair
        self._ids: dict[str, list[int]] = {}
        self._previous = ""

    def __call__(self, text: str) -> list[int]:
        if text not in self._ids:
            self._ids[text] = self._joined(text) or self._encode(text)
            self._previous = text
        return list(self._ids[text])

    def _joined(self, text: str) -> list[int] | None:
        # Rounded down, so that the next text is likely to start its end at the same place.
        blocks = shared_length(self._previous, text) // _OVERLAP_CHARACTERS
        start = (blocks - 1) * _OVERLAP_CHARACTERS
        if not self._may_join or 2 * start <= len(text):
            return None
        whole, old_end = self._ids[self._previous], self._plain(self._previous[start:])
        new_end = self._plain(text[start:])
        join = shared_length(old_end, new_end) - _AGREEING_TOKENS
        if join < 0 or whole[join - len(old_end) :] != old_end[join:]:
            return None
        return whole[: join - len(old_end)] + new_end[join:]

    def _plain(self, text: str) -> list[int]:
        if text not in self._ids:
            self._ids[text] = self._encode(text)
        return self._ids[text]

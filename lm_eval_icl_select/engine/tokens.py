"""A tokenisation cache for texts with a common prefix, which tokenises that prefix only once.

Two strings that are tokenised separately can differ from their concatenation at the join. In
byte-pair encoding (BPE), though, a token sequence is correct if each adjacent pair in it is, which
allows three shortcuts. None holds for unigram models, in which a late character can move every
boundary of a long word.

1. Suffix cache. A suffix that starts at a space and follows the same token always has the same
   ids. So a question is tokenised once in a run, whichever examples come before it.
2. Splicing. For a new suffix, the tails of this text and of the previous text are tokenised from
   the same index, well inside their common prefix. The ids are spliced only where both tails and
   the whole previous text agree on a run of tokens. Otherwise the text is tokenised whole.
3. Choices. A choice that starts with whitespace has the same ids after every context that ends in
   the same token and characters. So a label is tokenised once in a run, whatever the question.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

from lm_eval_icl_select.engine.plan import TokenIds, common_prefix_length

_OVERLAP_CHARACTERS = 192
_AGREEING_TOKENS = 16
_MAX_CACHED_SUFFIX_TOKENS = 2_000_000


class SuffixCache(dict[tuple[int, str], TokenIds]):
    """The ids of suffixes, keyed by the preceding token and the suffix's text.

    It outlives a `TokenCache`, and empties itself when it is full.
    """

    def __init__(self) -> None:
        self._tokens = 0
        self.choices: dict[tuple[int, str], dict[str, tuple[int, ...]]] = defaultdict(dict)
        """The ids of each choice, by the last token and the last characters of its context."""

    def add(self, previous_token: int, text: str, ids: TokenIds) -> None:
        self.make_room(len(ids))
        self[previous_token, text] = ids

    def make_room(self, tokens: int) -> None:
        """Count `tokens` that are about to be stored, and empty the cache if they overfill it."""
        self._tokens += tokens
        if self._tokens > _MAX_CACHED_SUFFIX_TOKENS:
            self.clear()
            self.choices.clear()
            self._tokens = tokens


class TokenCache:
    """A caching wrapper around `encode`. Callers must not change the arrays that it returns."""

    def __init__(self, encode: Callable[[str], list[int]], suffixes: SuffixCache | None) -> None:
        """`suffixes` is None unless the tokenizer uses BPE, which turns the shortcuts off."""
        self._encode = encode
        self._suffix_cache = suffixes
        self._ids: dict[str, TokenIds] = {}
        self._previous = ""
        self._cuts: list[int] = []
        """The lengths of the previous text's prefixes whose ids are cached, in increasing order."""
        self._context: str | None = None
        self._context_ids: TokenIds = array("i")
        self._choices: dict[str, tuple[int, ...]] = {}
        """The known ids of the choices that may follow `_context`."""

    def __call__(self, text: str) -> TokenIds:
        if (ids := self._ids.get(text)) is None:
            ids = self._ids[text] = self._encode_new(text)
            self._previous = text
        return ids

    def pair(self, context: str, choice: str) -> tuple[TokenIds, tuple[int, ...]]:
        """Return the ids of a context and of its choice, as lm-eval splits them for a causal model.

        The whole text is tokenised, and the context's trailing whitespace counts as the choice's.
        """
        if context is not self._context:
            self._context, stripped = context, context.rstrip()
            self._context_ids, self._choices = self(stripped), {}
            if self._suffix_cache is not None and self._context_ids and stripped:
                ending = self._context_ids[-1], context[len(stripped) - 1 :]
                self._choices = self._suffix_cache.choices[ending]
        context_ids = self._context_ids
        if (ids := self._choices.get(choice)) is None:
            whole = self(context + choice)
            ids = tuple(whole[len(context_ids) :])
            has_space = context[-1:].isspace() or choice[:1].isspace()
            if (
                has_space
                and self._suffix_cache is not None
                and whole[: len(context_ids)] == context_ids
            ):
                self._suffix_cache.make_room(len(ids))
                self._choices[choice] = ids
        return context_ids, ids

    def joined(self, start: str, end: str) -> TokenIds:
        """Return the ids of `start + end`, reusing those of `end` as `pair` reuses a choice's."""
        start_ids, end_ids = self.pair(start, end)
        # A choice is kept only if the context's own ids are the start of the whole text's.
        return start_ids + array("i", end_ids) if end in self._choices else self(start + end)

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

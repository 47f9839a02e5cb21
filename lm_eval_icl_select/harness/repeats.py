"""Recognise a question that comes again in another form."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import and_

from lm_eval_icl_select.digest import digest

_WORD = re.compile(r"\w+|\S")
_NUMBER = re.compile(r"\d+")
_LINE_OR_OPTION = re.compile(r"\n|(?<!\S)\(?\w[.):](?=\s)")


def wording(texts: Iterable[str]) -> str:
    """The same for the same words in any order or case, as when lettered options are shuffled.

    Within a line or an option, numbers keep their order: 7 - 2 is not 2 - 7.
    """
    text = "\n".join(texts).casefold()
    numbers = filter(None, (" ".join(_NUMBER.findall(one)) for one in _LINE_OR_OPTION.split(text)))
    return digest(f"{' '.join(sorted(_WORD.findall(text)))}\n{','.join(sorted(numbers))}")


class Questions:
    """Finds questions inside examples that another template has rendered."""

    def __init__(self, texts: Sequence[str], others: Sequence[str]) -> None:
        """Words that all of `texts` and `others` have are taken for the template's own."""
        bags = [_words(text) for text in texts]
        everywhere = reduce(and_, [*bags, *map(_words, others)] or [Counter()])
        self._bags = [bag - everywhere for bag in bags]
        counts = Counter(word for bag in self._bags for word in bag)
        self._by_rarest_word = defaultdict(list)
        for index, bag in enumerate(self._bags):
            if bag:
                self._by_rarest_word[min(bag, key=counts.__getitem__)].append(index)

    def found_in(self, example: str) -> Iterator[int]:
        words = _words(example)
        indices = (index for word in words for index in self._by_rarest_word.get(word, ()))
        return (index for index in indices if self._bags[index] <= words)


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(text.casefold()))

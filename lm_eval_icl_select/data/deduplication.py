"""Detection of duplicate and near-duplicate questions, in time linear in the text.

A similarity threshold cannot separate duplicates from different questions: a changed number or an
added "not" is a smaller edit than an added greeting. So two texts match only if every difference
between them is of a listed harmless kind.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import and_

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.data.normalisation import (
    NEGATIONS,
    choices_key,
    fold,
    join_words,
    question_words,
    split_options,
    tokenise,
)
from lm_eval_icl_select.data.small_edits import differ_by_small_edits, without_greetings

NGRAM_LENGTH = 4
# An n-gram that occurs in more questions than this belongs to a template or a shared passage.
MAX_QUESTIONS_PER_NGRAM = 2
# A question with this many rare n-grams counts as long: about 15 words beyond the template's.
MIN_NGRAMS_OF_LONG_TEXT = 15

_WORD_OR_MARK = re.compile(r"\w+|\S")
# A tag such as "Urgent:" or "[External]", at the start of a line or of a template's field.
_TAG = re.compile(
    r'([\n:"]) *((?:\[[^\W\d]{2}[^\]\n]{0,24}\] *|[^\W\d]{1,15}(?: [^\W\d]{1,15}){0,2}: *)+)'
)
_SINGLE_TAG = re.compile(r"\[[^\]]*\]|[^\s:][^:]*:")

_Key = tuple[str, tuple[str, ...]]
_Ngram = tuple[str, ...]


def duplicate_key(text: str, choices: tuple[str, ...] = ()) -> str:
    """Return a hash of a question that ignores only case, spacing and the order of its options."""
    words, _ = _parse(fold(text), choices).keys[0]
    return digest([_marks(text), words, _choices_hash(choices)])


@lru_cache(maxsize=256)  # Many tasks have the same choices in every row.
def _choices_hash(choices: tuple[str, ...]) -> str:
    return digest([_marks("\n".join(choices)), choices_key(choices)])


def _marks(text: str) -> list[str]:
    return sorted(_WORD_OR_MARK.findall(text.casefold()))


@dataclass(frozen=True)
class _Question:
    """A normalised question."""

    words: list[str]
    choices: tuple[str, ...]
    keys: list[_Key]
    """Exact-match keys: first with its options sorted, then with them in their written order.

    The second matches a duplicate that has lost its layout, so that its options are not detected.
    """

    def ngrams(self) -> Iterator[_Ngram]:
        return zip(*(self.words[start:] for start in range(NGRAM_LENGTH)), strict=False)


class NearDuplicateIndex:
    """An index of questions, usually the test set, for finding near duplicates of them.

    A hash of the normalised words finds most duplicates. To allow for typos and greetings, each
    question is also indexed by three of its rare n-grams, and is compared word by word with any
    text that contains one of them.
    """

    def __init__(self, questions: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        """Index `questions`. Each is a rendered input and its choices, which may be empty."""
        folded = [(fold(text), choices) for text, choices in questions]
        tags = Counter(tag for text, _ in folded for tag in _tags(text))
        self._template_tags = {tag for tag, count in tags.items() if count == len(folded)}
        parsed = [_parse(text, choices) for text, choices in folded]
        self._keys = {key for question in parsed for key in question.keys}
        untagged = [self._without_tags(text, choices) for text, choices in folded]
        self._stripped_keys = {
            key
            for question, without_tags in zip(parsed, untagged, strict=True)
            for key in _stripped_keys(question, without_tags)
        }

        distinct = {question.keys[0]: question for question in parsed}.values()
        self._word_counts = Counter(word for question in distinct for word in set(question.words))
        counts = Counter(ngram for question in distinct for ngram in set(question.ngrams()))
        self._by_ngram: dict[_Ngram, list[tuple[_Question, bool]]] = defaultdict(list)
        for question in distinct:
            rare = [gram for gram in question.ngrams() if counts[gram] <= MAX_QUESTIONS_PER_NGRAM]
            is_long = len(rare) >= MIN_NGRAMS_OF_LONG_TEXT
            for ngram in {rare[len(rare) * quarter // 4] for quarter in (1, 2, 3) if rare}:
                self._by_ngram[ngram].append((question, is_long))

    def has_duplicate_of(self, text: str, choices: tuple[str, ...] = ()) -> bool:
        """Return whether the index holds a duplicate or near duplicate of this question."""
        folded = fold(text)
        question = _parse(folded, choices)
        if self._matches(question) or not self._stripped_keys.isdisjoint(question.keys):
            return True
        # Tags and greetings are dropped from one side only, since "Ann: yes" is not "Bob: yes".
        untagged = self._without_tags(folded, choices)
        if not self._keys.isdisjoint(_stripped_keys(question, untagged)):
            return True
        return untagged is not None and self._matches(untagged)

    def _matches(self, question: _Question) -> bool:
        """Return whether an indexed question equals `question`, or differs only by small edits."""
        if not self._keys.isdisjoint(question.keys):
            return True
        shared = self._by_ngram.keys() & question.ngrams()
        similar = {id(entry[0]): entry for ngram in shared for entry in self._by_ngram[ngram]}
        return any(
            other.choices == question.choices
            and differ_by_small_edits(question.words, other.words, is_long, self._word_counts)
            for other, is_long in similar.values()
        )

    def _without_tags(self, folded: str, choices: tuple[str, ...]) -> _Question | None:
        """Parse a text without tags such as "Urgent:", or return None if it has none to remove.

        Tags that belong to the template, or that contain a negation, are kept.
        """
        added = _tags(folded) - self._template_tags
        added = {tag for tag in added if NEGATIONS.isdisjoint(tokenise(tag))}
        if not added:
            return None

        def keep_template(match: re.Match[str]) -> str:
            kept = [tag for tag in _SINGLE_TAG.findall(match[2]) if tag not in added]
            return " ".join([match[1], *kept, ""])

        return _parse(_TAG.sub(keep_template, f"\n{folded}"), choices)


class ContainedQuestions:
    """An index for finding questions inside examples that a different template rendered."""

    def __init__(self, texts: Sequence[str], others: Sequence[str]) -> None:
        """Index `texts`, ignoring the template: the words in all of `texts` and `others`."""
        self._texts = [fold(text) for text in texts]
        bags = [Counter(tokenise(text)) for text in self._texts]
        other_bags = (Counter(tokenise(fold(text))) for text in others)
        self._template = reduce(and_, [*bags, *other_bags] or [Counter()])
        self._negations = NEGATIONS.difference(self._template)
        self._bags = [bag - self._template for bag in bags]
        counts = Counter(word for bag in self._bags for word in bag)
        self._by_rarest_word = defaultdict(list)
        for index, bag in enumerate(self._bags):
            if bag:
                self._by_rarest_word[min(bag, key=counts.__getitem__)].append(index)

    def found_in(self, example: str) -> Iterator[int]:
        """Yield the index of each question whose words are all in `example`, in order per line."""
        words = tokenise(fold(example))
        bag = Counter(words)
        for word in bag:
            for index in self._by_rarest_word.get(word, ()):
                if self._bags[index] <= bag and all(
                    _has_in_order(words, line, self._negations) for line in self._lines(index)
                ):
                    yield index

    def _lines(self, index: int) -> Iterator[list[str]]:
        """Yield the words of each line or option of a question, without the template's words."""
        for part in split_options(self._texts[index]):
            for line in part.splitlines():
                if words := [word for word in tokenise(line) if word not in self._template]:
                    yield words


def _has_in_order(words: Sequence[str], phrase: Sequence[str], negations: frozenset[str]) -> bool:
    """Return whether `words` has `phrase` as a subsequence, with no negation in between."""
    for start in (index for index, word in enumerate(words) if word == phrase[0]):
        matched = 0
        for word in words[start:]:
            if word == phrase[matched]:
                matched += 1
                if matched == len(phrase):
                    return True
            elif word in negations:
                break
    return False


def _parse(folded: str, choices: tuple[str, ...]) -> _Question:
    orderings, sorted_choices = question_words(folded, choices), choices_key(choices)
    keys = [(join_words(words), sorted_choices) for words in orderings if words is not None]
    return _Question(orderings.words, sorted_choices, keys)


def _stripped_keys(question: _Question, untagged: _Question | None) -> Iterator[_Key]:
    """Yield the keys of a question without its tags, and then also without its greetings."""
    if untagged:
        yield from untagged.keys
    if words := without_greetings((untagged or question).words):
        yield join_words(words), question.choices


def _tags(folded: str) -> set[str]:
    runs = _TAG.findall(f"\n{folded}")
    return {tag for _, run in runs for tag in _SINGLE_TAG.findall(run)}

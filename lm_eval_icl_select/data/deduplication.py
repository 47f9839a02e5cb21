"""Find duplicates and near copies of questions, in time that is linear in the text.

Similarity cannot tell a copy from a different row: a changed number or an added "not" is a smaller
edit than a greeting. So two texts match only if each difference is of a kind that is listed here.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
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
# An n-gram that more questions have belongs to a template or to a shared passage.
MAX_QUESTIONS_PER_NGRAM = 2
# A question with this many n-grams of its own is long: about 15 words, beside its template.
MIN_NGRAMS_OF_LONG_TEXT = 15

_WORD_OR_MARK = re.compile(r"\w+|\S")
# Such as "Urgent:" or "[External]", where a line or a field of a template starts.
_TAG = re.compile(
    r'([\n:"]) *((?:\[[^\W\d]{2}[^\]\n]{0,24}\] *|[^\W\d]{1,15}(?: [^\W\d]{1,15}){0,2}: *)+)'
)
_SINGLE_TAG = re.compile(r"\[[^\]]*\]|[^\s:][^:]*:")

_Key = tuple[str, tuple[str, ...]]
_Ngram = tuple[str, ...]


def duplicate_key(text: str, choices: tuple[str, ...] = ()) -> str:
    """A hash that only case, spacing and the order of options leave unchanged."""
    marks = sorted(_WORD_OR_MARK.findall("\n".join([text, *choices]).casefold()))
    return digest([marks, _parse(fold(text), choices).keys[0]])


@dataclass(frozen=True)
class _Question:
    words: list[str]
    choices: tuple[str, ...]
    keys: list[_Key]
    """With its options sorted, and then as written, which a copy that lost its layout has."""

    def ngrams(self) -> Iterator[_Ngram]:
        return zip(*(self.words[start:] for start in range(NGRAM_LENGTH)), strict=False)


class NearCopyIndex:
    """A set of questions, usually the test set, that says whether a text is a near copy of one.

    A hash of the normalised words finds most copies. For typos and greetings, each question is
    also indexed by three of its rare n-grams, and compared word by word with texts that have one.
    """

    def __init__(self, questions: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        """Each question is a rendered input and its choices, which may be empty."""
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
            rare = [
                ngram for ngram in question.ngrams() if counts[ngram] <= MAX_QUESTIONS_PER_NGRAM
            ]
            is_long = len(rare) >= MIN_NGRAMS_OF_LONG_TEXT
            for ngram in {rare[len(rare) * quarter // 4] for quarter in (1, 2, 3) if rare}:
                self._by_ngram[ngram].append((question, is_long))

    def has_copy_of(self, text: str, choices: tuple[str, ...] = ()) -> bool:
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
        added = _tags(folded) - self._template_tags
        added = {tag for tag in added if NEGATIONS.isdisjoint(tokenise(tag))}
        if not added:
            return None

        def keep_template(match: re.Match[str]) -> str:
            kept = [tag for tag in _SINGLE_TAG.findall(match[2]) if tag not in added]
            return " ".join([match[1], *kept, ""])

        return _parse(_TAG.sub(keep_template, f"\n{folded}"), choices)


class ContainedQuestions:
    """Finds questions inside examples that another template has rendered."""

    def __init__(self, texts: Sequence[str], others: Sequence[str]) -> None:
        """Words that all of `texts` and `others` have are taken for the template's own."""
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
        """The index of each question whose own words the example has, in order within each line."""
        words = tokenise(fold(example))
        bag = Counter(words)
        for word in bag:
            for index in self._by_rarest_word.get(word, ()):
                if self._bags[index] <= bag and all(
                    _has_in_order(words, line, self._negations) for line in self._lines(index)
                ):
                    yield index

    def _lines(self, index: int) -> Iterator[list[str]]:
        for part in split_options(self._texts[index]):
            for line in part.splitlines():
                if words := [word for word in tokenise(line) if word not in self._template]:
                    yield words


def _has_in_order(
    words: Sequence[str], subsequence: Sequence[str], negations: frozenset[str]
) -> bool:
    """Whether `wanted` is a subsequence of `words`, with no negation put in between."""
    for start in (index for index, word in enumerate(words) if word == subsequence[0]):
        matched = 0
        for word in words[start:]:
            if word == subsequence[matched]:
                matched += 1
                if matched == len(subsequence):
                    return True
            elif word in negations:
                break
    return False


def _parse(folded: str, choices: tuple[str, ...]) -> _Question:
    orderings, sorted_choices = question_words(folded, choices), choices_key(choices)
    keys = [(join_words(words), sorted_choices) for words in orderings if words is not None]
    return _Question(orderings.words, sorted_choices, keys)


def _stripped_keys(question: _Question, untagged: _Question | None) -> Iterator[_Key]:
    """The keys of the question without its tags, and then without its greetings too."""
    if untagged:
        yield from untagged.keys
    if words := without_greetings((untagged or question).words):
        yield join_words(words), question.choices


def _tags(folded: str) -> set[str]:
    runs = _TAG.findall(f"\n{folded}")
    return {tag for _, run in runs for tag in _SINGLE_TAG.findall(run)}

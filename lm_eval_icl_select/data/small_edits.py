"""A comparison of two normalised texts that allows only typos, greetings and emoji."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from lm_eval_icl_select.data.normalisation import NEGATIONS, tokenise

MAX_TYPOS = 2
MAX_ADDITIONS = 3
# One letter often turns a shorter word into another: cat and car, Iran and Iraq.
MIN_LETTERS_FOR_TYPO = 5
# In a long text, a greeting may go on for this many unlisted words, such as a name.
MAX_WORDS_AFTER_GREETING = 3

_GREETINGS = (
    "hi, hello, hey, dear, greetings, good morning, good afternoon, good evening, good day, "
    "to whom it may concern, please, sorry to bother you, excuse me, quick question, fyi, thanks, "
    "thank you, many thanks, thx, cheers, regards, best regards, kind regards, warm regards, "
    "best wishes, sincerely, yours sincerely, sent from my, hola, gracias, saludos, bonjour, "
    "merci, cordialement, hallo, guten tag, danke, vielen dank, ciao, grazie, olá, obrigado, "
    "здравствуйте, привет, спасибо, 你好, 您好, 请问, 谢谢, 謝謝, こんにちは, "
    "ありがとうございます, よろしくお願いします, 안녕하세요, 감사합니다"
)
_PHRASES = [tokenise(phrase) for phrase in _GREETINGS.split(",")]
_FIRST_WORDS = {phrase[0] for phrase in _PHRASES}
_GREETING_ENDINGS = (
    "team, there, all, everyone, guys, support, customer service, sir, madam, again, a lot, "
    "so much, very much, in advance, for your help, iphone"
)
_ENDINGS = [tokenise(phrase) for phrase in _GREETING_ENDINGS.split(",")]
_NUMBER_WORD = re.compile("(four|fif|six|seven|eigh|nin|ten)(e|t|th|ty|teen|teenth)?")


def differ_by_small_edits(
    text: Sequence[str], question: Sequence[str], is_long: bool, word_counts: Mapping[str, int]
) -> bool:
    """Return whether two sequences of words differ only by a few harmless edits.

    Args:
        text: The words of the possible duplicate.
        question: The words of the indexed question.
        is_long: Whether the question is long. For a short one, the only edit allowed is a greeting
            that one side lacks.
        word_counts: The number of indexed questions that contain each word. If other questions use
            both spellings, they are different words and not a typo.
    """

    def is_typo(word: str, original: str) -> bool:
        if not is_long or (word_counts.get(word, 0) > 0 and word_counts.get(original, 0) > 1):
            return False
        # A passage may name both Maria and Marie, and each question ask about one.
        return _is_misspelling(word, original) and not (word in question and original in text)

    def starts_match(left: Sequence[str], right: Sequence[str]) -> bool:
        return left[:1] == right[:1] or bool(left and right and is_typo(left[0], right[0]))

    def rest_matches(left: Sequence[str], right: Sequence[str], typos: int, additions: int) -> bool:
        common = _common_prefix_length(left, right)
        left, right = left[common:], right[common:]
        if not left and not right:
            return True
        has_typo = typos > 0 and bool(left and right) and is_typo(left[0], right[0])
        if has_typo and rest_matches(left[1:], right[1:], typos - 1, additions):
            return True
        if not additions:
            return False
        for skip, other_skip in product(
            _added_lengths(left, is_long), _added_lengths(right, is_long)
        ):
            rest, other_rest = left[skip:], right[other_skip:]
            # One greeting may replace another, but "say hello" is not "say thanks".
            if skip and other_skip:
                is_allowed = is_long and left[0].isalpha() and right[0].isalpha()
            else:
                is_allowed = skip != other_skip and starts_match(rest, other_rest)
            if is_allowed and rest_matches(rest, other_rest, typos, additions - 1):
                return True
        return False

    return rest_matches(text, question, MAX_TYPOS, MAX_ADDITIONS)


def without_greetings(words: list[str]) -> list[str] | None:
    """Return `words` with the listed greetings removed, or None if there are no greetings."""
    if _FIRST_WORDS.isdisjoint(words):
        return None
    kept, index = [], 0
    while index < len(words):
        if words[index] in _FIRST_WORDS and (lengths := list(_greeting_lengths(words[index:]))):
            index += max(lengths)
        else:
            kept.append(words[index])
            index += 1
    return kept if len(kept) < len(words) else None


def _common_prefix_length(left: Sequence[str], right: Sequence[str]) -> int:
    for index, (word, other) in enumerate(zip(left, right, strict=False)):
        if word != other:
            return index
    return min(len(left), len(right))


def _added_lengths(words: Sequence[str], is_long: bool) -> Iterator[int]:
    """Yield 0, and each number of leading words that could be an added greeting or emoji."""
    yield 0
    if words and is_long and unicodedata.category(words[0][0]) in ("So", "Sc"):  # Emoji, or $.
        yield 1
    for length in _greeting_lengths(words):
        yield length
        for word in words[length : length + MAX_WORDS_AFTER_GREETING] if is_long else ():
            if word in NEGATIONS or not word.isalpha():
                break
            length += 1
            yield length


def _greeting_lengths(words: Sequence[str]) -> Iterator[int]:
    """Yield the length of each greeting that `words` starts with: "hi", and then "hi team"."""
    if not words or words[0] not in _FIRST_WORDS:
        return
    length, phrases = 0, _PHRASES
    while hits := [phrase for phrase in phrases if phrase == words[length : length + len(phrase)]]:
        length, phrases = length + len(hits[0]), _ENDINGS
        yield length


def _is_misspelling(word: str, other: str) -> bool:
    """Return whether one letter, not the first, was changed, added, dropped or transposed."""
    common = _common_prefix_length(word, other)
    if not (common and word.isalpha() and other.isalpha()) or NEGATIONS & {word, other}:
        return False
    if _NUMBER_WORD.fullmatch(word) and _NUMBER_WORD.fullmatch(other):
        return False
    end, other_end = word[common:], other[common:]
    if end[:2] == other_end[1::-1] and end[2:] == other_end[2:]:
        return True
    is_long_enough = max(len(word), len(other)) >= MIN_LETTERS_FOR_TYPO
    return is_long_enough and (end[1:] in (other_end, other_end[1:]) or end == other_end[1:])

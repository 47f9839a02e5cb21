"""Text normalisation for deduplication, which reduces a question to a sequence of words.

Case, spacing, Unicode form, sentence punctuation, reply prefixes and the order of options are
removed. Numbers, operators and other symbols are kept, since 7 - 2 is not 7 + 2.
"""

from __future__ import annotations

import functools
import html
import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

NEGATIONS = frozenset(
    {"not", "no", "never", "none", "nor", "neither", "without", "cannot", "dont", "nothing"}
    | {"nicht", "kein", "pas", "non", "não", "не", "不", "没", "沒", "未", "无", "非"}
)

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# `\w` leaves out combining marks, such as the vowel signs of Indic scripts.
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0dff"
_TOKEN = re.compile(rf"(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+|\d+(?:\.\d+)*|\S")
_SPACES = re.compile("  +")
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
_NOT_ASCII = re.compile(r"[^\x00-\x7f\w]")
_REPLY_WORDS = (
    *("re", "fw", "fwd", "aw", "wg"),
    *("回复", "回覆", "答复", "转发", "轉寄", "返信", "転送"),
)
_REPLY_PREFIX = re.compile(rf"(?<!\w)(?:(?:{'|'.join(_REPLY_WORDS)}) ?(?:\[\d+\])?: *)+")
# A pre-check for `_REPLY_PREFIX` that is ten times as fast, since `re` skips to each colon.
_REPLY_PREFIX_END = re.compile(
    ":(?:" + "".join(rf"(?<=\b{word}:)|" for word in _REPLY_WORDS) + r"(?<=[ \]]:))"
)
_QUOTED_LINE = re.compile(r"(^|\n|: )(?:> ?)+(?=[^\W\d]{2}|i )")
_BOLD = re.compile(r"\*\*(?<![\w)]\*\*)(\w[^*\n]*)\*\*")
# Parentheses around plain words are punctuation. Around "and", "or" or an operator, they group.
_PARENTHETICAL = re.compile(r"\((?![^()]*\b(?:and|or|xor)\b) *(\w[\w .]*)\)")
# Punctuation to remove. Each alternative starts with a literal, which lets `re` skip ahead.
_PUNCTUATION = re.compile(
    r"""
      \.(?:(?!\d)|(?<=[^\d\s]\.))           # except a decimal point
    | !(?!=)(?!(?<=[\s(]!)[\w(])(?!(?<=\d!)\s*[-+*/=?)])  # except != and !x and 5!
    | /(?:(?<=[a-z]{2}/)|(?<=[a-z]{2}\ /))(?=\ ?[a-z]{2})  # between words, as in and/or
    | \#(?<![a-z]\#)                        # except C#
    | -(?!(?<![^\W\d]-)[\d(])               # except a minus sign
       (?!(?:(?<=[\d)]-)|(?<=[\d)]\ -)|(?<=\b[a-z]-)|(?<=\b[a-z]\ -))\ ?(?:[\d(]|[a-z]\b))
    """,
    re.VERBOSE,
)
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_ALWAYS_PUNCTUATION = str.maketrans(',;:?"`', "      ", "'")
_OPTION = re.compile(r"(?<![!-+\--9<->@-~])[(\[]?([a-z]|\d\d?)(?:[.:](?=\s|[^\x00-\x7f])|[)\]])")
_SECOND_OPTION = re.compile(r"[.:)\]](?<=[^a-z\d][b2].)")
_BULLETS = re.compile(r"(?:\n[-*] [^\n]*){2,}")
_LIST_SEPARATOR = re.compile(r"""[ "']*[\n,;|][\s"'*-]*(?:or\s)?["']?""")


class QuestionWords(NamedTuple):
    """The words of a question, in two orders."""

    words: list[str]
    """The words, with any listed options sorted."""
    as_written: list[str] | None
    """The words, with the options in their written order. None if no options are listed."""


class _Options(NamedTuple):
    """A list of answer options inside a question's text, and the text around it."""

    before: str
    options: list[str]
    after: str
    names: Sequence[str] = ()
    """The letter or number of each option."""
    has_clear_end: bool = True
    """False if nothing marks where the last option ends and the template continues."""


def fold(text: str) -> str:
    """Case-fold a text, apply NFKC, make its punctuation ASCII, and remove email reply marks."""
    if "&" in text and ";" in text:
        text = html.unescape(text)
    if not text.isascii():
        # NFKC would turn 10² into 102, and an acute accent that is used as an apostrophe into two.
        text = _SUPERSCRIPT.sub(r"^\g<0>", text).replace("\u00b4", "'").replace("\u02bc", "'")
        text = unicodedata.normalize("NFKC", text)
        text = _NOT_ASCII.sub(lambda match: _as_ascii(match[0]), text)
    text = _SPACES.sub(" ", text.casefold().replace("\t", " "))
    if ">" in text:
        text = _QUOTED_LINE.sub(r"\1", text)
    return _REPLY_PREFIX.sub("", text) if _REPLY_PREFIX_END.search(text) else text


def tokenise(folded: str) -> list[str]:
    """Split a folded text into words, numbers and symbols. Each Chinese character is a word."""
    text = _BOLD.sub(r"\1", _THOUSANDS.sub("", folded))
    text = _PUNCTUATION.sub(" ", text).translate(_ALWAYS_PUNCTUATION)
    text = _PARENTHETICAL.sub(r" \1 ", text)
    chunks = text.split()
    # A fast path for plain words, since the regular expression would take most of the time.
    if text.isascii() and "".join(chunks).isalpha():
        return chunks
    words: list[str] = []
    for chunk in chunks:
        if chunk.isascii() and chunk.isalpha():
            words.append(chunk)
        else:
            words += _TOKEN.findall(chunk)
    return words


def question_words(folded: str, choices: Sequence[str]) -> QuestionWords:
    """Tokenise a folded question, and sort any options that it lists."""
    listed = _lettered_options(folded) or _bullets(folded) or _listed_choices(folded, choices)
    if listed is None:
        return QuestionWords(tokenise(folded), None)
    before, after = tokenise(listed.before), tokenise(listed.after)
    options = [tokenise(option) for option in listed.options]
    if listed.has_clear_end:
        ordered = [*chain.from_iterable(sorted(options, key="".join))]
    else:
        ordered = sorted(chain.from_iterable(options))
    if listed.names:
        options = [[name, *words] for name, words in zip(listed.names, options, strict=True)]
    as_written = chain.from_iterable(options)
    return QuestionWords([*before, *ordered, *after], [*before, *as_written, *after])


def join_words(words: Sequence[str]) -> str:
    """Join words without spaces, so that "e-mail" equals "email". Numbers stay separated."""
    if (letters := "".join(words)).isalpha():
        return letters
    return "".join([word if word.isalpha() else f" {word}" for word in words])


@functools.lru_cache(maxsize=256)  # Many tasks have the same choices in every row.
def choices_key(choices: tuple[str, ...]) -> tuple[str, ...]:
    """Return the choices normalised and sorted, as a key that ignores their order."""
    return tuple(sorted(join_words(tokenise(fold(choice))) for choice in choices))


def split_options(folded: str) -> list[str]:
    """Split a folded text at each letter or number that could start an option."""
    return _OPTION.split(folded)[::2]


@functools.cache
def _as_ascii(character: str) -> str:
    """Return the ASCII equivalent of a punctuation mark. Other characters are unchanged."""
    category = unicodedata.category(character)
    if category == "Cf" or character == "\ufe0f":  # Invisible, such as a zero-width space.
        return ""
    if character in "\u2018\u2019\u201a\u201b":
        return "'"
    if category == "Pd" or character in "\u2212•":
        return "-"
    if character == "、":  # In Chinese, it follows an option's letter.
        return ". "
    if character in "【】":
        return "[" if character == "【" else "]"
    if category in ("Pi", "Pf", "Ps", "Pe") and character not in "⌊⌋⌈⌉⟨⟩":
        return '"'
    return "," if category == "Po" and character not in "·\u2032‰" else character


def _lettered_options(text: str) -> _Options | None:
    """Find the last list of options that are marked A, B, C or 1, 2, 3."""
    if not _SECOND_OPTION.search(text):
        return None
    run: list[re.Match[str]] = []
    markers: list[re.Match[str]] = []
    for marker in _OPTION.finditer(text):
        if run and marker[0] == _next_marker(run[-1]):
            run.append(marker)
            markers = run
        elif marker[1] == "a" or (marker[1] == "1" and not (run and run[0][1] == "a")):
            run = [marker]
    if not markers:
        return None
    last, newline, after = text[markers[-1].end() :].lstrip().partition("\n")
    options = [*(text[first.end() : second.start()] for first, second in pairwise(markers)), last]
    names = [marker[1] for marker in markers]
    return _Options(text[: markers[0].start()], options, after, names, has_clear_end=bool(newline))


def _next_marker(marker: re.Match[str]) -> str:
    name = marker[1]
    return marker[0].replace(name, str(int(name) + 1) if name.isdigit() else chr(ord(name) + 1))


def _bullets(text: str) -> _Options | None:
    """Find the first bulleted list."""
    match = _BULLETS.search(text)
    if match is None:
        return None
    options = [line[2:] for line in match[0].split("\n")[1:]]
    return _Options(text[: match.start()], options, text[match.end() :])


def _listed_choices(text: str, choices: Sequence[str]) -> _Options | None:
    """Find where the text lists the row's choices without markers, as in "red, green, blue"."""
    spans = []
    for choice in choices:
        folded = fold(choice).strip()
        start = text.rfind(folded)
        if start < 0:
            return None
        spans.append((start, start + len(folded)))
    spans.sort()
    gaps = [text[first[1] : second[0]] for first, second in pairwise(spans)]
    if not gaps or not all(map(_LIST_SEPARATOR.fullmatch, gaps)):
        return None
    options = [text[start:end] for start, end in spans]
    return _Options(text[: spans[0][0]], options, text[spans[-1][1] :])

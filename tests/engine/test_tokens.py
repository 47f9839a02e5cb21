from functools import cache
from random import Random
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.model import TemplateLM
from tokenizers import models, pre_tokenizers, processors, trainers

from lm_eval_icl_select.engine.plan import common_prefix_length
from lm_eval_icl_select.engine.tokens import SuffixCache, TokenCache
from tests.support.texts import PIECES, texts_that_start_alike

short_texts = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
THREE_DIGITS = tokenizers.Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+|[^\s\p{L}\p{N}]+")
MARKS_WITH_NEWLINES = tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+")
KINDS = {
    "byte-level": (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
    "digit groups": (
        models.BPE,
        trainers.BpeTrainer,
        pre_tokenizers.Split(THREE_DIGITS, "isolated"),
    ),
    "marks with newlines": (
        models.BPE,
        trainers.BpeTrainer,
        pre_tokenizers.Split(MARKS_WITH_NEWLINES, "isolated"),
    ),
    "one long word": (models.BPE, trainers.BpeTrainer, pre_tokenizers.Metaspace(split=False)),
    "unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
}


@cache
def encoder(kind, form="<s> $A"):
    model, trainer, splitter = KINDS[kind]
    tokenizer, random = tokenizers.Tokenizer(model()), Random(0)
    tokenizer.pre_tokenizer = splitter
    corpus = [
        "".join(work_item * random.randint(1, 4) for work_item in random.choices(PIECES, k=30))
        for _ in range(200)
    ]
    settings = {"vocab_size": 120, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    tokenizer.train_from_iterator(corpus, trainer(**settings))
    tokenizer.post_processor = processors.TemplateProcessing(
        form, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("form", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("kind", KINDS)
@given(texts_that_start_alike(), st.lists(st.sampled_from(PIECES), max_size=4), st.integers(0, 999))
def test_the_ids_are_those_of_the_whole_text_whatever_came_before(kind, form, texts, pieces, back):
    encode, suffix_cache = encoder(kind, form), None if kind == "unigram" else SuffixCache()
    # The same endings again, after a start that differs at some position.
    position = max(common_prefix_length(min(texts), max(texts)) - back % 12, 0)
    changed = [text[:position] + "".join(pieces) + text[position:] for text in texts]
    for batch in (texts * 2, changed, [PIECES[1] + text for text in texts]):
        memo = TokenCache(encode, suffix_cache)
        assert [list(memo(text)) for text in batch] == [encode(text) for text in batch]


@pytest.mark.parametrize("form", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(short_texts, min_size=2, max_size=6), short_texts, st.lists(short_texts, max_size=4)
)
def test_a_context_and_its_choice_are_split_as_lm_eval_splits_them(
    kind, form, starts, end, choices
):
    encode, suffix_cache = encoder(kind, form), None if kind == "unigram" else SuffixCache()
    stock = SimpleNamespace(backend="causal", tok_encode=encode)
    for context in (f"sea{start}{end}" for start in starts):
        memo = TokenCache(encode, suffix_cache)
        for choice in (space + choice for choice in choices for space in ("", " ", "\n")):
            expected = TemplateLM._encode_pair(stock, context, choice)
            assert tuple(map(list, memo.pair(context, choice))) == expected
            assert list(memo.joined(context, choice)) == encode(context + choice)


def test_examples_are_tokenised_once_and_so_are_the_questions_that_follow_them():
    lengths, suffix_cache = [], SuffixCache()
    for word in ("sea", "wind", "tide"):
        lengths.clear()
        memo = TokenCache(
            lambda text: lengths.append(len(text)) or encoder("byte-level")(text), suffix_cache
        )
        for index in range(50):
            for choice in (" calm", " rough", ""):
                memo(
                    f"Note: {word} 1234\n###\n" * 400
                    + f"Note: {index * 7919 % 1000}\nKind:{choice}"
                )
        assert sum(length > 500 for length in lengths) == 1
    assert len(lengths) < 12

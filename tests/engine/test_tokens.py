from functools import cache
from random import Random

import pytest
import tokenizers
from hypothesis import given
from tokenizers import models, pre_tokenizers, processors, trainers

from lm_eval_icl_select.engine.tokens import TokenMemo
from tests.support.texts import PIECES, texts_that_start_alike

THREE_DIGITS = tokenizers.Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+|[^\s\p{L}\p{N}]+")
KINDS = {
    "byte-level": (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
    "digit groups": (
        models.BPE,
        trainers.BpeTrainer,
        pre_tokenizers.Split(THREE_DIGITS, "isolated"),
    ),
    "one long word": (models.BPE, trainers.BpeTrainer, pre_tokenizers.Metaspace(split=False)),
    "unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace()),
}


@cache
def encoder(kind):
    model, trainer, splitter = KINDS[kind]
    tokenizer, random = tokenizers.Tokenizer(model()), Random(0)
    tokenizer.pre_tokenizer = splitter
    corpus = [
        "".join(piece * random.randint(1, 4) for piece in random.choices(PIECES, k=30))
        for _ in range(200)
    ]
    settings = {"vocab_size": 120, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    tokenizer.train_from_iterator(corpus, trainer(**settings))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
@given(texts_that_start_alike())
def test_the_ids_are_those_of_the_whole_text(kind, texts):
    encode = encoder(kind)
    memo = TokenMemo(encode, is_byte_pair=kind != "unigram")
    assert [memo(text) for text in texts * 2] == [encode(text) for text in texts * 2]


def test_a_shared_start_is_tokenised_once():
    lengths = []
    memo = TokenMemo(lambda text: lengths.append(len(text)) or encoder("byte-level")(text), True)
    start = "Note: sea wind 1234\n###\n" * 400
    for index in range(50):
        memo(f"{start}Note: {index}")
    assert sum(length > 500 for length in lengths) == 1

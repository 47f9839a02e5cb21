"""Tiny real models, and a scripted one whose correct answers are known."""

import random
import re
import zlib
from functools import cache

import tokenizers
import torch
import transformers
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

from lm_eval_icl_select.selection.reference_requests import REFERENCE_DOC_ID
from tests.support.toy import LABELS, toy_rows

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
VOCABULARY = 330


@cache
def _trained():
    core = tokenizers.ByteLevelBPETokenizer()
    texts = [
        f"Note: {row_noise['text']}\nKind: {LABELS[row_noise['label']]}"
        for row_noise in toy_rows("train", 60)
    ]
    core.train_from_iterator(texts, VOCABULARY, special_tokens=["</s>"], show_progress=False)
    return core.to_str()


def tiny_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained()),
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(model_type="llama", seed=0, attention=None, **settings):
    config = transformers.AutoConfig.for_model(
        model_type,
        **{
            "vocab_size": VOCABULARY,
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "intermediate_size": 64,
            "max_position_embeddings": 512,
            # Large weights, so that a token attending to the wrong position shows.
            "initializer_range": 0.3,
            "pad_token_id": 0,
            "bos_token_id": 0,
            "eos_token_id": 0,
            **settings,
        },
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def in_memory(model, backend=HFLM, **arguments):
    return backend(model, tokenizer=tiny_tokenizer(), **arguments)


def save_tiny(folder, seed=0, **settings):
    tiny_model(seed=seed, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_encoder(folder):
    """sentence-transformers adds mean pooling to any plain encoder."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    return str(folder)


class ScriptedLM(LM):
    """Correct with a probability that each example in the prompt moves by its planted effect."""

    def __init__(self, effects=None, pretrained="scripted", max_length=4096):
        super().__init__()
        self.effects = effects or {}
        self.pretrained = pretrained
        self.max_length = max_length
        self.calls = []
        self.reference_calls = 0

    def tok_encode(self, text):
        return [zlib.crc32(word.encode()) for word in text.split()]

    def loglikelihood(self, requests):
        self.note(requests, [request.args for request in requests])
        return [(self.answer(*request.args, request.doc), False) for request in requests]

    def note(self, requests, call):
        """The few requests by which it is recognised are counted apart."""
        if requests[0].doc_id == REFERENCE_DOC_ID:
            self.reference_calls += 1
        else:
            self.calls.append(call)

    def answer(self, context, choice, doc):
        if not context:
            return -0.1 * zlib.crc32(choice.encode()).bit_count()
        shots = re.findall(r"Note: (.*)\nKind: \w", context)
        chance = 0.5 + sum(self.effects.get(text, 0) for text in shots)
        noise = zlib.crc32(context.encode()) / 2**32
        favoured = (choice.strip() == LABELS[doc["label"]]) == (noise < chance)
        return -1 - noise if favoured else -3.0

    @property
    def contexts(self):
        return [context for call in self.calls for context, _ in call]

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError

    def generate_until(self, requests):
        raise NotImplementedError


class BiasedLM(ScriptedLM):
    """Each example pulls towards its own label, the last most, and some sharpen every answer."""

    def __init__(self, sharp=(), fail_at=None, fault=KeyboardInterrupt):
        super().__init__()
        self.sharp, self.fail_at, self.fault = set(sharp), fail_at, fault

    def loglikelihood(self, requests):
        answers = super().loglikelihood(requests)
        if len(self.calls) == self.fail_at:
            raise self.fault
        return answers

    def answer(self, context, choice, doc):
        shots = re.findall(r"Note: (.*)\nKind: +(\w+)", context)
        label_bias = sum(
            position for position, (_, label) in enumerate(shots, 1) if label == choice.strip()
        )
        signal = 0.3 + sum(text in self.sharp for text, _ in shots)
        row_noise, context_noise = (
            random.Random(f"{text} {choice}").gauss(0, 1) for text in (doc["text"], context)
        )
        is_correct = choice.strip() == LABELS[doc["label"]]
        return -20 + 0.6 * label_bias + signal * is_correct + 0.7 * row_noise + 0.1 * context_noise

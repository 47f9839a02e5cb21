"""A backend's window, and what requests cost on it."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_icl_select.backends.loading import is_hugging_face
from lm_eval_icl_select.engine.plan import count_distinct_tokens

_TOKENIZER_LOGGER = logging.getLogger("transformers.tokenization_utils_base")


def tokenizer_of(lm: LM) -> Callable[[str], Sequence[int]] | None:
    encode = getattr(lm, "token_ids", None) or getattr(lm, "tok_encode", None)
    if encode is None or not getattr(lm, "tokenizer_backend", True):
        return None
    return partial(_encode_quietly, encode)


def _encode_quietly(encode: Callable[[str], Sequence[int]], text: str) -> Sequence[int]:
    """transformers warns of a text too long for the model. We measure it so as not to send it."""
    chatty = _TOKENIZER_LOGGER
    was_disabled, chatty.disabled = chatty.disabled, True
    try:
        return encode(text)
    finally:
        chatty.disabled = was_disabled


def answer_length(lm: LM, text: str) -> int:
    """How many tokens of `text` are scored after an empty context. Words, with no tokenizer."""
    encode = tokenizer_of(lm)
    if encode and isinstance(lm, TemplateLM):
        return len(lm.tok_encode(text, add_special_tokens=False))
    return len(encode(text) if encode else text.split())


def token_limit(lm: LM) -> int | None:
    """The longest prompt, with its answer, that the backend takes without cutting it."""
    window = getattr(lm, "max_length", None)
    if not isinstance(window, int) or tokenizer_of(lm) is None:
        return None
    if is_hugging_face(lm):
        # A causal model is never fed the answer's last token.
        return window + 1 if lm.backend == "causal" else window
    # Servers generate one token. The API backends have subtracted it already.
    return window if hasattr(lm, "base_url") else window - 1


def generation_limit(lm: LM, generation_kwargs: Mapping[str, Any]) -> int:
    """The longest prompt that leaves room for the longest answer."""
    settings = normalize_gen_kwargs(dict(generation_kwargs), getattr(lm, "max_gen_toks", 256))
    return int(lm.max_length - settings["max_gen_toks"])


def remembering_tokens(lm: LM) -> AbstractContextManager[None]:
    """Within this, `hf-shared` tokenises each text once."""
    return getattr(lm, "remembering_tokens", nullcontext)()


def estimate_tokens(requests: Sequence[Instance]) -> int:
    """A rough count for a backend with no tokenizer, at four characters to a token."""

    def characters(request: Instance) -> int:
        texts = (part for part in request.args if not isinstance(part, dict))
        return sum(len(str(text)) for text in texts) * int(request.repeats)

    return sum(map(characters, requests)) // 4


def count_tokens(lm: LM, requests: Sequence[Instance]) -> int:
    """What the requests cost. With `hf-shared`, a shared prefix counts once."""
    encode = tokenizer_of(lm)
    if encode is None:
        return 0
    if requests[0].request_type == "generate_until":
        texts = (one for one in requests if isinstance(one.args[0], str))
        return sum(len(encode(one.args[0])) * one.repeats for one in texts)
    inputs = [encode("".join(one.args))[:-1] for one in requests]
    if not is_hugging_face(lm):
        return sum(map(len, inputs)) + sum(not one.args[0] for one in requests)
    arrays = [array("i", ids) for ids in inputs]
    for ids, request in zip(arrays, requests, strict=True):
        if not request.args[0]:
            ids.insert(0, -1)  # An empty context is given as one token.
    if hasattr(lm, "shares_prefixes") and lm.shares_prefixes():
        return count_distinct_tokens(arrays)
    distinct = {ids.tobytes(): ids for ids in arrays}.values()
    return sum(map(len, distinct if lm.logits_cache else arrays))

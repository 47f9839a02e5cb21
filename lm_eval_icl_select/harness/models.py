"""Load any of the harness's backends, and learn its window and what requests cost on it.

This file sets `_rank` and `_world_size`, private names of lm-eval.
"""

from __future__ import annotations

import copy
import logging
import sys
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CachingLM, TemplateLM
from lm_eval.api.registry import model_registry
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_icl_select.credentials import redact
from lm_eval_icl_select.engine.plan import count_distinct_tokens
from lm_eval_icl_select.errors import IclSelectError, ModelError, UsageError
from lm_eval_icl_select.harness.registration import register
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.shell import ModelSpec

_TOKENIZER_LOGGER = logging.getLogger("transformers.tokenization_utils_base")
_BATCHING_THEMSELVES = ("vllm", "sglang")
_SERVED = ("local-completions", "local-chat-completions")
# lm-eval's waits between eight tries add up to half a minute, which outlasts a quick restart.
_TRIES = 8
_CONCURRENT = 16
_HUGGING_FACE = ("hf", "hf-auto", "huggingface", "hf-shared")


def with_defaults(spec: ModelSpec) -> ModelSpec:
    """For `hf`, choose the best device present, and float32 if that is a CPU.

    For other backends, send enough at once to keep them busy.
    """
    if spec.model in _SERVED:
        # lm-eval's concurrent client refuses a URL with a login in it.
        has_login = "@" in urlsplit(str(spec.model_args.get("base_url"))).netloc
        defaults = {"num_concurrent": 1 if has_login else _CONCURRENT, "max_retries": _TRIES}
        return replace(spec, model_args={**defaults, **spec.model_args})
    if spec.model in _BATCHING_THEMSELVES and "batch_size" not in spec.model_args:
        return replace(spec, batch_size=spec.batch_size or "auto")
    if spec.model not in _HUGGING_FACE:
        return spec
    import torch

    if "pretrained" not in spec.model_args:
        raise UsageError("Name the model, as in --model_args pretrained=gpt2.")
    if "device_map" in spec.model_args and torch.cuda.is_available():
        # Without this, lm-eval drops the map.
        spec = replace(spec, model_args={"parallelize": True, **spec.model_args})
    device = spec.device or spec.model_args.get("device")
    if device is None and not torch.cuda.is_available() and torch.backends.mps.is_available():
        return replace(spec, device="mps")
    on_cpu = device == "cpu" or not (torch.cuda.is_available() or str(device).startswith("mps"))
    if on_cpu and "dtype" not in spec.model_args:
        logger.info("Loading in float32: 16-bit types are slow on most CPUs. Set dtype to change.")
        return replace(spec, model_args={**spec.model_args, "dtype": "float32"})
    return spec


def load_model(model: LM | ModelSpec) -> LM:
    """The backend to score with. `hf` becomes `hf-shared`."""
    if not isinstance(model, ModelSpec):
        # Not through `--use_cache`, whose keys leave out which model answered.
        return _with_shared_prefixes(model.lm if isinstance(model, CachingLM) else model)
    register()
    if model.model not in model_registry:
        raise UsageError(
            f"Unknown --model {model.model!r}. Name a backend, such as hf, vllm or "
            "local-completions, and give the model as --model_args pretrained=NAME."
        )
    # As in lm_eval, `hf` takes "cuda" to mean a GPU if there is one.
    device = model.device or ("cuda:0" if model.model in _HUGGING_FACE else None)
    flags = {"device": device, "batch_size": model.batch_size}
    arguments = {name: value for name, value in flags.items() if value is not None}
    with backend_errors("Cannot load the model", "Check --model_args.", model.model_args):
        backend = model_registry.get(model.model)
        return _with_shared_prefixes(backend.create_from_arg_obj({**arguments, **model.model_args}))


def check_one_each(spec: ModelSpec) -> None:
    """Refuse a model that several processes cannot each have a copy of."""
    if "tp_plan" in spec.model_args:
        raise UsageError(
            "tp_plan makes all processes one model, and here each runs a model of its own. "
            "For a model that needs several GPUs, set parallelize=True instead."
        )
    if spec.model in _BATCHING_THEMSELVES:
        raise UsageError(
            f"{spec.model} spreads itself over the GPUs. Start one process, and set its parallel "
            "sizes in --model_args."
        )


def seed_sampling(seed: int) -> None:
    """So that what is sampled does not depend on what this process did before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def alone(lm: LM) -> LM:
    """A backend that takes itself for the only process, so that lm-eval gives it every row."""
    if lm.world_size == 1:
        return lm
    own = copy.copy(lm)
    own._rank, own._world_size = 0, 1
    return own


def is_hugging_face(lm: LM) -> bool:
    # Importing the backend only to ask this would load torch.
    module = sys.modules.get("lm_eval.models.huggingface")
    return module is not None and isinstance(lm, module.HFLM)


def tokeniser(lm: LM) -> Callable[[str], Sequence[int]] | None:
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
    encode = tokeniser(lm)
    if encode and isinstance(lm, TemplateLM):
        return len(lm.tok_encode(text, add_special_tokens=False))
    return len(encode(text) if encode else text.split())


def token_limit(lm: LM) -> int | None:
    """The longest prompt, with its answer, that the backend takes without cutting it."""
    window = getattr(lm, "max_length", None)
    if not isinstance(window, int) or tokeniser(lm) is None:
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


def count_tokens(lm: LM, requests: Sequence[Instance]) -> int:
    """What the requests cost. With `hf-shared`, a shared prefix counts once."""
    encode = tokeniser(lm)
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


@contextmanager
def backend_errors(what: str, next_step: str, model_args: Mapping[str, Any]) -> Iterator[None]:
    """Backends raise anything, and their messages may quote a URL or a key."""

    def without_secrets(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage(), model_args), ()
        return True

    # It logs each failed request, headers and all.
    api_logger = logging.getLogger("lm_eval.models.api_models")
    api_logger.addFilter(without_secrets)
    try:
        yield
    except IclSelectError:
        raise
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}", model_args)
        raise ModelError(f"{what}. {cause}\n{next_step}") from None
    finally:
        api_logger.removeFilter(without_secrets)


def _with_shared_prefixes(lm: LM) -> LM:
    # A subclass may compute something else, so it keeps its own path.
    if is_hugging_face(lm) and type(lm).__module__ == "lm_eval.models.huggingface":
        from lm_eval_icl_select.engine.backend import SharedPrefixLM

        return SharedPrefixLM.around(lm)
    return lm

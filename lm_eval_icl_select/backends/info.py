"""`BackendInfo`: what an lm-eval `LM` can do, and what its requests cost.

`backend_info` is the one place that asks what kind of backend an `LM` is.
"""

from __future__ import annotations

import hashlib
import logging
import sys
from array import array
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_icl_select._util.hashing import digest

_TOKENIZER_LOGGER = logging.getLogger("transformers.tokenization_utils_base")
_HOSTED_BACKENDS = ("lm_eval.models.ibm_watsonx_ai",)
_NUMERIC_OPTIONS = ("mixed_precision_dtype", "softmax_dtype", "quantization", "kv_cache_dtype")
# Keys of a model's config and of its generation config that do not change its answers.
_IGNORED_CONFIG = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
_IGNORED_GENERATION = ("transformers_version", "_from_model_config", "use_cache", "pad_token_id")
_SAMPLED_PER_TENSOR = 4096


@dataclass(frozen=True)
class BackendInfo:
    """A description of an `LM`. This base class fits vLLM, SGLang and users' own classes."""

    lm: Any
    """None for an export without a model, which then has no tokenizer and no token limit."""
    is_hugging_face = False
    is_server = False

    @property
    def is_remote(self) -> bool:
        """Whether requests go to a server or a hosted API, and so may cost money."""
        has_client = hasattr(self.lm, "api_url") or hasattr(self.lm, "client")
        return self.is_server or has_client or type(self.lm).__module__ in _HOSTED_BACKENDS

    @property
    def is_metered(self) -> bool:
        """Whether tokens are billed or estimated as requests are sent, and not known before."""
        return self.is_remote or not self.has_tokenizer

    @property
    def runs_named_weights(self) -> bool:
        """False for a server or a user's class, which need not run the weights that it names."""
        is_known_class = type(self.lm).__module__.startswith(("lm_eval.", "lm_eval_icl_select."))
        return is_known_class and not self.is_remote

    @property
    def in_memory_name(self) -> str | None:
        """The name of a model that was passed as an object, and not loaded from files."""
        return None

    @property
    def arguments(self) -> dict[str, Any]:
        """The backend's constructor arguments.

        `hf` and the API backends keep them as attributes, and vLLM and SGLang in a dict.
        """
        model_args = getattr(self.lm, "model_args", None)
        return {**vars(self.lm), **(model_args if isinstance(model_args, dict) else {})}

    @property
    def dtype(self) -> str | None:
        dtype = self.arguments.get("dtype")
        return str(dtype).removeprefix("torch.") if dtype else None

    def numeric_settings(self) -> dict[str, Any]:
        """Return the settings, such as dtype, that change the numbers of the same model."""
        arguments = self.arguments
        options = {name: str(arguments[name]) for name in _NUMERIC_OPTIONS if arguments.get(name)}
        return {"dtype": self.dtype, **options}

    def generation_defaults(self) -> dict[str, Any]:
        """Return the checkpoint's own generation settings, such as a repetition penalty."""
        return {}

    def hash_loaded_weights(self, signs_only: bool) -> str | None:
        """Return a hash of a sample of the weights in memory, or None if they cannot be read.

        With `signs_only`, the hash survives a cast to another float type, but not training.
        """
        return None

    @cached_property
    def has_tokenizer(self) -> bool:
        can_encode = callable(getattr(self.lm, "tok_encode", None))
        return can_encode and bool(getattr(self.lm, "tokenizer_backend", True))

    def encode(self, text: str) -> Sequence[int]:
        """Return the token ids of a prompt. Call it only if `has_tokenizer`."""
        # transformers warns of a text too long for the model. We measure it so as not to send it.
        was_disabled, _TOKENIZER_LOGGER.disabled = _TOKENIZER_LOGGER.disabled, True
        try:
            return cast("Sequence[int]", getattr(self.lm, "token_ids", self.lm.tok_encode)(text))
        finally:
            _TOKENIZER_LOGGER.disabled = was_disabled

    def encode_joined(self, start: str, end: str) -> list[int]:
        """Return the ids of `start + end`, which is quick if many texts have the same `end`."""
        joined = getattr(self.lm, "joined_token_ids", None)
        return list(joined(start, end) if joined else self.encode(start + end))

    def caching_tokens(self) -> AbstractContextManager[None]:
        """Return a context manager in which `hf-shared` tokenises each text only once."""
        return getattr(self.lm, "caching_tokens", nullcontext)()

    def answer_length(self, text: str) -> int:
        """Count the tokens of `text` as an answer to an empty context. Words, if no tokenizer."""
        if not self.has_tokenizer:
            return len(text.split())
        if isinstance(self.lm, TemplateLM):
            return len(self.lm.tok_encode(text, add_special_tokens=False))
        return len(self.encode(text))

    @cached_property
    def token_limit(self) -> int | None:
        """The longest prompt, with its answer, that the backend takes without cutting it."""
        limit = getattr(self.lm, "max_length", None)
        return self._token_limit(limit) if isinstance(limit, int) and self.has_tokenizer else None

    def generation_limit(self, generation_kwargs: Mapping[str, Any]) -> int:
        """Return the longest prompt that leaves room for the longest generated answer."""
        default = getattr(self.lm, "max_gen_toks", 256)
        settings = normalize_gen_kwargs(dict(generation_kwargs), default)
        return int(self.lm.max_length - settings["max_gen_toks"])

    @property
    def shares_generation(self) -> bool:
        """Whether a prefix that several generation requests share is computed once."""
        return False

    def count_tokens(self, requests: Sequence[Instance], whole_prompts: bool = False) -> int:
        """Count the prompt tokens that the model computes for `requests`. 0 if no tokenizer.

        With `whole_prompts`, every generation request counts in full, whatever is shared.
        """
        if not self.has_tokenizer:
            return 0
        if requests[0].request_type == "generate_until":
            as_text = (request for request in requests if isinstance(request.args[0], str))
            prompts = [self.encode(r.args[0]) for r in as_text for _ in range(r.repeats)]
            if self.shares_generation and not whole_prompts:
                return int(self.lm.shared_prompt_tokens(prompts))
            return sum(map(len, prompts))
        return self._computed_tokens(requests)

    def _input_ids(self, request: Instance) -> Sequence[int]:
        ids = self.encode("".join(request.args))[:-1]  # The last token is only predicted.
        return ids if request.args[0] else [-1, *ids]  # An empty context is given as one token.

    def _token_limit(self, max_length: int) -> int:
        return max_length - 1  # An inference engine generates one token for every request.

    def _computed_tokens(self, requests: Sequence[Instance]) -> int:
        return sum(map(len, map(self._input_ids, requests)))


class _ServerInfo(BackendInfo):
    """An API backend, such as `local-completions`."""

    is_server = True

    def _token_limit(self, max_length: int) -> int:
        return max_length  # These backends have already subtracted the generated token.


class _HuggingFaceInfo(BackendInfo):
    """`hf`, `hf-shared` or another subclass of `HFLM`."""

    is_hugging_face = True

    @property
    def in_memory_name(self) -> str | None:
        if isinstance(self.lm.pretrained, str):
            return None
        return str(self.lm.config.name_or_path or type(self.lm.model).__name__)

    @property
    def dtype(self) -> str | None:
        dtype = getattr(self.lm.model, "dtype", None)
        return str(dtype).removeprefix("torch.") if dtype else super().dtype

    def numeric_settings(self) -> dict[str, Any]:
        settings, config = super().numeric_settings(), self.lm.model.config.to_diff_dict()
        settings["config"] = digest({k: v for k, v in config.items() if k not in _IGNORED_CONFIG})
        if self.in_memory_name:
            settings["values"] = str(self.hash_loaded_weights(signs_only=False))
        # A subclass may compute something else, whether or not it shares prefixes.
        if not self._is_shared_backend or self.lm.stock_class:
            settings["backend"] = type(self.lm).__name__
        return settings

    def generation_defaults(self) -> dict[str, Any]:
        config = getattr(self.lm.model, "generation_config", None)
        if config is None:
            return {}
        implied = type(config).from_model_config(self.lm.model.config).to_diff_dict()
        differing = {k: v for k, v in config.to_diff_dict().items() if implied.get(k) != v}
        return {k: v for k, v in differing.items() if k not in _IGNORED_GENERATION}

    def hash_loaded_weights(self, signs_only: bool) -> str | None:
        import torch

        model = self.lm.model
        if not isinstance(model, torch.nn.Module) or getattr(model, "is_quantized", False):
            return None
        hashes = []
        for weight in model.parameters():
            if weight.is_meta or type(weight.data) is not torch.Tensor:
                return None  # Offloaded, or spread over processes.
            values = weight.detach().flatten()
            sample = values[:: max(1, len(values) // _SAMPLED_PER_TENSOR) | 1].cpu().float()
            sample = sample.signbit() if signs_only else sample
            hashes.append(hashlib.sha256(sample.numpy().tobytes()).hexdigest())
        # Sorted, because the order of parameters is up to each release of transformers.
        return digest(sorted(hashes))

    @property
    def _is_shared_backend(self) -> bool:
        return hasattr(self.lm, "shares_prefixes")

    def _token_limit(self, max_length: int) -> int:
        # A causal model is never fed the answer's last token.
        return max_length + 1 if self.lm.backend == "causal" else max_length

    @property
    def shares_generation(self) -> bool:
        return self._is_shared_backend and self.lm.generation_method() is not None

    def _computed_tokens(self, requests: Sequence[Instance]) -> int:
        if self._is_shared_backend and (count := self.lm.shared_tokens(requests)) is not None:
            return int(count)
        arrays = [array("i", self._input_ids(request)) for request in requests]
        distinct = {ids.tobytes(): ids for ids in arrays}.values()
        return sum(map(len, distinct if self.lm.logits_cache else arrays))


def backend_info(lm: Any) -> BackendInfo:
    """Describe `lm`."""
    # Importing the Hugging Face backend only to ask this would load torch.
    module = sys.modules.get("lm_eval.models.huggingface")
    if module is not None and isinstance(lm, module.HFLM):
        return _HuggingFaceInfo(lm)
    return _ServerInfo(lm) if hasattr(lm, "base_url") else BackendInfo(lm)

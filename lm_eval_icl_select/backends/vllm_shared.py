"""`--model vllm-shared`: lm-eval's stock `vllm` backend, with vLLM's prefix cache in use.

This file calls `_parse_logprobs`, a private name of lm-eval.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.vllm_causallms import VLLM
from vllm import SamplingParams, TokensPrompt
from vllm.platforms import current_platform

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.prefix_cache import (
    OnAnswers,
    PrefixCacheLM,
    Route,
    UnsupportedRequestError,
)
from lm_eval_icl_select.backends.registry import refuse_data_parallel
from lm_eval_icl_select.engine.plan import Result, TokenIds
from lm_eval_icl_select.engine.vllm_plan import Path, Trie

_FIRST_WITH_TRIE, _FIRST_WITH_TAIL = (0, 20), (0, 34)
# The smallest that vLLM's CPU attention takes. Its default of 128 leaves more tokens uncached.
_CPU_BLOCK_SIZE = 32
# vLLM holds every prompt of a call in memory, with the hashes of its blocks.
_PROMPT_TOKENS_PER_CALL = 1_000_000


class SharedVLLM(PrefixCacheLM, VLLM):
    """A `VLLM` whose log-likelihood requests read vLLM's prefix cache.

    It takes the arguments of `vllm`. Generation and rolling log-likelihood are unchanged.
    """

    stock_name = "vllm"
    computed_tokens = 0
    """The prompt tokens that vLLM has computed for the trie and tail routes, by its own count."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse_data_parallel(kwargs)
        if current_platform.is_cpu():
            kwargs.setdefault("block_size", _CPU_BLOCK_SIZE)
        super().__init__(*args, **kwargs)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Result]:
        before, results = self.computed_tokens, super().loglikelihood(requests, disable_tqdm)
        if (computed := self.computed_tokens - before) and not disable_tqdm:
            logger.info(f"vLLM computed {computed:,} tokens for the requests that used its cache.")
        return results

    def _offered(self) -> list[Route]:
        installed = version("vllm")
        release = tuple(map(int, re.findall(r"\d+", installed)[:2]))
        if release < _FIRST_WITH_TRIE:
            raise UnsupportedRequestError(f"it needs vLLM 0.20 or later, and this is {installed}")
        # Earlier versions return unwritten memory for cached tokens, which may pass a trial.
        return ["trie", "tail"] if release >= _FIRST_WITH_TAIL else ["trie"]

    def _block_size(self) -> int | None:
        cache = self.model.llm_engine.vllm_config.cache_config
        if not cache.enable_prefix_caching:
            logger.warning(
                "vLLM's prefix cache is off, so every context is computed in full. If the model "
                "supports it, add enable_prefix_caching=True to --model_args."
            )
            return None
        return int(cache.block_size)

    def _longest_prompt(self) -> int:
        return int(self.max_length) - 1

    def _is_float32(self) -> bool:
        config = self.model.llm_engine.vllm_config
        is_plain = config.cache_config.cache_dtype == "auto"
        # On a GPU, float32 attention may run in TF32, which rounds as float16 does.
        return (
            is_plain and current_platform.is_cpu() and "float32" in str(config.model_config.dtype)
        )

    def _run_tries(self, tries: Sequence[Trie], on_answers: OnAnswers) -> None:
        for batch in _batches(tries):
            queries = [(trie, query) for trie in batch for query in trie.queries]
            outputs = self._generate_one_token(
                [trie.prompt(query) for trie, query in queries],
                [{"logprob_token_ids": query.candidates} for _, query in queries],
            )
            answers = (
                {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}
                for output in outputs
            )
            for trie in batch:
                on_answers(trie, list(islice(answers, len(trie.queries))))

    def _run_tails(self, requests: Sequence[tuple[TokenIds, Path]]) -> list[Result]:
        prompts = [[*context, *targets] for context, targets in requests]
        settings = {"prompt_logprobs": 1, "skip_reading_prefix_cache": False}
        outputs = self._generate_one_token(
            prompts, [{**settings, "prompt_logprob_start": len(ids) - 1} for ids, _ in requests]
        )
        return [
            self._parse_logprobs(prompt, output, len(context))
            for prompt, output, (context, _) in zip(prompts, outputs, requests, strict=True)
        ]

    def _generate_one_token(self, prompts: list[list[int]], settings: list[dict[str, Any]]) -> Any:
        outputs = self.model.generate(
            [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts],
            sampling_params=[
                SamplingParams(temperature=0, max_tokens=1, detokenize=False, **fields)
                for fields in settings
            ],
            use_tqdm=False,
            lora_request=self.lora_request,
        )
        cached = sum(output.num_cached_tokens or 0 for output in outputs)
        self.computed_tokens += sum(map(len, prompts)) - cached
        return outputs


def _batches(tries: Sequence[Trie]) -> Iterator[Sequence[Trie]]:
    """Split the tries into runs of about `_PROMPT_TOKENS_PER_CALL` tokens."""
    start = tokens = 0
    for stop, trie in enumerate(tries, 1):
        tokens += len(trie.context) * len(trie.queries)
        if tokens >= _PROMPT_TOKENS_PER_CALL or stop == len(tries):
            yield tries[start:stop]
            start, tokens = stop, 0

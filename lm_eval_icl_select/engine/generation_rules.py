"""How the next token is chosen and when an answer ends, as `hf` would do it at batch size 1.

The settings come from a request's arguments, lm-eval's defaults and the checkpoint's generation
config. Rather than merge them again, this starts the stock call and takes the logits processors and
stopping criteria that transformers hands to its decoding loop.

This file calls `_model_generate`, a private name of lm-eval.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs
from lm_eval.models.utils_hf import MultiTokenEOSCriteria
from torch import Tensor

from lm_eval_icl_select.engine.decoding import Row
from lm_eval_icl_select.engine.forward import copy_to_device
from lm_eval_icl_select.engine.plan import TokenIds

# These read at most the set of a row's tokens, so one call serves rows of different lengths.
_LENGTH_FREE_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
)
_KNOWN_CRITERIA = (
    transformers.MaxLengthCriteria,
    transformers.EosTokenCriteria,
    MultiTokenEOSCriteria,
)


class UnsupportedError(Exception):
    """The requests need the stock path. The message says why."""


class _StockSetup(NamedTuple):
    config: Any
    processors: Any
    criteria: Any


class GenerationRules:
    """The meaning of one set of generation arguments for one `HFLM`."""

    def __init__(self, lm: Any, gen_kwargs: dict[str, Any]) -> None:
        self._lm = lm
        self._kwargs: dict[str, Any] = dict(normalize_gen_kwargs(gen_kwargs, lm.max_gen_toks))
        eos = lm.tok_decode(lm.eot_token_id, skip_special_tokens=False)
        self.until: list[str] = handle_stop_sequences(self._kwargs.pop("until"), eos=eos)
        self._max_gen_toks: int = self._kwargs.pop("max_gen_toks")
        self.max_prompt_tokens: int = lm.max_length - self._max_gen_toks
        if self.max_prompt_tokens <= 0:
            raise UnsupportedError("max_gen_toks leaves no room for a prompt")
        if unknown := set(self._kwargs) - set(vars(transformers.GenerationConfig())):
            raise UnsupportedError(f"the generation argument {min(unknown)} is set")
        config, self._processors, criteria = self._stock_setup([0])
        _check_reproducible(config, criteria)
        self.samples = bool(config.do_sample)
        self._max_new_tokens: int = config.max_length - 1
        self._is_length_free = "max_length" not in self._kwargs and all(
            type(processor) in _LENGTH_FREE_PROCESSORS for processor in self._processors
        )
        self._row_processors: dict[Row, Any] = {}
        self._eos_ids: set[int] = set()
        self._stops: list[tuple[str, int]] = []
        for criterion in criteria:
            if isinstance(criterion, transformers.EosTokenCriteria):
                self._eos_ids.update(criterion.eos_token_id.flatten().tolist())
            elif isinstance(criterion, MultiTokenEOSCriteria):
                self._stops.append((criterion.sequence, criterion.sequence_id_len))

    def new_row(self, prompt: TokenIds) -> Row:
        """Return the row for a prompt. If it is sampled, its seed comes from torch's generator."""
        seed = int(torch.randint(2**62, (), device="cpu")) if self.samples else 0
        if self._is_length_free:
            return Row(prompt, self._max_new_tokens, seed)
        config, processors, _ = self._stock_setup(prompt)
        row = Row(prompt, config.max_length - len(prompt), seed)
        self._row_processors[row] = processors
        return row

    def choose(self, rows: Sequence[Row], logits: Tensor) -> list[int]:
        """Return each row's next token, given its logits, [rows, vocab_size]."""
        scores = logits.to(self._lm.device, torch.float32)
        if self._processors:
            history = copy_to_device(_history(rows), scores.device)
            if self._is_length_free:
                scores = self._processors(history, scores)
            else:
                for index, row in enumerate(rows):
                    ids = history[index, None, -len(row.prompt) - len(row.answer) :]
                    scores[index] = self._row_processors[row](ids, scores[index, None])[0]
        if self.samples:
            return _sample(rows, scores)
        # On a CPU, numpy's argmax is ten times as fast as torch's.
        return list((scores.numpy() if scores.is_cpu else scores).argmax(-1).tolist())

    def has_stopped(self, row: Row) -> bool:
        """Whether the answer ends with an EOS token, or its last tokens hold a stop sequence."""
        if row.answer[-1] in self._eos_ids:
            return True
        lengths = {length for _, length in self._stops}
        tails = {length: self._lm.tokenizer.decode(row.answer[-length:]) for length in lengths}
        return any(stop in tails[length] for stop, length in self._stops)

    def generate(self, prompt: Sequence[int], **extra: Any) -> Any:
        """Make the stock call for one prompt, with more arguments for transformers' `generate`."""
        context = torch.tensor([list(prompt)], device=self._lm.device)
        kwargs = {"max_length": len(prompt) + self._max_gen_toks, **self._kwargs, **extra}
        mask = torch.ones_like(context)
        return self._lm._model_generate(context, stop=self.until, attention_mask=mask, **kwargs)

    def _stock_setup(self, prompt: Sequence[int]) -> _StockSetup:
        try:
            setup = self.generate(prompt, custom_generate=_return_setup)
        except Exception as error:  # If the arguments are at fault, the stock path will say how.
            raise UnsupportedError(f"preparing it raised {type(error).__name__}") from error
        if not isinstance(setup, _StockSetup):
            raise UnsupportedError("the model has a generation loop of its own")
        return setup


def _return_setup(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> _StockSetup:
    """Stand in for transformers' decoding loop."""
    return _StockSetup(generation_config, logits_processor, stopping_criteria)


def _check_reproducible(config: Any, criteria: Any) -> None:
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise UnsupportedError(f"it uses {mode.replace('_', ' ')}")
    is_set = {
        "num_return_sequences": config.num_return_sequences not in (None, 1),
        "guidance_scale": config.guidance_scale not in (None, 1),
        "cache_implementation": "quantized" in (config.cache_implementation or ""),
        "token_healing": config.token_healing,
        "watermarking_config": config.watermarking_config,
    }
    for name in filter(is_set.get, is_set):
        raise UnsupportedError(f"{name} is set")
    for criterion in criteria:
        if type(criterion) not in _KNOWN_CRITERIA:
            raise UnsupportedError(f"it stops by {type(criterion).__name__}")


def _history(rows: Sequence[Row]) -> Tensor:
    """Return each row's prompt and answer, padded on the left with its first token."""
    width = max(len(row.prompt) + len(row.answer) for row in rows)
    history = np.empty((len(rows), width), np.int64)
    for padded, row in zip(history, rows, strict=True):
        end = width - len(row.answer)
        start = end - len(row.prompt)
        padded[:start], padded[start:end], padded[end:] = row.prompt[0], row.prompt, row.answer
    return torch.from_numpy(history)


def _sample(rows: Sequence[Row], scores: Tensor) -> list[int]:
    """Sample by inverse transform, so that a row's draws do not depend on the rest of the batch."""
    dtype = torch.float32 if scores.is_mps else torch.float64
    draws = [[1 - Random(row.seed + len(row.answer)).random()] for row in rows]
    uniform = copy_to_device(torch.tensor(draws, dtype=dtype), scores.device)
    cumulative = scores.softmax(-1).cumsum(-1, dtype=dtype)
    total = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, uniform * total).masked_fill_(total.isnan(), -1)
    chosen: list[int] = tokens[:, 0].tolist()
    if -1 in chosen:
        raise RuntimeError("Cannot sample, because the logits hold NaN. Try dtype=float32.")
    return chosen

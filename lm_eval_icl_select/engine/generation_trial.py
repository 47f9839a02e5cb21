"""Choosing how a model generates, by comparing each method's logits with those of `generate`.

As in `trial`, the model's twin tests the architecture in float32 and past every window, and a few
short prompts on the real model test what the twin lacks.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from random import Random
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lm_eval_icl_select.engine import decoding, generation_copying, support, trial, twin
from lm_eval_icl_select.engine.decoding import Limits, Row
from lm_eval_icl_select.engine.decoding_plan import PrefixGroup
from lm_eval_icl_select.engine.plan import TokenIds

Method = Literal["batch", "copy"]
"""`decoding`, or `generation_copying`."""


class _Shape(NamedTuple):
    """The lengths of a probe's prefix, of each row's own tokens, and of the answers."""

    prefix: int
    own: tuple[int, ...]
    answer: int


_SHORT_SHAPE = _Shape(3, (3, 1), 2)
# In the first, the prefix leaves a twin's window during the answers. The second starts past it.
_LONG_SHAPES = (_Shape(5, (3, 1), twin.WINDOW + 2), _Shape(26, (17, 4, 1), 3))


def choose_method(
    model: Any,
    methods: Sequence[Method],
    computing: Callable[[], AbstractContextManager[None]],
    dtype: torch.dtype,
) -> Method | None:
    """Return the first of `methods` that is exact, and leave the global random state as it was."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), trial.silence():
        torch.default_generator.manual_seed(0)
        twin_probes = _twin_probes(model)
        shapes = [_SHORT_SHAPE] if twin_probes else _LONG_SHAPES
        if not twin_probes and (support.sliding_window(model) or dtype.itemsize < 4):
            # A short trial cannot vouch for batches here. Copying runs the model's own attention.
            methods = [method for method in methods if method == "copy"]
        for method in methods:
            with suppress(Exception):  # Whatever the cause, the method is not for this model.
                if all(probe.passes(method, torch.float32) for probe in twin_probes):
                    with computing():
                        if all(_Probe(model, shape).passes(method, dtype) for shape in shapes):
                            return method
    return None


class _Probe:
    """Random prompts with a common prefix, and the tokens and logits that `generate` gives them."""

    def __init__(self, model: Any, shape: _Shape) -> None:
        self._model, self._shape = model, shape
        # The first ids are special, and so are the last in a multimodal model.
        rng, ids = Random(0), range(3, min(support.text_config(model).vocab_size, twin.VOCAB_SIZE))
        prefix = rng.choices(ids, k=shape.prefix)
        self._prompts = [array("i", prefix + rng.choices(ids, k=length)) for length in shape.own]
        self._answers, self._logits = zip(*map(self._generate, self._prompts), strict=True)

    def passes(self, method: Method, dtype: torch.dtype) -> bool:
        """Whether the method's log-probabilities are within rounding error at every step."""
        actual = self._batched() if method == "batch" else self._copied()
        shared, stock = (torch.cat(list(x)).float().log_softmax(-1) for x in (actual, self._logits))
        errors = (shared.to(stock.device) - stock).abs().masked_fill(stock.isinf(), 0).mean(-1)
        return float(errors.max()) <= trial.tolerance(dtype, 1, 0) / 4

    def _generate(self, prompt: TokenIds, **extra: Any) -> tuple[list[int], Tensor]:
        ids = torch.tensor([list(prompt)], device=self._model.device)
        output = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self._shape.answer,
            min_new_tokens=self._shape.answer,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
            **extra,
        )
        return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)

    def _batched(self) -> Iterator[Tensor]:
        rows = [Row(p, len(answer)) for p, answer in zip(self._prompts, self._answers, strict=True)]
        seen: dict[Row, list[Tensor]] = {row: [] for row in rows}

        def follow_stock(running: Sequence[Row], logits: Tensor) -> list[int]:
            for row, row_logits in zip(running, logits, strict=True):
                seen[row].append(row_logits)
            return [self._answers[rows.index(row)][len(row.answer)] for row in running]

        group = PrefixGroup(self._shape.prefix, list(range(len(rows))))
        limits = Limits(max_rows=len(rows), step_tokens=8, cached_tokens=1024)
        list(decoding.decode(self._model, rows, [group], limits, follow_stock, lambda row: False))
        return map(torch.stack, seen.values())

    def _copied(self) -> Iterator[Tensor]:
        resume = generation_copying.run_prefix(self._model, self._prompts[0][: self._shape.prefix])
        for prompt, answer in zip(self._prompts, self._answers, strict=True):
            whole = [*prompt, *answer]

            def follow_stock(_: int, ids: Tensor, whole: list[int] = whole) -> list[int]:
                return [whole[len(ids)]]

            yield self._generate(prompt, prefix_allowed_tokens_fn=follow_stock, **resume())[1]


def _twin_probes(model: Any) -> list[_Probe]:
    """Return the probes of the first twin that can be built and run, or none."""
    base, attention = support.base_model(model), support.attention_with_masks(model)
    for config in twin.twin_configs(base.config):
        with suppress(Exception):  # The architecture rejects these sizes.
            small = twin.build_twin(type(base), config, attention)
            return [_Probe(small, shape) for shape in _LONG_SHAPES]
    return []

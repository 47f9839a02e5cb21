"""Choosing how a model shares prefixes, by testing its behaviour.

A method must give the answers of plain forward passes twice. The model's twin tests the
architecture, in float32 and past every window. A few short prompts on the real model then test what
the twin lacks: adapters, hooks, quantisation and the device's kernels.
"""

from __future__ import annotations

import logging
import math
import random
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm_eval_icl_select.engine import copying, forward, support, twin
from lm_eval_icl_select.engine.copying import CopyOptions
from lm_eval_icl_select.engine.forward import TreeOptions
from lm_eval_icl_select.engine.plan import RequestGroup, TokenRequest

Method = TreeOptions | CopyOptions
"""A way to share prefixes: the tree or the copy method, with its options."""

_FLOAT32_TOLERANCE = 1e-3
_TWIN_TOLERANCE = 2e-4
_DAMPINGS = 4
_TARGETS = 4
# The fastest first.
_TREE_METHODS = [TreeOptions(*flags) for flags in product((True, False), repeat=2)]
_COPY_METHODS = [
    # First, because a multimodal model may otherwise add offsets left over from an earlier call.
    CopyOptions(passes_positions=True),
    CopyOptions(),
    CopyOptions(is_stepwise=True),
]


class _Shape(NamedTuple):
    """The lengths of a probe's prefix, of its longer questions and of their longer choice."""

    prefix: int
    question: int
    choice: int


_SHORT = _Shape(3, 3, 4)  # Within the twin's window, where the tree method takes shortcuts.
_LONG = _Shape(22, 18, 6)  # Both the prefix and a question pass each of the twin's thresholds.


@dataclass(frozen=True)
class Choice:
    """The method that passed, or else the reason that none did."""

    method: Method | None
    reason: str | None = None


class ModelCalls(NamedTuple):
    """How a backend calls its model."""

    stock_logits: Callable[[Tensor], Tensor]
    """The logits that `hf` computes: from [rows, tokens] to [rows, tokens, vocab_size]."""
    computing: Callable[[], AbstractContextManager[None]]
    vocab_size: int
    dtype: torch.dtype


def choose_method(model: Any, real: ModelCalls, allows_tree: bool = True) -> Choice:
    """Return the fastest exact method for a model that `support.why_unsupported` accepts.

    The model and the global random state are left as they were.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad(), silence():
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` would also seed the GPUs.
        if twin_judge := _twin_judge(model):
            judges = [twin_judge, _Judge(model, real, [_SHORT])]
        elif torch.finfo(real.dtype).bits >= 32:
            judges = [_Judge(model, real, [_SHORT, _LONG])]
        else:
            return Choice(None, "no small twin of it can be built, so checking it needs float32")
        trees = _TREE_METHODS if allows_tree and _may_take_tree(model) else []
        methods: list[Method] = [*trees, *_COPY_METHODS]
        faults = []
        for method in methods:
            faults.append(next(filter(None, (judge.fault(method) for judge in judges)), None))
            if faults[-1] is None:
                return Choice(method)
    return Choice(None, f"it takes no prefix tree, and copying its state {faults[len(trees)]}")


def tolerance(dtype: torch.dtype, tokens: int, loglikelihood: float) -> float:
    """Return the error that rounding explains in a log-likelihood of so many tokens."""
    rounding = torch.finfo(dtype).eps * (64 * math.sqrt(tokens) + 4 * abs(loglikelihood))
    return _FLOAT32_TOLERANCE * max(1, tokens / 20) + rounding


class _Reference(NamedTuple):
    """A probe, its log-likelihoods in a plain forward pass, and the error allowed in each."""

    requests: list[TokenRequest]
    expected: list[float]
    limits: list[float]


@dataclass
class _Judge:
    """A model, and the probes on which a method must match its plain forward pass."""

    model: Any
    calls: ModelCalls
    shapes: Sequence[_Shape]
    is_twin: bool = False

    def fault(self, method: Method) -> str | None:
        """Describe how the method fails, or return None if it passes."""
        where = "on a small twin of the model" if self.is_twin else "in a trial run"
        try:
            for requests, expected, limits in self.references:
                with self.calls.computing():
                    actual = self._run(method, requests)
                for (value, _), stock, limit in zip(actual, expected, limits, strict=True):
                    if not abs(value - stock) <= limit:
                        return f"gave {value:.4f} {where}, where hf gives {stock:.4f}"
        except Exception as error:  # If `hf` fails too, the stock path will say so.
            return f"raised {type(error).__name__} {where}"
        return None

    @cached_property
    def references(self) -> list[_Reference]:
        return [self.reference(shape) for shape in self.shapes]

    def reference(self, shape: _Shape) -> _Reference:
        """Answer a probe with one plain forward pass."""
        requests = _probe(shape, self.calls.vocab_size)
        rows = [torch.tensor(request.inputs, device=self.model.device) for request in requests]
        logits = self.calls.stock_logits(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
        at_targets = torch.stack([logits[i, : len(row)][-_TARGETS:] for i, row in enumerate(rows)])
        logprobs = at_targets.float().log_softmax(-1)
        targets = torch.tensor([request.targets for request in requests], device=logprobs.device)
        expected = logprobs.gather(2, targets[..., None]).sum((1, 2)).tolist()
        if not self.is_twin:
            limits = [tolerance(self.calls.dtype, _TARGETS, value) for value in expected]
            return _Reference(requests, expected, limits)
        # Some architectures scale their logits down, and with them a twin's errors.
        spread = float(logprobs.std(-1).median())
        if not spread > 1e-3:
            raise ValueError("The twin's logits are constant or not finite.")
        return _Reference(requests, expected, [1e-5 + _TWIN_TOLERANCE * spread] * len(requests))

    def _run(self, method: Method, requests: list[TokenRequest]) -> list[tuple[float, bool]]:
        groups = list(map(RequestGroup.of, requests))
        if isinstance(method, CopyOptions):
            return copying.loglikelihoods(self.model, groups, 512, min_saving=0, options=method)
        # Several batches, so that the cache is used and pruned.
        size = max(len(request.inputs) for request in requests) // 2 + 8
        return forward.loglikelihoods(self.model, groups, size, options=method)


def _probe(shape: _Shape, vocab_size: int) -> list[TokenRequest]:
    """Return random requests with a common prefix, three questions and two choices for each."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(3, vocab_size) for _ in range(count)]  # The first ids are special.

    # Repeated tokens tie in some sparse attention, which then breaks ties by the call's length.
    prefix = rng.choices(tokens(8), k=shape.prefix)
    # Many models have separate code for a call with one token.
    questions = [prefix + tokens(length) for length in (shape.question, shape.question, 1)]
    rows = [question + tokens(1 + length) for question in questions for length in (1, shape.choice)]
    return [TokenRequest(array("i", row[:-1]), row[-_TARGETS:]) for row in rows]


def _twin_judge(model: Any) -> _Judge | None:
    """Return a judge for the first twin that can be built and run, or None."""
    base = support.base_model(model)
    with suppress(Exception):  # The config is of a kind that cannot be shrunk.
        for config in twin.twin_configs(base.config):
            with suppress(Exception):  # The architecture rejects these sizes.
                attention = support.attention_with_masks(model)
                return _judge_of(twin.build_twin(type(base), config, attention))
    return None


def _judge_of(small: Any) -> _Judge:
    """Return a judge for a twin, which is damped until rounding alone cannot fail a method."""
    calls = ModelCalls(lambda ids: small(ids).logits, nullcontext, twin.VOCAB_SIZE, torch.float32)
    for _ in twin.dampings(small, _DAMPINGS):
        judge = _Judge(small, calls, [_LONG, _SHORT], is_twin=True)
        before = judge.reference(_LONG)
        twin.nudge(small)
        after = judge.references[0]
        if max(map(abs, map(sub, before.expected, after.expected))) < after.limits[0] / 2:
            return judge
    raise ValueError("The twin amplifies rounding too much.")


def _may_take_tree(model: Any) -> bool:
    """False if the trial of the tree method can be skipped, as it has no mask for some layer."""
    kinds = getattr(support.text_config(model), "layer_types", None) or ()
    return set(kinds) <= set(forward.MASKED_LAYER_TYPES) and support.can_take_masks(model)


@contextmanager
def silence() -> Iterator[None]:
    """Hide what the libraries say about odd sizes and failed attempts, which are not the user's."""
    library = logging.getLogger("transformers")
    level = library.level
    library.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        library.setLevel(level)

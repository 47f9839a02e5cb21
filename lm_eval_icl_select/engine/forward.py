"""Run a plan through a transformers model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lm_eval_icl_select.engine.cache import PathCache
from lm_eval_icl_select.engine.plan import Request, Row, plan_rows


@torch.no_grad()
def loglikelihoods(
    model: Any,
    requests: Sequence[Request],
    row_length: int,
    on_row: Callable[[int], object] = lambda tokens: None,
) -> list[tuple[float, bool]]:
    """Each request's summed log-probability, and whether greedy decoding gives its targets."""
    totals = [0.0] * len(requests)
    greedy = [True] * len(requests)
    cache = PathCache(model)
    for row in plan_rows(requests, row_length):
        logprobs, is_best = _run_row(model, row, cache)
        cache.keep(row.keep)
        for read, logprob, best in zip(row.reads, logprobs, is_best, strict=True):
            totals[read.request] += logprob
            greedy[read.request] &= best
        on_row(len(row.tokens))
    return list(zip(totals, greedy, strict=True))


def _run_row(model: Any, row: Row, cache: PathCache) -> tuple[list[float], list[bool]]:
    def tensor(values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=model.device)

    # Some output layers reject an empty input, so a row of pure prefix reads one position too.
    read_nodes = sorted({read.node for read in row.reads}) or [row.start]
    logits = model(
        input_ids=tensor(row.tokens)[None],
        position_ids=tensor(row.positions)[None],
        attention_mask=_ancestor_mask(
            tensor(row.key_nodes), tensor(row.key_ends), len(row.tokens), model.dtype
        ),
        # Calling the output layer ourselves would miss what follows it, such as soft-capping.
        logits_to_keep=tensor([node - row.start for node in read_nodes]),
        **cache.as_arguments(),
    ).logits[0]  # [read nodes, vocabulary]

    place = {node: index for index, node in enumerate(read_nodes)}
    places = tensor([place[read.node] for read in row.reads]).to(logits.device)
    targets = tensor([read.token for read in row.reads]).to(logits.device)
    logprobs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return logprobs[places, targets].tolist(), (logits.argmax(-1)[places] == targets).tolist()


def _ancestor_mask(
    key_nodes: torch.Tensor, key_ends: torch.Tensor, row_length: int, dtype: torch.dtype
) -> torch.Tensor:
    """[1, 1, row, cache + row]. Additive, because eager attention adds a boolean mask as 0 or 1."""
    queries = key_nodes[-row_length:, None]
    hidden = (queries < key_nodes) | (queries >= key_ends)
    mask = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[None, None]

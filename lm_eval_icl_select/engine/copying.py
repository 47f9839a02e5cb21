"""The model runner of the copy method, which needs only the cache that `generate` uses.

So it serves recurrent and hybrid models, and those whose masks or positions follow a token's index.
In tensor shapes, `rows` counts a batch's segments, and `reads` the target tokens read from them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm_eval_icl_select.engine import cache, forward, sizing
from lm_eval_icl_select.engine.copy_plan import Row, build_segments, split_into_batches
from lm_eval_icl_select.engine.plan import RequestGroup, TokenRequest

_TOKENS_PER_ROW = 32  # A row's recurrent state takes memory even if the row is short.


class CopyOptions(NamedTuple):
    """How the model must be called to continue from a copied state."""

    passes_positions: bool = False
    """Most models count positions from their cache, and some add an offset of their own."""
    is_stepwise: bool = False
    """Whether to continue one token at a time. Mamba ignores its state in a longer call."""


@torch.no_grad()
def loglikelihoods(
    model: Any,
    groups: Sequence[RequestGroup],
    max_batch_tokens: int,
    on_batch: Callable[[int], object] = lambda tokens: None,
    *,
    min_saving: int,
    options: CopyOptions,
    softmax_dtype: torch.dtype | None = None,
) -> list[tuple[float, bool]]:
    """Do what `forward.loglikelihoods` does. `min_saving` is that of `build_segments`."""
    requests = [request for group in groups for request in group.requests()]
    runner = _CopyRunner(model, requests, max_batch_tokens, options, softmax_dtype)
    roots = build_segments(
        [request.inputs for request in requests], min_saving, options.is_stepwise
    )
    for tokens in runner.run([Row(0, segment) for segment in roots], start=0, state=None):
        on_batch(tokens)
    return forward.sum_by_request(runner.results, runner.request_indices, len(requests))


class _CopyRunner:
    """The runner for one call, which collects the result of each read and the request it is for."""

    def __init__(
        self,
        model: Any,
        requests: Sequence[TokenRequest],
        max_batch_tokens: int,
        options: CopyOptions,
        softmax_dtype: torch.dtype | None,
    ) -> None:
        self._model, self._requests, self._options = model, requests, options
        self._device, self._softmax_dtype = model.device, softmax_dtype
        self._parameters = cache.forward_parameters(model)
        max_rows = max(max_batch_tokens // _TOKENS_PER_ROW, 1)
        self._limits = max_batch_tokens, sizing.CACHED_PER_NEW_TOKEN * max_batch_tokens, max_rows
        self.results: list[Tensor] = []
        self.request_indices: list[int] = []

    def run(self, rows: Sequence[Row], start: int, state: Any) -> Iterator[int]:
        """Run the rows and their descendants, depth first. Yield each batch's number of tokens."""
        for batch in split_into_batches(rows, start, *self._limits):
            new_state = self._run_batch(batch, start, state)
            yield sum(row.segment.stop - start for row in batch)
            children = [Row(i, s) for i, row in enumerate(batch) for s in row.segment.children]
            yield from self.run(children, batch[0].segment.stop, new_state)
            del new_state  # Before the next batch allocates its own.

    def _run_batch(self, batch: Sequence[Row], start: int, state: Any) -> Any:
        """Run one batch from a copy of `state`. Return the state after it, if that is needed."""
        stop, is_continued = batch[0].segment.stop, bool(batch[0].segment.children)
        token_ids: list[int] = []
        reads: list[tuple[int, int, int]] = []  # A row, a column, and the token predicted there.
        for row, (_, segment) in enumerate(batch):
            own = self._requests[segment.longest].inputs[start : segment.stop]
            token_ids += [*own, *[own[-1]] * (stop - segment.stop)]
            for index in segment.requests:
                inputs, targets = self._requests[index]
                first = len(inputs) - len(targets)
                for position in range(max(first, start), min(len(inputs), segment.stop)):
                    reads.append((row, position - start, targets[position - first]))
                    self.request_indices.append(index)

        # Some output layers reject an empty input, so every batch reads at least one position.
        cells = _numbered({(row, column) for row, column, _ in reads} or {(0, 0)})
        columns = _numbered({column for _, column in cells})
        tokens, parents, kept, cell_rows, cell_columns, indices, targets_read = forward.to_device(
            self._device,
            token_ids,
            [row.parent for row in batch],
            list(columns),
            [row for row, _ in cells],
            [columns[column] for _, column in cells],
            [cells[row, column] for row, column, _ in reads],
            [token for _, _, token in reads],
        )
        if start:
            state = cache.copy_state(state, parents)
        tokens = tokens.view(len(batch), -1)
        if start and self._options.is_stepwise:
            steps = []
            for column, step in enumerate(tokens.split(1, dim=1)):
                logits, state = self._forward(step, start + column, kept.new_zeros(1), state, True)
                if column in columns:
                    steps.append(logits)
            logits = torch.cat(steps, dim=1)
        else:
            logits, state = self._forward(tokens, start, kept, state, is_continued)
        read = logits[cell_rows.to(logits.device), cell_columns.to(logits.device)]
        self.results.append(
            forward.target_logprobs(read, indices, targets_read, self._softmax_dtype)
        )
        return state if is_continued else None

    def _forward(
        self, tokens: Tensor, start: int, kept: Tensor, state: Any, keeps_state: bool
    ) -> tuple[Tensor, Any]:
        """Continue from `state`, which this changes. Return the logits at `kept` and the state."""
        arguments: dict[str, Any] = {"use_cache": keeps_state or state is not None}
        if state is not None:
            arguments[cache.state_keyword(self._parameters)] = state
        if self._options.passes_positions:
            positions = torch.arange(start, start + tokens.shape[1], device=self._device)
            arguments["position_ids"] = positions.expand_as(tokens)
        logits, output = forward.logits_at(self._model, self._parameters, tokens, kept, arguments)
        return logits, cache.state_of(output) if keeps_state else None


def _numbered(items: set[Any]) -> dict[Any, int]:
    return {item: index for index, item in enumerate(sorted(items))}

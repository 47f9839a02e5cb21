"""The scheduler of the copy method, which runs a prefix once and copies its state for each branch.

The requests form a tree of segments. A recurrent state cannot skip padding, so segments whose state
is needed later share a batch only if they are equally long. Leaves are padded on the right, which
no earlier token can see. This file works in plain integers, and uses no tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lm_eval_icl_select.engine.plan import TokenIds, common_prefix_length

_TYPICAL_ROWS = 16


@dataclass
class Segment:
    """Consecutive tokens that end at position `stop`, and start where the parent segment stops."""

    requests: list[int]
    """The indices of all requests whose inputs are computed here, at least in part."""
    longest: int
    """The index of a request whose inputs reach `stop`."""
    stop: int
    children: list[Segment] = field(default_factory=list)


class Row(NamedTuple):
    """A segment in a batch. `parent` is the row of the previous batch whose state it continues."""

    parent: int
    segment: Segment


def build_segments(
    inputs: Sequence[TokenIds], min_saving: int, is_stepwise: bool = False
) -> list[Segment]:
    """Return the roots of the tree of segments.

    A common prefix costs a forward pass of its own. So it becomes a segment only if that saves at
    least `min_saving` tokens, and is otherwise repeated in each branch. If `is_stepwise`, each
    later token costs a forward pass too.
    """
    order = sorted(range(len(inputs)), key=inputs.__getitem__)
    shared = [common_prefix_length(inputs[a], inputs[b]) for a, b in pairwise(order)]
    # The open prefixes of the current request, each with its length and its branches so far.
    path: list[tuple[int, list[Segment]]] = [(0, [])]
    passengers: list[int] = []
    for index, with_next in zip(order, [*shared, 0], strict=False):
        passengers.append(index)
        if with_next == len(inputs[index]):  # The next request computes all of this one.
            continue
        branches, passengers = [Segment(passengers, index, len(inputs[index]))], []
        while path[-1][0] > with_next:
            stop, earlier = path.pop()
            branches = earlier + branches
            requests = [request for branch in branches for request in branch.requests]
            copies, passes = len(branches) - 1, 1
            if is_stepwise:  # For one batch of rows.
                copies = min(copies, _TYPICAL_ROWS)
                passes = max(len(inputs[request]) for request in requests) - stop
            if copies * (stop - max(path[-1][0], with_next)) >= passes * min_saving:
                branches = [Segment(requests, index, stop, branches)]
        if path[-1][0] < with_next:
            path.append((with_next, []))
        path[-1][1].extend(branches)
    return path[0][1]


def count_tokens(segments: Sequence[Segment], start: int = 0) -> int:
    """Return the number of tokens that the segments send through the model, without padding."""
    return sum(s.stop - start + count_tokens(s.children, s.stop) for s in segments)


def split_into_batches(
    rows: Sequence[Row], start: int, max_tokens: int, max_cached: int, max_rows: int
) -> Iterator[list[Row]]:
    """Split rows that begin at position `start` into batches, each with its longest row first.

    A batch has one row at least. Beyond that, it has at most `max_tokens` new tokens, and at most
    `max_cached` with the copies of the prefix.
    """
    batch: list[Row] = []
    for row in sorted(rows, key=lambda row: (not row.segment.children, -row.segment.stop)):
        if batch:
            first, size = batch[0].segment, len(batch) + 1
            fits = size * (first.stop - start) <= max_tokens and size * first.stop <= max_cached
            is_alike = not first.children or (
                row.segment.children and row.segment.stop == first.stop
            )
            if not (fits and is_alike and size <= max_rows):
                yield batch
                batch = []
        batch.append(row)
    if batch:
        yield batch

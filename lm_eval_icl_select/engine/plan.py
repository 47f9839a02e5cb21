"""Plan forward passes so that each distinct token is computed once. Plain integers only.

The requests' token sequences form a tree. Its nodes are listed depth first and cut into rows,
one forward pass each. A node's descendants follow it directly, so node `j` is an ancestor of
node `i` exactly when `j <= i < end[j]`. That one comparison gives the attention mask, and says
which cached tokens later rows still need.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import neg
from typing import NamedTuple, TypeAlias

TokenIds: TypeAlias = "array[int]"


class Request(NamedTuple):
    """The model reads `inputs`. Its last `len(targets)` positions predict `targets`."""

    inputs: TokenIds
    targets: Sequence[int]


class LogitRead(NamedTuple):
    """The log-probability of `token` after `node` counts towards `request`."""

    node: int
    token: int
    request: int


@dataclass(frozen=True)
class PackedBatch:
    """One forward pass over the nodes `start`, `start + 1`, ..., after those in the cache."""

    start: int
    tokens: list[int]
    key_nodes: list[int]
    """The cached nodes, then this row's."""
    key_depths: list[int]
    prefix_len: int
    """How many of the cached nodes are ancestors of the whole row. They come first."""
    key_ends: list[int]
    reads: list[LogitRead]
    keep: list[int]
    """Indices into `key_nodes` of the ancestors of the next row's first node."""


@dataclass
class _PrefixTree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    reads: list[LogitRead] = field(default_factory=list)


def plan_rows(requests: Sequence[Request], max_batch_tokens: int) -> Iterator[PackedBatch]:
    tree = _build_tree(requests)
    cached: list[int] = []
    for start in range(0, len(tree.tokens), max_batch_tokens):
        stop = min(start + max_batch_tokens, len(tree.tokens))
        key_nodes = [*cached, *range(start, stop)]
        key_ends = [*map(tree.ends.__getitem__, cached), *tree.ends[start:stop]]
        # The cache is one path from the root, so its depths count up and its ends never rise.
        key_depths = [*range(len(cached)), *tree.depths[start:stop]]
        prefix_len = bisect_right(key_ends, -stop, hi=len(cached), key=neg)
        keep = [index for index, end in enumerate(key_ends) if end > stop]
        reads = tree.reads[bisect_left(tree.reads, (start,)) : bisect_left(tree.reads, (stop,))]
        tokens = tree.tokens[start:stop]
        yield PackedBatch(start, tokens, key_nodes, key_depths, prefix_len, key_ends, reads, keep)
        cached = [key_nodes[index] for index in keep]


def count_distinct_tokens(sequences: Sequence[TokenIds]) -> int:
    """How many tokens `plan_rows` would send through the model."""
    return sum(len(sequences[index]) - shared for index, shared in _depth_first(sequences))


def _build_tree(requests: Sequence[Request]) -> _PrefixTree:
    tree = _PrefixTree()
    path: list[int] = []

    def close_path_from(depth: int) -> None:
        for node in path[depth:]:
            tree.ends[node] = len(tree.tokens)
        del path[depth:]

    for index, shared in _depth_first([request.inputs for request in requests]):
        inputs, targets = requests[index]
        close_path_from(shared)
        added = len(inputs) - shared
        path.extend(range(len(tree.tokens), len(tree.tokens) + added))
        tree.tokens.extend(inputs[shared:])
        tree.depths.extend(range(shared, len(inputs)))
        tree.ends.extend([0] * added)
        predicting_nodes = path[len(inputs) - len(targets) :]
        tree.reads.extend(
            LogitRead(*pair, index) for pair in zip(predicting_nodes, targets, strict=True)
        )
    close_path_from(0)
    tree.reads.sort()
    return tree


def _depth_first(sequences: Sequence[TokenIds]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, and how much it shares with the one before."""
    previous: Sequence[int] = array("i")
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    # Halving on slices leaves the comparing to C, which matters for prompts of 1,000s of tokens.
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low

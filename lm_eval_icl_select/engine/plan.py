"""The scheduler, which plans forward passes so that each distinct prefix is computed once.

The requests' token sequences form a prefix tree, with one node for each token. The nodes are
numbered depth first and cut into packed batches, one for each forward pass. A node's descendants
follow it directly, up to `end[j]`, so

    token i attends to token j   if and only if   j <= i < end[j]

That one comparison gives the attention mask, and says which cached tokens later batches need. This
file works in plain integers, and uses no tensors.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import neg
from typing import NamedTuple, TypeAlias

TokenIds: TypeAlias = "array[int]"


class TokenRequest(NamedTuple):
    """The token ids of one log-likelihood request.

    The model reads `inputs`, and its last `len(targets)` positions predict `targets`.
    """

    inputs: TokenIds
    targets: Sequence[int]


class LogitRead(NamedTuple):
    """One term of a request's log-likelihood: the log-probability of `token` after `node`.

    `request` is the index of that request.
    """

    node: int
    token: int
    request: int


@dataclass(frozen=True)
class PackedBatch:
    """The input of one forward pass: the nodes `start`, `start + 1`, ..., as one sequence."""

    start: int
    tokens: list[int]
    key_nodes: list[int]
    """The nodes that serve as attention keys: the cached ones, then this batch's."""
    key_depths: list[int]
    """Each key's depth in the tree, which is its position id."""
    prefix_len: int
    """The number of cached nodes that are ancestors of the whole batch. They come first."""
    key_ends: list[int]
    """For each key, the first node after its descendants."""
    reads: list[LogitRead]
    keep: list[int]
    """The keys to keep in the KV cache (the next batch's ancestors), as `key_nodes` indices."""


@dataclass
class _PrefixTree:
    """The prefix tree as lists indexed by node, and its reads sorted by node."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    reads: list[LogitRead] = field(default_factory=list)


def plan_batches(requests: Sequence[TokenRequest], max_batch_tokens: int) -> Iterator[PackedBatch]:
    """Yield the batches that compute `requests`, each of at most `max_batch_tokens` tokens."""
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
    """Return the number of tokens that `plan_batches` would send through the model."""
    return sum(len(sequences[index]) - shared for index, shared in _depth_first(sequences))


def _build_tree(requests: Sequence[TokenRequest]) -> _PrefixTree:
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
    """Yield, in sorted order, each sequence's index and its common prefix length with the last."""
    previous: Sequence[int] = array("i")
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, common_prefix_length(previous, sequences[index])
        previous = sequences[index]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    # Halving on slices leaves the comparing to C, which matters for prompts of 1,000s of tokens.
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low

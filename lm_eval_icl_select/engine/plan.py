"""The scheduler, which plans forward passes so that each distinct prefix is computed once.

The requests' token sequences form a prefix tree, with one node for each token. The nodes are
numbered depth first and cut into packed batches, one for each forward pass. A node's descendants
follow it directly, up to `end[j]`, so

    token i attends to token j   if and only if   j <= i < end[j]

That one comparison gives the attention mask, and says which cached tokens later batches need.

The tree is built in two levels, so that the work for a question does not grow with its choices: the
contexts form a tree, and the trie of a list of choices is built once and copied under each context.
This file works in integers, and uses no tensors.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, repeat
from operator import neg
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

TokenIds: TypeAlias = "array[int]"
Result: TypeAlias = tuple[float, bool]
"""A continuation's log-likelihood, and whether greedy decoding would produce it."""
EncodedRequest: TypeAlias = tuple[tuple[str, str] | None, Sequence[int], Sequence[int]]
"""lm-eval's tokenised request: the two texts, the context's ids and the continuation's ids."""
Reads: TypeAlias = "NDArray[np.int64]"
"""The terms of the log-likelihoods, [3, reads]. Each is a node, a token and a request's index: that
request gains the log-probability of the token after the node."""

_CACHED_TRIES = 4096


class TokenRequest(NamedTuple):
    """The token ids of one log-likelihood request.

    The model reads `inputs`, and its last `len(targets)` positions predict `targets`.
    """

    inputs: TokenIds
    targets: Sequence[int]


class RequestGroup(NamedTuple):
    """The log-likelihood requests that have one context, such as the choices of a question."""

    context: TokenIds
    continuations: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, request: TokenRequest) -> RequestGroup:
        """Return the group that holds only `request`."""
        inputs, targets = request
        return cls(inputs[: len(inputs) - len(targets) + 1], (tuple(targets),))

    def requests(self) -> list[TokenRequest]:
        """Return each request with its whole input."""
        return [
            TokenRequest(self.context + array("i", targets[:-1]), targets)
            for targets in self.continuations
        ]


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
    reads: Reads
    keep: list[int]
    """The keys to keep in the KV cache (the next batch's ancestors), as `key_nodes` indices."""


@dataclass
class _PrefixTree:
    """A prefix tree as lists indexed by node."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def add_paths(self, sequences: Sequence[TokenIds]) -> Iterator[tuple[int, list[int]]]:
        """Add the sequences, and yield each one's index and nodes as soon as it has been added."""
        path: list[int] = []

        def close_path_from(depth: int) -> None:
            for node in path[depth:]:
                self.ends[node] = len(self.tokens)
            del path[depth:]

        for index, shared in _depth_first(sequences):
            close_path_from(shared)
            added = sequences[index][shared:]
            path.extend(range(len(self.tokens), len(self.tokens) + len(added)))
            self.tokens.extend(added)
            self.depths.extend(range(shared, shared + len(added)))
            self.ends.extend([0] * len(added))
            yield index, path
        close_path_from(0)

    def add_subtree(self, subtree: _PrefixTree, depth: int) -> None:
        """Copy `subtree` under the path that was added last, which has `depth` nodes."""
        start = len(self.tokens)
        self.tokens += subtree.tokens
        self.depths += [depth + own for own in subtree.depths]
        self.ends += [start + own for own in subtree.ends]


def group_requests(
    pairs: Iterable[tuple[Sequence[int], Sequence[int]]],
) -> tuple[list[RequestGroup], list[int]]:
    """Group contexts and continuations by context.

    Returns:
        The groups, and each pair's position when the requests are numbered through all the groups.
    """
    by_context: dict[bytes, tuple[TokenIds, list[tuple[int, ...]], list[int]]] = {}
    previous = None
    for index, (context, targets) in enumerate(pairs):
        if context is not previous:  # A question's choices have the same object as their context.
            previous, ids = context, array("i", context)
            _, continuations, indices = by_context.setdefault(ids.tobytes(), (ids, [], []))
        continuations.append(tuple(targets))
        indices.append(index)
    groups = [RequestGroup(ids, tuple(targets)) for ids, targets, _ in by_context.values()]
    order = [index for *_, indices in by_context.values() for index in indices]
    return groups, np.argsort(order).tolist()


def longest_input(groups: Sequence[RequestGroup]) -> int:
    """Return the most tokens that the model reads for one request."""
    return max(len(context) + max(map(len, targets)) for context, targets in groups) - 1


def plan_batches(groups: Sequence[RequestGroup], max_batch_tokens: int) -> Iterator[PackedBatch]:
    """Yield the batches that compute `groups`, each of at most `max_batch_tokens` tokens.

    The requests are numbered through all the groups, in order.
    """
    tree, all_reads = _build_tree(groups)
    cached: list[int] = []
    for start in range(0, len(tree.tokens), max_batch_tokens):
        stop = min(start + max_batch_tokens, len(tree.tokens))
        key_nodes = [*cached, *range(start, stop)]
        key_ends = [*map(tree.ends.__getitem__, cached), *tree.ends[start:stop]]
        # The cache is one path from the root, so its depths count up and its ends never rise.
        key_depths = [*range(len(cached)), *tree.depths[start:stop]]
        prefix_len = bisect_right(key_ends, -stop, hi=len(cached), key=neg)
        keep = [index for index, end in enumerate(key_ends) if end > stop]
        reads = all_reads[:, slice(*all_reads[0].searchsorted([start, stop]))]
        tokens = tree.tokens[start:stop]
        yield PackedBatch(start, tokens, key_nodes, key_depths, prefix_len, key_ends, reads, keep)
        cached = [key_nodes[index] for index in keep]


def count_planned_tokens(groups: Sequence[RequestGroup]) -> int:
    """Return the number of tokens that `plan_batches` would send through the model."""
    in_tries = sum(len(_trie(group.continuations)[0].tokens) for group in groups)
    return count_distinct_tokens([group.context for group in groups]) + in_tries


def count_distinct_tokens(sequences: Sequence[TokenIds]) -> int:
    """Return the number of nodes in the prefix tree of `sequences`."""
    return sum(len(sequences[index]) - shared for index, shared in _depth_first(sequences))


def _build_tree(groups: Sequence[RequestGroup]) -> tuple[_PrefixTree, Reads]:
    """Return the tree of all the requests, and its reads sorted by node."""
    tree, parts = _PrefixTree(), []
    first_requests = [0, *accumulate(len(group.continuations) for group in groups)]
    for index, path in tree.add_paths([group.context for group in groups]):
        trie, (nodes, tokens, requests) = _trie(groups[index].continuations)
        nodes = np.where(nodes < 0, path[-1], nodes + len(tree.tokens))
        parts.append([nodes, tokens, requests + first_requests[index]])
        tree.add_subtree(trie, len(path))
    reads = np.concatenate(parts, axis=1)
    return tree, reads[:, reads[0].argsort(kind="stable")]


@lru_cache(_CACHED_TRIES)
def _trie(continuations: tuple[tuple[int, ...], ...]) -> tuple[_PrefixTree, Reads]:
    """Return the continuations' tree and its reads, in which node -1 is the context's last."""
    trie, reads = _PrefixTree(), list[tuple[int, int, int]]()
    # A continuation's last token is only predicted.
    for index, path in trie.add_paths([array("i", targets[:-1]) for targets in continuations]):
        reads += zip([-1, *path], continuations[index], repeat(index))
    return trie, np.array(reads, np.int64).reshape(-1, 3).T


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

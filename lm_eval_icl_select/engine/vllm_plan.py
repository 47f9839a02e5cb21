"""The planner for an inference engine that has a prefix cache of its own, such as vLLM.

vLLM skips its cache when it is asked for a prompt's log-probabilities, but not when it is asked for
those of chosen next tokens. So the continuations of one context form a trie, and each inner node is
one query for the tokens that follow it:

    log p(a b | context) = log p(a | context) + log p(b | context a)

The cache holds whole blocks, so each query computes its last, partial block again. A long
continuation may then cost less as one request of its own. This file works in plain integers.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

from lm_eval_icl_select.engine.plan import Result, TokenIds, common_prefix_length

Path: TypeAlias = tuple[int, ...]
"""Tokens that follow a context."""
Logprobs: TypeAlias = Mapping[int, float]
"""The answer to a query: the log-probability of each candidate, and of the likeliest token."""

MAX_CANDIDATES = 128
"""The most token ids that vLLM 0.32 takes in one request."""
_REQUEST_COST = 8  # Scheduling and sampling one request, in tokens. A rough figure.


class Query(NamedTuple):
    """A request for the log-probabilities of `candidates` after a context and `path`."""

    path: Path
    candidates: list[int]


@dataclass(frozen=True)
class Trie:
    """The continuations of one context, by the index of their request."""

    context: TokenIds
    continuations: Mapping[int, Path]

    @cached_property
    def queries(self) -> list[Query]:
        """A parent comes before its children, so that they find its blocks in the cache."""
        children: dict[Path, set[int]] = {}
        for continuation in self.continuations.values():
            for path, token in _edges(continuation):
                children.setdefault(path, set()).add(token)
        return [
            Query(path, sorted(tokens)[start : start + MAX_CANDIDATES])
            for path, tokens in sorted(children.items())
            for start in range(0, len(tokens), MAX_CANDIDATES)
        ]

    def prompt(self, query: Query) -> list[int]:
        return [*self.context, *query.path]

    def results(self, answers: Sequence[Logprobs]) -> dict[int, Result]:
        """Return each request's result, given the answer to each of `queries`."""
        terms: dict[tuple[Path, int], Result] = {}
        for (path, candidates), logprobs in zip(self.queries, answers, strict=True):
            best = max(logprobs.values())  # As in lm-eval, a tie for the best counts as greedy.
            terms |= {(path, id): (logprobs[id], logprobs[id] == best) for id in candidates}
        results = {}
        for index, continuation in self.continuations.items():
            values, are_greedy = zip(*map(terms.__getitem__, _edges(continuation)), strict=True)
            results[index] = float(sum(values)), all(are_greedy)
        return results


def plan_tries(
    requests: Mapping[int, tuple[TokenIds, Path]], block_size: int | None, has_tail_route: bool
) -> list[Trie]:
    """Return the tries of those requests that cost less in a trie than by themselves.

    Args:
        requests: Each request's context and continuation, by its index. Neither is empty.
        block_size: The tokens in a block of the cache, or None if there may be no cache.
        has_tail_route: Whether a request that is sent by itself reads its context from the cache.
    """
    block = block_size or sys.maxsize
    ordered = sorted(requests, key=lambda index: requests[index][0])
    groups = [
        Trie(context, {index: requests[index][1] for index in indices})
        for context, indices in groupby(ordered, key=lambda index: requests[index][0])
    ]
    shared = [0, *(common_prefix_length(a.context, b.context) for a, b in pairwise(groups)), 0]
    tries = []
    for group, neighbours in zip(groups, pairwise(shared), strict=False):
        if cheaper := _cheaper_in_trie(group, max(neighbours), block, has_tail_route):
            tries.append(Trie(group.context, cheaper))
    return tries


def _cheaper_in_trie(group: Trie, shared: int, block: int, has_tail_route: bool) -> dict[int, Path]:
    """Compare the two costs of each continuation. The users of a node split its cost equally.

    `shared` is the number of leading tokens that the context has in common with another.
    """
    length = len(group.context)
    users = Counter(path for tokens in group.continuations.values() for path, _ in _edges(tokens))

    def partial_block(depth: int) -> int:
        return (length + depth - 1) % block + 1

    own_blocks = max(length - partial_block(0) - shared // block * block, 0) / users[()]
    context_alone = own_blocks + partial_block(0) if has_tail_route else length

    def is_cheaper(tokens: Path) -> bool:
        paths = (path for path, _ in _edges(tokens))
        nodes = sum((partial_block(len(path)) + _REQUEST_COST) / users[path] for path in paths)
        return own_blocks + nodes <= context_alone + len(tokens) + _REQUEST_COST

    return {index: tokens for index, tokens in group.continuations.items() if is_cheaper(tokens)}


def _edges(continuation: Path) -> Iterator[tuple[Path, int]]:
    """Yield each token of a continuation, after the tokens that precede it."""
    return ((continuation[:depth], token) for depth, token in enumerate(continuation))

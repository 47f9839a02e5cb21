"""The scheduler for generation, which decides which prompts share which prefix.

Each prompt is split into a prefix, which its group computes and stores once, and its own tokens.
This file works in plain integers, and uses no tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lm_eval_icl_select.engine.plan import TokenIds, common_prefix_length


class PrefixGroup(NamedTuple):
    """The indices of some prompts, longest first, whose first `prefix_len` tokens are the same."""

    prefix_len: int
    rows: list[int]


def group_by_prefix(prompts: Sequence[TokenIds], overhead: int = 0) -> list[PrefixGroup]:
    """Split the prompts into the groups that save the most tokens.

    A group of n prompts saves (n - 1) * prefix_len - overhead. A prompt that shares nothing is a
    group of one with an empty prefix. A prompt's last token is never in the prefix, because its
    logits are needed.
    """
    order = sorted(range(len(prompts)), key=lambda row: prompts[row][:-1])
    shared = [common_prefix_length(prompts[a][:-1], prompts[b][:-1]) for a, b in pairwise(order)]
    # Each run of sorted prompts is a subtree of the prefix tree. Joining neighbours from the
    # deepest fork upwards visits every subtree after its children.
    stop_of = {start: start + 1 for start in range(len(order))}
    start_of = {stop: start for start, stop in stop_of.items()}
    saved = dict.fromkeys(stop_of, 0)
    best_from = {start: (start + 1, 0) for start in stop_of}
    for fork in sorted(range(1, len(order)), key=lambda fork: -shared[fork - 1]):
        start, stop = start_of.pop(fork), stop_of.pop(fork)
        start_of[stop], stop_of[start] = start, stop
        saved[start] += saved.pop(fork)
        if (together := (stop - start - 1) * shared[fork - 1] - overhead) > saved[start]:
            saved[start], best_from[start] = together, (stop, shared[fork - 1])

    groups, start = [], 0
    while start < len(order):
        stop, prefix_len = best_from[start]
        rows = sorted(order[start:stop], key=lambda row: -len(prompts[row]))
        groups.append(PrefixGroup(prefix_len, rows))
        start = stop
    return groups


def bucket_by_length(
    groups: Sequence[PrefixGroup], lengths: Sequence[int]
) -> list[tuple[int, list[PrefixGroup]]]:
    """Sort the groups into buckets that need cache slots of similar size, the largest first.

    Args:
        groups: The result of `group_by_prefix`.
        lengths: For each prompt, its length with the longest answer that it may get.

    Returns:
        Each bucket's slot size in tokens, and its groups.
    """

    def slot_size(group: PrefixGroup) -> int:
        return max(lengths[row] for row in group.rows) - group.prefix_len

    buckets: list[tuple[int, list[PrefixGroup]]] = []
    for group in sorted(groups, key=slot_size, reverse=True):
        if not buckets or 2 * slot_size(group) < buckets[-1][0]:
            buckets.append((slot_size(group), []))
        buckets[-1][1].append(group)
    return buckets

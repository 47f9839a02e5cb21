"""The order of a prompt that has a fixed block of examples, and then a tail of retrieved ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


Shot = TypeVar("Shot", bound=_HasId)


def with_block(block: Sequence[Shot], nearest: Sequence[Shot], tail_size: int) -> list[Shot]:
    """Return the block, and then the nearest examples outside it, with the most similar last."""
    in_block = {example.id for example in block}
    tail = [example for example in nearest if example.id not in in_block][:tail_size]
    return [*block, *reversed(tail)]


def index_to_drop(count: int, tail_size: int) -> int:
    """Return which example a prompt of `count` examples loses if it is too long.

    The block is dropped from its end, and then the least similar of the retrieved examples.
    """
    return max(count - tail_size - 1, 0)

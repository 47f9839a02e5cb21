"""`Usage`: the requests and tokens that some calls to a model took, or are expected to take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

# How much more than the average so far a prediction allows for.
_MARGIN = 1.25


@dataclass(frozen=True)
class Usage:
    """Counts of requests and tokens, which can be added up."""

    requests: int = 0
    """HTTP requests for an API backend, and lm-eval's requests for any other."""
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0
    """The number of requests whose tokens are estimated, because nothing counted them."""
    charged_tokens: int = 0
    """The tokens that count against a budget. An estimated request counts as its upper bound."""
    reserved_tokens: int = 0
    """The upper bound on the tokens that was known before sending."""

    @classmethod
    def counted(cls, requests: int, tokens: int) -> Usage:
        """Return the usage of requests whose tokens a tokenizer has counted."""
        return cls(requests, tokens, 0, 0, tokens, tokens)

    @classmethod
    def total(cls, parts: Iterable[Usage]) -> Usage:
        return sum(parts, cls())

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: Usage) -> Usage:
        return self + other * -1

    def __mul__(self, factor: float) -> Usage:
        return Usage(*(round(count * factor) for count in vars(self).values()))

    def upper_bound(self) -> Usage:
        """Return the room in a budget that is sure to be enough for these unsent requests."""
        return Usage(self.requests, charged_tokens=self.reserved_tokens)

    def room(self, seen: Usage | None = None) -> Usage:
        """Return the room in a budget that is very likely enough for these unsent requests.

        That is their upper bound, scaled by how much of their own bound the `seen` requests took,
        or else their estimate. It has a margin, and lets the last request reserve its whole bound.
        """
        seen, bound = seen if seen and seen.reserved_tokens else self, self.reserved_tokens
        if not (bound and self.requests):
            return self.upper_bound()
        ratio = seen.charged_tokens / seen.reserved_tokens
        likely = math.ceil(bound * (_MARGIN * ratio + 2 / self.requests))
        return Usage(self.requests, charged_tokens=likely if ratio > 1 else min(likely, bound))

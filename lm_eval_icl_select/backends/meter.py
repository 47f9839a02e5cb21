"""`Meter`, which counts what is sent to a model and refuses a request that would pass its limits.

Every request leaves through `reserve`, so a limit holds whatever code sends it, from any thread.
Meters nest: a command has one, and each of its steps has another.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import BudgetError

_ACTIVE: ContextVar[tuple[Meter, ...]] = ContextVar("meters", default=())
_SETTLED = threading.Condition()


@dataclass(eq=False)
class Meter:
    """A count of the requests that are sent while it is active, with limits on that count."""

    max_requests: float = math.inf
    max_tokens: float = math.inf
    used: Usage = field(default_factory=Usage)
    """The usage of the requests that have ended."""
    in_flight: Usage = field(default_factory=Usage)
    """The quotes of the requests that have not."""
    excess: int = 0
    """The most that a request has passed its upper bound by, as with a hidden system prompt."""

    @contextmanager
    def active(self) -> Iterator[Meter]:
        others = [meter for meter in _ACTIVE.get() if meter is not self]
        token = _ACTIVE.set((*others, self))
        try:
            yield self
        finally:
            _ACTIVE.reset(token)

    def allows(self, more: Usage) -> bool:
        total = self.used + more
        return total.requests <= self.max_requests and total.charged_tokens <= self.max_tokens


def has_room(usage: Usage) -> bool:
    """Return whether every active meter allows `usage`."""
    return all(meter.allows(usage) for meter in _ACTIVE.get())


def is_limited() -> bool:
    """Return whether an active meter has a limit."""
    return any(min(meter.max_requests, meter.max_tokens) < math.inf for meter in _ACTIVE.get())


def check_room(usage: Usage) -> None:
    """Raise `BudgetError` unless every active meter allows `usage`."""
    if not has_room(usage):
        raise BudgetError(
            "--budget is used up. What was measured is kept: the same command with a larger "
            "--budget continues."
        )


def reserve(quote: Usage) -> Callable[[Usage], None]:
    """Hold the quote's upper bound, waiting if requests in flight hold the room that it needs.

    Returns:
        The function to call with the real usage when the request has ended.

    Raises:
        BudgetError: The upper bound does not fit, even with nothing in flight.
    """
    meters = _ACTIVE.get()
    with _SETTLED:
        while True:
            excess = max((meter.excess for meter in meters), default=0)
            held = replace(quote, charged_tokens=quote.reserved_tokens + excess)
            check_room(held)
            if all(meter.allows(meter.in_flight + held) for meter in meters):
                break
            _SETTLED.wait()
        for meter in meters:
            meter.in_flight += held

    def settle(usage: Usage) -> None:
        with _SETTLED:
            for meter in meters:
                meter.in_flight -= held
                meter.used += usage
                meter.excess = max(meter.excess, usage.charged_tokens - usage.reserved_tokens)
            _SETTLED.notify_all()

    return settle

"""`--budget`: a limit on the tokens, the requests or the time that a command may use."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass

from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import UsageError

_MULTIPLES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    """A token limit, a deadline and a request limit. Each is infinite if it is not set.

    Logged tokens and requests count too, so that a resumed run stops at the same step.
    """

    tokens: float = math.inf
    deadline: float = math.inf
    """The time to stop at, on the clock of `time.monotonic`."""
    requests: float = math.inf

    @classmethod
    def starting_now(cls, text: str | int | None) -> Budget:
        """Parse a value of `--budget`, such as "2M", "5kreq" or "10min". A time counts from now."""
        if text is None:
            return cls()
        pattern = r"(\d+(?:\.\d+)?) ?([A-Za-z]*?) ?(req|requests)?"
        match = re.fullmatch(pattern, str(text).strip())
        amount, unit, is_requests = (float(match[1]), match[2], match[3]) if match else (0, "", "")
        if amount and unit in _MULTIPLES:
            count = round(amount * _MULTIPLES[unit], 6)
            return cls(requests=count) if is_requests else cls(tokens=count)
        if amount and unit in _SECONDS and not is_requests:
            return cls(deadline=time.monotonic() + amount * _SECONDS[unit])
        raise UsageError(
            f"Cannot read --budget {text!r}. Give tokens, as in 500k or 2M, requests, as in "
            "5000req or 5kreq, or time, as in 90s, 10min or 2h."
        )

    @property
    def is_cap(self) -> bool:
        """Whether it limits tokens or requests."""
        return min(self.tokens, self.requests) < math.inf

    @property
    def unit(self) -> str:
        return "requests" if self.requests < math.inf else "tokens"

    def amount(self, usage: Usage) -> int:
        """Return what `usage` costs in this budget's unit."""
        return usage.requests if self.requests < math.inf else usage.charged_tokens

    def flag(self, amount: float | None = None) -> int | str:
        """Return the value of `--budget` for this cap, or for another amount in its unit."""
        count = math.floor(min(self.tokens, self.requests) if amount is None else amount)
        return f"{count}req" if self.requests < math.inf else count

    def allows(self, usage: Usage) -> bool:
        return usage.requests <= self.requests and usage.charged_tokens <= self.tokens

    def times(self, usage: Usage) -> float:
        """Return how many times `usage` fits, as a real number."""
        amount = self.amount(usage)
        return max(min(self.tokens, self.requests), 0) / amount if amount else math.inf

    def share(self, runs: int) -> Budget:
        """Split the remaining budget equally among `runs` runs, and return the first one's part."""
        now = time.monotonic()
        return Budget(self.tokens / runs, now + (self.deadline - now) / runs, self.requests / runs)

    def after(self, usage: Usage) -> Budget:
        """Return the budget that remains after `usage`."""
        tokens, requests = self.tokens - usage.charged_tokens, self.requests - usage.requests
        return Budget(tokens, self.deadline, requests)

"""`--budget`: a limit on the tokens or the time that scoring may use."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass

from lm_eval_icl_select.errors import UsageError

_TOKENS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    """A token limit and a deadline. Each is infinite if it is not set."""

    tokens: float = math.inf
    """The token limit. Logged tokens count too, so that a resumed run stops at the same step."""
    deadline: float = math.inf
    """The time to stop at, on the clock of `time.monotonic`."""

    @classmethod
    def starting_now(cls, text: str | int | None) -> Budget:
        """Parse a value of `--budget`, such as "2M" or "10min". A time counts from this call."""
        if text is None:
            return cls()
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Za-z]*)", str(text).strip())
        amount, unit = (float(match[1]), match[2]) if match else (0, "")
        if amount and unit in _TOKENS:
            return cls(tokens=amount * _TOKENS[unit])
        if amount and unit in _SECONDS:
            return cls(deadline=time.monotonic() + amount * _SECONDS[unit])
        raise UsageError(
            f"Cannot read --budget {text!r}. Give tokens, as in 500k or 2M, or time, as in 90s, "
            "10min or 2h."
        )

    def share(self, runs: int) -> Budget:
        """Split the remaining budget equally among `runs` runs, and return the first one's part."""
        now = time.monotonic()
        return Budget(self.tokens / runs, now + (self.deadline - now) / runs)

    def after(self, tokens: int) -> Budget:
        """Return the budget that remains after spending `tokens`."""
        return Budget(self.tokens - tokens, self.deadline)

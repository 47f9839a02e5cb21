"""Which subclasses of `HFLM` can share prefixes without losing the effect of an override."""

from __future__ import annotations

from typing import Any

from lm_eval.models.huggingface import HFLM

# The engine replaces these methods, or would hand them arrays in place of lists.
_REPLACED = (
    "_model_call",
    "_model_generate",
    "_select_cont_toks",
    "_loglikelihood_tokens",
    "_encode_pair",
)
# It repeats the code of `HFLM`.
_SAME_AS_STOCK = ("lm_eval.models.mistral3", "Mistral3LM._model_call")


def overrides(lm: Any, name: str) -> bool:
    """Whether a subclass, or the object itself, has replaced this method of `HFLM`."""
    if name in vars(lm):
        return True
    # This package's own classes are left out, wherever they stand in the order.
    classes = (cls for cls in type(lm).__mro__ if not cls.__module__.startswith(f"{__package__}."))
    method = next(vars(cls)[name] for cls in classes if name in vars(cls))
    origin = getattr(method, "__module__", None), getattr(method, "__qualname__", None)
    return method is not getattr(HFLM, name) and origin != _SAME_AS_STOCK


def why_unsupported(lm: Any) -> str | None:
    """Return the reason that this backend must keep its own code, or None."""
    name = next((name for name in _REPLACED if overrides(lm, name)), None)
    return name and f"{type(lm).__name__} overrides {name}"

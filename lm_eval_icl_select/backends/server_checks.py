"""The reply checks of scoring, applied to this package's requests in `lm_eval.evaluate`.

A task cannot wrap lm-eval's call to the model, so it replaces that method of the model for one
call. The requests of other tasks go to the stock method.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CachingLM, hash_args

from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.requests import answers_to


def check_server_answers(model: LM | CachingLM, requests: Sequence[Instance]) -> None:
    """If the model is a server, make the current evaluation check its answers to `requests`."""
    if not requests or not backend_info(model).is_server:
        return
    name = requests[0].request_type
    call = vars(model).get(name)
    if not isinstance(call, _CheckedCall):
        call = _CheckedCall(model, name)
        setattr(model, name, call)
    call.tracked |= {id(request): request for request in requests}


class _CheckedCall:
    """A temporary replacement for a model's `loglikelihood` or `generate_until`.

    The first call that includes a tracked request restores the original method.
    """

    def __init__(self, model: LM | CachingLM, name: str) -> None:
        self._model, self._name = model, name
        self._stock, self._replaced = getattr(model, name), vars(model).get(name)
        # Keyed by id, as `Instance` is not hashable. Holding the requests keeps the ids unique.
        self.tracked: dict[int, Instance] = {}

    def __call__(self, requests: list[Instance], *args: Any, **kwargs: Any) -> list[Any]:
        tracked = [request for request in requests if id(request) in self.tracked]
        others = [request for request in requests if id(request) not in self.tracked]
        if not tracked:
            return list(self._stock(requests, *args, **kwargs))
        if self._replaced is None:
            vars(self._model).pop(self._name, None)
        else:
            setattr(self._model, self._name, self._replaced)
        checked = iter(_checked_answers(self._model, tracked))
        stock = iter(self._stock(others, *args, **kwargs) if others else [])
        return [next(checked if id(request) in self.tracked else stock) for request in requests]


class _CheckedCache:
    """The checked answers in a `--use_cache` file, with the interface of lm-eval's `CacheHook`.

    They are stored under separate keys, because lm-eval's own entries may be failures that it
    mistook for answers.
    """

    def __init__(self, cache: CachingLM) -> None:
        self._entries = cache.dbdict

    def get(self, request: Instance) -> Any:
        is_sampled = request.request_type == "generate_until" and request.args[1].get("do_sample")
        key = self._key(request.request_type, request.args)
        return None if is_sampled else self._entries.get(key)

    def add_partial(self, request_type: str, args: Iterable[Any], answer: Any) -> None:
        # A zero or non-finite log-likelihood may be rejected later, so it is never cached.
        if isinstance(answer, str) or (answer and answer[0] and math.isfinite(answer[0])):
            self._entries[self._key(request_type, args)] = answer

    @staticmethod
    def _key(request_type: str, args: Iterable[Any]) -> str:
        return str(hash_args(f"lm_eval_icl_select.{request_type}", args))


def _checked_answers(model: LM | CachingLM, requests: list[Instance]) -> list[Any]:
    """Return checked answers to `requests`, through the `--use_cache` file if there is one."""
    if not isinstance(model, CachingLM):
        return answers_to(model, requests, show_progress=True)
    cache, lm = _CheckedCache(model), copy.copy(model.lm)
    lm.set_cache_hook(cache)  # So that an interrupted run keeps what it has paid for.
    answers = [cache.get(request) for request in requests]
    missing = [index for index, answer in enumerate(answers) if answer is None]
    if missing:
        fresh = answers_to(lm, [requests[index] for index in missing], show_progress=True)
        for index, answer in zip(missing, fresh, strict=True):
            cache.add_partial(requests[index].request_type, requests[index].args, answer)
            answers[index] = answer
        model.dbdict.commit()
    return answers

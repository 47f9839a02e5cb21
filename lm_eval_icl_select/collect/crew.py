"""The processes that `torchrun` or `accelerate launch` started, or just this one.

Each loads the model and plans the same work. The first then runs the command, and is the only one
that touches `--dir`. It hands out one piece of work to each process at a time. A piece is computed
whole by one of them, so the results do not depend on how many there are.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

from lm_eval_icl_select.errors import CrewError, IclSelectError

Piece = tuple[Hashable, tuple[Any, ...]]
"""The key of a function that every process has, and its arguments."""

# The others wait while the first runs a search, which may take days.
_PATIENCE = timedelta(weeks=52)


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_leader() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


class Crew:
    def __init__(
        self,
        functions: Mapping[Hashable, Callable[..., Any]],
        errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`errors` turns whatever a function raises into one of ours, which can be sent."""
        self.size = process_count()
        self._functions, self._errors = functions, errors
        self._group = _join() if self.size > 1 else None

    def map(self, pieces: Sequence[Piece]) -> list[Any]:
        """Up to `size` pieces. Each gives its result, or the `IclSelectError` that it raised."""
        if len(pieces) == 1 or self._group is None:
            return [self._do(piece) for piece in pieces]
        everyone = [*pieces, *[()] * (self.size - len(pieces))]
        return self._send_back(self._do(self._hand_out(everyone)))[: len(pieces)]

    def serve(self) -> None:
        """What the other processes do, until the first has ended."""
        while (piece := self._hand_out(None)) is not None:
            self._send_back(self._do(piece) if piece else None)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """After any other exit the processes may be out of step, and the launcher stops them."""
        try:
            yield
        except IclSelectError:
            self._dismiss()
            raise
        self._dismiss()

    def _dismiss(self) -> None:
        if self._group is not None:
            self._hand_out([None] * self.size)

    def _do(self, piece: Piece) -> Any:
        try:
            with self._errors():
                return self._functions[piece[0]](*piece[1])
        except IclSelectError as error:
            return error

    def _hand_out(self, pieces: list[Any] | None) -> Any:
        own: list[Any] = [None]
        with self._in_touch() as distributed:
            distributed.scatter_object_list(own, pieces, src=0, group=self._group)
        return own[0]

    def _send_back(self, result: Any) -> list[Any]:
        results = [None] * self.size
        with self._in_touch() as distributed:
            distributed.gather_object(result, results if is_leader() else None, 0, self._group)
        return results

    @contextmanager
    def _in_touch(self) -> Iterator[Any]:
        import torch.distributed

        try:
            yield torch.distributed
        except RuntimeError:
            self._group = None
            raise CrewError(
                "Another process of this run has stopped. What was measured is kept: the same "
                "command resumes, with any number of processes."
            ) from None


def _join() -> Any:
    """Only Python objects are sent, so Gloo serves on GPUs too."""
    import torch.distributed as distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_PATIENCE)
    return distributed.new_group(backend="gloo", timeout=_PATIENCE)

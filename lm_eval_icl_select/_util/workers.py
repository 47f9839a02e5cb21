"""The processes that `torchrun` or `accelerate launch` started, or just this one.

Each loads the model and plans the same work. The first then runs the command, and is the only one
that touches `--dir`. It hands out one piece of work to each process at a time. A piece is computed
whole by one of them, so the results do not depend on how many there are.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from lm_eval_icl_select.errors import IclSelectError, UsageError, WorkerError

T = TypeVar("T")
WorkItem = tuple[Hashable, tuple[Any, ...]]
"""The key of a function that every process has, and its arguments."""

# The others wait while the first runs a search, which may take days.
_TIMEOUT = timedelta(weeks=52)


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_main_process() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def go_alone() -> None:
    """Forget the launcher, or loading a model would wait for processes that have left."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)


def from_main_process(compute: Callable[[], T]) -> T:
    """Run `compute` in the first process alone, and give every process its result or error."""
    if process_count() == 1:
        return compute()
    import torch.distributed as distributed

    group, objects = _process_group(), list[Any]([None])
    if is_main_process():
        try:
            objects[0] = compute()
        except IclSelectError as error:
            objects[0] = IclSelectError(str(error))
    distributed.broadcast_object_list(objects, 0, group)
    if isinstance(objects[0], IclSelectError):
        raise objects[0]
    result: T = objects[0]
    return result


class WorkerPool:
    def __init__(
        self,
        functions: Mapping[Hashable, Callable[..., Any]],
        errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`errors` turns whatever a function raises into one of ours, which can be sent."""
        self.size = process_count()
        self._functions, self._errors = functions, errors
        self._group = _process_group() if self.size > 1 else None

    def map(self, items: Sequence[WorkItem]) -> list[Any]:
        """Up to `size` pieces. Each gives its result, or the `IclSelectError` that it raised."""
        results = []
        try:
            for rank, item in enumerate(items[1:], 1):
                self._send(item, rank)
            results.append(self._run(items[0]))
            for rank in range(1, len(items)):
                results.append(self._receive(rank))
        except WorkerError as error:
            results += [error] * (len(items) - len(results))
        return results

    def serve(self) -> None:
        """What the other processes do, until the first has ended."""
        while (item := self._receive(0)) is not None:
            self._send(self._run(item), 0)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """After any other exit the processes may be out of step, and the launcher stops them."""
        try:
            yield
        except IclSelectError:
            self._stop_workers()
            raise
        self._stop_workers()

    def _stop_workers(self) -> None:
        if self._group:
            for rank in range(1, self.size):
                self._send(None, rank)

    def _run(self, item: WorkItem) -> Any:
        key, arguments = item
        if key not in self._functions:
            return UsageError(
                f"Process {os.environ.get('RANK')} did not plan the same work as the first. Give "
                "every machine the same model, task files and data."
            )
        try:
            with self._errors():
                return self._functions[key](*arguments)
        except IclSelectError as error:
            return error

    def _send(self, value: object, rank: int) -> None:
        with self._communicating() as distributed:
            distributed.send_object_list([value], rank, self._group)

    def _receive(self, rank: int) -> Any:
        objects: list[Any] = [None]
        with self._communicating() as distributed:
            distributed.recv_object_list(objects, rank, self._group)
        return objects[0]

    @contextmanager
    def _communicating(self) -> Iterator[Any]:
        import torch.distributed

        try:
            yield torch.distributed
        except RuntimeError:
            self._group = None
            raise WorkerError(
                "Another process of this run has stopped. What was measured is kept: the same "
                "command resumes, with any number of processes."
            ) from None


@functools.cache
def _process_group() -> Any:
    """Only Python objects are sent, so Gloo serves on GPUs too."""
    import torch.distributed as distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_TIMEOUT)
    return distributed.new_group(backend="gloo", timeout=_TIMEOUT)

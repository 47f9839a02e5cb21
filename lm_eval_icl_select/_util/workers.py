"""Distributed work across the processes that `torchrun` or `accelerate launch` started.

Every process loads the model and plans the same work. The main process (rank 0) then runs the
command, and is the only one that touches `--dir`. It sends each worker one work item at a time. An
item is computed entirely by one process, so the results do not depend on the number of processes.
Without a launcher, all work runs in this process.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from lm_eval_icl_select._util.memory import frozen_heap
from lm_eval_icl_select.errors import IclSelectError, UsageError, WorkerError

T = TypeVar("T")
WorkItem = tuple[Hashable, tuple[Any, ...]]
"""The key of a function that every process has, and the arguments to call it with."""

# The workers wait while the main process runs a search, which may take days.
_TIMEOUT = timedelta(weeks=52)


def process_count() -> int:
    """Return the number of processes that the launcher started, or 1 if there is no launcher."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_main_process() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def leave_process_group() -> None:
    """Unset the launcher's variables, so that loading a model does not wait for other processes."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)


def from_main_process(compute: Callable[[], T]) -> T:
    """Run `compute` in the main process only, and broadcast its result or error to all."""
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
    """A pool of all the launcher's processes, including the main one.

    The main process calls `map` inside `as_main_process()`, and the others call `serve`.

    Args:
        functions: The functions that work items name by key. Every process must have the same keys.
        errors: A context manager that converts a function's exception to an `IclSelectError`, which
            can be sent between processes.
    """

    def __init__(
        self,
        functions: Mapping[Hashable, Callable[..., Any]],
        errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.size = process_count()
        self._functions, self._errors = functions, errors
        self._group = _process_group() if self.size > 1 else None

    def map(self, items: Sequence[WorkItem]) -> list[Any]:
        """Run up to `size` items in parallel, and return each one's result or `IclSelectError`."""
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
        """Run the work items that the main process sends, until it says to stop."""
        with frozen_heap():
            while (item := self._receive(0)) is not None:
                self._send(self._run(item), 0)

    @contextmanager
    def as_main_process(self) -> Iterator[None]:
        """Wrap the main process's work, and stop the workers when it ends.

        After an exception other than `IclSelectError`, a worker may not be ready to receive, so
        stopping the workers is left to the launcher.
        """
        try:
            with frozen_heap():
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
                f"Process {os.environ.get('RANK')} did not plan the same work as process 0. Give "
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
        """Yield `torch.distributed`, and convert a lost connection to a `WorkerError`."""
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
    """Create the process group. Only Python objects are sent, so Gloo works with GPUs too."""
    import torch.distributed as distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_TIMEOUT)
    return distributed.new_group(backend="gloo", timeout=_TIMEOUT)

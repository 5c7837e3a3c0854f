"""Uploads the next batches while the program works on this one."""

import contextvars
import operator
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from . import _native
from ._errors import ForkedError, InvalidArgumentError

# How long `close` waits for the thread, which may be stuck in the iterable.
_CLOSE_SECONDS = 1.0


class _End(NamedTuple):
    """The last entry of the queue."""

    error: BaseException | None = None


class _Worker:
    """The thread's side. It holds no reference to the `Prefetcher`, so that dropping that stops it."""

    def __init__(self, batches: Iterator[Any], upload: Callable[[Any], Any], depth: int) -> None:
        self.ready = queue.SimpleQueue[Any]()
        # Unlike a semaphore, this may be released by a finalizer that runs inside one of its own calls.
        self.room = queue.SimpleQueue[None]()
        for _ in range(depth):
            self.room.put(None)
        self.is_stopped = False
        self.process = os.getpid()
        arguments = (self._run, batches, upload)
        self.thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="bufferry-prefetch", daemon=True
        )
        self.thread.start()

    def _run(self, batches: Iterator[Any], upload: Callable[[Any], Any]) -> None:
        end = _End()
        try:
            while self.room.get() is None and not self.is_stopped:
                try:
                    batch = next(batches)
                except StopIteration:
                    break
                self.ready.put(upload(batch))
                del batch
        except BaseException as error:  # noqa: BLE001 - the consumer raises it
            end = _End(error)
        self.ready.put(end)

    def stop(self) -> None:
        if self.process != os.getpid():
            return
        self.is_stopped = True
        self.room.put(None)
        if self.thread is not threading.current_thread():
            self.thread.join(_CLOSE_SECONDS)
        try:
            while True:
                self.ready.get_nowait()
        except queue.Empty:
            # For another thread that is waiting for a batch.
            self.ready.put(_End())


class Prefetcher(Iterator[Any]):
    """The iterator that `prefetch` gives. It stops its thread when it ends, is closed or is dropped, and at exit."""

    def __init__(self, worker: _Worker, like: str | None) -> None:
        self._worker, self._like = worker, like
        self._stop = weakref.finalize(self, worker.stop)

    def __next__(self) -> Any:
        worker = self._worker
        if worker.process != os.getpid():
            raise ForkedError("a prefetcher works only in the process that made it")
        if worker.is_stopped:
            raise StopIteration
        batch = worker.ready.get()
        if isinstance(batch, _End):
            self.close()
            # For the next thread that is waiting for a batch.
            worker.ready.put(_End())
            raise batch.error or StopIteration
        worker.room.put(None)
        # On this thread, since it is this thread's current stream that must wait for the data.
        return _native.hand_over(batch, self._like) if self._like else batch

    def close(self) -> None:
        """Stops early, and frees the batches that were not taken."""
        self._stop()

    def __enter__(self) -> "Prefetcher":  # noqa: PYI034 - Python 3.10 has no `Self`
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch(
    iterable: Iterable[Any],
    depth: int = 2,
    *,
    like: Literal["torch", "jax", "numpy"] | None = None,
    cast: Any = None,
    manager: _native.Manager | None = None,
) -> Prefetcher:
    """`to_device` of each batch, in order, with up to `depth` of them made ahead on a thread.

    An exception of the iterable is raised in its turn. The iterable may reuse its arrays from batch to batch.
    """
    if operator.index(depth) < 1:
        raise InvalidArgumentError(f"depth is at least 1, not {depth}")
    upload = partial(_native.to_device, cast=cast, manager=_native.manager_for(like, manager))
    # A `DataLoader` forks its workers in `iter`, which is safer here than on a thread.
    return Prefetcher(_Worker(iter(iterable), upload, depth), like)

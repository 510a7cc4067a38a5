"""One long-lived thread for each device."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from queue import SimpleQueue

import torch

Errand = Callable[[], None]
_Order = tuple[Errand, "SimpleQueue[BaseException | None]"]


class Aborted(BaseException):
    """Ends a worker's job, because another has failed."""


class Workers:
    def __init__(self) -> None:
        self._queues: dict[tuple[str, int | None], SimpleQueue[_Order | None]] = {}
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()
        # The threads hold no reference to this object, so dropping the step ends them.
        self.close = weakref.finalize(self, _stop, self._queues, self._threads)

    @contextlib.contextmanager
    def running(
        self, jobs: Mapping[str, Errand], threads: Mapping[str, int], abort: Callable[[], None]
    ) -> Iterator[None]:
        """Start each device's job on its worker, with `threads` threads for its ops. The exit waits for all.

        On the first error, or a Ctrl-C, `abort` must make the other jobs end. The error is raised once they have.
        """
        if self._process != os.getpid():  # A fork copies no threads.
            self._process = os.getpid()
            self._queues.clear()
            self._threads.clear()
        queues = {device: self._queue(device, threads.get(device)) for device in jobs}
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        try:
            for device, job in jobs.items():
                queues[device].put((job, outcomes))
            yield
            for _ in jobs:
                if (error := outcomes.get()) is not None:
                    raise error
        except BaseException:
            abort()
            self._drain(list(queues.values()))
            raise
        finally:
            error = None  # Or this frame, which the traceback holds, would keep the step's tensors in a cycle.

    def _drain(self, queues: "list[SimpleQueue[_Order | None]]") -> None:
        idle: SimpleQueue[BaseException | None] = SimpleQueue()
        for queue in queues:
            queue.put((lambda: None, idle))
        for _ in queues:
            idle.get()

    def _queue(self, device: str, threads: int | None) -> "SimpleQueue[_Order | None]":
        if (device, threads) not in self._queues:
            queue: SimpleQueue[_Order | None] = SimpleQueue()
            thread = threading.Thread(target=_serve, args=(queue,), name=f"fxplace {device}", daemon=True)
            self._queues[device, threads] = queue
            self._threads.append(thread)
            thread.start()
            if threads is not None:
                _set_threads(queue, threads)
        return self._queues[device, threads]


def _set_threads(queue: "SimpleQueue[_Order | None]", count: int) -> None:
    def configure() -> None:
        torch.get_num_threads()  # A thread's first use of torch resets its count.
        torch.set_num_threads(count)

    own = torch.get_num_threads()
    done: SimpleQueue[BaseException | None] = SimpleQueue()
    queue.put((configure, done))
    try:
        done.get()
    finally:
        torch.set_num_threads(own)  # The worker's call also changed the default for threads started later.


def _serve(queue: "SimpleQueue[_Order | None]") -> None:
    while order := queue.get():
        job, outcomes = order
        try:
            job()
        except BaseException as error:
            del job, order
            outcomes.put(error)
        else:
            del job, order
            outcomes.put(None)
        del outcomes


def _stop(queues: "dict[tuple[str, int | None], SimpleQueue[_Order | None]]", threads: list[threading.Thread]) -> None:
    for queue in queues.values():
        queue.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(timeout=1.0)

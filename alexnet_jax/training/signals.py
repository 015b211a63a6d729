"""Requests to stop. All processes honour one at the same step, and save before they say anything."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from alexnet_jax.console import note, stopping

FAILED = 127  # in place of a signal's number: a process met an error that leaves the weights sound
POLL_SECONDS = 0.05


class Stopped(KeyboardInterrupt):
    """A signal ended the run early."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number

    def __str__(self) -> str:
        return "The run was stopped. The same call resumes it."


@contextmanager
def handling_stops(handler: Callable[[int], object]) -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal, unless `nohup` has had that ignored.

    Python lets only the main thread handle signals; in another, they keep their usual effect.
    """
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers if main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def stop_now(number: int) -> None:
    note("Stopped before training began. Run the same command again to carry on.")
    raise Stopped(number)


class Stops:
    """This process's reason to stop, if it has one. `allgather` gives every process's value of a number."""

    def __init__(self, allgather: Callable[[int], list[int]]) -> None:
        self.allgather, self.alone = allgather, len(allgather(0)) == 1
        self.number = 0
        stopping.clear()
        self.error: BaseException | None = None

    def request(self, number: int) -> None:
        self.number = self.number or number
        stopping.set()

    def fail(self, error: BaseException) -> None:
        """Stop as soon as the others can, save, and then raise this."""
        self.number, self.error = FAILED, self.error or error

    def check(self) -> None:
        """Raises Stopped in every process, if any has a reason. All must call it together."""
        if number := max(self.allgather(self.number)):
            raise Stopped(number)

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """An error in here becomes a stop. Only for a process that is alone: others would wait for it in a step."""
        try:
            yield
        except Exception as error:
            if not self.alone:
                raise
            self.fail(error)
            raise Stopped(FAILED) from error

    def result[T](self, future: Future[T]) -> T:
        """Waits for a future, but not past a request to stop. All processes must call this together."""
        while not all(self.allgather(int(future.done()))):
            self.check()
            wait([Future() if future.done() else future], POLL_SECONDS)
        return future.result()

    def compiled(self, traced: Any) -> Any:
        return self.result(compiling(traced))


def compiling(traced: Any) -> Future[Any]:
    """A traced program, compiled in a thread: Python heeds no signal while its main thread is inside XLA."""
    pool = ThreadPoolExecutor(1, "compiler")
    try:
        return pool.submit(traced.lower().compile)
    finally:
        pool.shutdown(wait=False)

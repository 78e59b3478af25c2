"""Spread work over other processes, in such a way that Ctrl-C always ends it and leaves none behind."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from wavesmith.errors import Error

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def pool(workers: int) -> Iterator[Map]:
    # Forked workers do not import the caller's script again, so it needs no __main__ guard.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    executor = ProcessPoolExecutor(workers, context, _serve_parent)
    try:
        yield partial(in_order, executor)
    except BrokenExecutor:
        raise Error("a worker process was killed; if memory ran out, ask for fewer with --jobs") from None
    finally:
        executor.shutdown(cancel_futures=True)


def in_order(executor: Executor, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `executor.map`. An interrupt inside that can leave a future locked, and shutting down then waits for ever."""
    finishing, finished = SimpleQueue[Future[Any]](), set[Future[Any]]()
    with _interrupt_put_off():
        futures = [executor.submit(work, item) for item in items]
        for future in futures:
            future.add_done_callback(finishing.put)
    for future in futures:
        while future not in finished:
            finished.add(finishing.get())
        yield future.result()


@contextmanager
def _interrupt_put_off() -> Iterator[None]:
    """Until the end of the block. A worker that is forked within it starts out deaf."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    interrupts: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            signal.raise_signal(signal.SIGINT)


def _serve_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

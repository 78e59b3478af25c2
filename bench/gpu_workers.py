"""Cases are compiled and checked side by side, in a process for each core. Then one process at a time has the GPU."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

Case = Callable[[], Callable[[], Any]]  # it prepares, and gives what measures

_cases: Sequence[Case] = ()
_prepared: dict[int, Callable[[], Any]] = {}


def measured(cases: Sequence[Case], together: int = 1) -> list[Any]:
    """Each run of `together` cases shares a process, and so its kernels. The caller must not have used the GPU."""
    global _cases
    _cases = cases
    count = min(os.cpu_count() or 1, -(-len(cases) // together))
    with ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        workers = [stack.enter_context(ProcessPoolExecutor(1, fork)) for _ in range(count)]
        owners = [workers[number // together % count] for number in range(len(cases))]
        for each in [owner.submit(_prepare, number) for number, owner in enumerate(owners)]:
            each.result()
        return [owner.submit(_measure, number).result() for number, owner in enumerate(owners)]


def _prepare(number: int) -> None:
    _prepared[number] = _cases[number]()


def _measure(number: int) -> Any:
    return _prepared.pop(number)()

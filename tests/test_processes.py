import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from wavesmith import processes


class Interrupting(threading.Condition):
    """Ctrl-C comes just as the main thread has taken the lock."""

    def __enter__(self):
        super().__enter__()
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)


def test_ctrl_c_leaves_no_future_locked():
    futures = [Future(), Future()]
    for future in futures:
        future._condition = Interrupting()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(processes.in_order(SimpleNamespace(submit=lambda _, future: future), None, futures))
    finally:
        signal.signal(signal.SIGINT, handler)
    with ThreadPoolExecutor(1) as other:
        assert list(other.map(lambda future: future._condition.acquire(blocking=False), futures)) == [True, True]


def test_results_keep_their_order_in_any_thread():
    second_has_run = threading.Event()
    with ThreadPoolExecutor(3) as executor:
        results = processes.in_order(executor, lambda act: act(), [second_has_run.wait, second_has_run.set])
        assert executor.submit(list, results).result() == [True, None]

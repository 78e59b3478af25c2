"""Spread the parts of a sweep over a `concurrent.futures` executor: processes, a Dask cluster, or one GPU."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from wavesmith import processes
from wavesmith.errors import Error, excerpt
from wavesmith.judge.verify.exhaustive import Outcome, Sweep, sweep_part
from wavesmith.judge.verify.gpu import in_new_process

Progress = Callable[[int, int], None]  # (inputs done, inputs in all)

_CONNECT_SECONDS = 10


def run_sweep(sweep: Sweep, jobs: int | None, scheduler: str | None, progress: Progress) -> list[Outcome]:
    """The outcome of each part, in order."""
    parts = sweep.parts()
    total, done, outcomes = sum(map(len, parts)), 0, []
    with ExitStack() as stack:
        stream: Iterator[Outcome]
        if scheduler is None and sweep.on_gpu:
            stream = stack.enter_context(closing(in_new_process(sweep_part, sweep, parts)))
        elif scheduler is None and (len(parts) == 1 or jobs == 1):
            stream = (sweep_part(sweep, part) for part in parts)
        else:
            workers = processes.pool(jobs or processes.cores()) if scheduler is None else _cluster(scheduler)
            stream = stack.enter_context(workers)(partial(sweep_part, sweep), parts)
            progress(0, total)
        for part, outcome in zip(parts, stream, strict=True):
            outcomes.append(outcome)
            done += len(part)
            progress(done, total)
    return outcomes


@contextmanager
def _cluster(address: str) -> Iterator[processes.Map]:
    """Dask gives the parts of a worker that dies to the others."""
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import get_address_host_port
    except ImportError:
        raise Error("a scheduler needs Dask: pip install 'wavesmith[dask]'") from None
    try:
        get_address_host_port(address.strip())
    except ValueError:
        raise Error(f"cannot read {excerpt(address)} as a scheduler's address; write tcp://HOST:PORT") from None
    try:
        client = Client(address.strip(), timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise Error(f"no Dask scheduler answers at {excerpt(address)}; give the address that it printed") from None
    with client:
        if not client.nthreads():
            logging.getLogger("wavesmith").warning("the scheduler at %s has no workers yet; waiting for one", address)
        executor = client.get_executor(pure=False)
        try:
            yield partial(processes.in_order, executor)
        except CancelledError:
            raise Error(f"the scheduler at {address} went away before the end; start it, and sweep again") from None
        except (KilledWorker, ImportError) as problem:
            hint = "its workers need this version of wavesmith, and 1 GB each"
            raise Error(f"the cluster at {address} could not finish ({problem!r:.200}); {hint}") from None
        finally:
            executor.shutdown(wait=False)

"""Time a linear's tiles, and keep the winner in Triton's cache, where other processes find it.

A record is one file, replaced atomically. It ends with a digest of itself and of all that it was measured under, so
one that is damaged or made for something else is a miss.
"""

from ast import literal_eval
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from random import Random
from statistics import median
from typing import TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from wavesmith.torch.gpu.tiles import Tile

Choice = TypeVar("Choice")
Events = tuple[torch.cuda.Event, torch.cuda.Event]

_ROUNDS = 21
_NOISE = 1.02
_HEAD_START = 500_000  # clocks
_SMALLEST_FLUSH = 1 << 26  # bytes
_UNUSABLE = OSError, RuntimeError, ValueError  # what a cache raises that cannot be read or written

_KNOWN: dict[tuple[int, str], Tile | None] = {}  # by device and key


def recalled(key: str) -> Tile | None:
    """The tile that won for `key` on a GPU like the current one. The disk is asked once."""
    device = driver.active.get_current_device()
    if (device, key) not in _KNOWN:
        _KNOWN.setdefault((device, key), _read(_setting(device), key))
    return _KNOWN[device, key]


def remember(key: str, tile: Tile) -> None:
    """`key` must be the same in every process. The tile's fields must be literals."""
    device = driver.active.get_current_device()
    _KNOWN[device, key] = tile
    setting, fields = _setting(device), repr(tuple(tile))
    with suppress(*_UNUSABLE):
        get_cache_manager(setting).put(f"{fields}\n{_digest(setting, key, fields)}", _file_name(key))


def _read(setting: str, key: str) -> Tile | None:
    with suppress(*_UNUSABLE):
        if path := get_cache_manager(setting).get_file(_file_name(key)):
            fields, digest = Path(path).read_text().split("\n")
            if digest == _digest(setting, key, fields):
                return Tile(*literal_eval(fields))
    return None


def _file_name(key: str) -> str:
    return f"{_digest(key)}.tile"


def _setting(device: int) -> str:
    return _digest(torch.cuda.get_device_name(device), triton.__version__, _source())


@cache
def _source() -> str:
    return _digest(*(path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _digest(*parts: str) -> str:
    return sha256("\0".join(parts).encode()).hexdigest()


def fastest(choices: Sequence[Choice], run: Callable[[Choice], None]) -> Choice:
    """Timed in shuffled turns, since each changes the clocks for the next. Among equals the first wins."""
    device = torch.cuda.current_device()
    size = max(2 * torch.cuda.get_device_properties(device).L2_cache_size, _SMALLEST_FLUSH)
    flush = torch.empty(size // 4, dtype=torch.float32, device=device)
    events: list[list[Events]] = [[] for _ in choices]
    for turn in range(_ROUNDS):
        for number in Random(turn).sample(range(len(choices)), len(choices)):
            events[number].append(_timed(run, choices[number], flush))
    torch.cuda.current_stream().synchronize()
    medians = [median(start.elapsed_time(end) for start, end in pairs) for pairs in events]
    return next(choice for choice, time in zip(choices, medians, strict=True) if time <= _NOISE * min(medians))


def _timed(run: Callable[[Choice], None], choice: Choice, flush: Tensor) -> Events:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The launches queue up meanwhile, so a short kernel is timed and not Python.
    torch.cuda._sleep(_HEAD_START)  # noqa: SLF001
    # In a model, other layers have pushed the weights out of the cache. A write would leave lines to be written back.
    flush.sum()
    start.record()
    run(choice)
    end.record()
    return start, end

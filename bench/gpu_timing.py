"""Time several pieces of GPU work against each other."""

import random
import time
from collections.abc import Callable, Mapping
from statistics import median

ROUNDS = 21
SAMPLE_SECONDS = 0.02  # long enough to hide the first launch and the wait at the end


def seconds(
    work: Mapping[str, Callable[[], object]], synchronize: Callable[[], None], rounds: int = ROUNDS
) -> dict[str, float]:
    """By the host's clock."""

    def sample(call: Callable[[], object], repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    return in_turns(work, sample, rounds)


def in_turns(
    work: Mapping[str, Callable[[], object]],
    sample: Callable[..., float],
    rounds: int = ROUNDS,
    length: float = SAMPLE_SECONDS,
) -> dict[str, float]:
    """The median time of one call of each. They take shuffled turns, since each changes the clocks for the next."""
    for call in work.values():
        sample(call, 3)
    repeats = {name: max(3, round(length / sample(call, 3))) for name, call in work.items()}
    names, times = list(work), {name: [] for name in work}
    for turn in range(rounds):
        for name in random.Random(turn).sample(names, len(names)):
            times[name].append(sample(work[name], repeats[name]))
    return {name: median(samples) for name, samples in times.items()}

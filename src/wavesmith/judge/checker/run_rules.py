"""The rules that only an emulated run can check, since they need addresses."""

from wavesmith.judge.checker.findings import Rule

_SOURCE = "an emulated run"
LDS_RACE = Rule("lds-race", "waves that share LDS are ordered only by a barrier", _SOURCE)
GLOBAL_RACE = Rule(
    "global-race", "waves that share global memory are ordered only by a barrier or atomics", _SOURCE, "warning"
)
OUT_OF_BOUNDS = Rule("out-of-bounds", "every access must lie inside a buffer, or the declared LDS or scratch", _SOURCE)
MEMORY_ORDER = Rule(
    "memory-order", "an access of global memory is done, for other waves and caches, only after a wait", _SOURCE
)
EARLY_OVERWRITE = Rule(
    "lds-overtaken",
    "a load into LDS is not ordered after LDS instructions in flight; only its latency keeps it behind them",
    _SOURCE,
    "warning",
)
MISALIGNED_TRANSFER = Rule(
    "lds-misaligned",
    "the guides promise a load into LDS of a dword or more only from a multiple of 4 bytes",
    "CDNA4 §9.1.7 and §9.1.9",
    "warning",
)
RACE_CURE = "wait for the first, and put a barrier between them"
RUN_RULES = LDS_RACE, GLOBAL_RACE, OUT_OF_BOUNDS, MEMORY_ORDER, EARLY_OVERWRITE, MISALIGNED_TRANSFER

"""Launch a whole kernel: lay out its arguments, start each wave as its descriptor says, and run the grid in batches.

The initial state follows LLVM's AMDGPUUsage, "Initial Kernel Execution State".
"""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from wavesmith.errors import Error, excerpt
from wavesmith.judge.emulator import control
from wavesmith.judge.emulator.machine import EXEC, TTMP, Machine
from wavesmith.judge.emulator.memory import Buffer, LdsObserver, Memory, StrayAccess, Watcher
from wavesmith.judge.emulator.program import Observer, Program
from wavesmith.judge.emulator.races import Race
from wavesmith.judge.families import facts_of
from wavesmith.judge.listing import Kernel, Listing
from wavesmith.judge.listing.names import one_kernel

__all__ = ["Race", "StrayAccess", "launch"]

# An array is a buffer, which the kernel changes in place. None is a null pointer.
Argument = np.ndarray | Buffer | np.generic | int | float | bytes | None
Triple = tuple[int, int, int]

STEP_LIMIT = 1_000_000
MOST_THREADS = 1024
MOST_GROUPS = 1 << 24
_MOST_ARGUMENT_BYTES = 1 << 20
_BATCH_LANES = 16384
_BATCH_BYTES = 1 << 26  # of LDS and scratch
_DYNAMIC_STACK_BYTES = 4096
_PADDING = re.compile(r"_*pad(ding)?_?\d*")
_last_program: list[Program] = []


def launch(
    listing: Listing,
    arguments: Mapping[str, Argument],
    groups: int | Sequence[int],
    threads: int | Sequence[int],
    *,
    kernel: str | None = None,
    lds: int = 0,
    steps: int = STEP_LIMIT,
    on_lds: LdsObserver | None = None,
    observe: Observer | None = None,
    only_first: bool = False,
    watcher: Watcher | None = None,
    on_overread: Callable[[StrayAccess], object] | None = None,
) -> list[Race]:
    """Run `groups` workgroups of `threads` each, and give the LDS races found. A stray access raises StrayAccess.

    `arguments` are in the kernel's order; their names are for messages. Each goes where the metadata says or, with no
    metadata, at its natural alignment (a Python number is then 4 bytes). `lds` is dynamic LDS, in bytes.
    With `only_first`, the rest of the grid is not run. A `watcher` takes the place of `observe`.
    With `on_overread`, a read past the end of LDS gives 0, as on the chip.
    """
    chosen, target = choose_kernel(listing, kernel), listing.target
    grid, block = triple("groups", groups, 0), triple("threads", threads, 1)
    if math.prod(block) > (most := chosen.metadata.get(".max_flat_workgroup_size", MOST_THREADS)):
        raise Error(f"{chosen.name} takes at most {most} threads in a group, not {math.prod(block)}")
    total = min(math.prod(grid), 1) if only_first else math.prod(grid)
    if total > MOST_GROUPS:
        raise Error(f"the emulator runs at most {MOST_GROUPS:,} groups, not {math.prod(grid):,}; launch a smaller case")
    if not isinstance(lds, Integral) or lds < 0:
        raise Error(f"lds is a count of bytes, not {excerpt(lds)}")
    described, lds = chosen.descriptor, int(lds)
    lds_bytes = described.get("group_segment_fixed_size", 0) + lds
    if lds_bytes > target.lds_bytes:
        raise Error(f"the launch needs {lds_bytes:,} bytes of LDS, and {target} has {target.lds_bytes:,}")
    stack = _DYNAMIC_STACK_BYTES if described.get("uses_dynamic_stack") else 0
    scratch = described.get("private_segment_fixed_size", 0) + stack
    group_waves = -(-math.prod(block) // target.wave)
    group_bytes = lds_bytes + scratch * group_waves * target.wave
    if group_bytes > 4 * _BATCH_BYTES:
        raise Error(f"the emulator holds at most {4 * _BATCH_BYTES:,} bytes of scratch a group, not {group_bytes:,}")

    memory = Memory(lds_bytes, scratch, on_lds, watcher, on_overread)
    memory.buffers[0] = _constant_data(listing)
    kernarg = _kernarg(chosen, arguments, memory, grid, block, lds)
    kernarg_address = memory.add("the kernel's arguments", np.frombuffer(kernarg, np.uint8))
    sizes = (count * size % 2**32 for count, size in zip(grid, block, strict=True))
    packet = struct.pack("<6H5I4Q", 0, 3, *block, 0, *sizes, scratch, lds_bytes, 0, kernarg_address, 0, 0)
    packet_address = memory.add("the dispatch packet", np.frombuffer(packet, np.uint8))

    program = _program_of(listing)
    batch = max(1, min(_BATCH_LANES // (group_waves * target.wave), _BATCH_BYTES // max(group_bytes, 1)))
    for first in range(0, total, batch):
        numbers = np.arange(first, min(first + batch, total))
        machine = Machine(target, len(numbers) * group_waves, seed=first)
        machine.memory = memory
        memory.start_groups(len(numbers), group_waves, target.wave)
        _set_mode(machine, described)
        _set_user_sgprs(machine, described, packet_address, kernarg_address, kernarg)
        _set_group_ids(machine, described, np.unravel_index(numbers.repeat(group_waves), grid, order="F"), group_waves)
        _set_thread_ids(machine, described, block, group_waves)
        program.run(machine, chosen.entry, stop=-1, limit=steps, observe=watcher.step if watcher else observe)
        memory.barrier()
    return list(memory.races.found.values())


def _program_of(listing: Listing) -> Program:
    """Launches of one listing in a row decode it once."""
    program = next((each for each in _last_program if each.listing is listing), None) or Program(listing)
    _last_program[:] = [program]
    return program


def choose_kernel(listing: Listing, name: str | None) -> Kernel:
    if not listing.kernels:
        raise Error("the code has no .amdhsa_kernel block, so there is no kernel to launch")
    if name is None and len(listing.kernels) > 1:
        raise Error(f"name the kernel to launch: {', '.join(listing.kernels)}")
    return listing.kernels[next(iter(listing.kernels)) if name is None else one_kernel(name, listing.kernels)]


def triple(name: str, given: int | Sequence[int], least: int) -> Triple:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, Integral) and least <= size < 2**32 for size in sizes):
        raise Error(f"{name} is up to three counts, each at least {least}, not {excerpt(given)}")
    x, y, z = (int(size) for size in (*sizes, 1, 1)[:3])
    return x, y, z


def _constant_data(listing: Listing) -> Buffer:
    base = min((section.address for section in listing.sections), default=0)
    content = bytearray()
    for section in sorted(listing.sections, key=lambda section: section.address):
        content += bytes(section.address - base - len(content)) + section.content
    return Buffer(np.frombuffer(content, np.uint8), "the code object's data", base)


def argument_bytes(name: str, value: Any, size: int | None, address_of: Callable[[str, Any], int]) -> bytes:
    """With no `size`, a Python number takes 4 bytes."""
    if isinstance(value, np.ndarray | Buffer) or value is None:
        packed = (0 if value is None else address_of(name, value)).to_bytes(8, "little")
    elif isinstance(value, np.generic | bytes):
        packed = value if isinstance(value, bytes) else value.tobytes()
    elif isinstance(value, float) and size in (None, 2, 4, 8):
        with np.errstate(over="ignore"):
            packed = np.array(value, f"f{size or 4}").tobytes()
    elif isinstance(value, int) and -(2 ** (8 * (size or 4) - 1)) <= value < 2 ** (8 * (size or 4)):
        packed = value.to_bytes(size or 4, "little", signed=value < 0)
    else:
        raise Error(
            f"the argument {name} takes an array, or a number that fits {size or 4} bytes, not {excerpt(value)}"
        )
    if size is not None and len(packed) != size:
        raise Error(f"the argument {name} has {len(packed)} bytes, and the kernel takes {size} there")
    return packed


def _kernarg(
    kernel: Kernel, arguments: Mapping[str, Argument], memory: Memory, grid: Triple, block: Triple, lds: int
) -> bytes:
    declared = kernel.metadata.get(".args") or []
    places = [each.get(key) for each in declared for key in (".offset", ".size")]
    if not all(isinstance(n, int) and 0 <= n <= _MOST_ARGUMENT_BYTES for n in places):
        raise Error(f"each argument in the metadata of {kernel.name} needs an .offset and a .size, of up to 1 MiB")
    explicit = [each for each in declared if not each.get(".value_kind", "").startswith("hidden_")]
    if len(explicit) != len(arguments):  # hand-written kernels declare their padding, which a caller may leave out
        explicit = [each for each in explicit if not _PADDING.fullmatch(str(each.get(".name")))]
    if declared and len(explicit) != len(arguments):
        raise Error(f"{kernel.name} takes {len(explicit)} arguments, not {len(arguments)}")
    placed, end = [], 0
    for n, (name, value) in enumerate(arguments.items()):
        packed = argument_bytes(name, value, explicit[n][".size"] if explicit else None, memory.add)
        offset = explicit[n][".offset"] if explicit else end + -end % (1 if isinstance(value, bytes) else len(packed))
        placed.append((offset, packed))
        end = max(end, offset + len(packed))
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": lds}
    for axis, count, size in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    for each in declared:
        if each.get(".value_kind") in hidden:
            placed.append((each[".offset"], hidden[each[".value_kind"]].to_bytes(8, "little")[: each[".size"]]))
    declared_size = min(kernel.descriptor.get("kernarg_size", 0), _MOST_ARGUMENT_BYTES)
    size = max(declared_size, *(offset + len(packed) for offset, packed in placed), end, 1)
    segment = bytearray(size + -size % 64)  # compilers widen their loads past the last argument
    for offset, packed in placed:
        segment[offset : offset + len(packed)] = packed
    return bytes(segment)


def _set_mode(machine: Machine, described: Mapping[str, int]) -> None:
    places = {"float_round_mode_32": 0, "float_round_mode_16_64": 2, "float_denorm_mode_32": 4}
    places |= {"float_denorm_mode_16_64": 6, "dx10_clamp": 8, "ieee_mode": 9, "fp16_overflow": 23}
    control.set_mode(machine, sum(described.get(name, 0) << place for name, place in places.items()))


def _set_user_sgprs(
    machine: Machine, described: Mapping[str, int], packet_address: int, kernarg_address: int, kernarg: bytes
) -> None:
    scratch_resource = 1 << 63 | 1 << 96 + 23  # swizzled, and adding the lane's number
    words = b""
    for name, size, value in (
        ("private_segment_buffer", 16, scratch_resource),
        ("dispatch_ptr", 8, packet_address),
        ("queue_ptr", 8, 0),
        ("kernarg_segment_ptr", 8, kernarg_address),
        ("dispatch_id", 8, 0),
        ("flat_scratch_init", 8, 0),
        ("private_segment_size", 4, described.get("private_segment_fixed_size", 0)),
    ):
        words += value.to_bytes(size, "little") * described.get(f"user_sgpr_{name}", 0)
    start = 4 * described.get("user_sgpr_kernarg_preload_offset", 0)
    words += kernarg[start : start + 4 * described.get("user_sgpr_kernarg_preload_length", 0)]
    for number, word in enumerate(np.frombuffer(words, np.uint32)):
        machine.s[number] = word.reshape(1, 1)


def _set_group_ids(machine: Machine, described: Mapping[str, int], ids: Sequence[np.ndarray], group_waves: int) -> None:
    x, y, z = (each.astype(np.uint32)[:, None] for each in ids)
    wave, zero = (machine.ids[:, None] % group_waves).astype(np.uint32), np.zeros((1, 1), np.uint32)
    if facts_of(machine.target).group_ids_in_ttmps:
        machine.s.update({TTMP + 9: x, TTMP + 7: y | z << 16, TTMP + 8: wave << 25, TTMP + 6: zero})
        return
    info = (wave == 0).astype(np.uint32) << 31 | wave << 20 | group_waves
    system = {"workgroup_id_x": x, "workgroup_id_y": y, "workgroup_id_z": z, "workgroup_info": info}
    system["private_segment_wavefront_offset"] = zero
    values = [value for name, value in system.items() if described.get(f"system_sgpr_{name}")]
    first = max(described.get("user_sgpr_count", 0), sum(number < TTMP for number in machine.s))
    machine.s.update(enumerate(values, first))


def _set_thread_ids(machine: Machine, described: Mapping[str, int], block: Triple, group_waves: int) -> None:
    flat = (machine.ids[:, None] % group_waves * machine.lanes + np.arange(machine.lanes)).astype(np.uint32)
    ids = [flat % block[0], flat // block[0] % block[1], flat // (block[0] * block[1])]
    ids = ids[: described.get("system_vgpr_workitem_id", 0) + 1]
    if facts_of(machine.target).packed_thread_ids:
        ids = [np.bitwise_or.reduce([each << 10 * axis for axis, each in enumerate(ids)])]
    machine.set_mask(EXEC, flat < math.prod(block))
    for number, words in enumerate(ids):
        machine.set_vector(number, words)

"""A GEMM kernel. In: an operation, and perhaps a tile. Out: the roomiest plan that fits a wave's registers.

Another workgroup hides the epilogue, so a default plan takes one stage of LDS where that lets a second fit.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

from wavesmith.compiler.kernels.abi import Built, Entry, finish
from wavesmith.compiler.kernels.builder import Builder, OutOfRegisters, Regs
from wavesmith.compiler.kernels.epilogue import (
    COMFORTS,
    CRAMPED,
    Comforts,
    Epilogue,
    Share,
    least_tile_rows,
    least_wave_columns,
    roomiest,
)
from wavesmith.compiler.kernels.isa import WIDEST
from wavesmith.compiler.kernels.layouts import of_thread
from wavesmith.compiler.kernels.mainloop import MainLoop
from wavesmith.compiler.kernels.multipliers import SIDE, Multiplier, VectorMultiplier, choose_multiplier
from wavesmith.compiler.kernels.tiling import BUFFERS, MOST_IN_VGPRS, RUN, Plan, Tiling, arrangements
from wavesmith.errors import Error
from wavesmith.formats import BF16, F16, own_fp8
from wavesmith.language.graph import walk
from wavesmith.language.operation import Operation
from wavesmith.language.plan import Plan as Passes
from wavesmith.language.plan import Step
from wavesmith.targets import Feature, Target
from wavesmith.timing import cost_of, timing_of

Tile = tuple[int, int, int]
WAVES = (4, 8, 16, 2, 1)  # in the order tried
_SIDES = (16, 32, 64, 128, 256)


def build_gemm(operation: Operation, passes: Passes, name: str, tile: Tile | None, waves: int | None) -> Built:
    multiplier = _multiplier(operation)
    if waves is not None and waves not in WAVES:
        raise Error(f"waves is the number in a workgroup: 1, 2, 4, 8 or 16, not {waves!r}")

    def first_that_fits(tiles: list[Tile], counts: tuple[int, ...]) -> Built | str:
        for build, each in product((build_plan, _build_cramped), tiles):
            whole = Tiling(multiplier, *each, len(operation.products))
            found = _try_tile(operation, partial(build, operation, passes, name), whole, counts)
            if isinstance(found, Built):
                break
        return found

    found = first_that_fits(
        [tile] if tile else list(_default_tiles(operation, multiplier, waves)), (waves,) if waves else WAVES
    )
    if isinstance(found, Built):
        return found
    fitting = first_that_fits(list(_default_tiles(operation, multiplier)), WAVES) if tile or waves else found
    if isinstance(fitting, str):
        raise Error(f"even the smallest tile {fitting}; use fewer operands in the expression, or narrower formats")
    way_out = f"{_shown(fitting.tile)} with {fitting.threads // operation.target.wave} waves fits"
    tried = f"the tile {_shown(tile)}" if tile else "each default tile"
    raise Error(f"on {operation.target} {tried} {found}; {way_out}")


def plans(operation: Operation) -> Iterator[Plan]:
    """Every plan whose LDS fits, with the arrangement of its waves that reads least. Registers may still run out."""
    multiplier = _multiplier(operation)
    pipelines = [(1, 1), (2, 1), (1, 2), (2, 2), (2, 4)]
    if multiplier.family.loads_into_lds:
        pipelines = [(stages, stages) for stages in (2, 3, 4, 6)]
    sides = [rows for rows in _SIDES if rows >= least_tile_rows(operation)]
    # The model has no caches, and would not mind a tile that takes half of each line.
    depths = multiplier.depths[-1 if operation.target.has(Feature.MFMA) else -2 :]
    for rows, w_rows, depth, waves in product(sides, _SIDES, depths, WAVES):
        whole = Tiling(multiplier, rows, w_rows // len(operation.products), depth, len(operation.products))
        for tiling in list(arrangements(whole, waves, least_wave_columns(operation), repeats=True))[:1]:
            found = (Plan(tiling, *pipeline) for pipeline in pipelines)
            yield from (plan for plan in found if plan.lds_bytes <= operation.target.lds_bytes)


def build_plan(operation: Operation, passes: Passes, name: str, plan: Plan) -> Built:
    """Raises OutOfRegisters if it cannot be."""
    if plan.buffers is None:
        plan = _with_buffers(operation, plan)
    if operation.cols:  # no one should wait for a bias after the last product
        with suppress(OutOfRegisters):
            return _build(operation, passes, name, plan, COMFORTS[0], loads_early=True)
    return roomiest(partial(_build, operation, passes, name, plan))


def _build_cramped(operation: Operation, passes: Passes, name: str, plan: Plan) -> Built:
    """The last resort, since more waves or a smaller tile cost less than an epilogue that waits for itself."""
    return _build(operation, passes, name, _with_buffers(operation, plan), CRAMPED)


def _multiplier(operation: Operation) -> Multiplier:
    assert operation.product
    return choose_multiplier(operation.target, operation.dtypes, operation.product.a.scaling)


def _shown(tile: tuple[int, ...]) -> str:
    return "x".join(map(str, tile))


def _default_tiles(operation: Operation, multiplier: Multiplier, waves: int | None = None) -> Iterator[Tile]:
    """The chip's own, and then ever fewer rows, for epilogues that need the registers. Unscaled, two stages fit."""
    target, parts = operation.target, len(operation.products)
    deepest = (8 if target.has(Feature.MFMA) else 4) * WIDEST * 8 // max(fmt.bits for fmt in multiplier.formats)
    w_rows = 64 if isinstance(multiplier, VectorMultiplier) else 128
    columns = max(w_rows // parts, least_wave_columns(operation))
    for rows in (rows for rows in (128, 64, 32, 16) if rows >= least_tile_rows(operation)):
        if waves and rows * columns * parts > _most_by_default(multiplier) * waves * target.wave:
            continue
        for depth in (each for each in reversed(multiplier.depths) if each <= max(deepest, multiplier.step)):
            stage = Tiling(multiplier, rows, columns, depth, parts).stage_bytes
            if multiplier.scaling or 2 * stage <= target.lds_bytes:
                yield rows, columns, depth


def _most_by_default(multiplier: Multiplier) -> int:
    """Accumulators in a lane. Launchers have fixed the tiles that follow from this."""
    is_narrow = isinstance(multiplier, VectorMultiplier) and multiplier.target.wave == 32
    return 256 if multiplier.family.accumulators == "a" else 64 if is_narrow else MOST_IN_VGPRS


def _try_tile(
    operation: Operation, build: Callable[[Plan], Built], whole: Tiling, counts: tuple[int, ...]
) -> Built | str:
    """The kernel, or what is wrong with the tile."""
    multiplier, target = whole.multiplier, operation.target
    depths = multiplier.depths
    least_columns = max(multiplier.groups * RUN, least_wave_columns(operation))
    least_rows = max(SIDE, least_tile_rows(operation))
    if whole.depth not in depths:
        return f"is {whole.depth} deep, where {operation.dtypes[0]} takes {' or '.join(map(str, depths))}"
    are_powers = whole.rows.bit_count() == whole.columns.bit_count() == 1
    if not are_powers or whole.rows < least_rows or whole.columns < least_columns:
        return f"needs powers of two, with at least {least_rows} rows and {least_columns} columns"
    if whole.stage_bytes > target.lds_bytes:
        return f"needs {whole.stage_bytes:,} bytes of LDS, and there are {target.lds_bytes:,}"
    problem = f"cannot be shared among {counts[0]} waves" if len(counts) == 1 else "is too thin for a wave to load"
    is_roomy = multiplier.family.simd_vgprs > target.file_size("v")  # else a second wave would halve each one's VGPRs
    wants_waves = multiplier.scales_sums or (isinstance(multiplier, VectorMultiplier) and is_roomy)
    most = MOST_IN_VGPRS // (2 if wants_waves else 1)
    tilings = [tiling for count in counts for tiling in arrangements(whole, count, least_wave_columns(operation))]
    for tiling in sorted(tilings, key=lambda tiling: tiling.accumulators > most):
        for plan in _usual_plans(operation, tiling):
            try:
                return build(plan)
            except OutOfRegisters as shortage:
                problem = f"needs {shortage}"
    return problem


def _usual_plans(operation: Operation, tiling: Tiling) -> list[Plan]:
    """In the order tried. Transposing keeps a tile in its registers for longer, and a lone wave has none to hide that.

    Nor can a small tile's wave cover a load, where its scales leave no LDS for a second workgroup.
    """
    assert operation.product
    plan, target = Plan(tiling, _usual_stages(tiling)), operation.target
    is_transposed = any(each.transposed for each in operation.product.factors)
    is_alone = tiling.multiplier.scales_sums and tiling.waves <= 4 and 2 * plan.lds_bytes > target.lds_bytes
    return [replace(plan, ahead=2), plan] if target.has(Feature.MFMA) and (is_transposed or is_alone) else [plan]


def _usual_stages(tiling: Tiling) -> int:
    """Two, unless one lets a second workgroup share the compute unit. Its products then hide our epilogue."""
    multiplier = tiling.multiplier
    stages = multiplier.target.lds_bytes // tiling.stage_bytes
    could_share = tiling.accumulators * tiling.waves <= 4 * MOST_IN_VGPRS and multiplier.target.has(Feature.MFMA)
    return 2 if stages >= (4 if could_share and not multiplier.family.loads_into_lds else 2) else 1


def _with_buffers(operation: Operation, plan: Plan) -> Plan:
    """The VALU's products are long, and a second wave hides their reads. So it takes the fewest."""
    tiling = plan.tiling
    for buffers in () if isinstance(tiling.multiplier, VectorMultiplier) else BUFFERS[:-1]:
        with suppress(OutOfRegisters):
            entry = Entry(Builder(operation.target, tiling.waves), operation, tiling.rows)
            MainLoop(entry, roomy := replace(plan, buffers=buffers)).take_registers()
            return roomy
    return replace(plan, buffers=BUFFERS[-1])


def _beside_products(target: Target) -> Target:
    """Packed f32 cannot overlap another wave's products. It is given up where two waves issue plain code as fast."""
    plain, packed = (cost_of(timing_of(target), name, target.wave).port for name in ("v_fma_f32", "v_pk_fma_f32"))
    return target.without(Feature.PK_F32) if 2 * plain <= packed else target


def _saturates_by_mode(operation: Operation, passes: Passes) -> bool:
    """With FP16_OVFL set, CDNA's converts to 8-bit floats need no clamp. A 16-bit result would saturate as well."""
    target, program = operation.target, operation.program
    if not target.has(Feature.MFMA, Feature.CVT_FP8) or program.precision.keeps_specials or program.stochastic:
        return False
    steps = [each for some in passes.passes for each in (*some.work, *some.finish) if isinstance(each, Step)]
    outputs = [output for step in steps for output in step.program.outputs]
    made = {each.fmt for each in outputs} | {each.fmt for each in walk(out.value for out in outputs) if each.args}
    return not made.isdisjoint(own_fp8(target)) and made.isdisjoint((F16, BF16))


def _build(
    operation: Operation, passes: Passes, name: str, plan: Plan, comforts: Comforts, loads_early: bool = False
) -> Built:
    tiling = plan.tiling
    code, groups = Builder(operation.target, tiling.waves), tiling.multiplier.groups
    entry = Entry(code, operation, tiling.rows)
    loop = MainLoop(entry, plan)
    share = Share(len(loop.sums), SIDE, tiling.wave_columns // (groups * RUN), groups, SIDE)
    epilogue = Epilogue(entry, passes, share, comforts, tiling.accumulator_file)

    def first_place() -> tuple[Regs, Regs]:
        code.comment("each lane's first row and column")
        own = partial(of_thread, entry, tiling.threads)
        row = own(lambda thread: tiling.wave_origin(thread)[0] + thread % SIDE)
        column = own(lambda thread: tiling.wave_origin(thread)[1] + thread // SIDE % groups * RUN)
        entry.add_origin(row, column, tiling.tile)
        return row, column

    reserved = epilogue.reserve_early() if loads_early else 0
    sums = loop.write((lambda: epilogue.load_early(first_place()[1])) if reserved else None)
    if loop.resident_groups() < loop.resident_groups(spared=reserved):
        raise OutOfRegisters("the VGPRs of another workgroup")
    if loop.resident_groups() * code.waves_on_a_simd > 1:
        code.arithmetic_target = _beside_products(operation.target)
    row, column = first_place()
    if _saturates_by_mode(operation, passes):
        code.emit("s_setreg_imm32_b32", "hwreg(HW_REG_MODE, 23, 1)", 1)
        code.arithmetic_target = code.arithmetic_target.plus(Feature.SATURATING_FP8)
    if epilogue.uses_lds:
        loop.release_lds()
    epilogue.write(row, column, sums)
    built = finish(entry, name, tiling.tile, tiling.threads, plan.lds_bytes)
    return replace(built, stages=plan.stages, pass_depth=loop.unrolled * tiling.depth)

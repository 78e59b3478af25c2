"""TensileLite's assembly epilogue, through the calls that its generator makes and through the file of macros."""

from collections import namedtuple
from enum import Enum

import ml_dtypes
import numpy as np
import pytest
from chips import chip_id
from exports.hosts import FORWARD, LANES, PIECEWISE, TENSILE, Caller, assert_close, samples

import wavesmith as ws
from wavesmith.formats import own_fp8
from wavesmith.judge.listing import assemble
from wavesmith.targets import GFX90A, GFX942, GFX950, GFX1200, GFX1250, find_target

SYMBOLS = """
vgprValuC = 8
vgprSerial = 1
sgpractivationAlpha = 20
sgpractivationBeta = 22
sgprActivationType = 24
sgprRNDSeed = 25
"""
TYPES = {
    "S": (np.float32, TENSILE),
    "H": (np.float16, FORWARD),
    "D": (np.float64, PIECEWISE),
    "I": (np.int32, PIECEWISE),
}
SOME_CHIPS = (GFX90A, GFX942, find_target("gfx1100", 64), GFX1200, GFX1250)

Bf16Struct = namedtuple("Bf16Struct", "vgprBf16Temp vgprBf16Mask vgprFp32Nan vgprBf16Inc")
Fp8Struct = namedtuple("Fp8Struct", "vgprFp8NanInf vgprFp8Temp vgprFp8Min vgprFp8Max")
Bf8Struct = namedtuple("Bf8Struct", "vgprBF8NanInf vgprBF8Temp vgprBF8Min vgprBF8Max")
I8Struct = namedtuple("I8Struct", "vgprI8Temp0 vgprI8Temp1 vgprI8Mask0 vgprI8Mask1")
SaturateCastType = Enum("SaturateCastType", "NORMAL DO_NOTHING UPPER LOWER")


def parameters(dtype):
    """An f16 lies in the low half alone, as the host has sent it since 2023."""
    alpha, beta = np.array([3, 100] if dtype is np.int32 else [0.75, 1.5], dtype)
    return {20: alpha, 22: beta}


def expected(number, x):
    alpha, beta = map(float, parameters(x.dtype.type).values())
    return TENSILE.get(number, TENSILE[0])[1](x[Caller.on].astype(float), alpha, beta)


def module_for(target):
    return ws.export.ActivationModule(target.name, wave=target.wave)


@pytest.mark.parametrize("target", [find_target("gfx803"), GFX942, find_target("gfx1100", 64), GFX1200], ids=chip_id)
def test_inline_blocks_stay_within_the_declared_registers(target):
    module = module_for(target)
    module.setVgprPrefixFormat("ValuC+%u")
    for char, (dtype, numbers) in TYPES.items():
        x = samples(dtype, LANES, 2 if char == "H" else 1)
        usage = module.getAllGprUsage(char, "all", "BOTH")
        assert list(usage) == [TENSILE[number][0] for number in numbers]
        text = SYMBOLS
        for number in numbers:
            name, place = TENSILE[number][0], 4 * number
            for source, result in ((place, place + 2), (place, place)):  # apart, which must keep the input; in place
                text += module.assignGpr(module.getModule(char, name, source, result), 101, 31)
                assert module.vgprCounter <= usage[name]["vgpr"] and module.sgprCounter <= usage[name]["sgpr"]
        caller = Caller(text, target).run({8 + 4 * number: x for number in numbers}, parameters(dtype))
        for number in numbers:
            for place in (8 + 4 * number, 10 + 4 * number):
                assert_close(caller.read(place, dtype, x.shape[1]), expected(number, x), 9, message=f"{char} {number}")
        vgprs, sgprs = (max(each[file] for each in usage.values()) for file in ("vgpr", "sgpr"))
        assert caller.written("v") <= {*range(8, 64), *range(101, 101 + vgprs)}
        assert caller.written("s") <= set(range(31, 31 + sgprs))


@pytest.mark.parametrize(("source", "result"), [(8, 8), (9, 9), (8, 21), (8, 10), (11, 8)])
@pytest.mark.parametrize("name", ["gelu", "none"])
def test_several_elements_at_once(name, source, result):
    module, x = module_for(GFX942), samples(np.float32, LANES, 5)
    text = module.assignGpr(module.getModule("f32", name, source, result, width=5), 41, 3)
    caller = Caller(text, GFX942).run({source: x})
    assert_close(caller.read(result, np.float32, 5), expected(3 * (name == "gelu"), x))
    assert caller.written("v") <= {
        *range(source, source + 5),
        *range(result, result + 5),
        *range(41, 41 + module.vgprCounter),
    }


@pytest.mark.parametrize(
    ("target", "char", "width"),
    [*((target, "S", 4) for target in SOME_CHIPS), (find_target("gfx1200", 64), "H", 3), (GFX90A, "D", 2)],
)
def test_call_mode(target, char, width):
    module, (dtype, _) = module_for(target), TYPES[char]
    dispatch = module.getDispatch(char, "all", width, 40)
    routines = module.getRoutines(char, "all", width, 10, 50, 42)
    assert f"Activation_Relu_VW{width}:" in routines
    # One dispatch lies after the routines and one before, as in a kernel with several store paths.
    call = f"{dispatch}s_swappc_b64 s[42:43], s[40:41]\n"
    x = samples(dtype, LANES, width)
    for text in (f"{call}s_endpgm\n{routines}", f"s_branch start\n{routines}start:\n{call}s_endpgm\n"):
        caller = Caller(SYMBOLS + text, target)
        for number in (*(PIECEWISE if char == "D" else FORWARD), 99):
            caller.run({10: x}, parameters(dtype) | {24: np.uint32(number)})
            assert_close(caller.read(10, dtype, width), expected(number, x), 9, message=str(number))


def test_the_first_gradient_is_the_fallback():
    module, x = module_for(GFX942), samples(np.float32, LANES, 2)
    text = module.getDispatch("S", "all", 2, 40, "GRADONLY") + "s_swappc_b64 s[42:43], s[40:41]\ns_endpgm\n"
    caller = Caller(SYMBOLS + text + module.getRoutines("S", "all", 2, 10, 50, 42, "GRADONLY"), GFX942)
    for given, number in ((9, 9), (8, 8), (0, 8)):
        assert_close(caller.run({10: x}, {24: np.uint32(given)}).read(10, np.float32, 2), expected(number, x))


def test_abs_and_relu_saturate_themselves():
    module = module_for(GFX942)
    module.setSaturationForInt8(True)
    x = np.resize(np.array([-(2**31), -200, -5, 127, 128, 2**31 - 1], np.int32), (LANES, 1))
    for number in (1, 5):
        caller = Caller(module.assignGpr(module.getModule("I", TENSILE[number][0], 0, 0), 9, 0), GFX942).run({0: x})
        assert (caller.read(0, np.int32, 1) == np.minimum(expected(number, x), 127)).all()


def packed(x, dtype):
    if dtype.itemsize == 1:
        limits = np.iinfo(dtype) if dtype == np.int8 else ml_dtypes.finfo(dtype)
        x = np.clip(np.rint(x) if dtype == np.int8 else x, float(limits.min), float(limits.max))
    with np.errstate(over="ignore"):
        return x[Caller.on].astype(dtype).tobytes()


@pytest.mark.parametrize("target", [*SOME_CHIPS, GFX950, find_target("gfx803")], ids=chip_id)
def test_packs(target):
    fp8, bf8 = own_fp8(target)
    lanes = target.wave // 32
    cases = {
        "H": (np.dtype(np.float16), []),
        "B": (np.dtype(ml_dtypes.bfloat16), [Bf16Struct(60, 61, 62, 63), 30, lanes]),
        "I8": (np.dtype(np.int8), [I8Struct(60, 64, 61, 62), 30]),
    }
    if fp8.fnuz or target in (GFX950, GFX1200, GFX1250):
        cases |= {"F8": (fp8.dtype, [Fp8Struct(61, 60, 62, 63), 30, lanes])}
        cases |= {"B8": (bf8.dtype, [Bf8Struct(61, 60, 62, 63), 30, lanes])}
    # width, first input, first output
    places = [(8, 8, 8), (1, 17, 17), (3, 19, 40), (5, 24, 23)]
    for char, (dtype, arguments) in cases.items():
        pack = ws.export.PackData(target.name, char, wave=target.wave)
        calls = (
            pack(width, out, first, *arguments, inputPrefix="ValuC+", prefixOffset=8) for width, first, out in places
        )
        x = samples(np.int32, LANES, 8) if char == "I8" else samples(np.float32, LANES, 8) ** 3
        caller = Caller(SYMBOLS + "".join(calls), target).run({first: x[:, :width] for width, first, _ in places})
        for width, _, out in places:
            assert caller.read(out, dtype, width).tobytes() == packed(x[:, :width], dtype), (char, width)
        assert caller.written("v") <= {*range(8, 29), 40, 41, 60, 64}
        assert caller.written("s") <= {30, 31}


@pytest.mark.parametrize("char", ["H", "B"])
def test_with_tmpvgpr_the_inputs_survive(char):
    """TensileLite stores E from such a copy, and then goes on to the activation."""
    arguments = [Bf16Struct(60, 61, 62, 63), 30, 2] * (char == "B")
    text = ws.export.PackData("gfx942", char)(4, 40, 12, *arguments, tmpVgpr=40, inputPrefix="ValuC+", prefixOffset=8)
    x, dtype = samples(np.float32, LANES, 4), np.dtype(np.float16 if char == "H" else ml_dtypes.bfloat16)
    caller = Caller(SYMBOLS + text, GFX942).run({12: x})
    assert caller.read(40, dtype, 4).tobytes() == packed(x, dtype)
    assert caller.written("v") <= {40, 41, 42, 43, 60}


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [(SaturateCastType.NORMAL, -128, 127), (2, None, None), ("upper", None, 127), (SaturateCastType.LOWER, -128, None)],
)
def test_int8_saturation(kind, low, high):
    x = samples(np.int32, LANES, 4)
    text = ws.export.PackData("gfx90a", "i8")(4, 0, 4, I8Struct(60, 61, 62, 63), 30, SaturateTypeInt8=kind)
    assert (
        Caller(text, GFX90A).run({4: x}).read(0, np.int8, 4) == np.clip(x, low, high).astype(np.int8)[Caller.on]
    ).all()


@pytest.mark.parametrize("target", [GFX942, GFX950, GFX1200, GFX1250], ids=str)
def test_stochastic_rounding_of_one_value_is_unbiased(target):
    pack, fmt = ws.export.PackData(target.name, "F8", stochastic=True), own_fp8(target)[0]
    calls = "".join(pack(8, first, first, Fp8Struct(61, 60, 62, 63), 30, target.wave // 32, 70) for first in (8, 16))
    caller, draws = Caller(f"{SYMBOLS}sgprWorkGroup0 = 2\nsgprWorkGroup1 = 3\n{calls}", target), []
    vgprs = {1: np.arange(LANES, dtype=np.uint32), 8: np.full((LANES, 16), 1.03125, np.float32)}
    for seed, group0, group1 in np.ndindex(2, 4, 4):
        caller.run(vgprs, {25: np.uint32(seed), 2: np.uint32(group0), 3: np.uint32(group1)})
        draws += [caller.read(first, fmt.dtype, 8).astype(float) for first in (8, 16)]
    assert set(np.unique(draws)) == {1, 1.125}
    assert abs(np.mean(draws) - 1.03125) < 0.001
    assert len({draw.tobytes() for draw in draws}) == len(draws)


def test_a_prefix_that_contradicts_its_offset_is_an_assembler_error():
    text = ws.export.PackData("gfx942", "H")(4, 12, 12, inputPrefix="ValuC+", prefixOffset=4)
    with pytest.raises(ws.Error, match="see prefixOffset"):
        assemble(SYMBOLS + text, GFX942)


MACRO_SYMBOLS = (
    SYMBOLS + "vgprActTemp = 60\nsgprActTemp = 30\nvgprActCopy = 12\nsgprActAddress = 40\nsgprActReturn = 42\n"
)


@pytest.mark.parametrize("target", [GFX942, GFX1200], ids=str)
def test_macros_inline(cli, target):
    options = "--activation hipblaslt_all --width 4 --width 3 --out bf16 --offset 8"
    macros = cli("export", "epilogue", "--target", target, *options.split()).out
    calls = "".join(
        f"Activation_VW{width} {first}\nPackData_VW{width} {first}\n" for width, first in ((4, 12), (3, 17))
    )
    caller, x = Caller(f"{MACRO_SYMBOLS}{macros}.altmacro\n{calls}", target), samples(np.float32, LANES, 4)
    for number in (0, 3, 5, 6, 11, 13):
        caller.run({12: x, 17: x[:, :3]}, parameters(np.float32) | {24: np.uint32(number)})
        for width, first in ((4, 12), (3, 17)):
            assert_close(caller.read(first, ml_dtypes.bfloat16, width), expected(number, x[:, :width]), 1.01)


def test_macros_in_call_mode_straight_from_an_mfma():
    macros = ws.export.epilogue("gfx942", call=True, out="i8", offset=8)
    text = f"""{MACRO_SYMBOLS}{macros}
        ActivationDispatch_VW4
        v_mfma_f32_16x16x16_f16 v[12:15], v[2:3], v[4:5], 0
        s_nop 6
        v_mov_b64 v[50:51], v[12:13]
        v_mov_b64 v[52:53], v[14:15]
        s_swappc_b64 s[42:43], s[40:41]
        PackData_VW4 12
        s_endpgm
        ActivationRoutines"""
    caller, (a, b) = Caller(text, GFX942), np.random.default_rng(0).integers(-9, 9, (2, LANES, 4)).astype(np.float16)
    for number in (1, 4, 5):
        caller.run({2: a, 4: b}, parameters(np.float32) | {24: np.uint32(number)})
        want = TENSILE[number][1](caller.read(50, np.float32, 4), 0.75, 1.5)
        assert (caller.read(12, np.int8, 4) == np.clip(np.rint(want), -128, 127)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: module_for(GFX942).getModule("S", "softmax", 0, 0), "unknown activation"),
        (lambda: module_for(GFX942).getModule("D", "gelu", 0, 0), "no gelu in f64"),
        (lambda: module_for(GFX942).getModule("S", "all", 0, 0), "one activation"),
        (lambda: module_for(GFX942).getModule("S", "relu", "a]\ns_endpgm", 0), "cannot name"),
        (lambda: module_for(GFX942).getModule("D", "relu", 1, 1), "misaligned"),
        (lambda: module_for(GFX942).getDispatch("S", "all", 4, 41), "even SGPR"),
        (lambda: module_for(GFX942).getDispatch("S", "all", 4, 40, suffix=": s_endpgm"), "cannot name"),
        (lambda: ws.export.PackData("gfx942", "S"), "no pack to f32"),
        (lambda: ws.export.PackData("gfx942", "H", stochastic=True), "only to 8-bit"),
        (lambda: ws.export.PackData("gfx942", "B")(2, 0, 0, object(), 0, 2), "names no temporary"),
        (lambda: ws.export.epilogue("gfx942", compute="f16", out="fp8"), "packs from f32"),
        (lambda: ws.export.epilogue("gfx942", prefix="a b+"), "cannot name"),
        (lambda: ws.export.epilogue("gfx942,gfx90a"), "one target"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ws.Error, match=message):
        call()


def test_mac_command(cli):
    outcome = cli("export", "mac", "--target", "gfx906", "--dtype", "f16", "--tile", "4x6")
    assert outcome.out == ws.export.mac("gfx906", tile=(4, 6)) and ".macro MAC_4x6_X0\n" in outcome.out


def test_the_hosts_own_lines_pass_through_assign_gpr():
    module = ws.export.ActivationModule("gfx942")
    own = "v_mov_b32 v[vgprActTemp+\\i], v[vgprActTemp+1+2]\ns_nop 0 ; uses v[vgprActTemp]\n"
    ours = module.getModule("S", "gelu", 1, 1)
    assert module.assignGpr(own + ours, 40, 30) == own + module.assignGpr(ours, 40, 30)
    assert "vgprActTemp" in ours and "v40" in module.assignGpr(ours, 40, 30)

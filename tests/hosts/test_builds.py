"""What the stand-ins build once wavesmith is installed."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from exports.hosts import LANES, Caller, HipCaller, assert_close, samples
from hosts import stand_in
from references import gelu

import wavesmith as ws
from wavesmith.hosts import added, libraries, miopen, plugin
from wavesmith.hosts.install import plan
from wavesmith.hosts.server import Answers, answer
from wavesmith.targets import GFX942, find_target

MI300, UNSERVED, GFX1250 = ([9, 4, 2], 64), ([9, 4, 1], 64), ([12, 5, 0], 32)
SYMBOLS = "vgprValuC = 4\nvgprSerial = 60\nsgpractivationAlpha = 20\nsgpractivationBeta = 21\nsgprRNDSeed = 22\n"
ALPHA, BETA = np.float32([0.5, -2])
FP8, BF8 = "vgprFp8Temp vgprFp8NanInf vgprFp8Min vgprFp8Max", "vgprBF8Temp vgprBF8NanInf vgprBF8Min vgprBF8Max"
# By class: its output on gfx942, its struct's fields, and the arguments after that
PACKS = {
    "F16": (np.float16, ""),
    "BF16": (ml_dtypes.bfloat16, "vgprBf16Temp vgprBf16Mask", 30, 2),
    "FLOAT8": (ml_dtypes.float8_e4m3fnuz, FP8, 30, 2),
    "FLOAT8_fnuz": (ml_dtypes.float8_e4m3fnuz, FP8, 30, 2),
    "FLOAT8_SR": (ml_dtypes.float8_e4m3fnuz, FP8, 30, 2, 50),
    "FLOAT8_fnuz_SR": (ml_dtypes.float8_e4m3fnuz, FP8, 30, 2, 50),
    "BF8": (ml_dtypes.float8_e5m2fnuz, BF8, 30, 2),
    "BF8_fnuz": (ml_dtypes.float8_e5m2fnuz, BF8, 30, 2),
    "INT8": (np.int8, "vgprI8Temp0 vgprI8Temp1", 30, "NORMAL"),
    "INT8_F32": (np.int8, "vgprI8Temp0 vgprI8Temp1", 30, "DO_NOTHING"),
}
JOBS = {
    "inline": [*MI300, "activation", "gelu", 4, 4, "ValuC+%u"],
    "call": [*MI300, "activation", "gelu", 4, 8],
    "f16": [*MI300, "activation", "relu", 4, 8, "", True],
    "clipped": [*MI300, "activation", "clippedrelu", 1, 8],
    "added": [*MI300, "activation", "gate", 3, 8],
    "split": [*MI300, "activation", "gelu", 4, 4, "ValuC+%u", False, ["split"]],
    "to i8": [*MI300, "to_i8"],
    "scaled to i8": [*MI300, "to_i8", "scaled"],
    **{f"{own} VGPRs": [*MI300, "vgprs", own] for own in (118, 119, 250)},
    "header": [*MI300, "header", "gate"],
    "table": [*MI300, "table", "Gate"],
    **{name: [*MI300, "pack", f"PackData_{name}", *row[1:]] for name, row in PACKS.items()},
    **{f"unserved {n}": [*UNSERVED, "activation", "gelu", 4, 8] for n in range(4)},
    "unserved pack": [*UNSERVED, "pack", "PackData_F16", ""],
    "unserved header": [*UNSERVED, "header", "gelu"],
    "unserved added": [*UNSERVED, "activation", "gate", 1, 8],
    "unserved added header": [*UNSERVED, "header", "gate"],
    "gfx1250": [*GFX1250, "activation", "gelu", 4, 8],
}


def install(host, checkout, *add):
    planned = plan(host, checkout, None, add, undo=False)
    planned.checkout.apply(planned.changes)
    return checkout


@pytest.fixture(scope="module", params=["2024", "today"])
def built(request, tmp_path_factory):
    parent = tmp_path_factory.mktemp("a 'folder' é")
    is_new = request.param == "today"
    checkout = stand_in.todays_tensilelite(parent) if is_new else stand_in.copy("tensilelite", parent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(added, "_VERIFIED_ON", ("gfx942",))
        install("tensilelite", checkout, "gate=x * sigmoid(beta * x)")
    results, said = stand_in.build(checkout, JOBS)
    return results | {"said": said, "is new": is_new}


def run(job, x):
    caller = Caller(SYMBOLS + job["text"], GFX942)
    return caller.run({8: x, 60: np.arange(LANES, dtype=np.uint32)}, {20: ALPHA, 21: BETA, 22: np.uint32(7)})


@pytest.mark.parametrize("mode", ["inline", "call"])
def test_a_whole_width_is_one_block_within_the_reserved_registers(built, mode):
    job, x = built[mode], samples(np.float32, LANES, 4)
    assert job["text"].count("// wavesmith") == job["text"].count("gelu, 4 x f32, precision fast") == 1
    caller = run(job, x)
    assert_close(caller.read(8, np.float32, 4), gelu(x[Caller.on].astype(float)))
    assert caller.written("v") <= {*range(8, 12), *range(40, 40 + job["vgpr"])} and not caller.written("s")
    assert len(job["instructions"]) == len(caller.listing.instructions) + built["is new"] <= 25
    if built["is new"]:  # which gives a kernel only the VGPRs that it has seen
        assert f"v_mov_b32 v{max(caller.written('v'))}, 0\n" in job["instructions"]


def test_a_split_sum_takes_its_temporaries_from_the_pool(built):
    assert run(built["split"], samples(np.float32, LANES, 4)).written("v") <= {*range(8, 12), *range(64, 74)}


@pytest.mark.parametrize(("job", "scale"), [("to i8", 1), ("scaled to i8", 0.5), ("scaled to i8", -2)])
def test_i8_saturates_after_any_scale(built, job, scale):
    x, (relu, pack) = np.tile(np.float32([-300, 20, 200, 600]), (LANES, 1)), built[job]
    between = "".join(f"v_mul_f32 v{n}, {scale:.1f}, v{n}\nv_cvt_i32_f32 v{n}, v{n}\n" for n in range(8, 12))
    got = run({"text": relu["text"] + between + pack["text"]}, x).read(8, np.int8, 4)
    assert (got == np.clip(np.maximum(x[Caller.on], 0) * scale, -128, 127)).all()


def test_a_kernel_that_would_lose_a_wave_or_overflow_gets_fewer_temporaries(built):
    assert [built[f"{own} VGPRs"] for own in (118, 119, 250)] == [128, 121, 252]


def test_f16_pairs_and_each_releases_clippedrelu(built):
    x = samples(np.float16, LANES, 4)
    assert (run(built["f16"], x).read(8, np.float16, 4) == np.maximum(x[Caller.on], 0)).all()
    x = samples(np.float32, LANES, 1)
    want = np.where(x[Caller.on] > ALPHA, BETA, BETA if built["is new"] else 0)
    assert (run(built["clipped"], x).read(8, np.float32, 1) == want).all()


@pytest.mark.parametrize("name", PACKS)
def test_every_pack_class_is_ours_and_shows_the_host_its_sgprs(built, name):
    out, x = PACKS[name][0], np.random.default_rng(1).integers(-7, 8, (LANES, 4))
    caller = run(built[name], x.astype(np.int32 if out is np.int8 else np.float32))
    assert "// wavesmith: pack" in built[name]["text"] and (caller.read(8, out, 4) == x[Caller.on]).all()
    assert caller.written("s") <= {30, 31}
    assert not caller.written("s") or "s[30:" in "".join(built[name]["instructions"][-2:])


def test_an_added_activation_is_in_the_table_the_kernels_and_the_header(built):
    named, rows = built["table"]
    assert named == [["", "gate"]] and rows[-4:] == [["relu", 0], ["gate", 2], ["hipblaslt_all", 0], ["all", 0]]
    x = samples(np.float32, LANES, 3)
    want = x / (1 + np.exp(-float(BETA) * x.astype(float)))
    assert_close(run(built["added"], x).read(8, np.float32, 3), want[Caller.on])
    kernel = f"""extern "C" __attribute__((global)) void apply(float* x) {{
      x[__builtin_amdgcn_workitem_id_x()] = activation(x[__builtin_amdgcn_workitem_id_x()], 0, {BETA}f);
    }}"""
    HipCaller(built["header"] + kernel, GFX942).run("apply", got := x[:, 0].copy())
    assert_close(got, want[:, 0])


def test_an_unserved_chip_keeps_the_hosts_code_and_the_build_says_so_once(built):
    for name in ("unserved 0", "unserved pack", "gfx1250"):
        assert set(built[name]["text"].splitlines()) == {"// theirs"}
    assert "// theirs" in built["unserved header"]
    assert "s_trap 2" in built["unserved added"]["text"] and "__builtin_trap" in built["unserved added header"]
    notices = sorted(built["said"].splitlines())
    assert len(notices) == 3 and all(
        word in line for word, line in zip(["gfx1250", "traps", "gfx941"], notices, strict=True)
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("plugin.py", "gone.py", "wavesmith is no longer at"),
        ("'python': '", "'python': '/gone", "its Python is no longer at"),
        ("'python': '", "'python': '/bin/false', '_': '", "no answer from /bin/false"),
        ("'version': 1", "'version': 2", "newer version"),
    ],
)
def test_a_build_that_cannot_reach_wavesmith_stops_with_the_cause(tmp_path, old, new, cause):
    checkout = install("tensile", stand_in.copy("tensile", tmp_path))
    stand_in.edit(checkout / "Tensile/Wavesmith.py", old, new)
    done = stand_in.start(checkout, [MI300[0]])
    assert done.returncode and cause in done.stderr and not done.stdout


def test_two_waits_count_as_one_instruction_towards_a_long_branch():
    lines = ["// note", "s_delay_alu 1", "v_nop", "s_wait_alu 0", ".endif", "s_nop 0"]
    assert libraries._counted(lines) == [False, True, True, False, False, True]


def test_the_plug_in_needs_only_python_3_8():
    for module in (plugin, libraries):
        ast.parse(Path(module.__file__).read_text(), feature_version=(3, 8))


def test_the_fewest_temporaries_still_let_abs_saturate():
    answers, request = Answers({"precision": "fast"}), {"chip": "gfx942", "wave": 64, "kind": "I", "name": "abs"}
    count, x = answers.temporaries(**request, lean=True), np.tile(np.int32([-300, -5]), (LANES, 1))
    code = answers.activation(**request, width=2, source=8, result=8, saturate=True, first=40, count=count)
    assert (run({"text": code}, x).read(8, np.int32, 2) == [127, 5]).all()


def test_a_block_too_wide_for_its_temporaries_is_split():
    request = {"chip": "gfx942", "wave": 64, "kind": "S", "name": "gelu", "saturate": False}
    code = Answers({"precision": "fast"}).activation(**request, width=18, source=8, result=8, first=41, count=5)
    x = samples(np.float32, LANES, 18)
    caller = run({"text": code}, x)
    assert_close(caller.read(8, np.float32, 18), gelu(x[Caller.on].astype(float)))
    assert caller.written("v") <= {*range(8, 26), *range(41, 46)}
    refusal = answer(Answers({}), "temporaries", {"chip": "gfx942", "wave": 64, "kind": "D", "name": "gelu"})
    assert refusal == {"error": "there is no activation gelu in f64"}


@pytest.mark.parametrize("precision", ["fast", "standard"])
def test_an_fp8_e_leaves_the_values_for_the_activation(precision):
    answers = Answers({"precision": precision, "packs": {"E": ["fp8", "nearest"]}})
    struct = {name: 40 + at for at, name in enumerate(FP8.split())}
    places = {"gwvw": 8, "destIdx": 50, "elementSumIdx": 8, "fp8CVTVgprStruct": struct, "tmpS01": 30, "laneSGPRC": 2}
    x = samples(np.float32, LANES, 8) * 100
    caller = run({"text": answers.pack("gfx942", 64, "E", places)}, x)
    assert (caller.read(8, np.float32, 8) == x[Caller.on]).all()
    fp8 = ml_dtypes.float8_e4m3fnuz
    assert (caller.read(50, fp8, 8) == x[Caller.on].clip(-240, 240).astype(fp8)).all()


@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_the_f16_pack_waits_only_at_its_end(width):
    answers = Answers({"precision": "fast", "packs": {"H": ["f16", "nearest"]}})
    code = answers.pack("gfx942", 64, "H", {"gwvw": width, "destIdx": 8, "elementSumIdx": 8})
    x = samples(np.float32, LANES, width)
    assert (run({"text": code}, x).read(8, np.float16, width) == x[Caller.on].astype(np.float16)).all()
    assert ws.profile(code, "gfx942").cycles <= 4 * (width + 1)


@pytest.mark.parametrize("width", [1, 4])
def test_the_bf16_pack_takes_its_increment_from_the_host(width):
    struct = {"vgprBf16Temp": 40, "vgprBf16Inc": 43}
    places = {
        "gwvw": width,
        "destIdx": 8,
        "elementSumIdx": 8,
        "bf16CVTVgprStruct": struct,
        "tmpS01": 30,
        "laneSGPRC": 2,
    }
    code = Answers({"precision": "fast", "packs": {"B": ["bf16", "nearest"]}}).pack("gfx942", 64, "B", places)
    x = samples(np.float32, LANES, width)
    got = run({"text": f"v_mov_b32 v43, 0x7fff\n{code}"}, x).read(8, ml_dtypes.bfloat16, width)
    assert (got == x[Caller.on].astype(ml_dtypes.bfloat16)).all() and "v43" in code
    assert width > 1 or "s_nop" not in code


def test_tensile_gets_our_blocks(tmp_path):
    checkout = install("tensile", stand_in.copy("tensile", tmp_path))
    results, said = stand_in.build(checkout, {"ours": MI300[0], "one": [10, 1, 0], "other": [10, 1, 0]})
    c, a, b = (np.tile(np.float32(row), (LANES, 1)) for row in ([1] * 6, [2, 3], [5, 7, 11]))
    got = Caller(results["ours"], GFX942).run({0: c, 8: a, 12: b}).read(0, np.float32, 6)
    assert (got == [11, 16, 15, 22, 23, 34]).all() and "// wavesmith" in results["ours"]
    assert "theirs" in results["one"] and said == "wavesmith: gfx1010 is not served, so the host's own code stays\n"


def test_miopen_gets_our_macros_and_its_own_are_mended(tmp_path, monkeypatch):
    monkeypatch.setattr(miopen, "AMD_TARGETS", [find_target("gfx90a")])
    checkout = stand_in.copy("miopen", tmp_path)
    kernels, before, x = checkout / "src/kernels", stand_in.snapshot(checkout), np.float32([-3, 0, 2])

    def relu_of_sum(chip, more=""):
        text = (kernels / "conv1x1u_bias_activ.s").read_text() + more
        return ws.emulate(text, chip, vgprs={0: x}, sgprs={9: 1.0}, include=[kernels], defsym={"activ_mode": 3})[0]

    with pytest.raises(ws.Error, match="cannot assemble"):
        relu_of_sum("gfx90a")
    install("miopen", checkout)
    assert relu_of_sum("gfx90a").view(np.float32).tolist() == [0, 1, 3]
    assert relu_of_sum("gfx906", "v_mov_b32 v0, theirs").tolist() == [1, 1, 1]
    undoing = plan("miopen", checkout, None, (), undo=True)
    undoing.checkout.apply(undoing.changes)
    assert stand_in.snapshot(checkout) == before
    stand_in.edit(kernels / "neuron.inc", "ELU = 9", "ELU = 9\nMIOPEN_NEURON_CLAMP = 10")
    with pytest.raises(ws.Error, match="Looked for just these modes"):
        install("miopen", checkout)

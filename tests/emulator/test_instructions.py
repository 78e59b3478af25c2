"""Single instructions where chips differ or a modifier matters. Expected values are worked from the ISA guides."""

import numpy as np
import pytest
from emulator.running import bits, one, run
from numpy.testing import assert_array_equal

from wavesmith.targets import AMD_TARGETS

QUIET, SIGNALLING, OLD = 0x7FC00000, 0x7FA00000, 0xAAAABBBB
ONE_TWO = 0x4000_3C00  # two f16
FLUSH = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 4), 0\n"
NO_IEEE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 8, 2), 0\n"
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1\n"


def case(target, text, *vgprs, gives):
    return pytest.param(target, text, vgprs, gives, id=f"{target} {text.splitlines()[-1]} {vgprs}")


CASES = [
    # The other half of a 16-bit result
    case("gfx803", "v_add_f16 v9, v0, v0", ONE_TWO, gives=0x4000),
    case("gfx803", "v_fma_f16 v9, v0, v0, v0", ONE_TWO, gives=0x4000),
    case("gfx942", "v_add_f16 v9, v0, v0", ONE_TWO, gives=0x4000),
    case("gfx942", "v_cvt_f16_f32 v9, 1.0", gives=0x3C00),
    case("gfx942", "v_fma_f16 v9, v0, v0, v0", ONE_TWO, gives=0xAAAA4000),
    case("gfx942", "v_fma_f16 v9, v0, v0, v0 op_sel:[1,0,0,1]", ONE_TWO, gives=0x4200BBBB),
    case("gfx1030", "v_add_f16 v9, v0, v0", ONE_TWO, gives=0xAAAA4000),
    case("gfx1100", "v_sub_f16 v9.h, v0.l, v0.h", ONE_TWO, gives=0xBC00BBBB),
    case("gfx1100", "v_fmac_f16 v0.h, v0.l, v0.l\nv_mov_b32 v9, v0", ONE_TWO, gives=0x42003C00),
    # SDWA
    case("gfx803", "v_add_f16_sdwa v9, v0, v0 dst_sel:WORD_1 src0_sel:WORD_1", ONE_TWO, gives=0x4200BBBB),
    case("gfx900", "v_mov_b32_sdwa v9, v0 dst_sel:BYTE_1 dst_unused:UNUSED_PAD", 0x1280, gives=0x8000),
    case("gfx900", "v_mov_b32_sdwa v9, v0 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT", 0x80, gives=0xFFFF8000),
    case("gfx900", "v_cvt_f32_i32_sdwa v9, sext(v0) src0_sel:BYTE_2", 0xFE0000, gives=-2.0),
    # Constants
    case("gfx942", "v_pk_add_f16 v9, v0, 1.0", ONE_TWO, gives=0x40004000),
    case("gfx942", "v_pk_add_f16 v9, v0, 1.0 op_sel_hi:[1,0]", ONE_TWO, gives=0x42004000),
    case("gfx942", "v_pk_add_u16 v9, v0, -1", 0x00050003, gives=0x00040002),
    case("gfx942", "v_mul_f16 v9, 2, v0", ONE_TWO, gives=2),
    case("gfx942", "v_mov_b32 v9, 0.15915494", gives=0x3E22F983),
    case("gfx942", "v_pk_add_f32 v[8:9], v[0:1], 1.0", 5.0, 7.0, gives=7.0),
    case("gfx942", "s_mov_b64 s[0:1], 0\ns_mov_b32 s1, 2.0\nv_pk_add_f32 v[8:9], v[0:1], s[0:1]", 5.0, 7.0, gives=9.0),
    case("gfx1250", "s_mov_b32 s0, 2.0\nv_pk_add_f32 v[8:9], v[0:1], s[0:1] op_sel_hi:[1,0]", 5.0, 7.0, gives=9.0),
    case("gfx942", "v_trunc_f64 v[8:9], 3.5", gives=0x40080000),
    case("gfx1100", "v_pk_add_f16 v9, v0, 0x42004400", ONE_TWO, gives=0x45004500),
    # Packed
    case("gfx900", "v_pk_mul_f16 v9, v0, v0 op_sel:[1,1] op_sel_hi:[0,1] neg_hi:[1,0]", ONE_TWO, gives=0xC0004400),
    case("gfx900", "v_pk_add_i16 v9, v0, v0 clamp", 0x9000_7000, gives=0x80007FFF),
    case("gfx942", "v_pk_mov_b32 v[8:9], v[0:1], v[2:3] op_sel:[0,1]", 1, 2, 3, 4, gives=4),
    case("gfx906", "v_fma_mix_f32 v9, v0, -v1, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", ONE_TWO, 3.0, gives=-5.0),
    case("gfx906", "v_fma_mixhi_f16 v9, v0, v0, 0", 2.0, gives=0x4400BBBB),
    # min, max and NaN
    case("gfx942", "v_max_f32 v9, v0, v1", QUIET, 1.0, gives=1.0),
    case("gfx942", "v_max_f32 v9, v0, v1", SIGNALLING, 1.0, gives=0x7FE00000),
    case("gfx942", NO_IEEE + "v_max_f32 v9, v0, v1", SIGNALLING, 1.0, gives=1.0),
    case("gfx942", "v_min_f16 v9, v0, v1", 0x3C00, 0x7D00, gives=0x7F00),
    case("gfx1200", "v_max_f32 v9, v0, v1", SIGNALLING, 1.0, gives=1.0),
    case("gfx1200", "v_maximum_f32 v9, v0, v1", 1.0, QUIET, gives=QUIET),
    case("gfx942", "v_max_f32 v9, v0, v1", 0.0, -0.0, gives=0.0),
    case("gfx942", "v_max_f32 v9, v1, v0", 0.0, -0.0, gives=0.0),
    case("gfx942", "v_min_f32 v9, v0, v1", 0.0, -0.0, gives=-0.0),
    case("gfx942", "v_med3_f32 v9, v0, -1.0, 2.0", QUIET, gives=-1.0),
    case("gfx942", "v_mul_legacy_f32 v9, 0, v0", np.inf, gives=0.0),
    # Output modifiers and MODE
    case("gfx942", "v_add_f32_e64 v9, v0, 0 clamp", QUIET, gives=0.0),
    case("gfx942", NO_IEEE + "v_add_f32_e64 v9, v0, 0 clamp", QUIET, gives=QUIET),
    case("gfx942", "v_add_f32_e64 v9, v0, v0 mul:4", 1.0, gives=2.0),
    case("gfx942", NO_IEEE + FLUSH + "v_add_f32_e64 v9, v0, v0 mul:4", 1.0, gives=8.0),
    case("gfx1200", "v_add_f32_e64 v9, v0, v0 div:2", 3.0, gives=3.0),
    case("gfx942", "v_add_f32 v9, v0, v0", 1, gives=2),
    case("gfx942", FLUSH + "v_add_f32 v9, v0, v0", 1, gives=0),
    case("gfx942", FLUSH + "v_mul_f16 v9, 0.5, v0", 0x8400, gives=0x8000),
    case("gfx900", "v_mad_f32 v9, v0, 1.0, v0", 1, gives=0),
    case("gfx803", "v_mad_f32 v9, v0, v1, 0", 1, 1e38, gives=0),
    case("gfx803", "v_mad_f32 v9, v0, 0.5, v0", 2.0**-126, gives=2.0**-126),
    case("gfx803", "v_mad_f32 v9, v0, 1.0, v1", 2.0**-126, 1, gives=2.0**-126),
    case("gfx803", "v_mad_f32 v9, v0, 1.0, -v1", 2.0**-126, 0x00800001, gives=-0.0),
    case("gfx803", "v_mad_f32 v9, v0, v0, -1.0", 1 + 2.0**-13, gives=2.0**-12),
    case("gfx942", "v_exp_f32 v9, v0", -127.0, gives=0.0),
    case("gfx942", "v_rcp_f32 v9, -v0", 1, gives=-np.inf),
    case("gfx942", "v_exp_f16 v9, v0", 0xCE00, gives=1),
    case("gfx942", SATURATE + "v_cvt_f16_f32 v9, v0", 1e9, gives=0x7BFF),
    # Converts
    case("gfx942", "v_cvt_i32_f32 v9, v0", -2.9, gives=2**32 - 2),
    case("gfx942", "v_cvt_i32_f32 v9, v0", 3e9, gives=2**31 - 1),
    case("gfx942", "v_cvt_u32_f32 v9, v0", QUIET, gives=0),
    case("gfx942", "v_cvt_pkrtz_f16_f32 v9, v0, v1", 1.0009, -1e9, gives=0xFBFF3C00),
    case("gfx942", "v_cvt_pk_i16_i32 v9, v0, v1", 70000, -70000, gives=0x80007FFF),
    case("gfx942", "v_sat_pk_u8_i16 v9, v0", 0x0123_8000, gives=0xFF00),
    case("gfx950", "v_ashr_pk_i8_i32 v9, v0, v1, 1", 300, -6, gives=0xAAAAFD7F),
    case("gfx950", "v_cvt_pk_bf16_f32 v9, v0, v1", 1.00390625, 1.01171875, gives=0x3F823F80),
    case("gfx942", "v_cvt_pk_fp8_f32 v9, v0, v1", 1.0, -0.0, gives=0xAAAA0040),
    case("gfx942", "v_cvt_pk_fp8_f32 v9, v0, v1 op_sel:[0,0,1]", 300.0, 240.0, gives=0x7F80BBBB),
    case("gfx950", "v_cvt_pk_fp8_f32 v9, v0, v1", 1.0, -0.0, gives=0xAAAA8038),
    case("gfx950", "v_cvt_pk_bf8_f32 v9, v0, v1", 1e9, -np.inf, gives=0xAAAAFC7C),
    case("gfx950", SATURATE + "v_cvt_pk_fp8_f32 v9, v0, v1", 1e9, -np.inf, gives=0xAAAAFE7E),
    case("gfx1200", "v_cvt_sr_fp8_f32 v9, v0, v1 byte_sel:1", 1.0, 0, gives=0xAAAA38BB),
    case("gfx1200", "v_cvt_f32_fp8 v9, v0 byte_sel:1", 0x4000, gives=2.0),
    case("gfx942", "v_cvt_f32_bf8_sdwa v9, v0 src0_sel:BYTE_3", 0x40000000, gives=1.0),
    case("gfx950", "v_cvt_scalef32_pk_fp8_f32 v9, v0, v0, v1", 8.0, 7.9, gives=0xAAAA4040),
    case("gfx950", "v_cvt_scalef32_pk_fp4_f32 v9, v0, v1, 1.0 op_sel:[0,0,1,0]", 2.5, -99.0, gives=0xAAAAF4BB),
    case("gfx950", "v_cvt_scalef32_pk_f32_fp4 v[8:9], v0, 4.0 op_sel:[1,0,0]", 0x7100, gives=24.0),
    case("gfx1250", "v_cvt_scalef32_pk8_fp4_f32 v9, v[0:7], 2.0", *np.arange(8.0), gives=0x65443210),
    case("gfx1250", "v_cvt_sr_pk_bf16_f32 v9, v0, v0, v1", 0x3F808000, 0x80007FFF, gives=0x3F813F80),
    # Integers
    case("gfx942", "v_perm_b32 v9, v0, v1, v2", 0x84030201, 0x08070605, 0x0D0B0104, gives=0xFFFF0601),
    case("gfx942", "v_bfe_i32 v9, v0, 4, 4", 0xE0, gives=2**32 - 2),
    case("gfx942", "v_alignbit_b32 v9, v0, v1, 8", 0x11223344, 0x55667788, gives=0x44556677),
    case("gfx942", "v_sub_u32_e64 v9, v0, v1 clamp", 1, 2, gives=0),
    case("gfx803", "v_add_u32 v9, vcc, v0, v0\nv_addc_u32 v9, vcc, 0, v9, vcc", 2**31 + 1, gives=3),
    case("gfx942", "v_mad_i32_i24 v9, v0, 2, 0", 0x12FFFFFF, gives=2**32 - 2),
    case("gfx950", "v_bitop3_b32 v9, v0, v1, v2 bitop3:0xca", 0xFF00, 0x1234, 0x5678, gives=0x1278),
    case("gfx1250", "v_add_max_u32 v9, v0, v0, 7", 2**31, gives=2**32 - 1),
    case("gfx950", "v_prng_b32 v9, v0", 0x80000001, gives=197 ^ 2),
    case("gfx942", "v_dot4_i32_i8 v9, v0, v0, 1", 0xFF02, gives=6),
    case("gfx1100", "v_dot4_i32_i8 v9, v0, v0, 1", 0xFF02, gives=255 * 255 + 5),
    case("gfx1100", "v_dot4_i32_iu8 v9, v0, v0, 1 neg_lo:[1,1,0]", 0xFF02, gives=6),
    # Both halves of a pair read before either writes
    case("gfx1100", "v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v9, v0", 1, 2, gives=1),
    case("gfx1250", "s_set_vgpr_msb 64\nv_mov_b32 v0, 7\ns_set_vgpr_msb 1\nv_add_nc_u32 v9, v0, v0", 1, gives=8),
    case("gfx1200", "s_mov_b32 s0, 2.0\ns_mul_f32 s1, s0, s0\nv_s_rcp_f32 s2, s1\nv_mov_b32 v9, s2", gives=0.25),
]


@pytest.mark.parametrize(("target", "text", "vgprs", "gives"), CASES)
def test_instruction(target, text, vgprs, gives):
    got = one(f"v_mov_b32 v9, {OLD}\n{text}", target, *vgprs)
    assert hex(got) == hex(bits(gives) if isinstance(gives, float) else gives)


@pytest.mark.parametrize("target", AMD_TARGETS, ids=str)
def test_every_float_comparison_and_class(target):
    values = np.float32([np.nan, -np.inf, -1, -1e-40, -0.0, 0.0, 1e-40, 1, np.inf])
    a, b = (x.reshape(-1) for x in np.meshgrid(values, values))
    ordered = {"lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b, "eq": a == b, "lg": (a < b) | (a > b)}
    want = ordered | {f"n{name}": ~holds for name, holds in ordered.items()} | {"u": np.isnan(a) | np.isnan(b)}
    tests = [f"v_cmp_{name}_f32 {target.vcc}, v0, v1" for name in want]
    tests += [f"v_mov_b32 v2, {2 << n}\nv_cmp_class_f32 {target.vcc}, v0, v2" for n in range(9)]
    text = "".join(f"{test}\nv_cndmask_b32_e64 v{3 + n}, 0, 1, {target.vcc}\n" for n, test in enumerate(tests))
    got = run(text, target.name, a, b)
    for n, holds in enumerate([*want.values(), *(np.arange(81) % 9 == n for n in range(9))]):
        assert_array_equal(got[3 + n], holds, tests[n])


LANE = np.arange(64)


@pytest.mark.parametrize(
    ("target", "text", "want"),
    [
        ("gfx942", "v_mov_b32_dpp v9, v0 quad_perm:[1,0,3,2]", LANE ^ 1),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_shr:2", np.where(LANE % 16 < 2, 99, LANE - 2)),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_shl:2 bound_ctrl:1", np.where(LANE % 16 > 13, 0, LANE + 2)),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_ror:1", np.roll(LANE.reshape(4, 16), 1, axis=1).reshape(-1)),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_bcast:15 row_mask:0xa", np.repeat([99, 15, 99, 47], 16)),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_bcast:31 row_mask:0xc", np.repeat([99, 31], 32)),
        ("gfx942", "v_mov_b32_dpp v9, v0 row_mirror bank_mask:0x1", np.where(LANE % 16 < 4, LANE ^ 15, 99)),
        ("gfx1100", "v_mov_b32_dpp v9, v0 dpp8:[7,6,5,4,3,2,1,0]", LANE ^ 7),
        ("gfx1100", "s_mov_b32 s0, 0x76543210\nv_permlanex16_b32 v9, v0, s0, 0xfedcba98", LANE ^ 16),
        ("gfx950", "v_permlane32_swap_b32 v9, v0", np.where(LANE < 32, 99, LANE - 32)),
        ("gfx942", "ds_swizzle_b32 v9, v0 offset:swizzle(BROADCAST,8,3)", LANE & ~7 | 3),
        ("gfx942", "v_lshlrev_b32 v1, 2, v0\nds_permute_b32 v9, v1, v0 offset:4", np.roll(LANE, 1)),
        ("gfx942", "v_mbcnt_lo_u32_b32 v9, -1, 0\nv_mbcnt_hi_u32_b32 v9, -1, v9", LANE),
        ("gfx942", "v_writelane_b32 v9, 7, 40", np.where(LANE == 40, 7, 99)),
        (
            "gfx942",
            "v_cmpx_lt_u32 vcc, 9, v0\nv_readfirstlane_b32 s0, v0\nv_mov_b32 v9, s0",
            np.where(LANE > 9, 10, 99),
        ),
    ],
)
def test_lane_operation(target, text, want):
    assert_array_equal(run(f"v_mov_b32 v9, 99\n{text}", target, LANE)[9], want)

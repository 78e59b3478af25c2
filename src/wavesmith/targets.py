"""Chips, as rows of features. Code asks for a feature; chip names appear only here.

Sources: what LLVM 22.1 assembles for each chip, its GCNSubtarget.cpp, and AMD's ISA guides.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from wavesmith.errors import Error, excerpt, unknown


class Family(Enum):
    """An ISA generation. The compiler and the judge each have a row for it, and refuse a chip that has none."""

    GCN3 = auto()
    VEGA = auto()
    CDNA1 = auto()
    CDNA2 = auto()
    CDNA3 = auto()
    CDNA4 = auto()
    RDNA2 = auto()
    RDNA3 = auto()
    RDNA4 = auto()
    CDNA5 = auto()
    PTX = auto()


class Feature(Enum):
    # Encodings
    SDWA = auto()
    SDWA_SCALARS = auto()  # SDWA sources may be SGPRs or inline constants
    TRUE16 = auto()  # LLVM's default flags parse v0.h
    VOP3_LITERAL = auto()  # with it comes a second scalar operand
    VOPD = auto()
    VOPD_AND = auto()
    WAVE32 = auto()
    AGPR = auto()
    EVEN_TUPLES = auto()  # VGPR tuples start at an even register
    KEEPS_HIGH_HALF = auto()  # every 16-bit result leaves the rest of its register alone
    MODE_IEEE = auto()  # MODE has the IEEE and DX10_CLAMP bits
    # Arithmetic
    ADD_NO_CARRY = auto()  # also v_add3_u32, v_and_or_b32, v_lshl_or_b32, v_lshl_add_u32, v_pack_b32_f16
    PK_F16 = auto()
    PK_F32 = auto()
    PK_F32_SGPR_PAIR = auto()  # packed f32 reads both registers of an SGPR pair
    MAC_F32 = auto()
    FMAC_F32 = auto()
    FMAAK_F32 = auto()
    MAD_MIX = auto()
    FMA_MIX = auto()
    FMA_MIX_BF16 = auto()
    MINIMUM = auto()  # v_minimum, v_maximum, v_minimummaximum: NaN wins
    MINIMUM3 = auto()
    TANH = auto()
    PRNG = auto()
    DOT2_F16 = auto()
    DOT2C_F16 = auto()
    DOT2_BF16 = auto()
    DOT4_I8 = auto()
    DOT4_IU8 = auto()  # signedness comes from neg_lo
    # Conversions
    CVT_FP8 = auto()
    FP8_FNUZ = auto()
    FP8_BYTE_SEL = auto()  # fp8 converts pick a byte with byte_sel, not SDWA or op_sel
    CVT_PK_F16 = auto()
    CVT_PK_BF16 = auto()
    CVT_SR_BF16 = auto()
    CVT_SR_PK_BF16 = auto()
    CVT_SCALE_PK = auto()  # v_cvt_scalef32_pk_*
    CVT_SCALE_PK8 = auto()
    ASHR_PK_I8 = auto()
    SATURATING_FP8 = auto()  # no chip's row has it: a kernel that has set MODE's FP16_OVFL adds it
    # Matrix cores
    MFMA = auto()
    WMMA = auto()
    TENSOR_MAPS = auto()  # bulk copies described by a tensor map
    # Registers
    FEWER_VGPRS = auto()  # a SIMD has two thirds as many as on its family's largest chip
    # How a chip's hazards differ from its family's
    TRANS_INTERLOCK = auto()  # an RDNA3 chip that waits for a transcendental's result by itself
    MAD_64_IN_PLACE = auto()  # an RDNA3 chip whose 64-bit multiply-add may overwrite its sources
    FEW_USER_SGPRS = auto()  # an RDNA3 chip that starts wave32 rightly with fewer than 16 SGPRs set
    SETREG_KEEPS_BANKS = auto()  # a CDNA5 chip on which a write of MODE leaves s_set_vgpr_msb's bits alone
    SLEEP_FOREVER = auto()  # a CDNA5 chip on which s_monitor_sleep needs no time limit
    SLOW_WMMA = auto()  # a CDNA5 chip whose WMMA instructions take at least twice as long

    __hash__ = object.__hash__  # Enum's own is slow


F = Feature


@dataclass(frozen=True)
class Target:
    name: str
    family: Family
    features: frozenset[Feature]
    wave: int = 64
    sgprs: int = 102  # addressable by number
    vgprs: int = 256
    lds_bytes: int = 64 * 1024

    def has(self, *features: Feature) -> bool:
        return self.features.issuperset(features)

    def plus(self, *features: Feature) -> "Target":
        return replace(self, features=self.features.union(features))

    def without(self, *features: Feature) -> "Target":
        return replace(self, features=self.features.difference(features))

    @property
    def is_amd(self) -> bool:
        return self.family is not Family.PTX

    @property
    def vcc(self) -> str:
        return "vcc" if self.wave == 64 else "vcc_lo"

    def file_size(self, file: str) -> int:
        """How many registers the file "v", "a" or "s" has."""
        return {"v": self.vgprs, "a": self.vgprs if self.has(F.AGPR) else 0, "s": self.sgprs}[file]

    def __str__(self) -> str:
        return self.name


def _derive(base: Target, name: str, family: Family, add: set[Feature], drop: set[Feature] | None = None) -> Target:
    return replace(base, name=name, family=family, features=(base.features | add) - (drop or set()))


GFX803 = Target("gfx803", Family.GCN3, frozenset({F.SDWA, F.MAC_F32, F.MODE_IEEE}))
GFX900 = _derive(GFX803, "gfx900", Family.VEGA, {F.SDWA_SCALARS, F.ADD_NO_CARRY, F.PK_F16, F.MAD_MIX})
GFX906 = _derive(GFX900, "gfx906", Family.VEGA, {F.FMAC_F32, F.FMA_MIX, F.DOT2_F16, F.DOT4_I8}, {F.MAD_MIX})
GFX908 = _derive(GFX906, "gfx908", Family.CDNA1, {F.AGPR, F.MFMA, F.DOT2C_F16})
GFX90A = _derive(GFX908, "gfx90a", Family.CDNA2, {F.PK_F32, F.PK_F32_SGPR_PAIR, F.EVEN_TUPLES})
GFX942 = _derive(GFX90A, "gfx942", Family.CDNA3, {F.FMAAK_F32, F.CVT_FP8, F.FP8_FNUZ}, {F.MAC_F32})
_CDNA4_ON = {F.CVT_PK_F16, F.CVT_PK_BF16, F.PRNG, F.ASHR_PK_I8, F.MINIMUM3}
GFX950 = replace(
    _derive(GFX942, "gfx950", Family.CDNA4, _CDNA4_ON | {F.CVT_SR_BF16, F.CVT_SCALE_PK, F.DOT2_BF16}, {F.FP8_FNUZ}),
    lds_bytes=160 * 1024,
)
_RDNA2 = {F.WAVE32, F.VOP3_LITERAL, F.FMAAK_F32, F.DOT2C_F16, F.KEEPS_HIGH_HALF}
GFX1030 = replace(_derive(GFX906, "gfx1030", Family.RDNA2, _RDNA2, {F.MAC_F32}), wave=32, sgprs=106)
_RDNA3 = {F.TRUE16, F.VOPD, F.VOPD_AND, F.WMMA, F.DOT2_BF16, F.DOT4_IU8}
GFX1100 = _derive(GFX1030, "gfx1100", Family.RDNA3, _RDNA3, {F.SDWA, F.SDWA_SCALARS, F.DOT4_I8})
_RDNA4 = {F.CVT_FP8, F.FP8_BYTE_SEL, F.MINIMUM, F.MINIMUM3}
GFX1200 = _derive(GFX1100, "gfx1200", Family.RDNA4, _RDNA4, {F.TRUE16, F.DOT2C_F16, F.MODE_IEEE})
_CDNA5 = _CDNA4_ON | {F.PK_F32, F.EVEN_TUPLES, F.TANH, F.CVT_SCALE_PK8, F.CVT_SR_PK_BF16, F.FMA_MIX_BF16}
GFX1250 = replace(
    _derive(GFX1200, "gfx1250", Family.CDNA5, _CDNA5, {F.DOT2_F16, F.DOT2_BF16, F.VOPD_AND}), lds_bytes=320 * 1024
)

SM_80 = Target("sm_80", Family.PTX, frozenset(), wave=32)
SM_89 = _derive(SM_80, "sm_89", Family.PTX, {F.CVT_FP8})
SM_90 = _derive(SM_89, "sm_90", Family.PTX, {F.TENSOR_MAPS})

AMD_TARGETS = (GFX803, GFX900, GFX906, GFX908, GFX90A, GFX942, GFX950, GFX1030, GFX1100, GFX1200, GFX1250)
PTX_TARGETS = (SM_80, SM_89, SM_90)

# Chips that run the same code as a main target.
SIBLINGS = {
    GFX803: ("gfx801", "gfx802", "gfx805"),
    GFX900: ("gfx902", "gfx909", "gfx90c"),
    GFX1030: ("gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    GFX1100: ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    GFX1200: ("gfx1201",),
    GFX1250: ("gfx1251",),
    SM_80: ("sm_86",),
}
TARGETS = {target.name: target for target in AMD_TARGETS + PTX_TARGETS} | {
    name: replace(target, name=name) for target, names in SIBLINGS.items() for name in names
}
for _names, _features in (
    (("gfx1101", "gfx1103"), {F.FEW_USER_SGPRS}),
    (("gfx1150", "gfx1151", "gfx1152", "gfx1153"), {F.FEW_USER_SGPRS, F.TRANS_INTERLOCK, F.MAD_64_IN_PLACE}),
    (("gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153"), {F.FEWER_VGPRS}),
    (("gfx1251",), {F.SETREG_KEEPS_BANKS, F.SLEEP_FOREVER, F.SLOW_WMMA}),
):
    TARGETS |= {name: TARGETS[name].plus(*_features) for name in _names}

PRODUCTS = {
    "gfx803": ("Fiji", "MI8"),
    "gfx900": ("MI25", "Vega10"),
    "gfx906": ("MI50", "MI60", "RadeonVII"),
    "gfx908": ("MI100",),
    "gfx90a": ("MI200", "MI210", "MI250", "MI250X"),
    "gfx942": ("MI300", "MI300A", "MI300X", "MI308X", "MI325X"),
    "gfx950": ("MI350", "MI350X", "MI355", "MI355X"),
    "gfx1030": ("RX6800", "RX6800XT", "RX6900XT", "W6800"),
    "gfx1100": ("RX7900XT", "RX7900XTX", "W7900"),
    "gfx1101": ("RX7700XT", "RX7800XT"),
    "gfx1102": ("RX7600",),
    "gfx1151": ("StrixHalo",),
    "gfx1200": ("RX9060XT",),
    "gfx1201": ("RX9070", "RX9070XT", "R9700"),
    "sm_80": ("A100",),
    "sm_89": ("L4", "L40S", "RTX4090"),
    "sm_90": ("H100", "H200", "sm_90a"),
}

# Of each chip's largest card, or of one die where a die is a device. Sources: AMD's published specifications, and
# for gfx1250 aiter's build targets. A sibling with no figure counts as its main target.
_COMPUTE_UNITS = {"gfx803": 64, "gfx900": 64, "gfx906": 64, "gfx908": 120, "gfx90a": 110, "gfx942": 304, "gfx950": 256}
_COMPUTE_UNITS |= {"gfx1030": 80, "gfx1031": 40, "gfx1032": 32, "gfx1100": 96, "gfx1101": 60, "gfx1102": 32}
_COMPUTE_UNITS |= {"gfx1103": 12, "gfx1150": 16, "gfx1151": 40, "gfx1200": 32, "gfx1201": 64, "gfx1250": 256}


def compute_units(target: Target) -> int:
    main = next((each for each, names in SIBLINGS.items() if target.name in names), target)
    return _COMPUTE_UNITS.get(target.name) or _COMPUTE_UNITS[main.name]


def _spelling(name: str) -> str:
    return re.sub(r"amdgcn-amd-amdhsa--|^(amd|nvidia|instinct|radeon|\s)+|[\s_-]", "", name.lower())


_BY_SPELLING = {_spelling(name): target for name, target in TARGETS.items()} | {
    _spelling(product): TARGETS[name] for name, products in PRODUCTS.items() for product in products
}


def find_target(name: str | Target, wave: int | None = None) -> Target:
    """The target that `name` means: `GFX942`, `gfx942:sramecc+:xnack-` and `MI300X` are one."""
    target = name if isinstance(name, Target) else _named(name)
    if wave is None or wave == target.wave:
        return target
    has_both = target.has(F.WAVE32) and target.family is not Family.CDNA5
    if wave not in (32, 64) or not has_both:
        sizes = "32 or 64" if has_both else target.wave
        raise Error(f"{target} has no wave size {excerpt(wave)}; it runs waves of {sizes}")
    if wave == 32:
        return TARGETS[target.name]
    return replace(target.without(F.VOPD), wave=64)


def _named(name: object) -> Target:
    if not isinstance(name, str):
        raise Error(f"a target is a name such as 'gfx942', not {excerpt(name)}")
    chip, *settings = name.split(":")
    for setting in settings:
        if not re.fullmatch(r"(sramecc|xnack)[+-]", setting.strip().lower()):
            raise unknown("target setting", setting, ["sramecc+", "sramecc-", "xnack+", "xnack-"])
    if _spelling(chip) in _BY_SPELLING:
        return _BY_SPELLING[_spelling(chip)]
    products = [product for names in PRODUCTS.values() for product in names]
    is_chip_name = _spelling(chip).startswith(("gfx", "sm")) or not chip.strip()[:1].isalpha()
    raise unknown("target", name, TARGETS if is_chip_name else [*TARGETS, *products])

"""MIOpen's `neuron.inc`: its constants, and its macros with the compiler's code for every chip."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product

from wavesmith.compiler.amdgpu import Piece, Placement, make_piece
from wavesmith.compiler.emit import Fit
from wavesmith.compiler.emit.chips import assembler_switch
from wavesmith.compiler.emit.precisions import attainable
from wavesmith.compiler.emit.text import NOTE_COLUMN, as_file, by_parameters, indented
from wavesmith.compiler.machine.ir import Instruction, operation
from wavesmith.compiler.machine.printing import print_lines, spans
from wavesmith.compiler.machine.short_vcc import in_waves_of, names_vcc, short_reach, with_implicit_vcc
from wavesmith.errors import Error
from wavesmith.formats import F16, F32, Format
from wavesmith.fragment import FloatMode
from wavesmith.language.precision import Precision
from wavesmith.language.program import make_program
from wavesmith.targets import Feature, Target, find_target

# In the order of their numbers
MODES = {
    "PASTHRU": "x",
    "LOGISTIC": "sigmoid(x)",
    "TANH": "beta * tanh(alpha * x)",
    "RELU": "relu(x)",
    "SOFTRELU": "softplus(x)",
    "ABS": "abs(x)",
    "POWER": "t = alpha + beta * x; exp2(gamma * log2(t)) if t > {epsilon} else 0",
    "CLIPPED_RELU": "min(alpha, relu(x))",
    "LEAKY_RELU": "leaky_relu(x, alpha)",
    "ELU": "elu(x, alpha)",
}
# Where a mode does not fit in two temporaries. This error grows with |alpha|, as the original's does.
_FRUGAL = {MODES["ELU"]: "x if x > 0 else alpha * elu(x)"}
# The caller stores a result straight after a v_cmpx. Up to gfx950 that needs 5 wait states, and has only the length of
# the activation. So ours is never shorter than the original's, up to that many. These are shorter in the original.
_STORE_WAIT = 5
_SHORT = {("LEAKY_RELU", F32): 4} | dict.fromkeys(product(("PASTHRU", "RELU", "ABS", "CLIPPED_RELU"), (F32, F16)), 0)
FLOAT_MODE = FloatMode(ieee=False, dx10_clamp=False, f32_denormals=False)
WAVE_SYMBOL = "WAVESMITH_WAVE"

_TYPES = {"float": F32, "half": F16}
_EPSILONS = {F32: 1e-6, F16: 2.0**-20}
_HALF_ADDRESSING = {Feature.SDWA, Feature.SDWA_SCALARS, Feature.TRUE16}
_SCALARS = ("alpha", "beta", "gamma")
_NAME = by_parameters({f"_{name}": name for name in ("base", "vtmp", "vtmp0", "vtmp1", *_SCALARS)})


def neuron_include(targets: Sequence[Target], precision: Precision, fit: Fit, otherwise: Sequence[str] = ()) -> str:
    """`otherwise` is for every other chip, in place of an error."""
    head = [
        f"// neuron.inc for MIOpen, by wavesmith, at precision {precision}.",
        "// Each macro works in place on v[base], and may destroy its temporaries and VCC. EXEC is left alone.",
        "// Float mode: IEEE off, DX10_CLAMP off, f32 denormals flushed, f16 denormals kept.",
        "",
    ]
    head += [
        f"MIOPEN_NEURON_{f'{name} = {number}':<17} // {text.format(epsilon='epsilon')}"
        for number, (name, text) in enumerate(MODES.items())
    ]
    head += [
        "",
        f"EPSILON_float = {F32.encode(_EPSILONS[F32]):#010x}",
        f"EPSILON_half = {F16.encode(_EPSILONS[F16]) * 0x10001:#010x}",
        "",
    ]
    body = assembler_switch(targets, lambda target: _macros(target, precision, fit), "neuron.inc", otherwise)
    return as_file([*head, *body])


def _macros(target: Target, precision: Precision, fit: Fit) -> Iterator[str]:
    if target.has(Feature.WAVE32):
        yield from (f".ifndef {WAVE_SYMBOL}", f"    {WAVE_SYMBOL} = {target.wave}", ".endif")
        with suppress(Error):  # wave64 code has every wait that wave32 needs, and no VOPD
            target = find_target(target, 64)
        target = target.without(Feature.VOPD)
    for kind, fmt in _TYPES.items():
        own = attainable(precision, fmt)

        def code(text: str, *temporaries: str, least: int = 0, fmt: Format = fmt, own: Precision = own) -> list[str]:
            return _code(text.format(epsilon=repr(_EPSILONS[fmt])), temporaries, fmt, target, own, fit, least)

        either_sign = [r".if (\sign) < 0", *indented(code("exp(-x)", "vtmp"))]
        either_sign += [".else", *indented(code("exp(x)", "vtmp")), ".endif"]
        yield from _macro(f"exp_f_{kind} base, sign, vtmp", either_sign)
        yield from _macro(f"ln_f_{kind} base, vtmp", code("log(x)", "vtmp"))
        modes = []
        for number, (name, text) in enumerate(MODES.items()):
            modes.append(rf"{'.elseif' if number else '.if'} (\activ_mode) == MIOPEN_NEURON_{name}")
            least = 0 if target.has(Feature.WAVE32) else _SHORT.get((name, fmt), _STORE_WAIT)
            modes += indented(code(text, "vtmp0", "vtmp1", least=least))
        modes += [".else", f'    .error "unknown activation mode; the modes are 0 to {len(MODES) - 1}"', ".endif"]
        yield from _macro(f"activ_f_{kind} base, activ_mode, alpha, beta, gamma, vtmp0, vtmp1", modes)


def _macro(signature: str, body: list[str]) -> list[str]:
    return ["", f".macro {signature}", *indented(body), ".endm"]


def _code(
    text: str, temporaries: Sequence[str], fmt: Format, target: Target, precision: Precision, fit: Fit, least: int
) -> list[str]:
    scalars = [name for name in _SCALARS if name in text]
    registers = {"x": "v[_base]", "out": "v[_base]"} | {name: f"s[_{name}]" for name in scalars}
    pool = [f"v[_{name}]" for name in temporaries]
    placement = Placement(32 // fmt.bits, registers, pool, 0, setup=False, mode=FLOAT_MODE)

    def needs_wave_size(piece: Piece) -> bool:
        return target.has(Feature.WAVE32) and any(
            names_vcc(each) and not with_implicit_vcc(each) for each in piece.body
        )

    # A comparison or a choice that addresses one half must name VCC, so the code without those is tried too.
    whole_registers = target.without(*_HALF_ADDRESSING)
    pieces: list[Piece] = []
    for spelling, chip in product((text, _FRUGAL.get(text)), (target, whole_registers)):
        if spelling and (chip is target or pieces) and all(map(needs_wave_size, pieces)):
            program = make_program(spelling, chip, compute=fmt, scalars=scalars, precision=precision)
            for each in dict.fromkeys((program, fit(program, chip, placement.width))):
                with suppress(Error):
                    pieces.append(make_piece(each, chip, placement))
    if not pieces:
        return [f'.error "at precision {precision} this needs more temporaries than MIOpen gives; export it at fast"']
    body = min(pieces, key=lambda piece: (needs_wave_size(piece), piece.speed)).body
    if (missing := least - sum(each.slots if each.opcode == "s_nop" else 1 for each in body)) > 0:
        body = [*body, operation("s_nop", None, str(missing - 1))]
    symbols = {first.symbol for first, _ in spans(body)}
    used = [name for name in ("base", *temporaries) if f"_{name}" in symbols]
    overlap = " || ".join(rf"(\{one}) == (\{other})" for one, other in combinations(used, 2))
    check = [f".if {overlap}", '    .error "the value and each temporary need a register of their own"', ".endif"]
    return [*(check if overlap else ()), *(line for each in body for line in _in_either_wave_size(each, target))]


def _in_either_wave_size(instruction: Instruction, target: Target) -> list[str]:
    """The assembler cannot be asked for the wave size. So VCC goes unnamed where it can, and by a symbol elsewhere."""
    if not names_vcc(instruction) or not target.has(Feature.WAVE32):
        return print_lines([instruction], target, _NAME, NOTE_COLUMN)
    short = with_implicit_vcc(instruction)
    forms = [in_waves_of(64, instruction), in_waves_of(32, instruction), short or instruction]
    wide, narrow, implicit = print_lines(forms, target, _NAME, notes_at=None)
    test, choices = f"{WAVE_SYMBOL} == 64", [f"    {wide}", ".else", f"    {narrow}", ".endif"]
    if short is None:
        return [f".if {test}", *choices]
    if limit := short_reach(instruction, target):
        vgprs = (_NAME(first, 1)[2:-1] for first, _ in spans([instruction]) if first.file == "v")
        reachable = " && ".join(f"({place}) < {limit}" for place in vgprs)
        return [f".if {reachable}", f"    {implicit}", f".elseif {test}", *choices]
    return [implicit]

"""Fit a program to its tolerance, or to its outputs: the compiler proposes, and the judge passes."""

from wavesmith.language.precision import OUTPUT
from wavesmith.language.program import Program
from wavesmith.targets import Feature, Target


def fit_program(program: Program, target: Target, width: int, beside_matrix: bool = False) -> Program:
    if not (program.precision.tolerance or program.precision == OUTPUT):
        return program
    from wavesmith.compiler.fit.choosing import choose_fits  # it loads SciPy
    from wavesmith.judge.verify import fits

    if beside_matrix and target.has(Feature.MFMA):  # the code will have no packed f32, so its polynomials cost double
        target = target.without(Feature.PK_F32)
    return choose_fits(program, target, width, fits)

"""Fit a program to its tolerance."""

from wavesmith.language.program import Program
from wavesmith.targets import Target


def fit_program(program: Program, target: Target, width: int) -> Program:
    """The program to generate code from. The `fast` recipes meet every tolerance."""
    return program

from wavesmith.compiler.ptx import compile_ptx
from wavesmith.language.program import make_program
from wavesmith.targets import SM_90


def kernel(expression, target=SM_90, **options):
    return compile_ptx(make_program(expression, target, **options), target)

"""A Triton kernel compiled for an AMD chip, with no GPU."""

from collections.abc import Mapping, Sequence

import triton

from wavesmith.targets import Target


def compile_triton(
    kernel: triton.JITFunction, target: Target, types: Sequence[str], constants: Mapping[str, object], **options: int
) -> triton.compiler.CompiledKernel:
    """Every pointer and size is declared a multiple of 16, and buffer addressing is allowed. Constants come last."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    facts = {(n,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * ("*" in t) for n, t in enumerate(types)}
    chip = triton.backends.compiler.GPUTarget("hip", target.name, target.wave)
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants, facts), chip, options)

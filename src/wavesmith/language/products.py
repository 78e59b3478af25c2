"""How an expression names the product of a matrix multiply: as x, or as gate and up."""

from collections.abc import Iterable, Sequence

from wavesmith.errors import Error, excerpt

GATE_LAYOUTS = ("halves", "interleaved")  # which rows of w are the gate: the first half, or the even ones


def product_names(inputs: Sequence[str], scalars: Sequence[str], formats: Iterable[str]) -> tuple[str, ...]:
    products = ("x",) if "x" in inputs else ("gate", "up")
    if not set(products) <= set(inputs):
        named = excerpt(", ".join((*inputs, *scalars)))
        raise Error(f"an epilogue names the product as x, or as gate and up, and not as a scalar; this one has {named}")
    for name in formats:
        if name in products:
            raise Error(f"{name} is the accumulator, which has its own format; `dtype` names that of a and w")
    return products

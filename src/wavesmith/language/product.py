"""What a fused operation multiplies: the formats of a and w, their scales along K, their layouts and their shapes.

A factor's logical form is [..., rows, K], where the rows are M of a, and N for each part of w. A transposed factor lies
as [..., K, rows], and so do its scales. No chip is named here: a back end adds its own limits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wavesmith.errors import Error, choose, excerpt
from wavesmith.formats import BF16, E2M1, E4M3FN, F16, F32, F64, I8, I32, U8, Format
from wavesmith.language.program import split_names
from wavesmith.language.shapes import Extent, Shape, product_shape

GATE_LAYOUTS = ("halves", "interleaved")  # which rows of w are the gate: the first half, or the even ones
ACCUMULATIONS = ("standard", "fast")
_ACCUMULATORS = {F64: F64, F32: F32, F16: F32, BF16: F32, I8: I32}


class Scaling(NamedTuple):
    """Scales along K, as the quantiser of the same name returns them. A value is its code times its scale."""

    name: str
    extent: Extent  # the rows, and the elements of K, that share a scale. The last of each may be short
    fmt: Format
    label: str = ""  # for a format that is only ever stored

    def takes(self, codes: Format) -> bool:
        if self.fmt is F32:
            return codes.is_fp8 or codes is I8
        return codes is E2M1 or (codes.is_fp8 and self.label == "e8m0")


SCALINGS = {
    each.name: each
    for each in (
        Scaling("group", Extent(1, 128), F32),
        Scaling("block", Extent(128, 128), F32),
        Scaling("mx", Extent(1, 32), U8, "e8m0"),
        Scaling("nvfp4", Extent(1, 16), E4M3FN),
    )
}


@dataclass(frozen=True)
class Factor:
    name: str  # a or w
    fmt: Format | None = None  # PyTorch learns it only from its tensors
    scaling: Scaling | None = None
    transposed: bool = False

    @property
    def packing(self) -> int:
        """Elements of K in a stored element. fp4 lies two to a byte, the even one low."""
        return 2 if self.fmt is E2M1 else 1

    def turned(self, shape: Shape) -> Shape:
        """From the shape in which it lies to its logical one, and back."""
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed and len(shape) > 1 else shape

    def scales_shape(self, rows: int, k: int) -> Shape:
        """The last two axes, in the logical form."""
        assert self.scaling
        down, along = self.scaling.extent
        return (rows + down - 1) // down, (k + along - 1) // along


@dataclass(frozen=True)
class Product:
    names: tuple[str, ...]  # of its parts in the expression: x, or gate and up
    interleaved: bool = False
    a: Factor = Factor("a")
    w: Factor = Factor("w")
    split: int = 1  # the ranges of K that are summed apart, each to its own layer of the results
    apart: bool = False  # the gate and the up have a w each
    fast: bool = False  # 8-bit floats may be summed in as few bits as the matrix unit keeps

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.a, self.w

    @property
    def dtypes(self) -> tuple[Format, ...]:
        """Of a and w, once they are known."""
        return tuple(each.fmt for each in self.factors if each.fmt)

    @property
    def is_scaled(self) -> bool:
        """Both factors are, or neither."""
        return self.a.scaling is not None

    @property
    def accumulator(self) -> Format:
        return F32 if self.is_scaled else _ACCUMULATORS.get(self.dtypes[0], F32)

    def with_dtypes(self, dtypes: Sequence[Format]) -> "Product":
        """One format for both factors, or one for each."""
        if not dtypes:
            return self
        a, w = replace(self.a, fmt=dtypes[0]), replace(self.w, fmt=dtypes[-1])
        if self.is_scaled and len(dtypes) <= 2:
            _check_codes(a, w)
        else:
            _check_plain(dtypes)
        return replace(self, a=a, w=w)

    @property
    def parts(self) -> int:
        """How many of them one w gives."""
        return 1 if self.apart else len(self.names)

    def depth(self, a: Shape, w: Shape) -> int:
        """K, from the shapes in which the factors lie. Where both are packed, it is even."""
        lengths = [
            each.turned(shape)[-1] * each.packing if shape else -1
            for each, shape in zip(self.factors, (a, w), strict=True)
        ]
        return lengths[self.a.packing > self.w.packing]

    def shape(self, a: Shape, w: Shape, grouped: bool = False) -> Shape:
        """Of each part, from the shapes in which the factors lie."""
        if not grouped and all(each.packing == 1 and not each.transposed for each in self.factors):
            return product_shape(a, w, self.parts)
        logical, k = (self.a.turned(a), self.w.turned(w)), self.depth(a, w)
        has_axes = (len(a), len(w)) == (2, 3) if grouped else len(a) > self.a.transposed and len(w) > 1
        if not has_axes or any(
            shape[-1] != (k + each.packing - 1) // each.packing
            for each, shape in zip(self.factors, logical, strict=True)
        ):
            wanted = f"a {self._form(self.a)} and w {self._form(self.w, grouped)} with the same K"
            raise Error(f"this product takes {wanted}, not {list(a)} and {list(w)}")
        return product_shape((*logical[0][:-1], k), (*logical[1][int(grouped) : -1], k), self.parts)

    def scales_shape(self, factor: Factor, codes: Shape, scales: Shape, k: int) -> Shape:
        """The logical shape that the scales broadcast to, along every axis but K. Both shapes are as they lie."""
        assert factor.scaling
        *leading, rows, _ = (1,) * (2 - len(codes)) + factor.turned(codes)
        wanted, given = (*leading, *factor.scales_shape(rows, k)), factor.turned(scales) or (1,)
        sizes = zip(given[::-1], wanted[::-1], strict=False)
        if len(given) > len(wanted) or given[-1] != wanted[-1] or any(own not in (1, size) for own, size in sizes):
            kind, shown = repr(factor.scaling.name), list(factor.turned(wanted))
            cause = f"{factor.name} has the shape {list(codes)}, so its {kind} scales have {shown}"
            raise Error(f"{cause}, not {list(scales)}; give what quantize={kind} returns")
        return wanted

    def describe(self) -> str:
        """As a formula over the matrices in memory."""
        formula = f"{', '.join(self.names)} = A{'.T' * self.a.transposed} @ W{'.T' * (not self.w.transposed)}"
        notes = [("rows interleaved" if self.interleaved else "gate's rows first")] * (len(self.names) > 1)
        notes += [f"{each.name.upper()} scaled by {each.scaling.name}" for each in self.factors if each.scaling]
        return ", ".join([formula, *notes])

    @staticmethod
    def _form(factor: Factor, grouped: bool = False) -> str:
        axes = ["M" if factor.name == "a" else "N", "K/2" if factor.packing > 1 else "K"]
        return f"[{'E, ' * grouped}{', '.join(reversed(axes) if factor.transposed else axes)}]"


def read_product(
    names: tuple[str, ...],
    gate_layout: object = "halves",
    scaled: object = None,
    transposed: object = None,
    accumulate: object = "standard",
) -> Product:
    interleaved = choose("gate_layout", gate_layout, GATE_LAYOUTS) == "interleaved" and len(names) > 1
    scalings, turned = _read_scaled(scaled), _read_transposed(transposed)
    a, w = (Factor(name, None, scaling, name in turned) for name, scaling in zip("aw", scalings, strict=True))
    for each in (a, w):
        if each.transposed and each.scaling and each.scaling.fmt is not F32:
            cause = f"{each.scaling.name!r} scales run along the last axis, which in a transposed {each.name} is not K"
            raise Error(f"{cause}; quantise {each.name}.T and leave it out of `transposed`")
    return Product(names, interleaved, a, w, fast=choose("accumulate", accumulate, ACCUMULATIONS) == "fast")


def check_starts_anywhere(name: str, extent: Extent) -> None:
    """Of a tensor whose rows the experts share out."""
    if extent.rows > 1:
        cause = f"an expert may start at any row, so {name} cannot be in blocks of {extent.rows} rows"
        raise Error(f"{cause}; use 'group' there, as in scaled='group,block' or quantize='group'")


def _read_scaled(given: object) -> tuple[Scaling | None, Scaling | None]:
    if given is None or given is False:
        return None, None
    items = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or len(items) not in (1, 2):
        raise Error(
            f"scaled names one kind of scales, or one for a and one for w, as in 'group,block'; got {excerpt(given)}"
        )
    if "token" in (str(each).strip().lower() for each in items):
        way_out = 'multiply by them in the epilogue, as in "x * sa * sw" with rows="sa" and cols="sw"'
        raise Error(f"a token's scale does not vary along K, so `scaled` is not for them; {way_out}")
    a, w = (SCALINGS[choose("scaled", each, tuple(SCALINGS))] for each in (items[0], items[-1]))
    if a.extent.columns != w.extent.columns:
        cause = f"{a.name!r} has a scale for {a.extent.columns} elements of K, and {w.name!r} for {w.extent.columns}"
        raise Error(f"{cause}; quantise a and w alike, and write scaled={a.name!r}")
    return a, w


def _read_transposed(given: object) -> set[str]:
    if given is None or given is False:
        return set()
    if not isinstance(given, str | list | tuple | set | frozenset):
        raise Error(f"transposed names the operands whose slow axis is K: 'a', 'w' or 'a,w'; got {excerpt(given)}")
    return {choose("transposed operand", each, ("a", "w")) for each in split_names(given)}


def _check_codes(a: Factor, w: Factor) -> None:
    for each in (a, w):
        assert each.scaling and each.fmt
        if not each.scaling.takes(each.fmt):
            choices = [name for name, fmt in (("fp8", E4M3FN), ("fp4", E2M1), ("i8", I8)) if each.scaling.takes(fmt)]
            cause = f"{each.scaling.name!r} scales go with codes of {' or '.join(choices)}, not {each.fmt}"
            raise Error(f"{cause}; name theirs in `dtype`, as in dtype={choices[0]!r}")
    if (a.fmt is I8) != (w.fmt is I8):
        raise Error(f"cannot multiply {a.fmt} by {w.fmt}; use i8 for both a and w, or for neither")


def _check_plain(dtypes: Sequence[Format]) -> None:
    if len(dtypes) <= 2 and all(fmt.is_fp8 for fmt in dtypes):
        return
    if len(dtypes) <= 2 and E2M1 in dtypes:
        raise Error("cannot multiply e2m1 (fp4) with no scales; add scaled='mx'")
    if len(dtypes) > 2 or dtypes[0] is not dtypes[-1] or dtypes[0] not in _ACCUMULATORS:
        raise Error(
            f"cannot multiply {' by '.join(map(str, dtypes))}; use one format for a and w "
            f"({', '.join(map(str, _ACCUMULATORS))}), or an 8-bit float for each, as in 'bf8,fp8'"
        )

"""What a caller gives a linear to multiply, read into its factors. It is plain enough for torch.compile to trace."""

from typing import Any, TypeAlias

from torch import Tensor

from wavesmith.errors import Error
from wavesmith.language.product import Factor, Product
from wavesmith.language.shapes import Shape, product_shape

Matrix: TypeAlias = Tensor | tuple[Tensor, Tensor]  # with its scales, if it has any
Weights: TypeAlias = Matrix | tuple[Matrix, Matrix]


def read_factors(
    products: tuple[str, ...],
    scaled: tuple[str, ...],
    transposed: tuple[bool, bool],
    grouped: bool,
    a: Any,
    w: Any,
    ends: Any,
) -> tuple[list[Tensor], bool]:
    """In the order of `Factors`, and whether the gate has two weights."""
    apart = len(products) > 1 and _is_pair(w) and (not scaled or _is_pair(w[0]))
    given = [("a", a), *(("w", each) for each in (w if apart else [w]))]
    matrices = [_matrix(name, each, scaled[int(name == "w")] if scaled else None) for name, each in given]
    if any(transposed):
        _check_depth(matrices[0][0].shape, matrices[1][0].shape, transposed, grouped)
        turned = zip(matrices, (*transposed, transposed[1]), strict=False)
        matrices = [[each.mT if does and each.dim() > 1 else each for each in own] for own, does in turned]
    if grouped and not isinstance(ends, Tensor):
        cause = "a grouped linear is called as op(a, w, ends), with a tensor of each expert's last row + 1"
        raise Error(f"{cause}, as cumsum gives; got {type(ends).__name__}")
    if ends is not None and not grouped:
        raise Error("a linear takes a and w by position, and its operands by name; for experts, add grouped=True")
    codes, scales = [own[0] for own in matrices], [each for own in matrices for each in own[1:]]
    return [*codes, *scales, *([ends] if grouped else [])], apart


def product_of(a: Shape, w: Shape, parts: int, scaled: bool, grouped: bool) -> Shape:
    """The shape of each part. Codes may be packed, so their K is checked only once their formats are known."""
    if grouped and (len(a), len(w)) != (2, 3):
        raise Error(f"a grouped product takes a [M, K] and w [E, N, K], not {list(a)} and {list(w)}")
    w = (*w[:-1], *a[-1:]) if scaled and w else w
    return product_shape(a, w[1:] if grouped else w, parts)


def _is_pair(given: Any) -> bool:
    return isinstance(given, (tuple, list)) and len(given) == 2


def _matrix(name: str, given: Any, scaling: str | None) -> list[Tensor]:
    if scaling:
        if not (_is_pair(given) and isinstance(given[0], Tensor) and isinstance(given[1], Tensor)):
            form = f"({name}, {name}_scales), which quantize={scaling!r} returns"
            raise Error(f"the operator was made for scaled operands, so give {name} as a pair of tensors, {form}")
        return [given[0], given[1] if given[1].dim() else given[1][None]]
    if _is_pair(given) and isinstance(given[0], Tensor):
        way_out = "name the kind of its scales, as in scaled='group'" + (name == "w") * ", or use gate and up"
        raise Error(f"{name} is a pair, but the operator takes one tensor there; {way_out}")
    if not isinstance(given, Tensor):
        raise Error(f"a and w must be tensors, but {name} is a {type(given).__name__}")
    return [given]


def _check_depth(a: Shape, w: Shape, transposed: tuple[bool, bool], grouped: bool) -> None:
    """So that a refusal shows the shapes as they were given."""
    if len(a) <= transposed[0] or len(w) < 2 or a[-1 - transposed[0]] != w[-1 - transposed[1]]:
        left, right = (Factor(name, transposed=does) for name, does in zip("aw", transposed, strict=True))
        Product(("x",), a=left, w=right).shape(tuple(a), tuple(w), grouped)

"""A kernel's arguments, written once for all the calls of a launch.

They are what Triton takes, tuples included, but for the classes here. A `place` counts among a call's tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from wavesmith.torch.gpu.primitives import Constants

ALIGNMENT = 16  # Triton compiles anew for an address or an integer that is a multiple of this, and for the integer 1
_I32 = range(-(2**31), 2**31)


class Size(int):
    """An integer that the kernel knows nothing of, so that one kernel serves every value."""


class Rows(Size):
    """The job's number of rows, which each call gives anew."""


@dataclass(slots=True)
class Number:
    """The value of a tensor that is on the CPU."""

    place: int
    dtype: torch.dtype  # f32 or i32


@dataclass(slots=True)
class Pointer:
    """To Triton it looks like the tensor that it was made from, which it does not keep."""

    place: int
    dtype: torch.dtype
    address: int
    reach: int  # bytes

    @staticmethod
    def to(place: int, tensor: Tensor, dtype: torch.dtype) -> "Pointer":
        return Pointer(place, dtype, tensor.data_ptr(), tensor.untyped_storage().nbytes())

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.reach


@dataclass(slots=True)
class Descriptor:
    """Triton takes one only as an argument of its own, never in a tuple."""

    base: Pointer
    shape: list[int]
    strides: list[int]
    block: list[int]
    layout: Any = None  # in shared memory, for a Gluon kernel
    offset: int = 0  # bytes, from the base to the first element
    blocks: int = 1  # that one copy brings, one below the other. Triton's own have one

    @property
    def fits(self) -> bool:
        """Whether the copy engine can address it."""
        size, (*outer, inner) = self.base.dtype.itemsize, self.strides
        is_aligned = all(count > 0 and count * size % ALIGNMENT == 0 for count in (*outer, self.block[-1]))
        starts_well = (self.base.address + self.offset) % ALIGNMENT == 0
        return inner == 1 and is_aligned and starts_well and all(0 < count < 2**31 for count in self.shape)

    def shape_for(self, rows: int) -> list[int]:
        return [rows if isinstance(each, Rows) else each for each in self.shape]

    def at(self, address: int, rows: int) -> Any:
        """Triton's own."""
        base = Pointer(self.base.place, self.base.dtype, address + self.offset, self.base.reach)
        if self.layout is None:
            return TensorDescriptor(base, self.shape_for(rows), self.strides, self.block)
        from triton.experimental.gluon.nvidia import hopper

        return hopper.TensorDescriptor(base, self.shape_for(rows), self.strides, self.block, self.layout)


def specialisation(argument: Any) -> object:
    """All that Triton compiles for, of an argument that its kernel does not declare a constant."""
    match argument:
        case None:
            return None
        case tuple():
            return tuple(map(specialisation, argument))
        case Size():
            return Size, int(argument) in _I32
        case bool() | float():
            return type(argument)
        case int():
            return int, argument in _I32, argument == 1, argument % ALIGNMENT == 0
        case Pointer():
            return Pointer, argument.dtype, argument.reach in _I32, argument.address % ALIGNMENT == 0
        case Descriptor():
            return Descriptor, argument.base.dtype, *argument.block, argument.layout, argument.blocks
        case Number():
            return Number, argument.dtype
    return constant(argument)


def constant(argument: Any) -> tuple[Any, ...]:
    """The same for one that it does. Triton's wrappers are slow to compare."""
    if isinstance(argument, Constants):
        return type(argument), *[each.value for each in vars(argument).values()]
    return type(argument), argument


def example(argument: Any) -> Any:
    """What Triton is given to compile for."""
    match argument:
        case tuple():
            return _like(argument, [example(each) for each in argument])
        case Size():
            return 3 if int(argument) in _I32 else 2**31 + 1
        case Number():
            return 3.0 if argument.dtype.is_floating_point else 3
        case Descriptor():
            return argument.at(0, 1)
    return argument


def filler(argument: Any) -> Callable[[Sequence[Tensor], int], Any] | None:
    """What makes the argument from a call's tensors and rows, for Triton's launcher. None if it never changes."""
    match argument:
        case Rows():
            return lambda tensors, rows: rows
        case Pointer(place):
            return lambda tensors, rows: Tensor.data_ptr(tensors[place])
        case Number(place):
            return lambda tensors, rows: tensors[place].item()
        case Descriptor(Pointer(place)):
            return lambda tensors, rows: argument.at(tensors[place].data_ptr(), rows)
        case tuple() if any(fillers := [filler(each) for each in argument]):
            pairs = list(zip(argument, fillers, strict=True))
            return lambda tensors, rows: tuple([fill(tensors, rows) if fill else each for each, fill in pairs])
    return None


def _like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)

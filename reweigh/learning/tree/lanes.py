"""Eight floats side by side, for the tree search's inner loops.

Those loops run over a handful of actions, too few for numba to vectorise. These operations hand
LLVM the vectors ready made, and it maps them to whatever registers the processor has.

The search is about three to ten times as fast as with tuples of floats in plain numba, by
`benchmarks/tree_lanes.py`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from reweigh._support.compiling import compiled

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

Index: TypeAlias = int | np.int64
_Values: TypeAlias = Sequence[ir.Value]
_Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value]]


class Lanes(types.Type):
    """numba's name for the vector."""


_lanes = Lanes("TreeLanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [args[1]])


@intrinsic
def load(typing: Context, slots: types.Array, index: types.Integer) -> _Intrinsic:
    """Read slot `index` of a contiguous float64 array."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        return builder.load(_address(context, builder, signature, args), align=8)

    return _lanes(slots, types.intp), emit


@intrinsic
def store(typing: Context, slots: types.Array, index: types.Integer, value: Lanes) -> _Intrinsic:
    """Write slot `index` of a contiguous float64 array."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        builder.store(args[2], _address(context, builder, signature, args), align=8)
        return context.get_dummy_value()

    return types.none(slots, types.intp, _lanes), emit


@intrinsic
def repeat(typing: Context, number: types.Number) -> _Intrinsic:
    """One number in every lane."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        vector = ir.Constant(_VECTOR, None)
        for lane in range(LANES):
            vector = builder.insert_element(vector, args[0], ir.IntType(32)(lane))
        return vector

    return _lanes(types.float64), emit


@intrinsic
def prefetch(typing: Context, array: types.Array, index: types.Integer) -> _Intrinsic:
    """Start to bring an element of a contiguous array, by its flat index, into the cache."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values
    ) -> ir.Value:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        options = [ir.IntType(32)(option) for option in (0, 3, 1)]  # read, keep close, data
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *options)])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, *options])
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


def _lanewise(
    operation: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
) -> Callable[..., Lanes]:
    @intrinsic
    def apply(typing: Context, first: Lanes, second: Lanes) -> _Intrinsic:
        return _lanes(_lanes, _lanes), lambda _, builder, __, args: operation(builder, *args)

    return apply


add = _lanewise(lambda builder, x, y: builder.fadd(x, y, flags=["contract"]))
subtract = _lanewise(lambda builder, x, y: builder.fsub(x, y))
multiply = _lanewise(lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))
minimum = _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


@compiled(nogil=True)
def new_slots(count: int) -> np.ndarray:
    """Unset room for `count` vectors, none of which straddles a cache line."""
    room = np.empty((count + 1) * LANES)
    skip = -np.int64(room.ctypes.data // 8) % LANES
    return room[skip : skip + count * LANES]

"""The Numba type through which kernels see a tensor's memory.

A buffer is an address and a length. Unlike an array it costs nothing to pass in, has no reference
count for threads to fight over, and doesn't test indices for a sign. Its bounds are checked under
`NUMBA_BOUNDSCHECK=1`.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from pyhybrid._kernels.numba import simd

INT64 = ir.IntType(64)


class Buffer(types.Type):
    """A flat run of values of one dtype."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Buffer({dtype})")


@register_model(Buffer)
class _BufferModel(models.StructModel):
    def __init__(self, manager: Any, kind: Buffer) -> None:
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), ("length", types.int64)])


def address(context: Any, builder: Any, buffer: Any, index: Any) -> Any:
    """Emit the pointer to `buffer[index]`."""
    if config.BOUNDSCHECK:
        length = builder.extract_value(buffer, 1)
        cgutils.do_boundscheck(context, builder, index, length)
    return builder.gep(builder.extract_value(buffer, 0), [index], inbounds=True)


@intrinsic
def _get(_: Any, buffer: Buffer, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(address(context, builder, *values))
        return context.cast(builder, value, buffer.dtype, signature.return_type)

    return (types.int64 if isinstance(buffer.dtype, types.Integer) else buffer.dtype)(buffer, types.int64), emit


@intrinsic
def _set(_: Any, buffer: Buffer, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = context.cast(builder, values[2], signature.args[2], buffer.dtype)
        builder.store(stored, address(context, builder, *values[:2]))

    return types.none(buffer, types.int64, value), emit


@overload(operator.getitem, strict=False)
def _getitem(buffer: Any, index: Any) -> Any:
    return (lambda buffer, index: _get(buffer, index)) if isinstance(buffer, Buffer) else None


@overload(operator.setitem, strict=False)
def _setitem(buffer: Any, index: Any, value: Any) -> Any:
    return (lambda buffer, index, value: _set(buffer, index, value)) if isinstance(buffer, Buffer) else None


@intrinsic
def length(_: Any, buffer: Buffer) -> Any:
    """Return the number of values in a buffer."""
    return types.int64(buffer), lambda context, builder, signature, values: builder.extract_value(values[0], 1)


@intrinsic
def prefetch(_: Any, buffer: Buffer, index: Any) -> Any:
    """Start loading `buffer[index]` into the cache. It may lie outside the buffer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        simd.prefetch(builder, builder.gep(builder.extract_value(values[0], 0), [values[1]]))

    return types.none(buffer, types.int64), emit

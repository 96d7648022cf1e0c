"""SIMD values for Numba, so that a row is reduced in registers and written once.

Left to itself, LLVM vectorises a loop over channels by adding each term to memory. Here a block
of channels is one LLVM vector, which it maps to whatever registers the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from pyhybrid._kernels.numba.buffers import INT64, address, call
from pyhybrid._kernels.walk import neutral

INT32 = cgutils.int32_t
_BFLOAT16 = ir.IntType(16)


class Lanes(types.Type):
    """`width` channels under reduction. If `ragged`, a row's last block may be partly filled.

    A complex channel takes two lanes, as it does in memory.
    """

    def __init__(self, dtype: types.Type, width: int, ragged: bool, reduction: str) -> None:
        self.dtype, self.width, self.ragged, self.reduction = dtype, width, ragged, reduction
        self.pair = 2 if isinstance(dtype, types.Complex) else 1
        self.floating = not isinstance(dtype, types.Integer)
        self.bits = dtype.bitwidth // self.pair
        self.count = width * self.pair
        super().__init__(f"Lanes({dtype}, {width}, {ragged}, {reduction})")

    @property
    def vector(self) -> ir.VectorType:
        """The LLVM type."""
        element = {32: ir.FloatType(), 64: ir.DoubleType()}[self.bits] if self.floating else INT64
        return ir.VectorType(element, self.count)

    @property
    def suffix(self) -> str:
        """The name that LLVM's intrinsics know the type by."""
        return f"v{self.count}{'f' if self.floating else 'i'}{self.bits}"

    @property
    def one(self) -> "Lanes":
        """A single channel of the same dtype."""
        return Lanes(self.dtype, 1, False, self.reduction)

    def constant(self, value: float) -> Any:
        """Emit `value` in every channel."""
        return self.vector([value, 0][: self.pair] * self.width)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


def shuffle(builder: Any, vector: Any, picks: Any, other: Any = None) -> Any:
    """Emit the chosen lanes of `vector` followed by `other`."""
    picks = list(picks)
    return builder.shuffle_vector(vector, other or vector, ir.VectorType(INT32, len(picks))(picks))


def _live_lanes(builder: Any, kind: Lanes, live: Any) -> Any:
    channels = ir.VectorType(INT32, kind.count)([lane // kind.pair for lane in range(kind.count)])
    limit = builder.insert_element(ir.VectorType(INT32, 1)(None), builder.trunc(live, INT32), INT32(0))
    return builder.icmp_signed("<", channels, shuffle(builder, limit, [0] * kind.count))


def _in_memory(kind: Lanes, pointer: Any) -> tuple[ir.VectorType, str, int]:
    """Return the type, its name and the alignment of lanes behind a pointer. One to 16 bits is to bfloat16."""
    if pointer.type.pointee == _BFLOAT16:
        return ir.VectorType(_BFLOAT16, kind.count), f"v{kind.count}i16", 2
    return kind.vector, kind.suffix, kind.bits // 8


def load(builder: Any, kind: Lanes, pointer: Any, live: Any = None) -> Any:
    """Emit a load of all the channels, or of the first `live` ones with zeros after them."""
    stored, suffix, alignment = _in_memory(kind, pointer)
    pointer = builder.bitcast(pointer, stored.as_pointer())
    if live is None:
        value = builder.load(pointer, align=alignment)
    else:
        mask = _live_lanes(builder, kind, live)
        value = call(builder, f"llvm.masked.load.{suffix}.p0", stored, pointer, INT32(alignment), mask, stored(None))
    if stored == kind.vector:
        return value
    words = ir.VectorType(INT32, kind.count)
    return builder.bitcast(builder.shl(builder.zext(value, words), words([16] * kind.count)), kind.vector)


def store(builder: Any, kind: Lanes, pointer: Any, value: Any, live: Any = None) -> None:
    """Emit a store of all the channels, or of the first `live` ones."""
    stored, suffix, alignment = _in_memory(kind, pointer)
    pointer = builder.bitcast(pointer, stored.as_pointer())
    if stored != kind.vector:
        words = ir.VectorType(INT32, kind.count)
        one, sixteen, half, nan = (words([number] * kind.count) for number in (1, 16, 0x7FFF, 0x7FC0))
        bits = builder.bitcast(value, words)
        nearest_even = builder.add(bits, builder.add(half, builder.and_(builder.lshr(bits, sixteen), one)))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), nan, builder.lshr(nearest_even, sixteen))
        value = builder.trunc(rounded, stored)
    if live is None:
        builder.store(value, pointer, align=alignment)
    else:
        mask = _live_lanes(builder, kind, live)
        call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), value, pointer, INT32(alignment), mask)


def summed(builder: Any, kind: Lanes, total: Any) -> Any:
    """Emit the sum over the channels, added pairwise in a fixed order."""
    count = kind.count
    while count > kind.pair:
        count //= 2
        total = _add(
            builder, kind, shuffle(builder, total, range(count)), shuffle(builder, total, range(count, 2 * count))
        )
    return total


def _add(builder: Any, kind: Lanes, x: Any, y: Any) -> Any:
    return builder.fadd(x, y) if kind.floating else builder.add(x, y)


def _multiply(builder: Any, kind: Lanes, x: Any, y: Any) -> Any:
    """Emit x·y, where a missing factor is 1."""
    if x is None or y is None:
        return kind.constant(1) if x is y else y if x is None else x
    if kind.pair == 1:
        return builder.fmul(x, y) if kind.floating else builder.mul(x, y)
    lanes = range(kind.count)
    real, imaginary = shuffle(builder, x, [n & ~1 for n in lanes]), shuffle(builder, x, [n | 1 for n in lanes])
    turned = builder.fmul(shuffle(builder, y, [n ^ 1 for n in lanes]), kind.vector([-1, 1] * kind.width))
    return builder.fadd(builder.fmul(real, y), builder.fmul(imaginary, turned))


def _present(signature: Any, values: Any) -> list[Any]:
    return [None if kind == types.none else value for kind, value in zip(signature.args, values, strict=True)]


@intrinsic
def begin(_: Any, kind: Any, empty: Any) -> Any:
    """Return the start of a reduction, or the result for an `empty` group."""
    lanes = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = lanes.constant(neutral(lanes.reduction, lanes.floating))
        return builder.select(values[1], lanes.constant(0), start) if lanes.reduction in ("max", "min") else start

    return lanes(kind, types.boolean), emit


@intrinsic(prefer_literal=True)
def read(_: Any, like: Lanes, buffer: Any, row: Any, channel: Any, live: Any, narrow: Any) -> Any:
    """Load `live` channels of the row at `buffer[row]`. A `narrow` row has one value for all. None gives None."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if buffer == types.none:
            return context.get_dummy_value()
        if narrow.literal_value:
            value = load(builder, like.one, address(context, builder, values[1], values[2]))
            return shuffle(builder, value, list(range(like.pair)) * like.width)
        pointer = address(context, builder, values[1], builder.add(values[2], values[3]), values[4])
        return load(builder, like, pointer, values[4] if like.ragged else None)

    result = types.none if buffer == types.none else like
    return result(like, buffer, types.int64, types.int64, types.int64, narrow), emit


@intrinsic
def prefetch(_: Any, like: Lanes, buffer: Any, index: Any) -> Any:
    """Start loading a block of channels into the cache. It may lie outside the buffer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if buffer != types.none:
            start = builder.bitcast(builder.gep(builder.extract_value(values[1], 0), [values[2]]), cgutils.voidptr_t)
            for offset in range(0, like.width * buffer.dtype.bitwidth // 8, 64):
                line = builder.gep(start, [INT64(offset)])
                call(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    return types.none(like, buffer, types.int64), emit


@intrinsic
def fold(_: Any, total: Lanes, x: Any, y: Any) -> Any:
    """Take the term x·y into a reduction. NaN wins a max or min."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        before, *factors = _present(signature, values)
        if total.reduction == "sum" and isinstance(total.dtype, types.Float) and types.none not in (x, y):
            return call(builder, f"llvm.fmuladd.{total.suffix}", total.vector, *factors, before)
        term = _multiply(builder, total, *factors)
        if total.reduction == "sum":
            return _add(builder, total, before, term)
        if total.reduction == "mul":
            return _multiply(builder, total, before, term)
        order = ">" if total.reduction == "max" else "<"
        if not total.floating:
            return builder.select(builder.icmp_signed(order, term, before), term, before)
        best = builder.select(builder.fcmp_ordered(order, term, before), term, before)
        return builder.select(builder.fcmp_unordered("uno", term, term), term, best)

    return total(total, x, y), emit


@intrinsic
def where_attained(_: Any, extremum: Any, x: Any, y: Any, then: Lanes, otherwise: Lanes) -> Any:
    """Return `then` in the lanes where x·y equals the extremum or is NaN, and in all if there is no extremum."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if extremum == types.none:
            return values[3]
        term = _multiply(builder, extremum, *_present(signature, values)[1:3])
        if extremum.floating:
            hit = builder.or_(builder.fcmp_ordered("==", term, values[0]), builder.fcmp_unordered("uno", term, term))
        else:
            hit = builder.icmp_signed("==", term, values[0])
        return builder.select(hit, values[3], values[4])

    return then(extremum, x, y, then, otherwise), emit


@intrinsic
def write(_: Any, buffer: Any, index: Any, live: Any, lanes: Lanes) -> Any:
    """Store `live` channels from `buffer[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        store(builder, lanes, address(context, builder, *values[:3]), values[3], values[2] if lanes.ragged else None)

    return types.none(buffer, types.int64, types.int64, lanes), emit


@intrinsic
def write_sum(_: Any, buffer: Any, index: Any, lanes: Lanes) -> Any:
    """Store the sum over the channels."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        store(builder, lanes.one, address(context, builder, *values[:2]), summed(builder, lanes, values[2]))

    return types.none(buffer, types.int64, lanes), emit

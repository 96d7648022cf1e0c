"""Writes LLVM code with Python's operators and `with` blocks.

Left to itself, LLVM vectorises a loop over channels by adding each term to memory. Here a run of
channels is one LLVM vector, so a row is reduced in registers and written once. No flag allows LLVM to
reorder or fuse arithmetic, so the same expression gives the same bits in every kernel.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import torch
from llvmlite import ir

BIT, INT32, INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
_FLOATS = {torch.float16: ir.HalfType(), torch.float32: FLOAT, torch.float64: DOUBLE}


def element_of(dtype: torch.dtype) -> ir.Type:
    """Return the type in which real or integer values lie in memory."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


class Lanes:
    """An LLVM scalar or vector. A Python number beside it takes its type."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        #: None for a scalar.
        self.count: int | None = getattr(value.type, "count", None)
        self.element: ir.Type = value.type if self.count is None else value.type.element
        self.floating = not isinstance(self.element, ir.IntType)

    def like(self, other: Lanes | float) -> Lanes:
        """Return a number as lanes of this type."""
        if isinstance(other, Lanes):
            return other
        if self.element == FLOAT and abs(other) > torch.finfo(torch.float32).max:
            other *= float("inf")
        number = float(other) if self.floating else int(other)
        return self._new(self.value.type(number if self.count is None else [number] * self.count))

    def _new(self, value: ir.Value) -> Lanes:
        return Lanes(self.builder, value)

    def _of(self, element: ir.Type) -> ir.Type:
        return element if self.count is None else ir.VectorType(element, self.count)

    def _binary(self, for_floats: str, for_integers: str, other: Lanes | float) -> Lanes:
        emit = getattr(self.builder, for_floats if self.floating else for_integers)
        return self._new(emit(self.value, self.like(other).value))

    def _compared(self, order: str, other: Lanes | float) -> Lanes:
        emit = self.builder.fcmp_ordered if self.floating else self.builder.icmp_signed
        return self._new(emit(order, self.value, self.like(other).value))

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._binary("fdiv", "", other)

    def __floordiv__(self, other: Lanes | int) -> Lanes:
        """Divide integers that are not negative."""
        return self._binary("", "udiv", other)

    def __mod__(self, other: Lanes | int) -> Lanes:
        return self._binary("", "urem", other)

    def __lshift__(self, other: int) -> Lanes:
        return self._binary("", "shl", other)

    def __rshift__(self, other: int) -> Lanes:
        return self._binary("", "ashr", other)

    def __and__(self, other: Lanes | int) -> Lanes:
        return self._binary("", "and_", other)

    def __or__(self, other: Lanes | int) -> Lanes:
        return self._binary("", "or_", other)

    def __invert__(self) -> Lanes:
        return self._binary("", "xor", -1)

    def __neg__(self) -> Lanes:
        return self._new(self.builder.fneg(self.value)) if self.floating else self.like(0) - self

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs") if self.floating else (self < 0).select(-self, self)

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compared("<", other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self._compared("<=", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compared(">", other)

    def __ge__(self, other: Lanes | float) -> Lanes:
        return self._compared(">=", other)

    def equals(self, other: Lanes | float) -> Lanes:
        """Compare lane by lane."""
        return self._compared("==", other)

    def select(self, then: Lanes | float, otherwise: Lanes | float) -> Lanes:
        """Choose by these flags. At least one choice is lanes."""
        model = then if isinstance(then, Lanes) else otherwise
        assert isinstance(model, Lanes)
        return self._new(self.builder.select(self.value, model.like(then).value, model.like(otherwise).value))

    def at_most(self, limit: Lanes | float) -> Lanes:
        """Clamp from above. NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Lanes | float) -> Lanes:
        """Clamp from below. NaN stays."""
        return (self < limit).select(limit, self)

    def times_plus(self, factor: Lanes | float, addend: Lanes | float) -> Lanes:
        """Multiply and add, in one instruction where the processor has one."""
        return self.intrinsic("fmuladd", factor, addend) if self.floating else self * factor + addend

    def sqrt(self) -> Lanes:
        """Take the square root."""
        return self.intrinsic("sqrt")

    def floor(self) -> Lanes:
        """Round down."""
        return self.intrinsic("floor")

    def intrinsic(self, name: str, *others: Lanes | float) -> Lanes:
        """Call one of LLVM's functions of floats."""
        suffix = ("" if self.count is None else f"v{self.count}") + self.element.intrinsic_name
        arguments = [self.value, *[self.like(other).value for other in others]]
        return self._new(call(self.builder, f"llvm.{name}.{suffix}", self.value.type, arguments))

    def to(self, element: ir.Type, signed: bool = True) -> Lanes:
        """Convert each lane's value."""
        if element == self.element:
            return self
        if not isinstance(element, ir.IntType):
            if self.floating:
                conversion = "fpext" if _bits(element) > _bits(self.element) else "fptrunc"
            else:
                conversion = "sitofp" if signed and self.element != BIT else "uitofp"
        elif element.width < self.element.width:
            conversion = "trunc"
        else:
            conversion = "sext" if signed and self.element != BIT else "zext"
        return self._new(getattr(self.builder, conversion)(self.value, self._of(element)))

    def bits_as(self, element: ir.Type) -> Lanes:
        """See each lane's bits as another type of that size."""
        return self._new(self.builder.bitcast(self.value, self._of(element)))

    def any(self) -> Lanes:
        """Return a scalar flag that says whether any of these flags is set."""
        return ~self._new(self.builder.bitcast(self.value, ir.IntType(self.count or 1))).equals(0)

    def how_many(self) -> Lanes:
        """Return how many of these flags are set."""
        bits = self._new(self.builder.bitcast(self.value, ir.IntType(self.count or 1))).to(INT64, signed=False)
        return self._new(self.builder.ctpop(bits.value))

    def compressed(self, flags: Lanes) -> Lanes:
        """Move the flagged ones of sixteen int32 to the front. It takes AVX-512."""
        arguments = [self.value, self.value, flags.value]
        return self._new(call(self.builder, "llvm.x86.avx512.mask.compress.v16i32", self.value.type, arguments))

    def pick(self, lanes: Iterable[int], other: Lanes | None = None) -> Lanes:
        """Return the chosen lanes of this vector followed by `other`. A scalar counts as one lane."""
        chosen = list(lanes)
        vector = self.value
        if self.count is None:
            vector = self.builder.insert_element(ir.VectorType(self.element, 1)(ir.Undefined), vector, INT32(0))
        second = vector if other is None else other.value
        return self._new(self.builder.shuffle_vector(vector, second, ir.VectorType(INT32, len(chosen))(chosen)))

    def lane(self, number: int) -> Lanes:
        """Return one lane as a scalar."""
        return self._new(self.builder.extract_element(self.value, INT32(number)))

    def repeated(self, count: int, lane: int = 0) -> Lanes:
        """Return one lane, `count` times."""
        return self.pick([lane] * count)

    def padded(self, count: int) -> Lanes:
        """Append zeros to a vector, up to `count` lanes."""
        assert self.count is not None
        return self if count == self.count else self.pick([min(n, self.count) for n in range(count)], self.like(0))


def _bits(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:])


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    """Call a function that LLVM provides."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start loading a line into the cache."""
    line = builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, INT32(0), INT32(3), INT32(1)])


def sums(vectors: list[Lanes]) -> Lanes:
    """Return a lane with the sum of each vector. They have one length, a power of two.

    Neighbouring lanes are added first, so a vector's sum does not depend on the other vectors.
    """
    count, length = len(vectors), vectors[0].count
    assert length is not None
    if (count, length) == (1, 2):  # As shuffles, this can abort LLVM's VectorCombine pass.
        return (vectors[0].lane(0) + vectors[0].lane(1)).repeated(1)

    def added(evens: list[int], distance: int) -> list[Lanes]:
        pairs = zip(vectors[::2], vectors[1::2] + vectors[-1:], strict=False)
        return [a.pick(evens, b) + a.pick([lane + distance for lane in evens], b) for a, b in pairs]

    # Shuffles are cheapest within 128 bits. So lanes are added within such groups first, and then whole groups.
    group = min(length, 4 if vectors[0].element == FLOAT else 2)
    for _ in range(group.bit_length() - 1):
        starts = [start + side for start in range(0, length, group) for side in (0, length)]
        vectors = added([start + lane for start in starts for lane in range(0, group, 2)], 1)
    for _ in range((length // group).bit_length() - 1):
        if len(vectors) == 1:
            length //= 2
        vectors = added([start + lane for start in range(0, 2 * length, 2 * group) for lane in range(group)], group)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2] + vectors[-1:], strict=False)
        length *= 2
        vectors = [a.pick(range(length), b) for a, b in pairs]
    return vectors[0].pick(range(count))


class Variable:
    """Lanes that a loop can change. LLVM keeps them in registers."""

    def __init__(self, code: Code, first: Lanes) -> None:
        self.builder = code.builder
        self.pointer = code.allocate(first.value.type)
        self.set(first)

    def get(self) -> Lanes:
        """Return the present value."""
        return Lanes(self.builder, self.builder.load(self.pointer))

    def set(self, lanes: Lanes) -> None:
        """Replace it."""
        self.builder.store(lanes.value, self.pointer)


class Extent(NamedTuple):
    """What a kernel is compiled for in a number of heads or channels. Large ones share kernels."""

    #: The number if it is small, and otherwise what it leaves over a multiple of a unit.
    known: int
    is_small: bool

    @classmethod
    def of(cls, size: int, unit: int) -> Self:
        """Describe a size, which is taken in blocks that divide `unit`."""
        return cls(size, True) if size <= 4 * unit else cls(size % unit, False)


class Code:
    """A function `(block)` under construction. The block holds int64 words, which are read in order."""

    def __init__(self, checked: bool) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [INT64.as_pointer()]), "kernel")
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.block = function.args[0]
        #: Whether each buffer comes with its length, and the function returns early if it would overstep one.
        self.checked = checked
        self._words = 0

    def integer(self, value: Lanes | int) -> Lanes:
        """Return an int64 scalar."""
        return value if isinstance(value, Lanes) else Lanes(self.builder, INT64(value))

    def filled(self, element: ir.Type, count: int, value: float) -> Lanes:
        """Return a constant vector."""
        return Lanes(self.builder, ir.VectorType(element, count)(None)).like(value)

    def counting(self, element: ir.Type, count: int) -> Lanes:
        """Return the vector 0, 1, 2 and so on."""
        return Lanes(self.builder, ir.VectorType(element, count)(list(range(count))))

    def next_word(self) -> ir.Value:
        """Return the pointer to the block's next word."""
        self._words += 1
        return self.builder.gep(self.block, [INT64(self._words - 1)])

    def increment(self, word: ir.Value) -> Lanes:
        """Add 1 to a word that all threads share, and return what it was."""
        return Lanes(self.builder, self.builder.atomic_rmw("add", word, INT64(1), "monotonic"))

    def next_integer(self) -> Lanes:
        """Take an integer from the block."""
        return Lanes(self.builder, self.builder.load(self.next_word()))

    def next_buffer(self, dtype: torch.dtype) -> Buffer:
        """Take a tensor's address from the block."""
        pointer = self.builder.inttoptr(self.next_integer().value, element_of(dtype.to_real()).as_pointer())
        return Buffer(self, pointer, dtype.to_real(), self.next_integer() if self.checked else None)

    def scratch(self, dtype: torch.dtype, length: int) -> Buffer:
        """Return a buffer on the stack."""
        return Buffer(self, self.allocate(element_of(dtype), length), dtype, self.integer(length))

    def allocate(self, kind: ir.Type, count: int = 1) -> ir.Value:
        """Reserve stack memory, once for the whole function."""
        here, entry = self.builder.block, self.builder.function.entry_basic_block
        self.builder.position_at_start(entry)
        pointer = self.builder.alloca(kind, count)
        if count > 1:
            pointer.align = 64
        self.builder.position_at_end(here)
        return pointer

    def variable(self, first: Lanes | int) -> Variable:
        """Return a variable."""
        return Variable(self, self.integer(first))

    def when(self, flag: Lanes, likely: bool | None = None) -> contextlib.AbstractContextManager[object]:
        """Run a block if a scalar flag is set."""
        return self.builder.if_then(flag.value, likely)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        """Repeat a block while a scalar flag is set. `condition` writes the code for it."""
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def while_below(self, variable: Variable, limit: Variable | Lanes) -> Iterator[Lanes]:
        """Repeat a block while a variable, whose value it gets, is below a limit."""
        with self.repeat_while(lambda: variable.get() < (limit.get() if isinstance(limit, Variable) else limit)):
            yield variable.get()

    @contextlib.contextmanager
    def loop(self, start: Lanes | int, stop: Lanes | int, step: int = 1) -> Iterator[Lanes]:
        """Repeat a block over a range."""
        counter = self.variable(start)
        with self.while_below(counter, self.integer(stop)) as position:
            yield position
            counter.set(position + step)

    def blocks(self, size: Lanes, extent: Extent, width: int) -> Iterator[tuple[Lanes, int]]:
        """Yield the start and length of whole blocks, inside a loop over them, and then those of what is left."""
        rest = extent.known % width
        if not extent.is_small or extent.known >= 2 * width:
            with self.loop(0, size - rest, width) as start:
                yield start, width
        elif extent.known >= width:
            yield self.integer(0), width
        if rest:
            yield size - rest, rest


class Buffer(NamedTuple):
    """A flat run of values. Complex ones are seen as pairs of reals."""

    code: Code
    pointer: ir.Value
    dtype: torch.dtype
    length: Lanes | None

    def _address(self, index: Lanes, count: int | None, mask: Lanes | None = None) -> ir.Value:
        builder = self.code.builder
        if self.code.checked:
            self._check(index.repeated(count or 1) + self.code.counting(INT64, count or 1), mask)
        pointer = builder.gep(self.pointer, [index.value], inbounds=True)
        return pointer if count is None else builder.bitcast(pointer, ir.VectorType(self._element, count).as_pointer())

    def _check(self, indices: Lanes, mask: Lanes | None) -> None:
        assert self.length is not None
        is_outside = (indices < 0) | (indices >= self.length.repeated(indices.count or 1))
        with self.code.when((is_outside if mask is None else is_outside & mask).any()):
            self.code.builder.ret_void()

    @property
    def _element(self) -> ir.Type:
        return element_of(self.dtype)

    def load(
        self, index: Lanes, element: ir.Type = INT64, count: int | None = None, mask: Lanes | None = None
    ) -> Lanes:
        """Return one value, or a vector of `count`, converted to `element`. What a mask leaves out is 0."""
        address = self._address(index, count, mask)
        if mask is None:
            return self._decoded(self.code.builder.load(address, align=self.dtype.itemsize), element)
        return self._decoded(self._masked("load", "p0", address, mask), element)

    def after(self, start: Lanes) -> Buffer:
        """Return the buffer from a position on."""
        pointer = self.code.builder.gep(self.pointer, [start.value])
        return self._replace(pointer=pointer, length=self.length and self.length - start)

    def gather(self, indices: Lanes, element: ir.Type, mask: Lanes) -> Lanes:
        """Return the values at a vector of positions, as `load` does."""
        if self.code.checked:
            self._check(indices.to(INT64), mask)
        pointers = self.code.builder.gep(self.pointer, [indices.value], source_etype=self._element)
        pointers.type = ir.VectorType(self.pointer.type, indices.count)  # llvmlite knows no vectors of addresses
        return self._decoded(self._masked("gather", f"v{indices.count}p0", pointers, mask), element)

    def _masked(self, name: str, suffix: str, address: ir.Value, mask: Lanes) -> ir.Value:
        kind = ir.VectorType(self._element, mask.count)
        name = f"llvm.masked.{name}.v{mask.count}{self._element.intrinsic_name}.{suffix}"
        return call(self.code.builder, name, kind, [address, INT32(self.dtype.itemsize), mask.value, kind(None)])

    def _decoded(self, stored: ir.Value, element: ir.Type) -> Lanes:
        lanes = Lanes(self.code.builder, stored)
        if self.dtype is torch.bfloat16:
            lanes = (lanes.to(INT32, signed=False) << 16).bits_as(FLOAT)
        elif self.dtype is torch.float16:
            lanes = lanes.to(FLOAT)
        elif self.dtype is torch.bool:
            lanes = ~lanes.equals(0)
        return lanes.to(element, self.dtype.is_signed)

    def store(self, index: Lanes, lanes: Lanes, mask: Lanes | None = None) -> None:
        """Convert and write a scalar or a vector."""
        if self.dtype is torch.bfloat16:
            bits = lanes.to(FLOAT).bits_as(INT32)
            nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            lanes = lanes.equals(lanes).select(nearest_even, 0x7FC0)
        elif self.dtype is torch.float16:
            lanes = lanes.to(FLOAT)
        elif self.dtype is torch.bool:
            lanes = ~lanes.equals(0)
        builder, value, address = (
            self.code.builder,
            lanes.to(self._element).value,
            self._address(index, lanes.count, mask),
        )
        if mask is None:
            builder.store(value, address, self.dtype.itemsize)
        else:
            name = f"llvm.masked.store.v{mask.count}{self._element.intrinsic_name}.p0"
            call(builder, name, ir.VoidType(), [value, address, INT32(self.dtype.itemsize), mask.value])

    def prefetch(self, index: Lanes, count: int) -> None:
        """Start loading values into the cache. They may lie outside the buffer."""
        builder = self.code.builder
        for offset in range(0, count, 64 // self.dtype.itemsize):
            prefetch(builder, builder.gep(self.pointer, [(index + offset).value]))

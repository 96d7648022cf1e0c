"""Complex lanes, with the few operations that products of complex values need."""

from typing import Self

from pyhybrid._kernels.numba.simd import Lanes


class ComplexLanes(Lanes):
    """Each value takes two lanes, as it does in memory. A flag about it is repeated for neither."""

    @classmethod
    def of(cls, real: Lanes, imaginary: Lanes | None = None) -> Self:
        """Interleave two vectors."""
        count = real.count
        assert count is not None
        pairs = real.pick([n + side for n in range(count) for side in (0, count)], imaginary or real.like(0))
        return cls(pairs.builder, pairs.value)

    @property
    def parts(self) -> tuple[Lanes, Lanes]:
        """The real and the imaginary parts."""
        assert self.count is not None
        return self.pick(range(0, self.count, 2)), self.pick(range(1, self.count, 2))

    def _pairs(self, lanes: Lanes) -> ComplexLanes:
        return ComplexLanes(self.builder, lanes.value)

    def __add__(self, other: Lanes | float) -> ComplexLanes:
        return self._pairs(super().__add__(other))

    def __sub__(self, other: Lanes | float) -> ComplexLanes:
        return self._pairs(super().__sub__(other))

    def __neg__(self) -> ComplexLanes:
        return self._pairs(super().__neg__())

    def __mul__(self, other: Lanes | float) -> ComplexLanes:
        assert isinstance(other, ComplexLanes)
        (a, b), (c, d) = self.parts, other.parts
        return self.of(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Lanes | float) -> ComplexLanes:
        assert isinstance(other, ComplexLanes)
        c, d = other.parts
        # Scaling first keeps the squares from overflowing.
        scale = abs(c).at_least(abs(d))
        c, d = c / scale, d / scale
        norm = (c * c + d * d) * scale
        return self * self.of(c / norm, -d / norm)

    def times_plus(self, factor: Lanes | float, addend: Lanes | float) -> ComplexLanes:
        """Multiply and add."""
        return self * factor + addend

    def equals(self, other: Lanes | float) -> Lanes:
        """Compare value by value."""
        assert isinstance(other, ComplexLanes)
        (a, b), (c, d) = self.parts, other.parts
        return a.equals(c) & b.equals(d)

    def where(self, flags: Lanes, otherwise: Lanes) -> ComplexLanes:
        """Return these values where the flags are set, and the others elsewhere."""
        assert self.count is not None
        return self._pairs(flags.pick([n // 2 for n in range(self.count)]).select(self, otherwise))

"""`exp`, `log` and their kin as polynomials over lanes. LLVM would call the C library for one lane at a time.

Each is within a few units in the last place, in float32 and float64.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from pyhybrid._kernels.numba.simd import DOUBLE, INT32, INT64, Lanes

_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436026")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")
# Up to here, a multiple of each 32-bit part of π/2 is exact in float64.
_LARGEST_ANGLE = 1e6


class _Format(NamedTuple):
    """A floating type, and how many terms each series needs in it."""

    integer: ir.IntType
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    erf_degree: int
    #: From here on, erf rounds to 1.
    erf_limit: float


_SINGLE = _Format(INT32, 23, 127, 7, 5, 5, 12, 4)
_DOUBLE = _Format(INT64, 52, 1023, 13, 11, 9, 33, 6)


def _format(x: Lanes) -> _Format:
    return _DOUBLE if x.element == DOUBLE else _SINGLE


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Evaluate by Horner's rule, given the constant term first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.times_plus(x, coefficient)
    return total


def _parts(constant: Fraction, bits: int, count: int) -> list[float]:
    """Split a constant into a sum whose terms, but the last, have so few bits that small multiples are exact."""
    parts = []
    for number in range(1, count):
        parts.append(math.floor(constant * 2 ** (bits * number)) / 2 ** (bits * number))
        constant -= Fraction(parts[-1])
    return [*parts, float(constant)]


def _reduced(x: Lanes, period: Fraction, bits: int, count: int) -> tuple[Lanes, Lanes]:
    """Return the nearest whole number of periods in `x`, as integers, and what remains of `x`."""
    form = _format(x)
    # Adding this rounds to a whole number, which then stands in the lowest bits.
    shifter = x.like(1.5 * 2**form.fraction_bits)
    shifted = x.times_plus(float(1 / period), shifter)
    periods = shifted - shifter
    for part in _parts(period, bits, count):
        x = periods.times_plus(-part, x)
    return shifted.bits_as(form.integer) - shifter.bits_as(form.integer), x


def _power_of_two(exponent: Lanes, like: Lanes) -> Lanes:
    form = _format(like)
    return ((exponent + form.bias) << form.fraction_bits).bits_as(like.element)


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return `k`, `r` and `p` with `exp(x) = 2**k * (1 + r * p)`."""
    form = _format(x)
    exponent, rest = _reduced(x, _LOG_2, form.fraction_bits // 2 + 2, 2)
    return exponent, rest, _polynomial(rest, [1 / math.factorial(n + 1) for n in range(form.exp_terms)])


def exp(x: Lanes) -> Lanes:
    """Return e to the power of `x`."""
    form = _format(x)
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    exponent, rest, series = _exp_parts(x.at_least(-limit).at_most(limit))
    # In two steps, the scaling overflows and underflows as it should.
    half = exponent >> 1
    return series.times_plus(rest, 1) * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _half_expm1(x: Lanes) -> Lanes:
    """Return `(exp(x) - 1) / 2`, for an `x` whose exponential neither overflows by much nor underflows."""
    exponent, rest, series = _exp_parts(x)
    scale = _power_of_two(exponent - 1, x)
    return scale.times_plus(rest * series, scale - 0.5)


def expm1(x: Lanes) -> Lanes:
    """Return `exp(x) - 1`."""
    return _half_expm1(x.at_least(-40).at_most((_format(x).bias + 1.25) * math.log(2))) * 2


def tanh(x: Lanes) -> Lanes:
    """Return the hyperbolic tangent."""
    growth = _half_expm1((x + x).at_least(-40).at_most(40))
    return growth / (growth + 1)


def log(x: Lanes) -> Lanes:
    """Return the natural logarithm."""
    form = _format(x)
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = is_tiny.select(x * 2.0**form.fraction_bits, x).bits_as(form.integer)
    # Write x as a power of two times a number between √½ and √2.
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.fraction_bits
    near_one = (bits - (exponent << form.fraction_bits)).bits_as(x.element)
    twos = exponent.to(INT32).to(x.element) - is_tiny.select(x.like(form.fraction_bits), 0)
    ratio = (near_one - 1) / (near_one + 1)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(form.log_terms)])
    regular = twos.times_plus(math.log(2), ratio * series)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(regular, special)


def _wave(x: Lanes, name: str, quarters: int) -> Lanes:
    """Return the sine of `x` plus a number of quarter turns."""
    form, builder = _format(x), x.builder
    turned, rest = _reduced(x.to(DOUBLE), _HALF_PI, 31, 3)
    turned, rest = turned.to(form.integer) + quarters, rest.to(x.element)
    square = rest * rest
    sine = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(form.sine_terms)])
    cosine = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(form.sine_terms + 1)])
    value = (turned & 1).equals(0).select(sine, cosine)
    value = (turned & 2).equals(0).select(value, -value)

    is_large, before = abs(x) > _LARGEST_ANGLE, builder.block
    with builder.if_then(is_large.any().value, likely=False):
        exact, inside = is_large.select(x.intrinsic(name), value), builder.block
    merged = builder.phi(value.value.type)
    merged.add_incoming(value.value, before)
    merged.add_incoming(exact.value, inside)
    return Lanes(builder, merged)


def sin(x: Lanes) -> Lanes:
    """Return the sine."""
    return _wave(x, "sin", 0)


def cos(x: Lanes) -> Lanes:
    """Return the cosine."""
    return _wave(x, "cos", 1)


@functools.cache
def _erf_coefficients(degree: int, limit: float) -> list[float]:
    """Interpolate `log(erfc(t)) / t`, which is smooth, with 0 to `limit` mapped to -1 to 1."""

    def rate(position: float) -> float:
        t = (position + 1) * limit / 2
        return (math.log1p(-math.erf(t)) if t < 0.5 else math.log(math.erfc(t))) / t

    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(rate), degree)
    # Interpolating what is left takes out the rounding of the first fit.
    series += chebyshev.chebinterpolate(lambda x: np.vectorize(rate)(x) - chebyshev.chebval(x, series), degree)
    return chebyshev.cheb2poly(series).tolist()


def erf(x: Lanes) -> Lanes:
    """Return the error function."""
    form = _format(x)
    size = abs(x).at_most(form.erf_limit)
    rate = _polynomial(size.times_plus(2 / form.erf_limit, -1), _erf_coefficients(form.erf_degree, form.erf_limit))
    return (_half_expm1(size * rate) * 2).intrinsic("copysign", x)

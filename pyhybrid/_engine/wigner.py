"""Clebsch-Gordan coefficients in the real basis of spherical harmonics that e3nn uses."""

import functools
import math
from fractions import Fraction

import numpy as np

from pyhybrid import checks
from pyhybrid.checks import InputError

HIGHEST_DEGREE = 32


def degree(value: object, argument: str) -> int:
    """Return the degree `l` of an irreducible representation."""
    number = checks.integer(value, argument)
    if not 0 <= number <= HIGHEST_DEGREE:
        raise InputError(f"{argument} is {number}; a degree must lie between 0 and {HIGHEST_DEGREE}")
    return number


def couples(l1: int, l2: int, l3: int) -> bool:
    """Tell whether three degrees obey the triangle rule."""
    return abs(l1 - l2) <= l3 <= l1 + l2


@functools.cache
def wigner_3j(l1: int, l2: int, l3: int) -> np.ndarray:
    """Return the `[2·l1 + 1, 2·l2 + 1, 2·l3 + 1]` array of norm 1 that rotations leave unchanged."""
    if not couples(l1, l2, l3):
        raise InputError(
            f"the degrees {l1}, {l2} and {l3} break the triangle rule; "
            f"the product of degrees {l1} and {l2} has those from {abs(l1 - l2)} to {l1 + l2}"
        )
    spherical = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1 in range(-l1, l1 + 1):
        for m2 in range(max(-l2, -l3 - m1), min(l2, l3 - m1) + 1):
            spherical[l1 + m1, l2 + m2, l3 + m1 + m2] = _racah(l1, m1, l2, m2, l3)
    bases = _from_real(l1), _from_real(l2), _from_real(l3).conj()
    real = np.einsum("abc,ap,bq,cr->pqr", spherical, *bases, optimize=True).real
    real = real / np.linalg.norm(real)
    return np.where(abs(real) < 1e-15, 0, real)


def _racah(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """Return ⟨l1 m1 l2 m2 | l3 m1+m2⟩, up to a positive factor that is the same for all orders m."""
    falling, rising = (l1 + l2 - l3, l1 - m1, l2 + m2), (0, l3 - l2 + m1, l3 - l1 - m2)
    total = sum(
        Fraction((-1) ** k, math.prod(map(math.factorial, [*(n - k for n in falling), *(n + k for n in rising)])))
        for k in range(-min(rising), min(falling) + 1)
    )
    orders = (l1, m1), (l2, m2), (l3, m1 + m2)
    square = total**2 * math.prod(math.factorial(size + m) * math.factorial(size - m) for size, m in orders)
    return math.copysign(math.sqrt(square), total)


def _from_real(size: int) -> np.ndarray:
    """Return the matrix from real to complex harmonics of a degree, with the phase that makes couplings real."""
    matrix = np.zeros((2 * size + 1, 2 * size + 1), dtype=complex)
    matrix[size, size] = math.sqrt(2)
    for m in range(1, size + 1):
        matrix[size - m, [size + m, size - m]] = 1, -1j
        matrix[size + m, [size + m, size - m]] = (-1) ** m, (-1) ** m * 1j
    return (-1j) ** size * matrix / math.sqrt(2)

"""Fused, vectorised and threaded CPU kernels, compiled by Numba."""

from pyhybrid._kernels.numba.picking import between, ranges, take, within
from pyhybrid._kernels.numba.rows import reduce_rows
from pyhybrid._kernels.numba.sorting import group, lookup, sort_runs, survey
from pyhybrid._kernels.numba.transposing import contiguous
from pyhybrid._kernels.numba.triangles import triangles

__all__ = [
    "between",
    "contiguous",
    "group",
    "lookup",
    "ranges",
    "reduce_rows",
    "sort_runs",
    "survey",
    "take",
    "triangles",
    "within",
]

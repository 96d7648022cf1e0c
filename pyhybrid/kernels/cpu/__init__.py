"""Fused, vectorised and threaded CPU kernels, compiled by Numba."""

from pyhybrid.kernels.cpu.picking import between, ranges, take, within
from pyhybrid.kernels.cpu.rows import reduce_rows
from pyhybrid.kernels.cpu.sorting import group, lookup, sort_runs, survey
from pyhybrid.kernels.cpu.transposing import contiguous
from pyhybrid.kernels.cpu.triangles import triangles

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

"""Fused, vectorised and threaded CPU kernels, compiled by Numba."""

from pyhybrid._kernels.numba import matrices
from pyhybrid._kernels.numba.bits import common_flags
from pyhybrid._kernels.numba.coordinates import combined, compress, equal, narrowed, owners, sorted_rows, split, survey
from pyhybrid._kernels.numba.picking import between, ranges, spans, take, take_runs, within
from pyhybrid._kernels.numba.reaching import path_counts, reached
from pyhybrid._kernels.numba.rows import reduce_rows
from pyhybrid._kernels.numba.sorting import group, lookup, merge, sort_runs
from pyhybrid._kernels.numba.streams import list_paths, reduce_stream
from pyhybrid._kernels.numba.transposing import contiguous
from pyhybrid._kernels.numba.triangles import triangles

__all__ = [
    "between",
    "combined",
    "common_flags",
    "compress",
    "contiguous",
    "equal",
    "group",
    "list_paths",
    "lookup",
    "matrices",
    "merge",
    "narrowed",
    "owners",
    "path_counts",
    "ranges",
    "reached",
    "reduce_rows",
    "reduce_stream",
    "sort_runs",
    "sorted_rows",
    "spans",
    "split",
    "survey",
    "take",
    "take_runs",
    "triangles",
    "within",
]

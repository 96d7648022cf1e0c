"""All that exists for PygHO: its named products, term lists, hashing and scatter, and its module paths."""

from pyhybrid.backend import Mamamm, MaTensor, Spmamm, Spmm, Spspmm, SpTensor, utils

__all__ = [
    "MaTensor",
    "Mamamm",
    "SpTensor",
    "Spmamm",
    "Spmm",
    "Spspmm",
    "utils",
]

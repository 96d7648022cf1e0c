"""The names of `pygho.backend.Spspmm`."""

from pyhybrid.backend.products import spsphadamard, spspmm, spspmpnn
from pyhybrid.backend.segments import deg2batch, ptr2batch
from pyhybrid.backend.terms import filterind, spsphadamard_ind, spspmm_ind

__all__ = [
    "deg2batch",
    "filterind",
    "ptr2batch",
    "spsphadamard",
    "spsphadamard_ind",
    "spspmm",
    "spspmm_ind",
    "spspmpnn",
]

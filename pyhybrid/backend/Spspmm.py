"""The names of `pygho.backend.Spspmm`."""

from pyhybrid import filterind, ptr2batch, spsphadamard, spsphadamard_ind, spspmm, spspmm_ind, spspmpnn

__all__ = ["filterind", "ptr2batch", "spsphadamard", "spsphadamard_ind", "spspmm", "spspmm_ind", "spspmpnn"]

"""The names of `pygho.backend.Spmm`."""

from pyhybrid.backend.products import spmm

__all__ = ["spmm"]

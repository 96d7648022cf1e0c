"""The names of `pygho.backend.Spmamm`."""

from pyhybrid.backend.products import spmamm

__all__ = ["spmamm"]

"""The names of `pygho.backend.Spmm`."""

from pyhybrid import spmm

__all__ = ["spmm"]

"""The names of `pygho.backend.Spmamm`."""

from pyhybrid import spmamm

__all__ = ["spmamm"]

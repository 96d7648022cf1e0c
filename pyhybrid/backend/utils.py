"""The names of `pygho.backend.utils`."""

from pyhybrid.backend.segments import torch_scatter_reduce

__all__ = ["torch_scatter_reduce"]

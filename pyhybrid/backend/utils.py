"""The names of `pygho.backend.utils`."""

from pyhybrid.backend.segments import deg2batch, torch_scatter_reduce

__all__ = ["deg2batch", "torch_scatter_reduce"]

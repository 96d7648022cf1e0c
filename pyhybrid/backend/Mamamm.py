"""The names of `pygho.backend.Mamamm`."""

from pyhybrid.backend.products import batched_tensordot, broadcast_denseshape, mamamm

__all__ = ["batched_tensordot", "broadcast_denseshape", "mamamm"]

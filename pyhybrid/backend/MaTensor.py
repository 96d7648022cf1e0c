"""The names of `pygho.backend.MaTensor`."""

from pyhybrid import MaskedTensor, filterinf

__all__ = ["MaskedTensor", "filterinf"]

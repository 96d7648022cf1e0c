"""The names of `pygho.backend.MaTensor`."""

from pyhybrid.masked import MaskedTensor, filterinf

__all__ = ["MaskedTensor", "filterinf"]

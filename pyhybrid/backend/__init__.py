"""PygHO's module paths, so that moving over is a change of import."""

from pyhybrid.backend import Mamamm, MaTensor, Spmamm, Spmm, Spspmm, SpTensor, utils

__all__ = ["MaTensor", "Mamamm", "SpTensor", "Spmamm", "Spmm", "Spspmm", "utils"]

"""The names of `pygho.backend.SpTensor`."""

from pyhybrid.backend.hashing import decodehash, decodehash_tight, indicehash, indicehash_tight
from pyhybrid.backend.segments import coalesce
from pyhybrid.sparse import SparseTensor

__all__ = ["SparseTensor", "coalesce", "decodehash", "decodehash_tight", "indicehash", "indicehash_tight"]

"""The names of `pygho.backend.SpTensor`."""

from pyhybrid import SparseTensor, coalesce, decodehash, decodehash_tight, indicehash, indicehash_tight

__all__ = ["SparseTensor", "coalesce", "decodehash", "decodehash_tight", "indicehash", "indicehash_tight"]

"""Sparse and masked tensors for PyTorch, with fused products and reductions."""

import sys

import torch

from pyhybrid import backend, data, nn  # noqa: F401
from pyhybrid._engine import operators  # noqa: F401  (registers them with torch)
from pyhybrid._engine.fusion import fusion_report
from pyhybrid._kernels.choice import active_kernels, use_kernels
from pyhybrid._runtime.cache import clear_caches
from pyhybrid.backend import hashing, products, segments, terms
from pyhybrid.backend.hashing import decodehash, decodehash_tight, indicehash, indicehash_tight
from pyhybrid.backend.products import (
    batched_tensordot,
    broadcast_denseshape,
    mamamm,
    spmamm,
    spmm,
    spsphadamard,
    spspmm,
    spspmpnn,
)
from pyhybrid.backend.segments import coalesce, deg2batch, ptr2batch, torch_scatter_reduce
from pyhybrid.backend.terms import filterind, spsphadamard_ind, spspmm_ind
from pyhybrid.bilinear import Bilinear
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract
from pyhybrid.masked import MaskedTensor, filterinf
from pyhybrid.sparse import SparseTensor

torch.serialization.add_safe_globals([MaskedTensor, SparseTensor, data.Batch])

# A pickle names a function by its module. These are the names that format version 1 has for the public ones.
sys.modules.update(
    {
        "pyhybrid.products": products,
        "pyhybrid.segments": segments,
        "pyhybrid.terms": terms,
        "pyhybrid.index": backend,
        "pyhybrid.index.hashing": hashing,
    }
)

__version__ = "0.2.0.dev0"

__all__ = [
    "Bilinear",
    "InputError",
    "MaskedTensor",
    "SparseTensor",
    "active_kernels",
    "batched_tensordot",
    "broadcast_denseshape",
    "clear_caches",
    "coalesce",
    "contract",
    "decodehash",
    "decodehash_tight",
    "deg2batch",
    "filterind",
    "filterinf",
    "fusion_report",
    "indicehash",
    "indicehash_tight",
    "mamamm",
    "ptr2batch",
    "spmamm",
    "spmm",
    "spsphadamard",
    "spsphadamard_ind",
    "spspmm",
    "spspmm_ind",
    "spspmpnn",
    "torch_scatter_reduce",
    "use_kernels",
]

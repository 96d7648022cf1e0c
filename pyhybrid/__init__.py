"""Sparse and masked tensors for PyTorch, with fused products and reductions."""

import torch

from pyhybrid import data, library, nn  # noqa: F401  (library registers the operators)
from pyhybrid.bilinear import Bilinear
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract
from pyhybrid.index.hashing import decodehash, decodehash_tight, indicehash, indicehash_tight
from pyhybrid.kernels.choice import active_kernels, use_kernels
from pyhybrid.masked import MaskedTensor, filterinf
from pyhybrid.products import (
    batched_tensordot,
    broadcast_denseshape,
    mamamm,
    spmamm,
    spmm,
    spsphadamard,
    spspmm,
    spspmpnn,
)
from pyhybrid.segments import coalesce, ptr2batch, torch_scatter_reduce
from pyhybrid.sparse import SparseTensor
from pyhybrid.terms import filterind, spsphadamard_ind, spspmm_ind

torch.serialization.add_safe_globals([MaskedTensor, SparseTensor, data.Batch])

__version__ = "0.1.0"

__all__ = [
    "Bilinear",
    "InputError",
    "MaskedTensor",
    "SparseTensor",
    "active_kernels",
    "batched_tensordot",
    "broadcast_denseshape",
    "coalesce",
    "contract",
    "decodehash",
    "decodehash_tight",
    "filterind",
    "filterinf",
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

"""Public hashes of coordinates: one int64 for each entry, in the same lexicographic order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._kernels import kernels_for
from pyhybrid._planning import keys
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import outside_modes, tracing, unwrapped
from pyhybrid.checks import InputError


def indicehash(indice: Tensor) -> Tensor:
    """Pack `[sparse_dim, nnz]` coordinates into `[nnz]`, with `63 // sparse_dim` bits a dim and the first highest.

    >>> indicehash(torch.tensor([[1, 2, 3], [4, 5, 6]]))
    tensor([2147483652, 4294967301, 6442450950])
    """
    indice = checks.indices(indice, "indice", ("sparse_dim", "nnz"))
    return _hash(indice, _even_sizes(indice.shape[0]))


def decodehash(indhash: Tensor, sparse_dim: int) -> Tensor:
    """Invert `indicehash`.

    >>> decodehash(torch.tensor([2147483652, 4294967301]), 2)
    tensor([[1, 2],
            [4, 5]])
    """
    return _decode(indhash, _even_sizes(checks.integer(sparse_dim, "sparse_dim")))


def indicehash_tight(indice: Tensor, dimsize: Tensor | Sequence[int]) -> Tensor:
    """Return each entry's position in a flattened tensor of shape `dimsize`.

    >>> indicehash_tight(torch.tensor([[1, 2, 0], [4, 1, 2]]), torch.tensor([3, 5]))
    tensor([ 9, 11,  2])
    """
    indice, sizes = checks.indices(indice, "indice", ("sparse_dim", "nnz")), _tight_sizes(dimsize)
    if len(sizes) != indice.shape[0]:
        raise InputError(f"dimsize has {len(sizes)} sizes but indice has {indice.shape[0]} rows; give one size a row")
    return _hash(indice, sizes)


def decodehash_tight(indhash: Tensor, dimsize: Tensor | Sequence[int]) -> Tensor:
    """Invert `indicehash_tight`.

    >>> decodehash_tight(torch.tensor([9, 11, 2]), torch.tensor([3, 5]))
    tensor([[1, 2, 0],
            [4, 1, 2]])
    """
    return _decode(indhash, _tight_sizes(dimsize))


def _even_sizes(sparse_dim: int) -> tuple[int, ...]:
    if not 1 <= sparse_dim <= 63:
        raise InputError(f"sparse_dim is {sparse_dim}; a hash holds between 1 and 63 dims")
    return (1 << 63 // sparse_dim,) * sparse_dim


def _tight_sizes(dimsize: Tensor | Sequence[int]) -> tuple[int, ...]:
    sizes = checks.sizes(dimsize, "dimsize")
    if not sizes or math.prod(sizes) > 2**63:
        raise InputError(f"dimsize is {list(sizes)}; give at least one size, with a product of at most 2**63")
    return sizes


def _check_range(coordinates: Tensor, sizes: Sequence[int], argument: str, axis: str) -> None:
    if tracing():
        for row, size in zip(coordinates, sizes, strict=True):
            private.assert_async(((row >= 0) & (row <= size - 1)).all(), f"{argument} is out of range")
    elif coordinates.shape[1]:
        lows, highs, *_ = outside_modes(
            lambda: kernels_for(coordinates.device).keys.survey(unwrapped(coordinates).contiguous())
        )
        for dim, size in enumerate(sizes):
            checks.in_range(lows[dim], highs[dim], size, argument, axis.format(dim))


def _hash(indice: Tensor, sizes: Sequence[int]) -> Tensor:
    coordinates = indice.long()
    _check_range(coordinates, sizes, "indice", "dim {} of the hash")
    hashed = coordinates[0].clone()
    for row, size in zip(coordinates[1:], sizes[1:], strict=True):
        torch.add(row, hashed, alpha=size, out=hashed)
    return hashed


def _decode(indhash: Tensor, sizes: Sequence[int]) -> Tensor:
    hashed = checks.indices(indhash, "indhash", ("nnz",)).long()
    _check_range(hashed[None], [math.prod(sizes)], "indhash", "this hash")
    return keys.decode(hashed, sizes)

"""Inputs that nothing was tuned to, each with what the peers would precompute for it."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.inputs import pointers
from pyhybrid import MaskedTensor, SparseTensor, coalesce


@dataclass(frozen=True)
class Case:
    """A random tensor. A `skew` above 1 makes hubs."""

    name: str
    entries: int
    shape: tuple[int, ...]
    dense: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    skew: float = 1
    strided: bool = False
    threads: int | None = None


CASES = (
    Case("ten entries", 10, (5, 5), (3,)),
    Case("ten million entries", 10_000_000, (700_000, 700_000)),
    Case("1 channel", 900_000, (70_000, 70_000), (1,)),
    Case("3 channels", 700_000, (90_000, 90_000), (3,)),
    Case("17 channels", 300_000, (40_000, 40_000), (17,)),
    Case("512 channels", 15_000, (2500, 2500), (512,)),
    Case("hubs", 400_000, (30_000, 30_000), (24,), skew=4),
    Case("mostly empty rows", 60_000, (900_000, 900_000), (6,)),
    Case("1 sparse dim", 400_000, (3_000_000,), (5,)),
    Case("3 sparse dims", 400_000, (300, 250, 400), (12,)),
    Case("4 sparse dims", 400_000, (40, 50, 30, 90), (12,)),
    Case("float64", 300_000, (40_000, 40_000), (20,), torch.float64),
    Case("bfloat16", 300_000, (40_000, 40_000), (48,), torch.bfloat16),
    Case("strided values", 300_000, (40_000, 40_000), (20,), strided=True),
    Case("one thread", 300_000, (40_000, 40_000), (40,), threads=1),
)


class Inputs:
    """A case's tensors, each made on first need."""

    def __init__(self, case: Case) -> None:
        self.case, self.shape, self.dense = case, case.shape, case.dense
        self.indices = self._indices()
        self.values = self.random(self.indices.shape[1])
        self.A = SparseTensor(self.indices, self.values, self.shape)
        self.row, self.column = self.indices[0], self.indices[-1]

    def _indices(self) -> Tensor:
        spots = torch.rand(len(self.shape), self.case.entries, dtype=torch.float64) ** self.case.skew
        return coalesce((spots * torch.tensor(self.shape)[:, None]).long())[0]

    def random(self, *rows: int) -> Tensor:
        """Return values of the case's dense shape, dtype and strides: small integers, whose sums are exact."""
        values = torch.randint(-2, 3, (*rows, *self.dense)).to(self.case.dtype)
        return torch.stack([values, values], -1)[..., 0] if self.case.strided else values

    def zeros(self, *rows: int) -> Tensor:
        """Return a peer's empty result."""
        return self.values.new_zeros(rows + self.dense)

    @functools.cached_property
    def starts(self) -> Tensor:
        """The CSR pointers of the first dim."""
        return pointers(self.row, self.shape[0])

    @functools.cached_property
    def x(self) -> Tensor:
        """One row for each position of the last sparse dim."""
        return self.random(self.shape[-1])

    @functools.cached_property
    def B(self) -> SparseTensor:
        """Another tensor, which has half of A's entries and as many others."""
        indices = coalesce(torch.cat([self.indices[:, ::2], self._indices()[:, ::2]], 1))[0]
        return SparseTensor(indices, self.random(indices.shape[1]), self.shape)

    @functools.cached_property
    def coo(self) -> tuple[Tensor, Tensor]:
        """A and B in torch's COO layout."""
        return self.A.to_torch_sparse_coo(), self.B.to_torch_sparse_coo()

    @functools.cached_property
    def shuffled(self) -> tuple[Tensor, Tensor]:
        """A's entries in random order, some of them twice."""
        order = torch.randint(self.A.nnz, (self.A.nnz,))
        return self.indices[:, order], self.values[order]

    @functools.cached_property
    def M(self) -> MaskedTensor:
        """A padded batch of matrices with about as many elements as A has."""
        size = min(max(round(self.case.entries ** (1 / 3)), 2), 48)
        count = math.ceil(min(self.case.entries, 2_000_000) / size**2)
        lengths = torch.randint(size // 2, size + 1, (count, 1)).expand(-1, 2)
        return MaskedTensor.from_lengths(self.random(count, size, size), lengths)

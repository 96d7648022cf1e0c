"""The sparse tensor in coordinate (COO) form."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pyhybrid import checks, derive, memory
from pyhybrid.aggregate import TOO_DENSE, aggregate, is_integral
from pyhybrid.base import HybridTensor
from pyhybrid.checks import Dims, InputError
from pyhybrid.equation import letters
from pyhybrid.index.keys import strides_of
from pyhybrid.pattern import Full, Pattern
from pyhybrid.plan import Shape


def coalesced(listing: Pattern, values: Sequence[Tensor | None], reduction: str) -> tuple[Pattern, list[Tensor | None]]:
    """Sort raw entries, and reduce each tensor of values over the duplicates."""
    if listing.canonical:
        floats = reduction == "mean"
        return listing, [
            part.to(torch.get_default_dtype()) if floats and part is not None and is_integral(part.dtype) else part
            for part in values
        ]
    labels = letters(len(listing.shape))
    pattern, plan = derive.sparse_result(f"{labels}->{labels}", listing)
    return pattern, [None if part is None else aggregate(plan, part, None, reduction) for part in values]


@derive.derivation
def _claimed_canonical(listing: Pattern) -> Pattern:
    if not listing.canonical:
        raise InputError("is_coalesced is True, but indices are unsorted or repeat; pass is_coalesced=False")
    return listing


class SparseTensor(HybridTensor[Pattern]):
    """A tensor that stores only some entries of its leading dims. Absent entries take no part in any operation.

    Args:
        indices: Integer coordinates, `[sparse_dim, nnz]`, in any order.
        values: `[nnz, *denseshape]`. None counts as ones.
        shape: The whole shape, or the sparse sizes alone. By default, the smallest that holds the indices.
        is_coalesced: Claims that the indices are sorted and distinct. A false claim is an error.
        reduce: How the values of duplicate indices are merged.

    >>> x = SparseTensor([[1, 0, 1], [0, 1, 0]], [1.0, 2.0, 3.0], (2, 2))
    >>> x.indices.tolist(), x.values.tolist()
    ([[0, 1], [1, 0]], [2.0, 4.0])
    """

    def __init__(
        self,
        indices: Any,
        values: Any = None,
        shape: Sequence[int] | None = None,
        is_coalesced: bool = False,
        reduce: str = "sum",
    ) -> None:
        reduction = checks.reduction(reduce, "reduce")
        coordinates = checks.indices(indices, "indices", ("sparse_dim", "nnz"))
        if values is not None:
            given, values = values, checks.tensor(values, "values")
            if not isinstance(given, Tensor):
                values = values.to(coordinates.device)
            elif not isinstance(indices, Tensor):
                coordinates = coordinates.to(values.device)
        sparse_shape = _sparse_shape(coordinates, values, None if shape is None else checks.sizes(shape, "shape"))
        listing = Pattern.of(coordinates, sparse_shape, "indices")
        if is_coalesced:
            listing = derive.pattern_from(_claimed_canonical, [listing], listing.shape, listing.rows[0])
        self._structure, (self._values,) = coalesced(listing, [values], reduction)

    @classmethod
    def from_torch_sparse_coo(cls, A: Tensor) -> Self:
        """Convert from `torch.sparse_coo`. Gradients flow back to `A`.

        >>> SparseTensor.from_torch_sparse_coo(torch.eye(2).to_sparse()).values
        tensor([1., 1.])
        """
        if checks.instance(A, Tensor, "A").layout is not torch.sparse_coo:
            raise InputError(f"A has layout {A.layout}; convert it with A.to_sparse_coo() first")
        A = A.coalesce()
        return cls(A.indices(), A.values(), A.shape)

    def to_torch_sparse_coo(self) -> Tensor:
        """Convert to a coalesced `torch.sparse_coo` tensor. Gradients flow back to the values.

        >>> SparseTensor([[0, 2]], [1.0, 2.0]).to_torch_sparse_coo().to_dense()
        tensor([1., 0., 2.])
        """
        if math.prod(self.shape) >= 2**63:
            raise InputError(f"the shape {list(self.shape)} has more than 2**63 - 1 elements, which torch cannot hold")
        indices = self._structure.tensor.clone()
        return torch.sparse_coo_tensor(indices, self._entries(), self.shape, is_coalesced=True, check_invariants=False)

    def to_dense(self) -> Tensor:
        """Return a plain tensor, with zeros for the absent entries.

        >>> SparseTensor([[0, 1], [1, 0]], [1.0, 2.0]).to_dense()
        tensor([[0., 1.],
                [2., 0.]])
        """
        values, shape = self._entries(), self._structure.shape
        size = math.prod(self.shape) * values.dtype.itemsize
        memory.require(size, self.device, f"a dense tensor of shape {list(self.shape)}", TOO_DENSE)
        rows = self._structure.tensor.new_zeros(self.nnz)
        for coordinates, stride in zip(self._structure.tensor.unbind(), strides_of(shape), strict=True):
            rows = rows.add(coordinates, alpha=stride)
        return values.new_zeros(math.prod(shape), *self.denseshape).index_put_((rows,), values).view(self.shape)

    @property
    def indices(self) -> Tensor:
        """The coordinates, `[sparse_dim, nnz]` int64, sorted and distinct. Writing to them changes nothing here."""
        return self._structure.shown()

    @property
    def values(self) -> Tensor | None:
        """The values, `[nnz, *denseshape]`, or None."""
        return self._values

    @property
    def nnz(self) -> int:
        """The number of stored entries, explicit zeros included."""
        return self._structure.tensor.shape[1]

    @property
    def sparse_dim(self) -> int:
        """The number of sparse dims."""
        return len(self._structure.shape)

    @property
    def sparseshape(self) -> torch.Size:
        """The sizes of the sparse dims."""
        return torch.Size(self._structure.shape)

    def is_coalesced(self) -> bool:
        """Return True: the entries are always sorted and distinct."""
        return True

    def reduce(
        self, aggr: str, dims: Dims = None, return_sparse: bool = False, *, keepdim: bool = False, dim: Dims = None
    ) -> Any:
        """Reduce the stored entries over `dims` (by default, all sparse dims) by `aggr`.

        The result is a plain tensor, with 0 for an empty group (1 for `"mul"`). With `return_sparse` it
        is a SparseTensor that lacks those groups.

        >>> SparseTensor([[0, 0], [0, 1]], [2.0, 3.0], (2, 2)).reduce("mul", 1)
        tensor([6., 1.])
        """
        reduction = checks.reduction(aggr, "aggr")
        equation, shape, pattern, values = self._reduction(reduction, checks.either(dims, dim), keepdim)
        if return_sparse:
            target, plan = derive.sparse_result(equation, pattern)
            return self._result(target, self._reduced(plan, values, reduction))
        return self._reduced(derive.plan_onto(equation, Full(shape, self.device), pattern), values, reduction)

    def sum(self, dims: Dims = None, return_sparse: bool = False, *, keepdim: bool = False, dim: Dims = None) -> Any:
        """Sum the stored entries over `dims`; see `reduce`.

        >>> SparseTensor([[0, 0], [0, 1]], [2.0, 3.0], (2, 2)).sum(1)
        tensor([5., 0.])
        """
        return self.reduce("sum", dims, return_sparse, keepdim=keepdim, dim=dim)

    def mean(self, dims: Dims = None, return_sparse: bool = False, *, keepdim: bool = False, dim: Dims = None) -> Any:
        """Average the stored entries over `dims`; see `reduce`.

        >>> SparseTensor([[0, 0], [0, 1]], [2.0, 3.0], (2, 9)).mean(1)
        tensor([2.5000, 0.0000])
        """
        return self.reduce("mean", dims, return_sparse, keepdim=keepdim, dim=dim)

    def max(self, dims: Dims = None, return_sparse: bool = False, *, keepdim: bool = False, dim: Dims = None) -> Any:
        """Take the largest stored entry over `dims`; see `reduce`. Ties share the gradient.

        >>> SparseTensor([[0, 0], [0, 1]], [-5.0, -2.0], (2, 9)).max(1)
        tensor([-2.,  0.])
        """
        return self.reduce("max", dims, return_sparse, keepdim=keepdim, dim=dim)

    def min(self, dims: Dims = None, return_sparse: bool = False, *, keepdim: bool = False, dim: Dims = None) -> Any:
        """Take the smallest stored entry over `dims`; see `reduce`. Ties share the gradient.

        >>> SparseTensor([[0, 0], [0, 1]], [5.0, 2.0], (2, 9)).min(1, return_sparse=True).values
        tensor([2.])
        """
        return self.reduce("min", dims, return_sparse, keepdim=keepdim, dim=dim)

    def diag(self, dims: Dims = None, return_sparse: bool = False, *, dim: Dims = None) -> Any:
        """Take the diagonal over `dims` (by default, all sparse dims).

        It takes the place of `dims[0]` and is as long as the shortest of them.

        >>> SparseTensor([[0, 0, 1], [0, 1, 0]], [1.0, 2.0, 3.0]).diag([0, 1])
        tensor([1., 0.])
        """
        source, out = self._diagonal_labels(checks.either(dims, dim))
        pattern, plan = derive.sparse_result(f"{source}->{out}", self._structure)
        diagonal = self._like(pattern, None if self._values is None else aggregate(plan, self._values, None, "sum"))
        return diagonal if return_sparse else diagonal.to_dense()

    def _arguments(self) -> dict[str, Any]:
        return {"indices": self._structure.tensor, "values": self._values, "shape": list(self._structure.shape)}

    def _restore(self, arguments: dict[str, Any]) -> Tensor:
        SparseTensor.__init__(self, is_coalesced=True, **arguments)
        return self._structure.tensor

    def _entries(self) -> Tensor:
        return torch.ones(self.nnz, device=self.device) if self._values is None else self._values

    def _diagonal_flags(self) -> Tensor:
        return self._structure.tensor[-2] == self._structure.tensor[-1]

    def _on(self, structure: Pattern) -> Tensor:
        if derive.equal(structure, self._structure):
            return self._entries()
        labels = letters(self.sparse_dim)
        return aggregate(derive.plan_onto(f"{labels}->{labels}", structure, self._structure), self._values, None, "sum")

    def __repr__(self) -> str:
        shape = list(self.shape)
        return f"{type(self).__name__}(shape={shape}, sparse_dim={self.sparse_dim}, nnz={self.nnz}, dtype={self.dtype})"


def _sparse_shape(coordinates: Tensor, values: Tensor | None, shape: Shape | None) -> Shape | None:
    """Check that indices, values and shape describe one tensor, and return the sparse sizes."""
    dims, entries = coordinates.shape
    dense: Shape = ()
    if values is not None:
        if not values.ndim or values.shape[0] != entries:
            flipped = values.ndim and values.shape[0] == dims
            raise InputError(
                f"indices has shape {[dims, entries]}, one column for each of {entries} entries, but values has shape "
                f"{list(values.shape)}; "
                + ("if indices has one row an entry, pass indices.T" if flipped else "give one row of values an entry")
            )
        checks.same_device(coordinates.device, values.device, "indices and values")
        dense = tuple(values.shape[1:])
    if shape is not None and (len(shape) < dims or shape[dims:] not in ((), dense)):
        raise InputError(
            f"shape is {list(shape)}, but indices has {dims} rows, one for each sparse dim, and the dense shape of "
            f"the values is {list(dense)}; give {dims} sizes followed by that dense shape"
        )
    return None if shape is None else shape[:dims]

"""The sparse tensor in coordinate (COO) form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, is_integral
from pyhybrid._engine.remembering import derived
from pyhybrid._functions import constructing, diagonals, shapes
from pyhybrid._functions.methods import TensorLike
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import keys
from pyhybrid._planning.equations import letters
from pyhybrid._planning.planner import label_sizes
from pyhybrid._planning.structures import Full, Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.modes import tracing
from pyhybrid._tensor import display, interop, unsigned
from pyhybrid._tensor.base import CLASSES
from pyhybrid._tensor.unsorted import Unsorted
from pyhybrid.checks import Dims, InputError

_FLIPPED = "if indices has one row an entry, pass indices.T or use SparseTensor.from_points"


def coalesced(listing: Pattern, values: Sequence[Tensor | None], reduction: str) -> tuple[Pattern, list[Tensor | None]]:
    """Sort raw entries, and reduce each tensor of values over the duplicates."""
    if listing.canonical and reduction not in checks.STATISTICS:
        floats = reduction == "mean"
        return listing, [
            part.to(torch.get_default_dtype()) if floats and part is not None and is_integral(part.dtype) else part
            for part in values
        ]
    labels = letters(len(listing.shape))
    pattern, plan = lookup.sparse_result(f"{labels}->{labels}", listing)
    return pattern, [None if part is None else aggregate(plan, part, reduction) for part in values]


def _mask_of(pattern: Pattern, is_full: bool) -> Mask:
    flags = object.__new__(SparseTensor)._like(pattern, pattern.tensor.new_ones(pattern.rows, dtype=torch.bool))
    return Mask.around(flags._filled_with(is_full).to_dense())


def _must_follow(values: Tensor | None, listing: Pattern) -> bool:
    """Tell whether values are a parameter that sorting would copy. A traced graph sorts it afresh in each run."""
    return isinstance(values, Parameter) and not is_integral(values.dtype) and not (listing.canonical or tracing())


@lookup.derivation
def _claimed_canonical(listing: Pattern) -> Pattern:
    if not listing.canonical:
        raise InputError("is_coalesced is True, but indices are unsorted or repeat; pass is_coalesced=False")
    return listing


class SparseTensor(TensorLike[Pattern]):
    """A tensor that stores only some entries of its leading dims. Absent entries take no part in any operation.

    Args:
        indices: Integer coordinates, `[sparse_dim, nnz]`: one column an entry, in any order. See also `from_points`.
        values: `[nnz, *denseshape]`. None counts as ones. A `Parameter` is followed as it is trained.
        shape: The whole shape, or the sparse sizes alone. By default, the smallest that holds the indices.
        is_coalesced: Claims that the indices are sorted and distinct. A false claim is an error.
        reduce: How the values of duplicate indices are merged.
        fill_value: A number, or a tensor that broadcasts over the shape, for the absent entries to stand for.
        attrs: Metadata that follows the tensor.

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
        *,
        fill_value: Any = None,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        reduction = checks.reduction(reduce, "reduce")
        listing, values = _checked_entries(indices, values, None if shape is None else checks.sizes(shape, "shape"))
        if is_coalesced:
            listing = lookup.pattern_from(_claimed_canonical, [listing], listing.shape, listing.rows[0])
        if _must_follow(values, listing):
            self._structure, _ = coalesced(listing, [], reduction)
            self._unsorted = Unsorted(listing, values, reduction)
        else:
            self._structure, (self._values,) = coalesced(listing, [values], reduction)
        if fill_value is not None:
            self._fill = self._filled_with(fill_value)._fill
        if attrs is not None:
            self.attrs = attrs

    @classmethod
    def from_points(cls, points: Any, values: Any = None, shape: Sequence[int] | None = None, **options: Any) -> Self:
        """Build from `[nnz, sparse_dim]` coordinates, one row an entry. `options` go to the constructor.

        >>> SparseTensor.from_points([[0, 1], [2, 0]], [3.0, 4.0])
        SparseTensor(shape=[3, 2], sparse_dim=2, nnz=2, dtype=torch.float32)
          (0, 1): 3.
          (2, 0): 4.
        """
        given = checks.tensor(points, "points")
        rows = given.shape[:1] if values is None else checks.tensor(values, "values").shape
        if given.shape == (0,) and shape is not None:
            given = given.view(0, len(shape) - len(rows[1:]))
        given = checks.indices(given, "points", ("nnz", "sparse_dim"))
        if rows[:1] != given.shape[:1]:
            raise InputError(
                f"points has shape {list(given.shape)}, one row for each of {len(given)} entries, but values has shape "
                f"{list(rows)}; for one column an entry, call SparseTensor itself"
            )
        given = given.to(values.device) if isinstance(values, Tensor) and not isinstance(points, Tensor) else given
        return cls(given.T, values, shape, **options)

    @classmethod
    def from_dense(cls, x: Any, sparse_dim: int | None = None, **options: Any) -> Self:
        """Store the nonzero entries of the first `sparse_dim` dims (by default, all), with a fill value of 0.

        Gradients reach the stored entries of `x`. `options` go to the constructor.

        >>> SparseTensor.from_dense(torch.eye(4)).mean(1)
        tensor([0.2500, 0.2500, 0.2500, 0.2500])
        """
        x = checks.tensor(x, "x")
        if "fill_value" in options:
            raise InputError("from_dense leaves out the zeros; for another fill value, use from_dense(x - fill) + fill")
        count = x.ndim if sparse_dim is None else checks.dim(sparse_dim, x.ndim + 1, "sparse_dim")
        points = (x if count == x.ndim else x.flatten(count).any(-1)).nonzero().T
        values = x[tuple(points)] if count else x[None][: points.shape[1]]
        return cls(points, values, x.shape, **options)._filled_with(0)

    @classmethod
    def eye(
        cls,
        n: int,
        m: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> Self:
        """Build the identity matrix, with `n` rows and by default as many columns. `options` go to the constructor.

        >>> SparseTensor.eye(2, 3).to_dense()
        tensor([[1., 0., 0.],
                [0., 1., 0.]])
        """
        shape = checks.size(n, "n"), checks.size(n if m is None else m, "m")
        one = torch.ones((), dtype=dtype, device=device)
        indices = diagonals.coordinates_of(shape, 0, one.device)
        return cls(indices, one.repeat(min(shape)), shape, **options)

    @classmethod
    def diags(
        cls, diagonals: Any, offsets: int | Sequence[int] = 0, shape: Sequence[int] | None = None, **options: Any
    ) -> Self:
        """Build a matrix from one diagonal, or from one for each of several `offsets`, as SciPy's `diags_array` does.

        A diagonal is `[length, *dense]`, or one number for all of it. A positive offset is above the main diagonal.
        Without a `shape`, the matrix is square. `options` go to the constructor.

        >>> SparseTensor.diags([[1, 2], 9], [0, 1]).to_dense()
        tensor([[1, 9],
                [0, 2]])
        """
        return cls(*constructing.of_diagonals(diagonals, offsets, shape), **options)

    @classmethod
    def from_csr(
        cls, crow_indices: Any, col_indices: Any, values: Any = None, shape: Sequence[int] | None = None, **options: Any
    ) -> Self:
        """Build a matrix from compressed rows: row `i` has the entries `crow_indices[i]` up to `crow_indices[i + 1]`.

        Columns may be unsorted or repeat. `options` go to the constructor.

        >>> SparseTensor.from_csr([0, 1, 2], [1, 0], [5.0, 7.0]).to_dense()
        tensor([[0., 5.],
                [7., 0.]])
        """
        pointers = checks.indices(crow_indices, "crow_indices", ("rows + 1",))
        columns = checks.indices(col_indices, "col_indices", ("nnz",))
        checks.same_device(pointers.device, columns.device, "crow_indices and col_indices")
        if values is not None and (given := checks.tensor(values, "values").shape)[:1] != columns.shape:
            raise InputError(f"values has shape {list(given)}; it needs a row for each of {len(columns)} col_indices")
        if isinstance(values, Tensor) and not isinstance(col_indices, Tensor):
            pointers, columns = pointers.to(values.device), columns.to(values.device)
        return cls._of(*interop.of_compressed_rows(pointers, columns, values, shape), **options)

    @classmethod
    def _of(cls, indices: Tensor | Pattern, values: Any, shape: Sequence[int], **options: Any) -> Self:
        """Call the constructor. The library's own takes a pattern as it is, and a subclass's gets its indices."""
        if isinstance(indices, Pattern) and cls is not SparseTensor:
            return cls(indices.public_copy(), values, shape, **options)
        return cls(indices, values, shape, **options)

    @classmethod
    def from_edge_index(
        cls, edge_index: Any, edge_attr: Any = None, num_nodes: int | tuple[int, int] | None = None, reduce: str = "sum"
    ) -> Self:
        """Convert from PyG's edges: the entry `[source, target]` holds the edge's attribute.

        `spmm(A, 0, x)` then passes messages from sources to targets, as PyG does. Repeated edges are
        merged by `reduce`, and counted if they have no attributes.

        >>> spmm(SparseTensor.from_edge_index([[0], [1]]), 0, torch.tensor([5.0, 7.0]))
        tensor([0., 5.])
        """
        edges = checks.indices(edge_index, "edge_index", ("2", "edges"))
        if len(edges) != 2:
            raise InputError(f"edge_index has shape {list(edges.shape)}; it must be [2, edges], so try edge_index.T")
        if num_nodes is None:
            num_nodes = max(int(edges.max()) + 1, 0) if edges.numel() else 0
        shape = num_nodes if isinstance(num_nodes, Sequence) else (num_nodes, num_nodes)
        tensor = cls(edge_index, edge_attr, shape, reduce=reduce)
        if edge_attr is None and tensor.nnz != edges.shape[1]:
            return cls(edges, torch.ones(edges.shape[1], device=edges.device), shape, reduce=reduce)
        return tensor

    def to_edge_index(self) -> tuple[Tensor, Tensor | None]:
        """Return PyG's `edge_index`, with dim 0 as the sources, and `edge_attr`."""
        return interop.matrix_parts(self, "edge_index")

    @classmethod
    def from_torch_sparse_coo(cls, A: Tensor) -> Self:
        """Convert from `torch.sparse_coo`. Gradients flow back to `A`.

        >>> SparseTensor.from_torch_sparse_coo(torch.eye(2).to_sparse()).values
        tensor([1., 1.])
        """
        return cls(*interop.of_torch(A, torch.sparse_coo))

    def to_torch_sparse_coo(self) -> Tensor:
        """Convert to a coalesced `torch.sparse_coo` tensor. Gradients flow back to the values.

        >>> SparseTensor([[0, 2]], [1.0, 2.0]).to_torch_sparse_coo().to_dense()
        tensor([1., 0., 2.])
        """
        return interop.to_coo(self)

    @classmethod
    def from_torch_sparse_csr(cls, A: Tensor) -> Self:
        """Convert from `torch.sparse_csr`, with any batch dims as sparse ones. Gradients flow back to `A`."""
        return cls._of(*interop.of_torch(A, torch.sparse_csr))

    def to_torch_sparse_csr(self) -> Tensor:
        """Convert two sparse dims to `torch.sparse_csr`. Gradients flow back to the values."""
        return interop.to_csr(self)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Copy a SciPy sparse array or matrix of any format. As in SciPy, the absent entries are zeros."""
        return cls._of(*interop.of_scipy(matrix))._filled_with(0)

    def to_scipy(self) -> Any:
        """Copy into a SciPy `csr_array` or, unless there are two dims, a `coo_array`."""
        return interop.to_scipy(shapes.with_structural(self, self.ndim))

    @classmethod
    def from_torch_sparse(cls, matrix: Any) -> Self:
        """Convert from `torch_sparse.SparseTensor`. Gradients flow back."""
        return cls(*interop.of_torch_sparse(matrix))

    def to_torch_sparse(self) -> Any:
        """Convert two sparse dims to `torch_sparse.SparseTensor`. Gradients flow back to the values."""
        return interop.to_torch_sparse(self)

    def to_sparse(self) -> Self:
        """Return this tensor, as torch does for a sparse one, so that code can take either class."""
        return self

    def to_masked(self) -> Any:
        """Return a MaskedTensor of the whole shape, valid at the stored entries, or with a fill value everywhere.

        >>> SparseTensor([[0, 2]], [1.0, 2.0]).to_masked().mask
        tensor([ True, False,  True])
        """
        data = self.to_dense()
        return self._converted(derived(_mask_of, self._structure, self._has_fill), data)

    def to_dense(self) -> Tensor:
        """Return a plain tensor, with the fill value or else zeros for the absent entries.

        >>> SparseTensor([[0, 1], [1, 0]], [1.0, 2.0]).to_dense()
        tensor([[0., 1.],
                [2., 0.]])
        """
        values = self._stored()
        if values.dtype in unsigned.SIGNED:
            return self._each(self._structure, unsigned.as_signed).to_dense().view(values.dtype)
        shape = self._structure.shape
        whole = shape + values.shape[1:]
        memory.require(
            math.prod(whole) * values.dtype.itemsize, values.device, "the dense tensor", "index a part of it first"
        )
        (rows,), _ = keys.encode([self._structure.tensor.unbind()], shape, [self.nnz], self.device)
        dense = values.new_empty(whole).copy_(self._fills()) if self._has_fill_tensor else values.new_zeros(whole)
        return dense.view(math.prod(shape), *values.shape[1:]).index_put_((rows,), values).view(whole)

    @property
    def fill_value(self) -> Tensor | int | None:
        """What the absent entries stand for: None, 0, or a tensor that broadcasts over the shape."""
        return self._fills() if isinstance(self._fill, Tensor) and self._fill.ndim else self._fill

    def with_fill(self, fill_value: Any) -> Self:
        """Return the same entries with another fill value. With None, absent entries take no part.

        >>> SparseTensor([[0]], [3.0], (3,)).with_fill(6).mean(0)
        tensor(5.)
        """
        return self._filled_with(fill_value)

    @property
    def indices(self) -> Tensor:
        """The coordinates, `[sparse_dim, nnz]` int64, sorted and distinct. Writing to them changes nothing here."""
        return self._structure.public_copy()

    @property
    def values(self) -> Tensor | None:
        """The values, `[nnz, *denseshape]`, or None."""
        return self._values

    @property
    def nnz(self) -> int:
        """The number of stored entries, explicit zeros included."""
        return self._structure.rows[0]

    @property
    def sparse_dim(self) -> int:
        """The number of sparse dims."""
        return self._structural_dim

    @property
    def sparseshape(self) -> tuple[int, ...]:
        """The sizes of the sparse dims."""
        return tuple(self._structure.shape)

    def is_coalesced(self) -> bool:
        """Return True: the entries are always sorted and distinct."""
        return True

    def diag(self, dims: Dims = None, return_sparse: bool = False, *, dim: Dims = None) -> Any:
        """Take the diagonal over `dims` (by default, all sparse dims).

        It takes the place of `dims[0]` and is as long as the shortest of them.

        >>> SparseTensor([[0, 0, 1], [0, 1, 0]], [1.0, 2.0, 3.0]).diag([0, 1])
        tensor([1., 0.])
        """
        labels, out = self._diagonal_labels(checks.either(dims, dim))
        if return_sparse:
            return self._diagonal(labels, out)
        if self._has_fill:
            return self._diagonal(labels, out).to_dense()
        sizes = label_sizes([out, labels], [None, self._structure])
        target = Full(tuple([sizes[label] for label in out]), self.device)
        return aggregate(lookup.plan_onto(f"{labels}->{out}", target, self._structure), self._values)

    def _arguments(self) -> dict[str, Any]:
        common = {"shape": list(self._structure.shape), "fill_value": self.fill_value}
        if self._unsorted is None:
            return {"indices": self._structure.tensor, "values": self._values, **common}
        # A copy of a module must follow the copy of its parameter.
        listing, parameter, reduction = self._unsorted
        return {"indices": listing.tensor, "values": parameter, "reduce": reduction, **common}

    def _restore(self, arguments: dict[str, Any]) -> None:
        SparseTensor.__init__(self, is_coalesced="reduce" not in arguments, **arguments)

    def _diagonal_flags(self) -> Tensor:
        return self._structure.tensor[-2] == self._structure.tensor[-1]

    def __repr__(self) -> str:
        facts = {"shape": list(self.shape), "sparse_dim": self.sparse_dim, "nnz": self.nnz, "dtype": self.dtype}
        if self._has_fill:
            facts["fill_value"] = self.fill_value
        if self._attrs:
            facts["attrs"] = self._attrs
        return display.described(type(self).__name__, facts, self._structure, self._values)


CLASSES[Pattern] = SparseTensor


def _checked_entries(indices: Any, given: Any, shape: Shape | None) -> tuple[Pattern, Tensor | None]:
    """Return the constructor's indices, in their own order, and its values."""
    source = indices if isinstance(indices, Pattern) else checks.indices(indices, "indices", ("sparse_dim", "nnz"))
    values = None if given is None else checks.tensor(given, "values")
    if values is not None:
        if not isinstance(given, Tensor):
            values = values.to(source.device)
        elif not isinstance(indices, (Tensor, Pattern)):
            source = source.to(values.device)
        checks.same_device(source.device, values.device, "indices and values")
    if isinstance(source, Pattern):
        _sparse_shape(len(source.shape), source.rows[0], values, shape)
        return source, values
    dims, entries = source.shape
    return Pattern.of(source, _sparse_shape(dims, entries, values, shape), "indices"), values


def _sparse_shape(dims: int, entries: int, values: Tensor | None, shape: Shape | None) -> Shape | None:
    """Check that indices of these sizes, values and shape describe one tensor, and return the sparse sizes."""
    dense: Shape = ()
    if values is not None:
        if not values.ndim or values.shape[0] != entries:
            flipped = values.ndim and values.shape[0] == dims
            raise InputError(
                f"indices has shape {[dims, entries]}, one column for each of {entries} entries, but values has shape "
                f"{list(values.shape)}; " + (_FLIPPED if flipped else "give one row of values an entry")
            )
        dense = tuple(values.shape[1:])
    if shape is not None and (len(shape) < dims or shape[dims:] not in ((), dense)):
        few = ", with too few dims" if len(shape) < dims + len(dense) else ""
        raise InputError(
            f"shape is {list(shape)}{few}, but indices has {dims} rows, one for each sparse dim, and the dense shape "
            f"of the values is {list(dense)}; give {dims} sizes followed by that dense shape"
            + (f"; {_FLIPPED}" if values is None and len(shape) == entries else "")
        )
    return None if shape is None else shape[:dims]

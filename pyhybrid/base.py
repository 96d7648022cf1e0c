"""What sparse and masked tensors share: a structure, values on its entries, and most operations."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from pyhybrid import checks, derive, saving
from pyhybrid.aggregate import aggregate, is_integral
from pyhybrid.broadcast import common_shape, with_dense_dims
from pyhybrid.checks import Dims, InputError
from pyhybrid.equation import letters, result_shape, without
from pyhybrid.kernels.walk import accumulator
from pyhybrid.pattern import AnyStructure, Full, Mask, Pattern

S = TypeVar("S", Pattern, Mask)
H = TypeVar("H", bound="HybridTensor[Any]")

_DENSE_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "mul": torch.prod,
    "any": lambda values, dim: values.select(dim, 0),
}


class HybridTensor(Generic[S]):
    """A tensor whose leading dims have only some entries, followed by dense dims."""

    _structure: S
    _values: Tensor | None
    #: The instance attributes that belong to the library. Any others are a subclass's.
    _FIELDS = frozenset({"_structure", "_values", "_zeroed", "_padvalue", "_filled"})

    def _like(self, structure: S, values: Tensor | None) -> Self:
        """Return a tensor of this class with other contents, which are known to fit each other."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other._structure, other._values = structure, values
        return other

    def _result(self, structure: S, values: Tensor, zeroed: bool = False) -> Self:
        """Like `_like`, for what a kernel wrote. If `zeroed`, there are zeros outside the structure."""
        return self._like(structure, values)

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments with which the constructor would rebuild this tensor."""
        raise NotImplementedError

    def _restore(self, arguments: dict[str, Any]) -> Tensor:
        """Run the library's own constructor, not a subclass's. Return the structure's tensor."""
        raise NotImplementedError

    def _entries(self) -> Tensor:
        """Return values that any function may be applied to: ones if there are none, and zeros as padding."""
        raise NotImplementedError

    def _factors(self) -> Tensor | None:
        """Return the values as a product takes them."""
        return self._values

    def _diagonal_flags(self) -> Tensor:
        """Tell for each row of the values whether its last two structural coordinates are equal."""
        raise NotImplementedError

    def _on(self, structure: S) -> Tensor:
        """Return the values on a structure that has all of this one's entries, with zeros on the others."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        """The structural sizes, then the dense ones."""
        return torch.Size(self._structure.shape + tuple(self.denseshape))

    @property
    def denseshape(self) -> torch.Size:
        """The shape of one entry."""
        return torch.Size(()) if self._values is None else self._values.shape[len(self._structure.rows) :]

    @property
    def dense_dim(self) -> int:
        """The number of dense dims."""
        return len(self.denseshape)

    @property
    def ndim(self) -> int:
        """The number of dims, structural and dense."""
        return len(self._structure.shape) + self.dense_dim

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values; without values, torch's default."""
        return torch.get_default_dtype() if self._values is None else self._values.dtype

    @property
    def device(self) -> torch.device:
        """Where the tensor lives."""
        return self._structure.device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast, with the arguments of `Tensor.to`. A dtype applies to the values only.

        >>> SparseTensor([[0, 2]], [1, 2]).to(torch.float64).values
        tensor([1., 2.], dtype=torch.float64)
        """
        if len(args) == 2 and isinstance(args[1], bool) and not isinstance(args[0], torch.dtype | Tensor):
            kwargs, args = {**kwargs, "non_blocking": args[1]}, args[:1]
        values = self._values
        moved = (torch.empty(0, device=self.device) if values is None else values).to(*args, **kwargs)
        structure = self._structure.to(moved.device, kwargs.get("non_blocking", False))
        if values is not None:
            return self._like(structure, moved)
        # Missing values stay missing, unless ones of another dtype were asked for.
        return self._like(structure, None if moved.dtype == self.dtype else moved.new_ones(structure.rows))

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._like(self._structure.pinned(), None if self._values is None else self._values.pin_memory())

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in self._FIELDS}
        return saving.state_of(self._arguments(), self._structure.tensor, attributes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = saving.restore(state, self._restore)
        vars(self).update({name: value for name, value in attributes.items() if name not in self._FIELDS})

    def with_values(self, values: Tensor) -> Self:
        """Return a tensor with the same entries, and so the same plans, but other values of any dense shape.

        >>> SparseTensor([[0, 2]]).with_values(torch.tensor([5.0, 7.0])).to_dense()
        tensor([5., 0., 7.])
        """
        return self._like(self._structure, self._fitting(values, "values"))

    def _fitting(self, values: Any, argument: str) -> Tensor:
        rows, device = self._structure.rows, self.device
        values = (
            checks.tensor(values, argument)
            if isinstance(values, Tensor)
            else checks.tensor(values, argument).to(device)
        )
        if tuple(values.shape[: len(rows)]) != rows:
            owner = "the number of entries" if isinstance(self._structure, Pattern) else "the mask's shape"
            raise InputError(f"{argument} has shape {list(values.shape)}; it must start with {list(rows)}, {owner}")
        checks.same_device(values.device, device, f"{argument} and the indices or mask")
        return values

    def tuplewiseapply(self, func: Callable[[Tensor], Tensor]) -> Self:
        """Apply `func` to the values, once: `[nnz, *dense]`, or a masked tensor's whole data with zeros as padding.

        >>> SparseTensor([[0, 2]], [1.0, 2.0]).tuplewiseapply(torch.neg).values
        tensor([-1., -2.])
        """
        return self._like(self._structure, self._fitting(func(self._entries()), "the result of func"))

    def diagonalapply(self, func: Callable[[Tensor, Tensor], Tensor]) -> Self:
        """Call `func(values, flag)` once; the int64 flag is 1 where the last two structural coordinates are equal.

        >>> SparseTensor([[0, 0], [0, 1]], [1.0, 2.0]).diagonalapply(lambda values, flag: values + 10 * flag).values
        tensor([11.,  2.])
        """
        if len(self._structure.shape) < 2:
            raise InputError(f"diagonalapply needs two sparse or masked dims, and got {len(self._structure.shape)}")
        return self.tuplewiseapply(lambda values: func(values, self._diagonal_flags().long()))

    def unpooling(self, dims: int | Iterable[int], tarX: H) -> H:
        """Repeat this tensor along new axes, onto the entries of `tarX`. Where it has no entry, the result is 0.

        `dims` are the structural dims of `tarX` that this tensor lacks.

        >>> rows = SparseTensor([[0]], [5.0], (2,))
        >>> rows.unpooling(1, SparseTensor([[0, 0, 1], [0, 1, 1]])).values
        tensor([5., 5., 0.])
        """
        target = checks.instance(tarX, HybridTensor, "tarX")._structure
        labels = letters(len(target.shape))
        kept = without(labels, checks.dims(dims, tarX.ndim, "dims", len(labels)))
        if len(kept) != len(self._structure.shape):
            raise InputError(
                f"dims is {dims}, which leaves {len(kept)} of tarX's {len(labels)} structural dims, but this tensor "
                f"has {len(self._structure.shape)}; name the dims that are new"
            )
        return tarX._gathered(f"{kept}->{labels}", self._structure, self._values, ("tarX", "this tensor"))

    def unpooling_fromdense1dim(self, dims: int, X: Tensor) -> Self:
        """Give each entry the row of `X` at its coordinate in dim `dims`.

        >>> SparseTensor([[0, 0, 1], [0, 1, 1]]).unpooling_fromdense1dim(1, torch.tensor([5.0, 7.0])).values
        tensor([5., 7., 7.])
        """
        labels = letters(len(self._structure.shape))
        kept = labels[checks.dim(dims, self.ndim, "dims", len(labels))]
        X = checks.tensor(X, "X")
        if not X.ndim:
            raise InputError("X has no dims; it must have one row for each coordinate")
        return self._gathered(f"{kept}->{labels}", Full((X.shape[0],), X.device), X, ("this tensor", "X"))

    def _gathered(self, equation: str, source: AnyStructure, values: Tensor | None, names: tuple[str, str]) -> Self:
        result_shape(equation, names, (self._structure.shape, source.shape))
        plan = derive.plan_onto(equation, self._structure, source)
        return self._result(self._structure, aggregate(plan, values, None, "sum"), zeroed=True)

    def add(self, tarX: Self, samesparse: bool | None = None) -> Self:
        """Add on the union of the entries. `samesparse=True` also checks that both have the same ones.

        >>> SparseTensor([[0]], [1.0], (3,)).add(SparseTensor([[0, 2]], [2.0, 4.0])).to_dense()
        tensor([3., 0., 4.])
        """
        structure, (first, second) = self._aligned([tarX], samesparse)
        common_shape(self.denseshape, tarX.denseshape)
        return self._like(structure, first + second)

    def catvalue(self, tarX: Self | Iterable[Self], samesparse: bool | None = None) -> Self:
        """Join with one tensor or several along the last dense axis, on the union of the entries, with zeros.

        >>> x = SparseTensor([[0, 2]], [[1.0], [2.0]])
        >>> x.catvalue([x, x]).shape
        torch.Size([3, 3])
        """
        others: list[Any] = (
            [tarX] if isinstance(tarX, HybridTensor | Tensor) or not isinstance(tarX, Iterable) else list(tarX)
        )
        structure, values = self._aligned(others, samesparse)
        shapes = [tensor.denseshape for tensor in (self, *others)]
        if not all(shapes):
            raise InputError(
                f"catvalue joins the last dense axis, but the dense shapes are {[list(shape) for shape in shapes]}; "
                "give scalar values an axis with .tuplewiseapply(lambda values: values[..., None])"
            )
        leading = structure.rows + common_shape(*[shape[:-1] for shape in shapes])
        return self._like(structure, torch.cat([part.expand(*leading, -1) for part in values], -1))

    def _aligned(self, others: list[Any], samesparse: bool | None) -> tuple[S, list[Tensor]]:
        """Return the union of several tensors' entries, and their values on it with equally many dense dims."""
        structure = self._structure
        for other in others:
            if not isinstance(other, HybridTensor) or type(other._structure) is not type(structure):
                raise InputError(f"tarX must be a {type(self).__name__} too, got a {type(other).__name__}")
            if other._structure.shape != structure.shape:
                raise InputError(
                    f"tarX has the structural shape {list(other._structure.shape)}, and this tensor "
                    f"{list(structure.shape)}; they must be equal"
                )
            checks.same_device(self.device, other.device, "this tensor and tarX")
            if samesparse:
                message = "samesparse is True, but tarX has other entries; pass samesparse=False for the union"
                derive.require_equal(structure, other._structure, message)
            else:
                structure = derive.union(structure, other._structure)
        tensors = [self, *others]
        values = [tensor._on(tensor._structure if samesparse else structure) for tensor in tensors]
        ndim = max([tensor.dense_dim for tensor in tensors])
        return structure, [with_dense_dims(part, len(structure.rows), ndim) for part in values]

    def _diagonal_labels(self, dims: Dims) -> tuple[str, str]:
        """Return the labels of this tensor and of its diagonal over `dims`."""
        count = len(self._structure.shape)
        chosen = tuple(range(count)) if dims is None else checks.dims(dims, self.ndim, "dims", count)
        if len(chosen) < 2:
            raise InputError(f"dims is {list(chosen)}; a diagonal needs at least two sparse or masked dims")
        labels = letters(count)
        source = "".join([labels[chosen[0]] if dim in chosen else label for dim, label in enumerate(labels)])
        return source, without(labels, chosen[1:])

    def _reduction(self, reduction: str, dims: Dims, keepdim: bool) -> tuple[str, tuple[int, ...], S, Tensor | None]:
        """Reduce any dense dims among `dims`. Return the equation, result shape, structure and values for the rest."""
        structure, values = self._structure, self._values
        count = len(structure.shape)
        chosen = tuple(range(count)) if dims is None else checks.dims(dims, self.ndim, "dims")
        dense = [dim - count for dim in sorted(chosen) if dim >= count]
        if dense:
            shape, rows = self.denseshape, len(structure.rows)
            sizes = tuple([shape[dim] for dim in dense])
            rest = [1 if dim in dense else size for dim, size in enumerate(shape) if keepdim or dim not in dense]
            values = self._entries().movedim([rows + dim for dim in dense], list(range(rows, rows + len(dense))))
            extremum = reduction in ("max", "min")
            if not math.prod(sizes) or (extremum and (len(dense) < len(chosen) or values.is_complex())):
                # Ties share a gradient equally only within one reduction, so these dims become structural.
                structure = derive.extended(structure, sizes)
                values = values.reshape(*structure.rows, *rest)
            else:
                values = values.reshape(*structure.rows, math.prod(sizes), *rest)
                if reduction == "mean" and is_integral(values.dtype):
                    values = values.double()
                elif reduction in ("sum", "mean", "mul"):
                    values = values.to(accumulator(values.dtype))
                values = _DENSE_REDUCTIONS[reduction](values, rows)
        labels, units = letters(len(structure.shape)), letters(count, len(structure.shape))
        kept = [dim for dim in range(count) if keepdim or dim not in chosen]
        out = "".join([units[dim] if dim in chosen else labels[dim] for dim in kept])
        return (
            f"{labels}->{out}",
            tuple([1 if dim in chosen else structure.shape[dim] for dim in kept]),
            structure,
            values,
        )

    def _reduced(self, plan: Any, values: Tensor | None, reduction: str) -> Tensor:
        """Finish what `_reduction` began, in the dtype that torch would give."""
        out = aggregate(plan, values, None, reduction, widen=True)
        if values is self._values or (is_integral(self.dtype) and reduction != "mean"):
            return out
        return out.to(torch.get_default_dtype() if is_integral(self.dtype) else self.dtype)

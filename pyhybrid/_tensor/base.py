"""What sparse and masked tensors share: a structure, values on its entries, and the methods on those."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, is_integral
from pyhybrid._engine.broadcast import diagonal, padded, spread, trimmed
from pyhybrid._planning.equations import letters, result_shape, without
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import has_derivative, innermost, starts_with, tracing
from pyhybrid._tensor import containers, saving
from pyhybrid._tensor.metadata import Described, Member, Members
from pyhybrid._tensor.unsorted import Unsorted
from pyhybrid.checks import Dims, InputError

#: The library's own class for each kind of structure.
CLASSES: dict[type, Any] = {}


class _SortedOnRead:
    """Stands in for `_values` in a tensor that has `_unsorted` instead. Any other tensor's own attribute hides it."""

    def __get__(self, tensor: HybridTensor[Pattern] | None, owner: type) -> Tensor | _SortedOnRead:
        if tensor is None:
            return self
        if tensor._unsorted is None:
            raise AttributeError("this tensor has no values yet; its __init__ must call that of its base class")
        return tensor._unsorted.sorted_values(tensor._structure)


class HybridTensor[S: (Pattern, Mask)](Described):
    """A tensor whose leading dims have only some entries, followed by dense dims."""

    _structure: S
    _values: Tensor | None = _SortedOnRead()  # type: ignore[assignment]
    _unsorted: Unsorted | None = None
    #: What a sparse tensor's absent entries stand for: nothing, 0, or a tensor that broadcasts over the leading dims.
    _fill: Tensor | int | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        containers.register(cls)

    @property
    def _is_masked(self) -> bool:
        return isinstance(self._structure, Mask)

    @property
    def _structural_dim(self) -> int:
        """The number of sparse or masked dims."""
        return len(self._structure.shape)

    @property
    def _has_fill(self) -> bool:
        """Whether the absent entries stand for a value, rather than being skipped."""
        return self._fill is not None

    @property
    def _has_zero_fill(self) -> bool:
        """Whether they are known to be zeros that have no derivative, so that sums may skip them."""
        return isinstance(self._fill, int)

    @property
    def _has_fill_tensor(self) -> bool:
        """Whether they may be anything else."""
        return isinstance(self._fill, Tensor)

    def _overwritten(self, result: Self) -> Self:
        """Take on the contents of a result computed from this tensor, as `inplace=True` asks."""
        self._values = result._values
        self._unsorted = None
        self._fill = result._fill
        for name in self._CACHED:
            self.__dict__.pop(name, None)
        return self

    def _like(self, structure: S, values: Tensor | None) -> Self:
        """Return a tensor of this class with other contents, which are known to fit each other."""
        other = self._copy()
        other._structure = structure
        other._values = values
        if self._unsorted is not None:
            other._unsorted = None
        if self._members is not None:
            count = max(self._members.ids.ndim, len(structure.shape), len(self._structure.shape))
            other._members = self._members if other.shape[:count] == self.shape[:count] else None
        return other

    def _result(self, structure: S, values: Tensor, zeroed: bool = False) -> Self:
        """Like `_like`, for what a kernel wrote. If `zeroed`, there are zeros outside the structure."""
        other = self._like(structure, values)
        other._fill = None
        return other

    def _moved(self, structure: S, values: Tensor | None, move: Callable[[Tensor], Tensor]) -> Self:
        """Like `_like`, for rearranged entries. `move` does the same to an array that broadcasts over this tensor."""
        other = self._like(structure, values)
        if isinstance(self._fill, Tensor):
            other._fill = trimmed(move(self._fills()))
        if self._members is None:
            return other
        return other._among(Members(trimmed(move(spread(self._members.ids, self.ndim))), self._members.table))

    def _converted(self, structure: Any, values: Tensor) -> Any:
        """Return a tensor of the other kind, of the same shape and with this one's metadata."""
        kind = CLASSES[type(structure)]
        other = object.__new__(kind)._like(structure, values)
        other._attrs = dict(self.attrs)
        if self._members is not None:
            table = tuple(Member(kind, {}, member.attrs) for member in self._members.table)
            other._members = Members(self._members.ids, table)
        return other

    def _unfilled(self) -> Self:
        return self._filled_with(None)

    def _filled_with(self, fill: object) -> Self:
        other = self._copy()
        if fill is None:
            other._fill = None
        elif isinstance(fill, int | float) and fill == 0:
            other._fill = 0
        else:
            other._fill = self._fill_tensor(fill)
        return other

    def _fill_tensor(self, fill: object) -> Tensor:
        """Check a user's fill value, and return it as it is kept."""
        if isinstance(fill, float | complex):  # torch's default dtype would round it
            given = torch.tensor(fill, dtype=torch.float64 if isinstance(fill, float) else torch.complex128)
        else:
            given = checks.tensor(fill, "fill_value")
        shape = padded(given.shape, self.ndim)
        if len(shape) > self.ndim or any(size not in (1, full) for size, full in zip(shape, self.shape, strict=True)):
            raise InputError(f"fill_value has shape {list(given.shape)}; it must broadcast over {list(self.shape)}")
        narrowing = is_integral(self.dtype) and given.dtype is not self.dtype
        if (given.is_complex() and not self.dtype.is_complex) or (
            narrowing and (given.to(self.dtype).to(given.dtype) != given).any()
        ):
            raise InputError(f"fill_value is {fill!r}, which {self.dtype} cannot hold; convert the tensor first")
        return trimmed(given.to(self.device, self.dtype).reshape(shape))

    def _fills(self) -> Tensor:
        """Return the fill value, or else 0, with as many dims as this tensor."""
        if isinstance(self._fill, Tensor):
            return spread(self._fill, self.ndim)
        return torch.zeros((1,) * self.ndim, dtype=self.dtype, device=self.device)

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments with which the constructor would rebuild this tensor."""
        raise NotImplementedError

    def _restore(self, arguments: dict[str, Any]) -> None:
        """Run the library's own constructor, not a subclass's."""
        raise NotImplementedError

    def _stored(self) -> Tensor:
        """Return the values, or ones if there are none. Padding may hold anything."""
        values = self._values
        return torch.ones(self._structure.rows, device=self.device) if values is None else values

    def _entries(self) -> Tensor:
        """Return values that any function may be applied to: like `_stored`, with zeros as padding."""
        return self._stored()

    def _nonzero_fill(self) -> Tensor | None:
        """Return `_fills`, unless the absent entries are known to add nothing to a sum, nor to its derivative."""
        fill = self._fill
        if isinstance(fill, Tensor) and (tracing() or has_derivative(fill) or innermost(fill).any()):
            return self._fills()
        return None

    def _factors(self, user: str = "a product") -> Tensor | None:
        """Return the values for something that passes over the absent entries, as it may if they are zeros."""
        fill = self._nonzero_fill()
        if fill is None:
            return self._values
        message = f"{user} needs a fill value of 0 or None; compute with .to_dense() instead"
        if has_derivative(fill):
            raise InputError(f"this fill value has a derivative, but {message}")
        if not tracing():
            raise InputError(message)
        private.assert_async(~fill.any(), message)
        return self._values

    def to_dense(self) -> Tensor:
        """Return a plain tensor."""
        raise NotImplementedError

    def _diagonal_flags(self) -> Tensor:
        """Tell for each row of the values whether its last two structural coordinates are equal."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        """The structural sizes, then the dense ones."""
        return torch.Size(self._structure.shape + tuple(self.denseshape))

    @property
    def denseshape(self) -> torch.Size:
        """The shape of one entry."""
        values = self._values if self._unsorted is None else self._unsorted.parameter
        return torch.Size(()) if values is None else values.shape[self._structure.row_dims :]

    @property
    def dense_dim(self) -> int:
        """The number of dense dims."""
        values = self._values if self._unsorted is None else self._unsorted.parameter
        return 0 if values is None else values.ndim - self._structure.row_dims

    @property
    def ndim(self) -> int:
        """The number of dims, structural and dense."""
        return len(self._structure.shape) + self.dense_dim

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values; without values, torch's default."""
        values = self._values if self._unsorted is None else self._unsorted.parameter
        return torch.get_default_dtype() if values is None else values.dtype

    @property
    def device(self) -> torch.device:
        """Where the tensor lives."""
        return self._structure.device

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records the values or the fill value."""
        values = self._values if self._unsorted is None else self._unsorted.parameter
        return any(isinstance(part, Tensor) and part.requires_grad for part in (values, self._fill))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have autograd record the values from now on, or stop it. Return this tensor.

        A `Parameter` that serves as the values changes with it. Any other tensor that it was built from does not.

        >>> x = SparseTensor([[0, 2]], [1.0, 2.0]).requires_grad_()
        >>> x.square().sum().backward()
        >>> x.grad.values
        tensor([2., 4.])
        """
        if self._unsorted is not None:
            self._unsorted.parameter.requires_grad_(requires_grad)
        elif requires_grad or self._values is not None:
            values = self._stored()
            if values.is_leaf and values.requires_grad != requires_grad and not isinstance(values, Parameter):
                values = values.detach()
            self._values = values.requires_grad_(requires_grad)
        if isinstance(self._fill, Tensor) and not requires_grad:
            self._fill = self._fill.detach()
        return self

    @property
    def grad(self) -> Self | None:
        """The gradient that `backward` left on the values, on the same entries, or None."""
        if self._unsorted is not None:
            raise AttributeError("the values are a Parameter in another order than the entries; read its own .grad")
        gradient = None if self._values is None else self._values.grad
        if gradient is None:
            return None
        return self._like(self._structure, gradient)._filled_with(0 if self._has_fill else None)

    def size(self, dim: int | None = None) -> Any:
        """Return the shape, or the size of one dim."""
        return self.shape if dim is None else self.shape[checks.dim(dim, self.ndim, "dim")]

    def dim(self) -> int:
        """Return the number of dims."""
        return self.ndim

    def numel(self) -> int:
        """Return the number of elements in the whole shape, absent or masked ones included."""
        return math.prod(self.shape)

    def detach(self) -> Self:
        """Return the tensor without its autograd history."""
        return self._each(self._structure, Tensor.detach)

    def _each(self, structure: S, function: Callable[[Tensor], Tensor]) -> Self:
        values = self._values
        other = self._like(structure, None if values is None else function(values))
        if isinstance(self._fill, Tensor):
            other._fill = function(self._fill)
        return other

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast, with the arguments of `Tensor.to`. A dtype applies to the values only.

        >>> SparseTensor([[0, 2]], [1, 2]).to(torch.float64).values
        tensor([1., 2.], dtype=torch.float64)
        """
        if len(args) == 2 and isinstance(args[1], bool) and not isinstance(args[0], torch.dtype | Tensor):
            kwargs["non_blocking"] = args[1]
            args = args[:1]
        values = self._values
        moved = (torch.empty(0, device=self.device) if values is None else values).to(*args, **kwargs)
        structure = self._structure.to(moved.device, kwargs.get("non_blocking", False))
        if values is None:
            # Missing values stay missing, unless ones of another dtype were asked for.
            other = self._like(structure, None if moved.dtype == self.dtype else moved.new_ones(structure.rows))
        elif moved is values and self._unsorted is not None:
            other = self._copy()
        else:
            other = self._like(structure, moved)
        if isinstance(self._fill, Tensor):
            other._fill = self._fill.to(moved)
        return other

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory, as `DataLoader(pin_memory=True)` asks for."""
        return self._each(self._structure.pinned(), lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        """Do what `Tensor.record_stream` does, for all parts. A prefetcher that moves tensors on a stream needs it."""
        for part in (self._structure, self._values, self._fill):
            if isinstance(part, Tensor | Pattern | Mask):
                part.record_stream(stream)

    def __getstate__(self) -> dict[str, Any]:
        arguments = {**self._arguments(), "attrs": self.attrs, "members": self._members and self._members.saved()}
        return saving.state_of(arguments, self._structure.tensor, self._attributes())

    def __setstate__(self, state: dict[str, Any]) -> None:
        def construct(arguments: dict[str, Any]) -> Tensor:
            self._restore({name: value for name, value in dict(arguments).items() if name != "members"})
            if arguments.get("members") is not None:
                self._members = Members.restored(arguments["members"], self.shape, CLASSES[type(self._structure)])
            return self._structure.tensor

        self._adopt(saving.restore(state, construct))

    def with_values(self, values: Tensor) -> Self:
        """Return a tensor with the same entries, and so the same plans, but other values of any dense shape.

        >>> SparseTensor([[0, 2]]).with_values(torch.tensor([5.0, 7.0])).to_dense()
        tensor([5., 0., 7.])
        """
        other = self._like(self._structure, self._fitting(values, "values"))
        if not isinstance(self._fill, Tensor):
            return other
        varies = self._fill.ndim > len(self._structure.shape)
        return other._filled_with(self._fills() if varies else spread(self._fill, other.ndim))

    def _fitting(self, given: object, argument: str) -> Tensor:
        rows = self._structure.rows
        values = checks.tensor(given, argument)
        if not isinstance(given, Tensor):
            values = values.to(self.device)
        if not starts_with(values.shape, rows):
            owner = "the number of entries" if isinstance(self._structure, Pattern) else "the mask's shape"
            raise InputError(f"{argument} has shape {list(values.shape)}; it must start with {list(rows)}, {owner}")
        checks.same_device(values.device, self.device, f"{argument} and the indices or mask")
        return values

    def tuplewiseapply(self, func: Callable[[Tensor], Tensor]) -> Self:
        """Apply `func` to the values, once: `[nnz, *dense]`, or a masked tensor's whole data with zeros as padding.

        A fill value goes through it too, as further rows.

        >>> SparseTensor([[0, 2]], [1.0, 2.0]).tuplewiseapply(torch.neg).values
        tensor([-1., -2.])
        """
        checks.function(func, "func")
        if self._fill is None:
            return self._like(self._structure, self._fitting(func(self._entries()), "the result of func"))
        cells = self._fills().shape[: self._structural_dim]
        count = self._structure.rows[0]
        fill = self._fills().expand(cells + self.denseshape).reshape(math.prod(cells), *self.denseshape)
        rows = checks.tensor(func(torch.cat([self._stored(), fill])), "the result of func")
        if rows.shape[:1] != (count + len(fill),):
            raise InputError(f"func returned shape {list(rows.shape)} for {count + len(fill)} rows; keep one for each")
        other = self._like(self._structure, rows[:count])
        other._fill = trimmed(rows[count:].reshape(cells + rows.shape[1:]))
        return other

    def diagonalapply(self, func: Callable[[Tensor, Tensor], Tensor]) -> Self:
        """Call `func(values, flag)` once; the int64 flag is 1 where the last two structural coordinates are equal.

        >>> SparseTensor([[0, 0], [0, 1]], [1.0, 2.0]).diagonalapply(lambda values, flag: values + 10 * flag).values
        tensor([11.,  2.])
        """
        if len(self._structure.shape) < 2:
            raise InputError(f"diagonalapply needs two sparse or masked dims, and got {len(self._structure.shape)}")
        checks.function(func, "func")
        self._factors("diagonalapply")
        return self._unfilled().tuplewiseapply(lambda values: func(values, self._diagonal_flags().long()))

    def unpooling[H: Hybrid](self, dims: int | Iterable[int], tarX: H) -> H:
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
        return tarX._gathered(f"{kept}->{labels}", self._structure, self._factors("unpooling"), ("tarX", "this tensor"))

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
        plan = lookup.plan_onto(equation, self._structure, source)
        return self._result(self._structure, aggregate(plan, values), zeroed=True)

    def _diagonal(self, labels: str, out: str) -> Self:
        """Take the diagonal of the structural dims that have one label."""
        source: Any = self._structure
        if isinstance(source, Mask):
            values: Tensor | None = diagonal(self._stored(), labels, out)
            structure: Any = lookup.mask_diagonal(source, labels, out)
        else:
            structure, plan = lookup.sparse_result(f"{labels}->{out}", source)
            values = None if self._values is None else aggregate(plan, self._values)

        def move(array: Tensor) -> Tensor:
            varying = {label for label, size in zip(labels, array.shape, strict=False) if size != 1}
            sizes = [size if label in varying else 1 for label, size in zip(labels, source.shape, strict=True)]
            return diagonal(array.expand(*sizes, *array.shape[len(sizes) :]), labels, out)

        return self._moved(structure, values, move)

    def _diagonal_labels(self, dims: Dims) -> tuple[str, str]:
        """Return the labels of this tensor and of its diagonal over `dims`."""
        count = len(self._structure.shape)
        chosen = tuple(range(count)) if dims is None else checks.dims(dims, self.ndim, "dims", count)
        if len(chosen) < 2:
            raise InputError(f"dims is {list(chosen)}; a diagonal needs at least two sparse or masked dims")
        labels = letters(count)
        source = "".join([labels[chosen[0]] if dim in chosen else label for dim, label in enumerate(labels)])
        return source, without(labels, chosen[1:])


#: A sparse or a masked tensor.
Hybrid = HybridTensor[Any]


def as_plain(tensor: Hybrid | Tensor) -> Tensor:
    """Return a tensor of any kind as a plain one. Under nested transforms, torch's own `to_dense` loses tangents."""
    return tensor if isinstance(tensor, Tensor) else tensor.to_dense()


def leading[H: "HybridTensor[Any]"](tensors: Sequence[H]) -> H:
    """Return the operand that a result takes after: the first of the most derived class, with everyone's `attrs`."""
    first = tensors[0]
    described = False
    for tensor in tensors:
        if type(tensor) is not type(first) and isinstance(tensor, type(first)):
            first = tensor
        described = described or bool(tensor._attrs or tensor._members)
    if described and len(tensors) > 1:
        first = first._copy()
        for tensor in tensors:
            if first._members is None and not first._attrs and tensor.shape == first.shape:
                first._members = tensor._members
        taken = {key for member in first._member_table() for key in member.attrs}
        added = {key: value for tensor in tensors[::-1] for key, value in tensor.attrs.items() if key not in taken}
        first._attrs = first.attrs | added
    return first

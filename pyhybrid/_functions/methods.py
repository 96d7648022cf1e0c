"""The operators and methods that sparse and masked tensors share with plain ones."""

import builtins
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._functions import dispatch, elementwise, indexing, joining, matrices, shapes
from pyhybrid._tensor.base import HybridTensor, S
from pyhybrid.checks import InputError

Method = Callable[..., Any]
_OPERANDS = (HybridTensor, Tensor, int, float, numbers.Number, np.ndarray)


def _operator(function: Method, reflected: bool = False, additive: bool = False) -> Method:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return elementwise.combined(function, *((other, self) if reflected else (self, other)), additive=additive)

    return method


def _method(function: Any) -> Method:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return dispatch.call(function, (self, *arguments), keywords)

    method.__name__, method.__doc__ = function.__name__, f"See `torch.{function.__name__}`."
    return method


def _cast(dtype: torch.dtype) -> Method:
    def method(self: Any) -> Any:
        return self.to(dtype)

    method.__doc__ = f"Return the values as `{dtype}`."
    return method


def _listed(arguments: tuple[Any, ...]) -> Sequence[int]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


class TensorLike(HybridTensor[S]):
    """Gives sparse and masked tensors the operators, indexing and methods of `torch.Tensor`.

    >>> x = SparseTensor.from_dense(torch.tensor([[0.0, 2.0], [-1.0, 0.0]]))
    >>> (2 * x + 1).T[0].to_dense()
    tensor([ 1., -1.])
    """

    __array_ufunc__ = None
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.call(func, args, kwargs or {})

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"a {type(self).__name__} does not become dense on its own; call .to_dense().numpy()")

    def __getitem__(self, key: Any) -> Self:
        return indexing.getitem(self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without dims has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[position] for position in range(len(self)))

    def __matmul__(self, other: Any) -> Any:
        return matrices.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matrices.matmul(other, self)

    def _single(self) -> Tensor:
        if self.numel() != 1:
            raise InputError(f"a tensor of shape {list(self.shape)} is not one number; reduce it first")
        return self.to_dense()

    def __bool__(self) -> bool:
        return builtins.bool(self._single())

    def __float__(self) -> float:
        return builtins.float(self._single())

    def __int__(self) -> int:
        return builtins.int(self._single())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def item(self) -> Any:
        """Return the only element as a Python number."""
        return self._single().item()

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Take the gradients of the only element; see `torch.Tensor.backward`."""
        self._single().backward(*args, **kwargs)

    def reshape(self, *sizes: Any, shape: Any = None) -> Self:
        """See `torch.reshape`. Dense dims that merge with sparse or masked ones become such."""
        return shapes.reshape(self, _listed(sizes) if shape is None else shape)

    view = reshape

    def permute(self, *order: Any, dims: Any = None) -> Self:
        """See `torch.permute`. A dense dim that gets in front of a sparse or masked one becomes such."""
        return shapes.permute(self, _listed(order) if dims is None else dims)

    @property
    def T(self) -> Self:
        """The transpose of a matrix."""
        return shapes.t(self)

    @property
    def mT(self) -> Self:
        """The tensor with its last two dims exchanged."""
        return shapes.transpose(self, -2, -1)

    def contiguous(self) -> Self:
        """Return this tensor: strides never matter."""
        return self

    def cpu(self) -> Self:
        """Return the tensor on the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = "cuda") -> Self:
        """Return the tensor on a GPU."""
        return self.to(device)

    def add(self, tarX: Any, samesparse: bool | None = None, *, alpha: Any = 1) -> Self:
        """Add on the union of the entries, as `+` does. `samesparse=True` also checks that both have the same ones.

        >>> SparseTensor([[0]], [1.0], (3,)).add(SparseTensor([[0, 2]], [2.0, 4.0])).to_dense()
        tensor([3., 0., 4.])
        """
        if isinstance(tarX, HybridTensor) or samesparse is not None:
            (tarX,) = self._alike([tarX], samesparse)
        return elementwise.applied(torch.add, (self, tarX), {} if alpha == 1 else {"alpha": alpha}, True)

    def catvalue(self, tarX: Self | Iterable[Self], samesparse: bool | None = None) -> Self:
        """Join with one tensor or several along the last dense axis, on the union of the entries, with zeros.

        >>> x = SparseTensor([[0, 2]], [[1.0], [2.0]])
        >>> x.catvalue([x, x]).shape
        torch.Size([3, 3])
        """
        others: list[Any] = (
            [tarX] if isinstance(tarX, HybridTensor | Tensor) or not isinstance(tarX, Iterable) else list(tarX)
        )
        return joining.catvalue([self, *self._alike(others, samesparse)])

    def _alike(self, others: list[Any], samesparse: bool | None) -> list[Any]:
        """Check that tensors are of this kind and structural shape. With `samesparse`, put them on these entries."""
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
                lookup.require_equal(structure, other._structure, message)
        return [other._like(structure, other._values) for other in others] if samesparse else others

    __add__, __radd__ = _operator(operator.add, False, True), _operator(operator.add, True, True)
    __sub__, __rsub__ = _operator(operator.sub, False, True), _operator(operator.sub, True, True)
    __or__, __ror__ = _operator(operator.or_, False, True), _operator(operator.or_, True, True)
    __xor__, __rxor__ = _operator(operator.xor, False, True), _operator(operator.xor, True, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __neg__, __pos__ = _method(torch.neg), _method(torch.positive)
    __abs__, __invert__ = _method(torch.abs), _method(torch.bitwise_not)

    sub, mul, div, pow = _method(torch.sub), _method(torch.mul), _method(torch.div), _method(torch.pow)
    abs, neg, sign, clone = _method(torch.abs), _method(torch.neg), _method(torch.sign), _method(torch.clone)
    exp, expm1, log, log1p = _method(torch.exp), _method(torch.expm1), _method(torch.log), _method(torch.log1p)
    sqrt, rsqrt, square = _method(torch.sqrt), _method(torch.rsqrt), _method(torch.square)
    sin, cos, tanh, sigmoid = _method(torch.sin), _method(torch.cos), _method(torch.tanh), _method(torch.sigmoid)
    floor, ceil, round, relu = _method(torch.floor), _method(torch.ceil), _method(torch.round), _method(torch.relu)
    clamp, clamp_min, clamp_max = _method(torch.clamp), _method(torch.clamp_min), _method(torch.clamp_max)
    isnan, isinf, isfinite = _method(torch.isnan), _method(torch.isinf), _method(torch.isfinite)
    reciprocal, conj, nan_to_num = _method(torch.reciprocal), _method(torch.conj), _method(torch.nan_to_num)
    maximum, minimum, masked_fill = _method(torch.maximum), _method(torch.minimum), _method(torch.masked_fill)
    amax, amin, argmax, argmin = _method(torch.amax), _method(torch.amin), _method(torch.argmax), _method(torch.argmin)
    prod, var, std, logsumexp = _method(torch.prod), _method(torch.var), _method(torch.std), _method(torch.logsumexp)
    any, all, matmul = _method(torch.any), _method(torch.all), _method(torch.matmul)
    softmax, log_softmax = _method(torch.softmax), _method(torch.log_softmax)
    flatten, unflatten, t = _method(torch.flatten), _method(torch.unflatten), _method(torch.t)
    transpose, movedim = _method(torch.transpose), _method(torch.movedim)
    squeeze, unsqueeze, unbind = _method(torch.squeeze), _method(torch.unsqueeze), _method(torch.unbind)
    select, index_select = _method(torch.select), _method(torch.index_select)
    double, float, half = _cast(torch.float64), _cast(torch.float32), _cast(torch.float16)
    bfloat16, long, int, bool = _cast(torch.bfloat16), _cast(torch.int64), _cast(torch.int32), _cast(torch.bool)

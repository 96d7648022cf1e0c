"""The operators and methods that sparse and masked tensors share with plain ones."""

import builtins
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._functions import dispatch, elementwise, indexing, joining, matrices, shapes
from pyhybrid._functions.elementwise import Rule
from pyhybrid._functions.reducing_methods import Reducible
from pyhybrid._runtime import private
from pyhybrid._tensor.base import Hybrid, HybridTensor, S
from pyhybrid.checks import InputError

Method = Callable[..., Any]
_OPERANDS = (HybridTensor, Tensor, int, float, numbers.Number, np.ndarray, np.bool_)


def _operator(function: Method, rule: Rule, reflected: bool = False) -> Method:
    def method(self: Hybrid, other: object) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if reflected:
            return elementwise.combined(function, other, self, rule=rule)
        return elementwise.combined(function, self, other, rule=rule)

    return method


def _method(function: Method) -> Method:
    """Return the method for one of the functions in the table."""
    operation = dispatch.OPERATIONS[function]

    def method(self: Hybrid, *arguments: object, **keywords: object) -> Any:
        if keywords:
            return operation(self, *arguments, **dispatch.torch_keywords(keywords))
        return operation(self, *arguments)

    method.__name__ = function.__name__
    method.__doc__ = f"See `torch.Tensor.{function.__name__}`."
    return method


def _cast(dtype: torch.dtype) -> Method:
    def method(self: Hybrid) -> Hybrid:
        return self.to(dtype)

    method.__doc__ = f"Return the values as `{dtype}`."
    return method


def _listed(arguments: tuple[Any, ...]) -> Sequence[int]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


class TensorLike(Reducible[S]):
    """Gives sparse and masked tensors the operators, indexing and methods of `torch.Tensor`.

    >>> x = SparseTensor.from_dense(torch.tensor([[0.0, 2.0], [-1.0, 0.0]]))
    >>> (2 * x + 1).T[0].to_dense()
    tensor([ 1., -1.])
    """

    __array_ufunc__ = None
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, func: Method, types: Iterable[type], args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        return dispatch.call(func, types, args, kwargs or {})

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"a {type(self).__name__} does not become dense on its own; call .to_dense().numpy()")

    def __getitem__(self, key: Any) -> Self:
        return indexing.getitem(self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without dims has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        count = len(self)
        if self.requires_grad:
            # Each part taken by itself would pass back a gradient as large as the whole.
            return iter(indexing.unbind(self))
        return (self[position] for position in range(count))

    def __matmul__(self, other: object) -> Any:
        if not isinstance(other, (*_OPERANDS, Sequence)):
            return NotImplemented
        return matrices.matmul(self, other)

    def __rmatmul__(self, other: object) -> Any:
        return matrices.matmul(other, self)

    def _single(self) -> Tensor:
        if self.numel() != 1:
            raise InputError(f"a tensor of shape {list(self.shape)} is not one number; reduce it first")
        return self.to_dense()

    def _is_unknown(self) -> bool:
        """Tell whether this is a single element that is masked out."""
        return self._is_masked and self.numel() == 1 and not self._structure.tensor.any()

    def __bool__(self) -> bool:
        return builtins.bool(self._single())

    def __float__(self) -> float:
        return builtins.float(self.item())

    def __int__(self) -> int:
        return builtins.int(self.item())

    def __format__(self, specification: str) -> str:
        if not specification:
            return str(self)
        if self._is_unknown():
            return "--"
        return format(self.item(), specification)

    def item(self) -> Any:
        """Return the only element as a Python number. One that is masked out has none."""
        if self._is_unknown():
            raise InputError("this element is masked out, so it has no value; choose one with .fill_masked(value)")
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

    def add(self, tarX: Any, samesparse: bool | None = None, *, alpha: complex = 1) -> Self:
        """Add on the union of the entries, as PygHO does, or add a number or plain tensor to each entry.

        `samesparse=True` also checks that both tensors have the same entries.

        >>> SparseTensor([[0]], [1.0], (3,)).add(SparseTensor([[0, 2]], [2.0, 4.0])).to_dense()
        tensor([3., 0., 4.])
        """
        if isinstance(tarX, HybridTensor) or samesparse is not None:
            (tarX,) = self._alike([tarX], samesparse)
        keywords = {} if alpha == 1 else {"alpha": alpha}
        return cast(Self, elementwise.applied(torch.add, (self, tarX), keywords, Rule.UNION))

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

    __add__ = _operator(operator.add, Rule.SUM)
    __radd__ = _operator(operator.add, Rule.SUM, reflected=True)
    __sub__ = _operator(operator.sub, Rule.SUM)
    __rsub__ = _operator(operator.sub, Rule.SUM, reflected=True)
    __mul__ = _operator(operator.mul, Rule.PRODUCT)
    __rmul__ = _operator(operator.mul, Rule.PRODUCT, reflected=True)
    __and__ = _operator(operator.and_, Rule.PRODUCT)
    __rand__ = _operator(operator.and_, Rule.PRODUCT, reflected=True)
    __truediv__ = _operator(operator.truediv, Rule.QUOTIENT)
    __rtruediv__ = _operator(operator.truediv, Rule.QUOTIENT, reflected=True)
    __floordiv__ = _operator(operator.floordiv, Rule.QUOTIENT)
    __rfloordiv__ = _operator(operator.floordiv, Rule.QUOTIENT, reflected=True)
    __mod__ = _operator(operator.mod, Rule.GENERAL)
    __rmod__ = _operator(operator.mod, Rule.GENERAL, reflected=True)
    __pow__ = _operator(operator.pow, Rule.GENERAL)
    __rpow__ = _operator(operator.pow, Rule.GENERAL, reflected=True)
    __or__ = _operator(operator.or_, Rule.GENERAL)
    __ror__ = _operator(operator.or_, Rule.GENERAL, reflected=True)
    __xor__ = _operator(operator.xor, Rule.GENERAL)
    __rxor__ = _operator(operator.xor, Rule.GENERAL, reflected=True)
    __eq__ = _operator(operator.eq, Rule.GENERAL)
    __ne__ = _operator(operator.ne, Rule.GENERAL)
    __lt__ = _operator(operator.lt, Rule.GENERAL)
    __le__ = _operator(operator.le, Rule.GENERAL)
    __gt__ = _operator(operator.gt, Rule.GENERAL)
    __ge__ = _operator(operator.ge, Rule.GENERAL)
    __neg__ = _method(torch.neg)
    __pos__ = _method(torch.positive)
    __abs__ = _method(torch.abs)
    __invert__ = _method(torch.bitwise_not)

    sub = _method(torch.sub)
    mul = _method(torch.mul)
    div = _method(torch.div)
    pow = _method(torch.pow)
    maximum = _method(torch.maximum)
    minimum = _method(torch.minimum)
    masked_fill = _method(torch.masked_fill)
    where = _method(Tensor.where)
    clamp = _method(torch.clamp)
    clamp_min = _method(torch.clamp_min)
    clamp_max = _method(torch.clamp_max)

    abs = _method(torch.abs)
    neg = _method(torch.neg)
    sign = _method(torch.sign)
    clone = _method(torch.clone)
    conj = _method(torch.conj)
    exp = _method(torch.exp)
    expm1 = _method(torch.expm1)
    log = _method(torch.log)
    log1p = _method(torch.log1p)
    sqrt = _method(torch.sqrt)
    rsqrt = _method(torch.rsqrt)
    square = _method(torch.square)
    reciprocal = _method(torch.reciprocal)
    sin = _method(torch.sin)
    cos = _method(torch.cos)
    tanh = _method(torch.tanh)
    sigmoid = _method(torch.sigmoid)
    relu = _method(torch.relu)
    floor = _method(torch.floor)
    ceil = _method(torch.ceil)
    round = _method(torch.round)
    isnan = _method(torch.isnan)
    isinf = _method(torch.isinf)
    isfinite = _method(torch.isfinite)
    nan_to_num = _method(torch.nan_to_num)

    amax = _method(torch.amax)
    amin = _method(torch.amin)
    argmax = _method(torch.argmax)
    argmin = _method(torch.argmin)
    prod = _method(torch.prod)
    any = _method(torch.any)
    all = _method(torch.all)
    var = _method(torch.var)
    std = _method(torch.std)
    logsumexp = _method(torch.logsumexp)
    softmax = _method(torch.softmax)
    log_softmax = _method(torch.log_softmax)

    matmul = _method(torch.matmul)
    mm = _method(torch.mm)
    bmm = _method(torch.bmm)
    mv = _method(torch.mv)

    flatten = _method(torch.flatten)
    unflatten = _method(torch.unflatten)
    t = _method(torch.t)
    transpose = _method(torch.transpose)
    movedim = _method(torch.movedim)
    squeeze = _method(torch.squeeze)
    unsqueeze = _method(torch.unsqueeze)
    unbind = _method(torch.unbind)
    select = _method(private.builtins.select)
    index_select = _method(private.builtins.index_select)

    double = _cast(torch.float64)
    float = _cast(torch.float32)
    half = _cast(torch.float16)
    bfloat16 = _cast(torch.bfloat16)
    long = _cast(torch.int64)
    int = _cast(torch.int32)
    bool = _cast(torch.bool)

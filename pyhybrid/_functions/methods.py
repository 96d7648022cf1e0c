"""The operators, Python's protocols and the conversions that sparse and masked tensors share with plain ones."""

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
from pyhybrid._functions import dispatch, elementwise, indexing, joining, matrices, parts
from pyhybrid._functions.elementwise import Rule
from pyhybrid._functions.torch_methods import WithTorchMethods
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import Hybrid, HybridTensor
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


def _cast[H: Hybrid](dtype: torch.dtype) -> Callable[[H], H]:
    def method(self: H) -> H:
        return self.to(dtype)

    method.__doc__ = f"Return the values as `{dtype}`."
    return method


class TensorLike[S: (Pattern, Mask)](WithTorchMethods[S]):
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
        return parts.getitem(self, key)

    def __len__(self) -> builtins.int:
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

    def _is_unknown(self) -> builtins.bool:
        """Tell whether this is a single element that is masked out."""
        return self._is_masked and self.numel() == 1 and not self._structure.tensor.any()

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self._single())

    def __float__(self) -> builtins.float:
        return builtins.float(self.item())

    def __int__(self) -> builtins.int:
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

    def contiguous(self) -> Self:
        """Return this tensor: strides never matter."""
        return self

    def cpu(self) -> Self:
        """Return the tensor on the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = "cuda") -> Self:
        """Return the tensor on a GPU."""
        return self.to(device)

    def add(self, tarX: Any, samesparse: builtins.bool | None = None, *, alpha: complex = 1) -> Self:
        """Add on the union of the entries, as PygHO does, or add a number or plain tensor to each entry.

        `samesparse=True` also checks that both tensors have the same entries.

        >>> SparseTensor([[0]], [1.0], (3,)).add(SparseTensor([[0, 2]], [2.0, 4.0])).to_dense()
        tensor([3., 0., 4.])
        """
        if isinstance(tarX, HybridTensor) or samesparse is not None:
            (tarX,) = self._alike([tarX], samesparse)
        keywords = {} if alpha == 1 else {"alpha": alpha}
        return cast(Self, elementwise.applied(torch.add, (self, tarX), keywords, Rule.UNION))

    def catvalue(
        self,
        tarX: Self | Iterable[Self] | None = None,
        samesparse: builtins.bool | None = None,
        *,
        tarXs: Self | Iterable[Self] | None = None,
    ) -> Self:
        """Join with one tensor or several along the last dense axis, on the union of the entries, with zeros.

        `tarXs` is another name for `tarX`: PygHO has both.

        >>> x = SparseTensor([[0, 2]], [[1.0], [2.0]])
        >>> x.catvalue([x, x]).shape
        torch.Size([3, 3])
        """
        if (tarX is None) == (tarXs is None):
            raise InputError("catvalue takes the other tensors as tarX or as tarXs; pass one of the two")
        given = tarXs if tarX is None else tarX
        others: list[Any] = (
            [given] if isinstance(given, HybridTensor | Tensor) or not isinstance(given, Iterable) else list(given)
        )
        return joining.catvalue([self, *self._alike(others, samesparse)])

    def _alike(self, others: list[Any], samesparse: builtins.bool | None) -> list[Any]:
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
    __lshift__ = _operator(operator.lshift, Rule.GENERAL)
    __rlshift__ = _operator(operator.lshift, Rule.GENERAL, reflected=True)
    __rshift__ = _operator(operator.rshift, Rule.GENERAL)
    __rrshift__ = _operator(operator.rshift, Rule.GENERAL, reflected=True)

    double = _cast(torch.float64)
    float = _cast(torch.float32)
    half = _cast(torch.float16)
    bfloat16 = _cast(torch.bfloat16)
    long = _cast(torch.int64)
    int = _cast(torch.int32)
    bool = _cast(torch.bool)

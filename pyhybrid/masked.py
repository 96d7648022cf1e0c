"""The masked tensor: padded data and a mask of its valid entries."""

import numbers
from typing import Any, Self

import torch
from torch import Tensor

from pyhybrid import checks, derive
from pyhybrid.aggregate import is_integral
from pyhybrid.base import HybridTensor
from pyhybrid.cache import version_of
from pyhybrid.checks import Dims, InputError
from pyhybrid.modes import tracing, under_transform
from pyhybrid.pattern import Mask


def diagonal(values: Tensor, labels: str, out: str) -> Tensor:
    """View the leading dims of `values`, named by `labels` with repeats, as the distinct labels `out`."""
    for label in out:
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            values, labels = values.diagonal(0, first, last).movedim(-1, first), labels[:last] + labels[last + 1 :]
    return values.permute([*[labels.index(label) for label in out], *range(len(out), values.ndim)])


def _holds(dtype: torch.dtype, value: Any) -> bool:
    """Tell whether `value` can be stored in `dtype`, up to the rounding of floats."""
    if isinstance(value, complex):
        return dtype.is_complex
    if not is_integral(dtype):
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))


class MaskedTensor(HybridTensor[Mask]):
    """A padded tensor. Entries where the mask is False take no part in any operation, whatever they hold.

    Args:
        data: `[*maskedshape, *denseshape]`.
        mask: Booleans, `[*maskedshape]`, True at the valid entries.
        padvalue: What `data` shows under the mask.
        is_filled: Never needed: no operation reads the padding, and `data` fills it on demand.

    >>> x = MaskedTensor([1.0, 2.0, 100.0], [True, True, False])
    >>> x.data, x.mean(0).data
    (tensor([1., 2., 0.]), tensor(1.5000))
    """

    _values: Tensor

    def __init__(self, data: Any, mask: Any, padvalue: float = 0.0, is_filled: bool = False) -> None:
        if isinstance(data, Tensor) and not isinstance(mask, Tensor):
            mask = checks.tensor(mask, "mask").to(data.device)
        self._structure = Mask.of(mask, "mask")
        self._values = self._fitting(data, "data")
        #: Whether the values are known to be zero under the mask.
        self._zeroed = False
        self._padvalue = self._storable(padvalue, "padvalue")
        self._filled: tuple[int, Tensor] | None = None

    def _like(self, structure: Mask, values: Tensor | None) -> Self:
        other = super()._like(structure, values)
        other._zeroed, other._filled = False, None
        if self._padvalue and values is not None and not _holds(other.dtype, self._padvalue):
            other._padvalue = 0.0
        return other

    def _result(self, structure: Mask, values: Tensor, zeroed: bool = False) -> Self:
        other = super()._like(structure, values)
        other._zeroed, other._filled, other._padvalue = zeroed, None, 0.0
        return other

    def _storable(self, value: Any, argument: str) -> Any:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, numbers.Number) or not _holds(self.dtype, value):
            raise InputError(f"{argument} is {value!r}; it must be a number that {self.dtype} can hold")
        return value

    @property
    def data(self) -> Tensor:
        """The values, with `padvalue` under the mask."""
        if self._values.requires_grad or tracing() or under_transform():
            return self.fill_masked(self._padvalue)
        version, filled = version_of(self._values), self._filled
        if version is None or torch.is_inference_mode_enabled():
            return self.fill_masked(self._padvalue)
        if filled is None or filled[0] != version:
            filled = self._filled = version, self.fill_masked(self._padvalue)
        return filled[1]

    @property
    def mask(self) -> Tensor:
        """True at the valid entries. Writing to it changes nothing here."""
        return self._structure.shown()

    @property
    def fullmask(self) -> Tensor:
        """The mask with an axis of size 1 for each dense dim."""
        return self.mask.view(self._structure.shape + (1,) * self.dense_dim)

    @property
    def padvalue(self) -> float:
        """What `data` holds under the mask."""
        return self._padvalue

    @property
    def masked_dim(self) -> int:
        """The number of masked dims."""
        return len(self._structure.shape)

    @property
    def maskedshape(self) -> torch.Size:
        """The shape of the mask."""
        return torch.Size(self._structure.shape)

    def fill_masked(self, val: float = 0) -> Tensor:
        """Return the values with `val` under the mask.

        >>> MaskedTensor([1.0, 2.0], [True, False]).fill_masked(-1)
        tensor([ 1., -1.])
        """
        val = self._storable(val, "val")
        if self._zeroed and val == 0:
            return self._values
        mask = self._structure.tensor.view(self._structure.shape + (1,) * self.dense_dim)
        return torch.where(mask, self._values, self._values.new_full((), val))

    def fill_masked_(self, val: float = 0) -> None:
        """Make `val` this tensor's `padvalue`. The tensor that it was built from is left alone.

        >>> x = MaskedTensor([1.0, 2.0], [True, False])
        >>> x.fill_masked_(7)
        >>> x.data
        tensor([1., 7.])
        """
        self._padvalue, self._filled = self._storable(val, "val"), None

    def to_dense(self) -> Tensor:
        """Return a plain tensor, with zeros under the mask whatever `padvalue` is.

        >>> MaskedTensor([1.0, 2.0], [True, False], padvalue=9).to_dense()
        tensor([1., 0.])
        """
        return self.fill_masked(0)

    def reduce(self, aggr: str, dims: Dims = None, keepdim: bool = False, *, dim: Dims = None) -> Self:
        """Reduce the valid entries over `dims` (by default, all masked dims) by `aggr`.

        The result is valid where any entry was, and its `padvalue` is 0.

        >>> MaskedTensor([2.0, 3.0, 0.0], [True, True, False]).reduce("mul").data
        tensor(6.)
        """
        reduction = checks.reduction(aggr, "aggr")
        equation, shape, mask, values = self._reduction(reduction, checks.either(dims, dim), keepdim)
        target, plan = derive.masked_result(equation, shape, mask)
        return self._result(target, self._reduced(plan, values, reduction), zeroed=reduction != "mul")

    def sum(self, dims: Dims = None, keepdim: bool = False, *, dim: Dims = None) -> Self:
        """Sum the valid entries over `dims`; see `reduce`.

        >>> MaskedTensor([1.0, 2.0, torch.nan], [True, True, False]).sum(0).data
        tensor(3.)
        """
        return self.reduce("sum", dims, keepdim, dim=dim)

    def mean(self, dims: Dims = None, keepdim: bool = False, *, dim: Dims = None) -> Self:
        """Average the valid entries over `dims`; see `reduce`.

        >>> MaskedTensor([1, 2, 100], [True, True, False]).mean(0).data
        tensor(1.5000)
        """
        return self.reduce("mean", dims, keepdim, dim=dim)

    def max(self, dims: Dims = None, keepdim: bool = False, *, dim: Dims = None) -> Self:
        """Take the largest valid entry over `dims`; see `reduce`. Ties share the gradient.

        >>> MaskedTensor([-5.0, -2.0, 9.0], [True, True, False]).max(0).data
        tensor(-2.)
        """
        return self.reduce("max", dims, keepdim, dim=dim)

    def min(self, dims: Dims = None, keepdim: bool = False, *, dim: Dims = None) -> Self:
        """Take the smallest valid entry over `dims`; see `reduce`. Ties share the gradient.

        >>> MaskedTensor([5.0, 2.0, 0.0], [True, True, False]).min(0).data
        tensor(2.)
        """
        return self.reduce("min", dims, keepdim, dim=dim)

    def diag(self, dims: Dims = None, *, dim: Dims = None) -> Self:
        """Take the diagonal over `dims` (by default, all masked dims).

        It takes the place of `dims[0]` and is as long as the shortest of them.

        >>> MaskedTensor([[1, 2], [3, 4]], [[True, True], [True, False]]).diag([0, 1]).data
        tensor([1, 0])
        """
        return self._diagonal(*self._diagonal_labels(checks.either(dims, dim)))

    def _diagonal(self, labels: str, out: str) -> Self:
        source = self._structure
        mask = derive.remembered(
            source, ("diagonal", labels, out), lambda: Mask.around(diagonal(source.tensor, labels, out))
        )
        return self._like(mask, diagonal(self._values, labels, out))

    def _arguments(self) -> dict[str, Any]:
        return {"data": self._values, "mask": self._structure.tensor, "padvalue": self._padvalue}

    def _restore(self, arguments: dict[str, Any]) -> Tensor:
        MaskedTensor.__init__(self, **arguments)
        return self._structure.tensor

    def _entries(self) -> Tensor:
        return self.fill_masked(0)

    def _diagonal_flags(self) -> Tensor:
        shape = self._structure.shape
        return torch.eye(shape[-2], shape[-1], dtype=torch.bool, device=self.device).expand(shape)

    def _on(self, structure: Mask) -> Tensor:
        return self._values if derive.equal(structure, self._structure) else self._entries()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, masked_dim={self.masked_dim}, dtype={self.dtype})"


def filterinf(X: Tensor, filled_value: float = 0) -> Tensor:
    """Replace both infinities by `filled_value`. NaN stays.

    >>> filterinf(torch.tensor([1.0, torch.inf, -torch.inf]), 9)
    tensor([1., 9., 9.])
    """
    X = checks.tensor(X, "X")
    return X.masked_fill(X.isinf(), filled_value)

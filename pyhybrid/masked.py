"""The masked tensor: padded data and a mask of its valid entries."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import spread
from pyhybrid._functions import fills
from pyhybrid._functions.methods import TensorLike
from pyhybrid._planning.structures import Mask
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid._tensor import display, interop
from pyhybrid._tensor.base import CLASSES
from pyhybrid.checks import Dims, InputError


def _version(values: Tensor) -> int | None:
    return None if tracing() or values.is_inference() else private.write_count(values)


class MaskedTensor(TensorLike[Mask]):
    """A padded tensor. Entries where the mask is False take no part in any operation, whatever they hold.

    Args:
        data: `[*maskedshape, *denseshape]`. A `numpy.ma` or `torch.masked` array keeps its own mask too.
        mask: Booleans, `[*maskedshape]`, True at the valid entries. By default all dims are masked, and all valid.
        padvalue: What `data` shows under the mask.
        is_filled: Never needed: no operation reads the padding, and `data` fills it on demand.
        attrs: Metadata that follows the tensor.

    >>> x = MaskedTensor([1.0, 2.0, 100.0], [True, True, False])
    >>> x.data, x.mean(0).data
    (tensor([1., 2., 0.]), tensor(1.5000))
    """

    _values: Tensor
    _padvalue: Any = 0.0
    #: If the values are known to be zero under the mask: their count of in-place writes at the time.
    _zeroed: int | None = None

    def __init__(
        self,
        data: Any,
        mask: Any = None,
        padvalue: float = 0.0,
        is_filled: bool = False,
        *,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        if checks.carries_mask(data):
            data, mask = interop.of_masked_array(data, mask)
        elif mask is None:
            data = checks.tensor(data, "data")
            mask = torch.ones(data.shape, dtype=torch.bool, device=data.device)
        elif isinstance(data, Tensor) and not isinstance(mask, Tensor):
            mask = checks.tensor(mask, "mask").to(data.device)
        self._structure = Mask.of(mask, "mask")
        self._values = self._fitting(data, "data")
        self._padvalue = checks.storable(padvalue, self.dtype, "padvalue")
        if attrs is not None:
            self.attrs = attrs

    @classmethod
    def from_list(cls, tensors: Sequence[Any], masked_dim: int | None = None, **options: Any) -> Self:
        """Pad tensors of different sizes to one shape, and stack them.

        By default the masked dims are the new one, the tensors' first, and any up to the last in which
        they differ. Give `masked_dim` where sizes may agree by chance. `options` go to the constructor.

        >>> MaskedTensor.from_list([[1, 2], [3]]).mask
        tensor([[ True,  True],
                [ True, False]])
        """
        return cls(*interop.padded_batch(tensors, masked_dim), **options)

    @classmethod
    def from_lengths(cls, data: Any, lengths: Any, **options: Any) -> Self:
        """Mask padded data: member `b` is valid below `lengths[b]` in dim 1, or below `lengths[b, n]` in dim `n + 1`.

        >>> MaskedTensor.from_lengths([[1, 2], [3, 9]], [2, 1]).data
        tensor([[1, 2],
                [3, 0]])
        """
        data = checks.tensor(data, "data")
        given = checks.tensor(lengths, "lengths")
        table = checks.indices(given[:, None] if given.ndim == 1 else given, "lengths", ("batch", "dims")).to(
            data.device
        )
        sizes = data.shape[1 : 1 + table.shape[1]]
        if data.shape[:1] != table.shape[:1] or len(sizes) != table.shape[1]:
            raise InputError(f"lengths has shape {list(given.shape)}, which does not fit data of {list(data.shape)}")
        if not tracing() and ((table < 0) | (table > table.new_tensor(sizes, dtype=torch.int64))).any():
            raise InputError(f"lengths must lie between 0 and the padded sizes, {list(sizes)}")
        return cls(data, interop.mask_of_lengths(table, sizes), **options)

    @classmethod
    def from_torch_masked(cls, tensor: Tensor, masked_dim: int | None = None) -> Self:
        """Convert from `torch.masked.MaskedTensor`. By default every dim is masked. Gradients flow back."""
        return cls(*interop.of_torch_masked(tensor, masked_dim))

    def _like(self, structure: Mask, values: Tensor | None) -> Self:
        other = super()._like(structure, values)
        other._zeroed = None
        if self._padvalue and values is not None and not checks.holds(other.dtype, self._padvalue):
            other._padvalue = 0.0
        return other

    def _result(self, structure: Mask, values: Tensor, zeroed: bool = False) -> Self:
        other = super()._like(structure, values)
        other._zeroed = _version(values) if zeroed else None
        other._padvalue = 0.0
        return other

    def _overwritten(self, result: Self) -> Self:
        self._zeroed = result._zeroed
        return super()._overwritten(result)

    @property
    def data(self) -> Tensor:
        """A copy of the values, with `padvalue` under the mask. To change them, use `with_values`."""
        return self.fill_masked(self._padvalue)

    @property
    def mask(self) -> Tensor:
        """True at the valid entries. Writing to it changes nothing here."""
        return self._structure.public_copy()

    @property
    def fullmask(self) -> Tensor:
        """The mask with an axis of size 1 for each dense dim."""
        return spread(self.mask, self.ndim)

    @property
    def fullnegmask(self) -> Tensor:
        """The opposite of `fullmask`: True at the padding."""
        return ~self.fullmask

    @property
    def padvalue(self) -> float:
        """What `data` holds under the mask."""
        return self._padvalue

    @property
    def masked_dim(self) -> int:
        """The number of masked dims."""
        return self._structural_dim

    @property
    def maskedshape(self) -> torch.Size:
        """The shape of the mask."""
        return torch.Size(self._structure.shape)

    def fill_masked(self, val: float = 0) -> Tensor:
        """Return a copy of the values, with `val` under the mask.

        >>> MaskedTensor([1.0, 2.0], [True, False]).fill_masked(-1)
        tensor([ 1., -1.])
        """
        val = checks.storable(val, self.dtype, "val")
        if val == 0 and self._is_zeroed():
            # torch cannot differentiate a lazy copy of complex numbers, nor batch any.
            is_lazy = self._values.is_cpu and not (self._values.is_complex() or under_transform())
            return private.lazy_clone(self._values) if is_lazy else self._values.clone()
        mask = spread(self._structure.tensor, self.ndim)
        return torch.where(mask, self._values, self._values.new_full((), val))

    def fill_masked_(self, val: float = 0) -> None:
        """Make `val` this tensor's `padvalue`. The tensor that it was built from is left alone.

        >>> x = MaskedTensor([1.0, 2.0], [True, False])
        >>> x.fill_masked_(7)
        >>> x.data
        tensor([1., 7.])
        """
        self._padvalue = checks.storable(val, self.dtype, "val")

    def to_dense(self) -> Tensor:
        """Return a plain tensor, with zeros under the mask whatever `padvalue` is.

        >>> MaskedTensor([1.0, 2.0], [True, False], padvalue=9).to_dense()
        tensor([1., 0.])
        """
        return self.fill_masked(0)

    def diag(self, dims: Dims = None, *, dim: Dims = None) -> Self:
        """Take the diagonal over `dims` (by default, all masked dims).

        It takes the place of `dims[0]` and is as long as the shortest of them.

        >>> MaskedTensor([[1, 2], [3, 4]], [[True, True], [True, False]]).diag([0, 1]).data
        tensor([1, 0])
        """
        return self._diagonal(*self._diagonal_labels(checks.either(dims, dim)))

    def to_sparse(self) -> Any:
        """Return the valid entries as a SparseTensor.

        >>> MaskedTensor([1.0, 2.0], [False, True]).to_sparse().indices
        tensor([[1]])
        """
        pattern = lookup.valid_entries(self._structure)
        return self._converted(pattern, fills.at_entries(self._values, pattern).expand(*pattern.rows, *self.denseshape))

    def to_torch_masked(self) -> Tensor:
        """Convert to `torch.masked.MaskedTensor`, whose mask has the whole shape. Gradients flow back."""
        return torch.masked.as_masked_tensor(self.to_dense(), self.fullmask.expand(self.shape).clone())

    def _arguments(self) -> dict[str, Any]:
        return {"data": self._values, "mask": self._structure.tensor, "padvalue": self._padvalue}

    def _restore(self, arguments: dict[str, Any]) -> None:
        MaskedTensor.__init__(self, **arguments)

    def _entries(self) -> Tensor:
        return self._values if self._is_zeroed() else self.fill_masked(0)

    def _is_zeroed(self) -> bool:
        return self._zeroed is not None and self._zeroed == _version(self._values)

    def _diagonal_flags(self) -> Tensor:
        shape = self._structure.shape
        return torch.eye(shape[-2], shape[-1], dtype=torch.bool, device=self.device).expand(shape)

    def __repr__(self) -> str:
        facts = {"shape": list(self.shape), "masked_dim": self.masked_dim, "dtype": self.dtype}
        facts |= {"attrs": self._attrs} if self._attrs else {}
        return display.described(type(self).__name__, facts, self._structure, self._values)


CLASSES[Mask] = MaskedTensor


def filterinf(X: Tensor, filled_value: float = 0) -> Tensor:
    """Replace both infinities by `filled_value`. NaN stays.

    >>> filterinf(torch.tensor([1.0, torch.inf, -torch.inf]), 9)
    tensor([1., 9., 9.])
    """
    X = checks.tensor(X, "X")
    return X.masked_fill(X.isinf(), filled_value)

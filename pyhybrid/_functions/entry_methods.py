"""The methods that choose, count and list entries, which torch has no names for."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import densifying, diagonals, entries, ragged, sorting
from pyhybrid._functions.reducing_methods import Reducible
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import Dims

#: A tensor of any kind, a NumPy array or nested lists.
Array = Hybrid | Tensor | np.ndarray | Sequence[Any]


class Selectable[S: (Pattern, Mask)](Reducible[S]):
    """Lets sparse and masked tensors change which entries they have. Each method returns a new tensor."""

    def filter(self, condition: Array) -> Self:
        """Keep the entries where `condition` holds, and the shape. The others become absent or masked out.

        The condition is a boolean tensor of any kind, with this tensor's leading sizes, or 1 in place of any. It covers
        at least the structural dims. For a sparse tensor it may also be a vector with one flag for each entry.

        >>> x = SparseTensor([[0, 1, 2]], [1.0, -2.0, 3.0])
        >>> x.filter(x > 0).indices, x.filter([False, True, True]).values
        (tensor([[0, 2]]), tensor([-2.,  3.]))
        """
        return entries.filtered(self, condition)

    def drop_zeros(self) -> Self:
        """Drop the entries whose elements are all zero.

        >>> SparseTensor([[0, 1, 2]], [1.0, 0.0, 3.0]).drop_zeros().indices
        tensor([[0, 2]])
        """
        return entries.without_zeros(self)

    def without(self, other: Hybrid) -> Self:
        """Drop the entries that a sparse or masked tensor has, whatever its values are.

        >>> SparseTensor([[0, 1, 2]]).without(SparseTensor([[1]], [0.0], (3,))).indices
        tensor([[0, 2]])
        """
        return entries.without(self, other)

    def with_mask(self, mask: Array) -> Self:
        """Return the tensor on exactly the entries where `mask` is True. New ones hold the fill value, or else 0.

        A sparse or masked `mask` that is not boolean stands for its entries.

        >>> MaskedTensor([1.0, 2.0, 3.0], [True, True, False]).with_mask([False, True, True]).tolist()
        [None, 2.0, 0.0]
        """
        return entries.with_mask(self, mask)

    def keep_topk(self, k: int, dim: int = -1, largest: bool = True) -> Self:
        """Keep the `k` largest entries of each group along `dim`, where they are. Of equal ones, the first stay.

        Only entries compete, not a fill value. Each element is ranked by itself, so dense dims become structural.

        >>> SparseTensor.from_dense([[3.0, 1.0, 2.0], [0.0, 5.0, 0.0]]).keep_topk(2).to_dense()
        tensor([[3., 0., 2.],
                [0., 5., 0.]])
        """
        return sorting.keep_topk(self, k, dim, largest)

    def set_diagonal(self, values: Array | complex = 1, offset: int = 0) -> Self:
        """Put entries all along a diagonal of the last two structural dims, in place of any that are there.

        `values` broadcasts to `[*other structural dims, length, *dense]`. If it lacks an entry, the diagonal will too.

        >>> SparseTensor([[0, 0], [0, 1]], [5.0, 7.0], (2, 2)).set_diagonal().to_dense()
        tensor([[1., 7.],
                [0., 1.]])
        """
        return diagonals.set_diagonal(self, values, offset)

    def remove_diagonal(self, offset: int = 0) -> Self:
        """Drop the entries on a diagonal of the last two structural dims.

        >>> SparseTensor([[0, 0], [0, 1]], [5.0, 7.0]).remove_diagonal().values
        tensor([7.])
        """
        return diagonals.remove_diagonal(self, offset)

    def densify(self, count: int = 1, value: complex | None = None) -> Self:
        """Make the last `count` structural dims dense. An entry is kept if any part of it was there.

        Its gaps get the fill value, or else `value`. That defaults to 0 if sparse; a masked tensor with gaps needs it.

        >>> SparseTensor([[0, 2], [1, 0]], [5.0, 7.0]).densify().values
        tensor([[0., 5.],
                [7., 0.]])
        """
        return densifying.densify(self, count, value)

    def count(self, dim: Dims = None, keepdim: bool = False, *, axis: Dims = None) -> Tensor:
        """Count the valid or stored elements over `dim`, by default over all dims, into a plain int64 tensor.

        >>> MaskedTensor([[1, 2], [3, 4]], [[True, True], [True, False]]).count(0)
        tensor([2, 1])
        """
        chosen = checks.either(dim, axis)
        dims = tuple(range(self.ndim)) if chosen is None else checks.dims(chosen, self.ndim, "dim")
        shape = [1 if place in dims else size for place, size in enumerate(self.shape)]
        counts = entries.count(self, dims).expand(shape).contiguous()
        return counts if keepdim else counts.squeeze(dims)

    def lengths(self) -> Tensor:
        """Return the sizes of the members along dim 0, as `from_lengths` takes them. Gaps inside a member raise.

        >>> MaskedTensor.from_list([[1, 2], [3]]).lengths()
        tensor([2, 1])
        """
        return ragged.lengths(self)

    def to_list(self) -> list[Tensor]:
        """Return each member along dim 0 as a plain tensor of its entries alone. This undoes `from_list`.

        >>> MaskedTensor.from_list([[1, 2], [3]]).to_list()
        [tensor([1, 2]), tensor([3])]
        """
        return ragged.to_list(self)

    def tolist(self) -> Any:
        """Return nested lists of numbers: None where masked out, and the fill value or 0 where absent.

        >>> MaskedTensor.from_list([[1, 2], [3]]).tolist()
        [[1, 2], [3, None]]
        """
        dense = self.to_dense()
        if not self._is_masked:
            return dense.tolist()
        # NumPy lacks bfloat16.
        numbers = (dense.float() if dense.dtype is torch.bfloat16 else dense).numpy(force=True).astype(object)
        numbers[np.logical_not(self._structure.tensor.numpy(force=True))] = None
        return numbers.tolist()

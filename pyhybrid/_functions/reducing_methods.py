"""The methods `sum`, `mean`, `max`, `min` and `reduce`, which serve torch's spelling and PygHO's, and `norm`."""

from types import EllipsisType
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import dispatch, signatures, statistics
from pyhybrid._functions.neural import norms
from pyhybrid._functions.reductions import reduced
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid._tensor.buffers import ModuleMember
from pyhybrid.checks import Dims, InputError


class Options(TypedDict, total=False):
    """The keywords of a reduction. `axis` and `keepdims` are NumPy's names for `dim` and `keepdim`."""

    dim: Dims
    axis: Dims
    keepdim: bool
    keepdims: bool
    dtype: torch.dtype | None
    return_sparse: bool


#: What `max` and `min` take first: dims, a tensor to compare with, or nothing.
Along = Dims | Tensor | Hybrid | EllipsisType

_OPTIONS = frozenset(Options.__annotations__)
_EXTREMA = {"max": dispatch.OPERATIONS[torch.max], "min": dispatch.OPERATIONS[torch.min]}
_OF_ALL = {"sum": dispatch.OPERATIONS[torch.sum], "mean": dispatch.OPERATIONS[torch.mean]} | _EXTREMA


class Reducible[S: (Pattern, Mask)](ModuleMember[S]):
    """Gives sparse and masked tensors their reductions."""

    def reduce(
        self, aggr: str, dims: Dims = None, *flag: bool, empty: complex | None = None, **options: Unpack[Options]
    ) -> Any:
        """Reduce the entries over `dims` by `aggr`. With a fill value, the absent entries count as that.

        A masked tensor gives a masked one, valid where a group has an entry. A sparse tensor gives a plain
        one, with 0 for an empty group (1 for `"mul"`), unless only dense dims are reduced.

        Args:
            aggr: `"sum"`, `"mean"`, `"max"`, `"min"`, `"mul"`, `"any"`, `"logsumexp"`, or `"var"` and `"std"`,
                which divide by the number of entries.
            dims: One dim or several; by default, the sparse or masked ones.
            flag: `keepdim`, for a masked tensor. A sparse one needs the keyword.
            empty: The value of a group without entries. It makes a masked result valid there, and is the
                fill value of a sparse one.
            options: `dim` or `axis` in place of `dims`; `keepdim` or `keepdims`; a `dtype` to compute in; and
                `return_sparse=True`, for a sparse result that lacks the empty groups.

        >>> x = SparseTensor([[0, 0], [0, 1]], [2.0, 3.0], (2, 2))
        >>> x.reduce("mul", 1), x.reduce("min", 1, empty=torch.inf)
        (tensor([6., 1.]), tensor([2., inf]))
        """
        keywords = self._keywords(flag, options)
        chosen = checks.either(dims, keywords.pop("dim", None))
        return self._reduced(checks.reduction(aggr, "aggr"), chosen, empty=empty, **keywords)

    def sum(self, dims: Dims | EllipsisType = ..., *flag: bool, **options: Unpack[Options]) -> Any:
        """Sum the entries over `dims`; see `reduce`. Without any, sum them all into a plain tensor, as torch does.

        >>> x = SparseTensor([[0, 0], [0, 1]], [2.0, 3.0], (2, 2))
        >>> x.sum(1), x.sum()
        (tensor([5., 0.]), tensor(5.))
        """
        return self._shorthand("sum", dims, flag, options)

    def mean(self, dims: Dims | EllipsisType = ..., *flag: bool, **options: Unpack[Options]) -> Any:
        """Average the entries over `dims`; see `reduce`. Without any, average them all into a plain tensor.

        >>> MaskedTensor([1, 2, 100], [True, True, False]).mean()
        tensor(1.5000)
        """
        return self._shorthand("mean", dims, flag, options)

    def max(
        self, along: Along = ..., /, *flag: bool, dims: Dims | EllipsisType = ..., **options: Unpack[Options]
    ) -> Any:
        """Take the largest entry `along` some `dims`; see `reduce`. With `dim=`, return torch's `(values, indices)`.

        >>> x = SparseTensor([[0, 0], [0, 1]], [-5.0, -2.0], (2, 9))
        >>> x.max(1), x.max(dim=1).indices
        (tensor([-2.,  0.]), tensor([ 1, -1]))
        """
        return self._extremum("max", along, dims, flag, options)

    def min(
        self, along: Along = ..., /, *flag: bool, dims: Dims | EllipsisType = ..., **options: Unpack[Options]
    ) -> Any:
        """Take the smallest entry `along` some `dims`; see `reduce`. With `dim=`, return torch's `(values, indices)`.

        >>> SparseTensor([[0, 0], [0, 1]], [5.0, 2.0], (2, 9)).min(1, return_sparse=True).values
        tensor([2.])
        """
        return self._extremum("min", along, dims, flag, options)

    def norm(
        self, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Any:
        """Take the `p`-norm of the entries over `dim`; see `torch.norm`. Without a dim, the result is a plain tensor.

        >>> MaskedTensor([3.0, 4.0, 100.0], [True, True, False]).norm()
        tensor(5.)
        """
        return norms.norm(self, p, dim, keepdim, dtype)

    def _shorthand(self, name: str, dims: Dims | EllipsisType, flag: tuple[bool, ...], options: Options) -> Any:
        """Tell torch's spelling of a reduction from PygHO's, which always gives `dims`."""
        keywords = self._keywords(flag, options)
        dim = keywords.pop("dim", None)
        if dims is not ...:
            return self._reduced(name, checks.either(dims, dim), **keywords)

        sparse = keywords.pop("return_sparse", False)
        if dim is not None and name in _EXTREMA:
            if sparse:
                raise InputError(
                    f"{name}(dim=...) returns values and indices, as in torch; for return_sparse, use dims="
                )
            return _EXTREMA[name](self, dim, **keywords)
        if dim is None and not sparse:
            return _OF_ALL[name](self, **keywords)
        return self._reduced(name, range(self.ndim) if dim is None else dim, return_sparse=sparse, **keywords)

    def _extremum(
        self, name: str, along: Along, dims: Dims | EllipsisType, flag: tuple[bool, ...], options: Options
    ) -> Any:
        if along is ...:
            return self._shorthand(name, dims, flag, options)
        if dims is not ...:
            raise InputError(f"{name} got dims both by position and by keyword; pass one")
        if isinstance(along, HybridTensor | Tensor):  # as in torch, a tensor is something to compare with
            return _EXTREMA[name](self, along, *flag, **options)
        return self._shorthand(name, along, flag, options)

    def _keywords(self, flag: tuple[bool, ...], options: Options) -> dict[str, Any]:
        """Return all arguments after the dims, under torch's names."""
        if not flag and not options:
            return {}
        unknown = [name for name in options if name not in _OPTIONS or (name == "return_sparse" and self._is_masked)]
        if unknown:
            raise TypeError(f"a reduction of a {type(self).__name__} takes no argument {unknown[0]!r}")
        keywords = dispatch.torch_keywords(options)
        if len(flag) > 1:
            raise TypeError(f"a reduction takes at most one positional argument after its dims, got {len(flag)}")
        if flag and flag[0]:
            if not self._is_masked:
                raise InputError(
                    "a positional True after the dims means keepdim in torch and return_sparse in PygHO; "
                    "write keepdim=True or return_sparse=True"
                )
            keywords["keepdim"] = True
        return keywords

    def _reduced(
        self,
        reduction: str,
        dims: Dims,
        keepdim: bool = False,
        return_sparse: bool = False,
        dtype: torch.dtype | None = None,
        empty: complex | None = None,
    ) -> Any:
        chosen = tuple(range(self._structural_dim)) if dims is None else checks.dims(dims, self.ndim, "dims")
        tensor = signatures.cast(self, dtype)
        if reduction in checks.STATISTICS and self._has_fill and all(self.shape[dim] for dim in chosen):
            result = statistics.with_fill(tensor, reduction, chosen, keepdim, return_sparse)
        else:
            result = reduced(tensor, reduction, chosen, keepdim, return_sparse, empty)
        return result if dtype is None else result.to(dtype)

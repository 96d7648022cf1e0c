"""Reductions and layers under torch's own signatures, where those differ from the operations below."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import elementwise, extrema, fills, statistics
from pyhybrid._functions.elementwise import Rule
from pyhybrid._functions.reductions import reduced
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import Dims, InputError

Result = Hybrid | Tensor


def _dims(tensor: Hybrid, dim: Dims) -> tuple[int, ...]:
    """In torch, no dims means all dims, and a tensor without any still takes 0 and -1."""
    if dim is not None:
        chosen = checks.dims(dim, max(tensor.ndim, 1), "dim")
        if chosen and tensor.ndim:
            return chosen
    return tuple(range(tensor.ndim))


def _plain_without(dim: Dims, result: Result, empty: int = 0) -> Result:
    """Return a reduction that names no dim as a plain tensor, which is `empty` if there were no entries."""
    if dim is not None or isinstance(result, Tensor):
        return result
    if not empty or result._has_fill:
        return result.to_dense()
    present = elementwise.combined(lambda values: torch.ones_like(values, dtype=torch.bool), result)
    return torch.where(present.to_dense(), result.to_dense(), empty)


def cast[H: Hybrid](tensor: H, dtype: torch.dtype | None) -> H:
    """Convert to `dtype`, if there is one."""
    return tensor if dtype is None else tensor.to(dtype)


def reduction(name: str) -> Callable[..., Result]:
    """Return `torch.sum` or the like, for one of the library's reductions."""

    def reduce(input: Hybrid, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Result:
        result = reduced(cast(input, dtype), name, _dims(input, dim), keepdim)
        result = _plain_without(dim, result, empty=int(name == "mul"))
        return result if dtype is None else result.to(dtype)

    return reduce


def extremum(name: str) -> Callable[..., Any]:
    """Return `torch.max` or `torch.min`."""
    of_all = reduction(name)
    function = getattr(torch, name)
    pair = getattr(torch.return_types, name)

    def find(input: Hybrid, dim: int | Result | None = None, keepdim: bool = False, *, other: object = None) -> Any:
        if isinstance(dim, HybridTensor | Tensor):
            return elementwise.combined(function, input, dim, rule=Rule.GENERAL)
        if other is not None:
            return elementwise.combined(function, input, other, rule=Rule.GENERAL)
        if dim is None:
            return of_all(input, None, keepdim)
        if isinstance(dim, Sequence):
            raise InputError(f"dim is {dim}, but {name} finds positions along one dim; for the values, use a{name}")
        return pair(extrema.with_positions(input, name, dim, keepdim))

    return find


def position(name: str) -> Callable[..., Result]:
    """Return `torch.argmax` for `"max"`, or `torch.argmin`."""

    def find(input: Hybrid, dim: int | None = None, keepdim: bool = False) -> Result:
        return _plain_without(dim, extrema.position(input, name, dim, keepdim), empty=-1)

    return find


def variance(root: bool) -> Callable[..., Result]:
    """Return `torch.var`, or with `root`, `torch.std`."""

    def reduce(
        input: Hybrid,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Result:
        if isinstance(dim, bool):  # torch.var(input, unbiased)
            unbiased = dim
            dim = None
        if correction is None:
            correction = int(unbiased)
        return _plain_without(dim, statistics.variance(input, _dims(input, dim), correction, keepdim, root))

    return reduce


def softmax(log: bool) -> Callable[..., Result]:
    """Return `torch.softmax` or `torch.log_softmax`, which also serve for those of `torch.nn.functional`."""

    def normalise(input: Hybrid, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Result:
        return statistics.softmax(cast(input, dtype), checks.dims(dim, input.ndim, "dim"), log)

    return normalise


def softmin(input: Hybrid, dim: int, _stacklevel: int = 0, dtype: torch.dtype | None = None) -> Result:
    """See `F.softmin`."""
    return softmax(log=False)(elementwise.combined(torch.neg, cast(input, dtype)), dim)


def count_nonzero(input: Hybrid, dim: Dims = None) -> Any:
    """See `torch.count_nonzero`."""
    return reduction("sum")(input.to(torch.bool), dim)


def logsumexp(input: Hybrid, dim: Dims, keepdim: bool = False) -> Any:
    """See `torch.logsumexp`."""
    return statistics.logsumexp(input, _dims(input, dim), keepdim)


def any_true(input: Hybrid, dim: Dims = None, keepdim: bool = False) -> Result:
    """See `torch.any`."""
    return _plain_without(dim, reduced(input.to(torch.bool), "max", _dims(input, dim), keepdim))


def all_true(input: Hybrid, dim: Dims = None, keepdim: bool = False) -> Result:
    """See `torch.all`."""
    false = elementwise.combined(torch.logical_not, input)
    return torch.logical_not(any_true(false, dim, keepdim))  # type: ignore[arg-type]


def embedding[H: Hybrid](input: H, weight: Tensor, *arguments: Any, **keywords: Any) -> H:
    """See `F.embedding`."""
    table = checks.tensor(weight, "weight")
    return fills.mapped(input, lambda ids: F.embedding(ids, table, *arguments, **keywords))


def one_hot[H: Hybrid](input: H, num_classes: int = -1) -> H:
    """See `F.one_hot`."""
    if num_classes == -1:
        # The entries and the fill value must agree on the width.
        largest = int(reduced(input, "max", tuple(range(input.ndim)), False).to_dense())
        num_classes = max(largest, int(input._fills().max())) + 1
    return fills.mapped(input, lambda ids: F.one_hot(ids, num_classes))


def dropout[H: Hybrid](input: H, p: float = 0.5, training: bool = True) -> H:
    """See `F.dropout`."""
    if training and p:
        input._factors("dropout")
    return input._like(input._structure, F.dropout(input._stored(), p, training))

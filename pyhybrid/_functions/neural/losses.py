"""Losses that compare two tensors element by element, over the entries that both have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import reduce_message
from pyhybrid._engine.broadcast import common_shape
from pyhybrid._engine.messages import applying
from pyhybrid._functions import elementwise, signatures
from pyhybrid._functions.elementwise import Rule
from pyhybrid._functions.neural.entries import AnyTensor, has_gaps, on_shared_entries, operand
from pyhybrid._kernels.task import accumulator
from pyhybrid._planning.equations import letters
from pyhybrid._planning.structures import Full
from pyhybrid._runtime import private
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError

_SUM = signatures.reduction("sum")
_MEAN = signatures.reduction("mean")


def chosen_reduction(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """Check how a loss is to be reduced."""
    if size_average is not None or reduce is not None:
        raise InputError("size_average and reduce are deprecated in torch; pass reduction='mean', 'sum' or 'none'")
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction is {reduction!r}; use 'mean', 'sum' or 'none'")
    return reduction


def reduced_loss(losses: Hybrid, reduction: str, weights: Hybrid | None = None) -> AnyTensor:
    """Reduce the losses of the entries. The mean is over their number or their `weights`, and is 0 without any."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return _SUM(losses)
    if weights is None:
        return _MEAN(losses)
    wide = accumulator(losses.dtype)
    total = _SUM(losses, dtype=wide)
    weight = _SUM(weights, dtype=wide)
    assert isinstance(total, Tensor)
    assert isinstance(weight, Tensor)
    return (total / torch.where(weight != 0, weight, 1)).to(losses.dtype)


def _losses(function: Callable[..., Tensor], input: AnyTensor, target: AnyTensor, **factors: object) -> Hybrid:
    """Call `function(input, target, **factors)` at the entries. Factors that are None are left out."""
    input = operand(input, "input")
    target = operand(target, "target")
    if input.shape != target.shape:
        raise InputError(f"input has shape {list(input.shape)} and target {list(target.shape)}; they must be equal")
    given = {name: operand(factor, name) for name, factor in factors.items() if factor is not None}
    for name, factor in given.items():
        shape = factor.shape if isinstance(factor, HybridTensor) else common_shape(factor.shape, input.shape)
        if shape != input.shape:
            raise InputError(
                f"{name} has shape {list(factor.shape)}; it must have the input's, {list(input.shape)}, "
                "or be a plain tensor that broadcasts over it"
            )

    def call(*parts: Tensor) -> Tensor:
        predicted, wanted, *others = torch.broadcast_tensors(*parts)
        return function(predicted, wanted, **dict(zip(given, others, strict=True)))

    operands = [input, target, *given.values()]
    if not any(has_gaps(part) for part in operands):
        return elementwise.combined(call, *operands, rule=Rule.GENERAL)
    losses = on_shared_entries(call, operands)
    if not losses._is_masked and any(_size(part) != _size(losses) for part in operands if has_gaps(part)):
        raise InputError(
            "this loss got sparse tensors with different entries. If an absent entry is 0, call .with_fill(0) on that "
            "tensor: the loss is then over the other's entries. For the shared entries alone, pass "
            "a * torch.ones_like(b) and b * torch.ones_like(a)"
        )
    return losses


def _size(tensor: Hybrid) -> int:
    return tensor._stored().numel()


def _weighted(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a loss of torch's without its reduction."""

    def losses(input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        unweighted = function(input, target, reduction="none")
        return unweighted if weight is None else unweighted * weight

    return losses


def _in_one_pass(formula: str, input: object, target: object, reduction: str) -> Tensor | None:
    """Return the sum or mean of a masked input's errors from one kernel, if the target has the same layout."""
    if not (isinstance(input, HybridTensor) and input._is_masked) or reduction == "none":
        return None
    mask, predicted = input._structure, input._stored()
    if isinstance(target, HybridTensor) and target._structure is mask:
        target = target._stored()
    if type(target) is not Tensor or target.layout is not torch.strided or target.is_nested:
        return None
    is_alike = target.shape == predicted.shape and target.dtype is predicted.dtype and target.device == mask.device
    if not (is_alike and predicted.dtype in (torch.float32, torch.float64) and predicted.numel()):
        return None
    plan = lookup.plan_onto(f"{letters(len(mask.shape))}->", Full((), mask.device), mask)
    by_channel = reduce_message(plan, applying(formula, (1, 1)), (predicted, target), reduction)
    return by_channel.mean() if reduction == "mean" else by_channel.sum()


def _distance(function: Callable[..., Tensor], formula: str) -> Callable[..., AnyTensor]:
    """Return `F.mse_loss` or `F.l1_loss`, whose mean is over the weights."""
    weighted = _weighted(function)

    def loss(
        input: AnyTensor,
        target: AnyTensor,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        weight: AnyTensor | None = None,
    ) -> AnyTensor:
        reduction = chosen_reduction(reduction, size_average, reduce)
        if weight is None and (total := _in_one_pass(formula, input, target, reduction)) is not None:
            return total
        losses = _losses(weighted, input, target, weight=weight)
        if weight is None or reduction != "mean":
            return reduced_loss(losses, reduction)
        return reduced_loss(losses, reduction, _losses(lambda *_, weight: weight, input, target, weight=weight))

    return loss


mse_loss = _distance(F.mse_loss, "squared_error")
_l1_loss = _distance(F.l1_loss, "absolute_error")


def l1_loss(*arguments: Any, **options: Any) -> AnyTensor:
    """See `F.l1_loss`, which passes its weight on only under `torch.compile`."""
    if not torch.compiler.is_dynamo_compiling() and (weight := private.weight_of_l1_loss()) is not None:
        options["weight"] = weight
    return _l1_loss(*arguments, **options)


def huber_loss(
    input: AnyTensor, target: AnyTensor, reduction: str = "mean", delta: float = 1.0, weight: AnyTensor | None = None
) -> AnyTensor:
    """See `F.huber_loss`."""
    losses = _losses(_weighted(partial(F.huber_loss, delta=delta)), input, target, weight=weight)
    return reduced_loss(losses, chosen_reduction(reduction))


def smooth_l1_loss(
    input: AnyTensor,
    target: AnyTensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> AnyTensor:
    """See `F.smooth_l1_loss`."""
    losses = _losses(partial(F.smooth_l1_loss, reduction="none", beta=beta), input, target)
    return reduced_loss(losses, chosen_reduction(reduction, size_average, reduce))


def binary_cross_entropy(
    input: AnyTensor,
    target: AnyTensor,
    weight: AnyTensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> AnyTensor:
    """See `F.binary_cross_entropy`."""
    losses = _losses(_weighted(F.binary_cross_entropy), input, target, weight=weight)
    return reduced_loss(losses, chosen_reduction(reduction, size_average, reduce))


def binary_cross_entropy_with_logits(
    input: AnyTensor,
    target: AnyTensor,
    weight: AnyTensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: AnyTensor | None = None,
) -> AnyTensor:
    """See `F.binary_cross_entropy_with_logits`."""
    function = partial(F.binary_cross_entropy_with_logits, reduction="none")
    losses = _losses(function, input, target, weight=weight, pos_weight=pos_weight)
    return reduced_loss(losses, chosen_reduction(reduction, size_average, reduce))

"""Cross-entropy and negative log-likelihood, over the samples that have both scores and a target."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine.aggregate import is_integral
from pyhybrid._functions import fills, shapes, statistics
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.neural.entries import (
    AnyTensor,
    as_whole_rows,
    has_gaps,
    moved_last,
    on_shared_entries,
    operand,
)
from pyhybrid._functions.neural.losses import chosen_reduction, reduced_loss
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import accumulator
from pyhybrid._runtime import private
from pyhybrid._runtime.modes import innermost, tracing
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain
from pyhybrid.checks import InputError


class _Criterion(NamedTuple):
    """The options of a loss over classes."""

    #: Whether the scores are logits, rather than log-probabilities.
    from_logits: bool
    weight: Tensor | None
    ignore_index: int
    smoothing: float = 0.0

    def of(self, scores: Tensor, target: Tensor, reduction: str) -> Tensor:
        """Return torch's loss."""
        if not self.from_logits:
            return F.nll_loss(scores, target, self.weight, ignore_index=self.ignore_index, reduction=reduction)
        return F.cross_entropy(
            scores,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.smoothing,
        )

    def of_rows(self, scores: Tensor, target: Tensor) -> Tensor:
        """Return the loss of each row, `[..., 1]`, given `[..., classes]` and either that or labels `[..., 1]`."""
        rows = scores.reshape(-1, scores.shape[-1])
        target = target.flatten() if is_integral(target.dtype) else target.reshape(rows.shape)
        return self.of(rows, target, "none").view(*scores.shape[:-1], 1)

    def weights_of(self, labels: Tensor) -> Tensor:
        """Return how much each label counts in a mean."""
        counted = labels != self.ignore_index
        if self.weight is None:
            return counted
        return self.weight[torch.where(counted, labels, 0).long()] * counted


def cross_entropy(
    input: AnyTensor,
    target: AnyTensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> AnyTensor:
    """See `F.cross_entropy`."""
    if not 0 <= label_smoothing <= 1:
        raise InputError(f"label_smoothing is {label_smoothing}; it must lie between 0 and 1")
    criterion = _Criterion(True, weight, ignore_index, label_smoothing)
    return _loss(criterion, input, target, chosen_reduction(reduction, size_average, reduce))


def nll_loss(
    input: AnyTensor,
    target: AnyTensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> AnyTensor:
    """See `F.nll_loss`."""
    criterion = _Criterion(False, weight, ignore_index)
    return _loss(criterion, input, target, chosen_reduction(reduction, size_average, reduce))


def _loss(criterion: _Criterion, input: AnyTensor, target: AnyTensor, reduction: str) -> AnyTensor:
    input = operand(input, "input")
    target = operand(target, "target")
    dim = _class_dim(criterion, input, target)
    if isinstance(input, HybridTensor) and input._has_fill:
        # Every class of every sample counts.
        fills.require_small(input.shape, input._values)
        input = input.to_dense()
    if not has_gaps(input) and not has_gaps(target):
        return criterion.of(as_plain(input), as_plain(target), reduction)

    scores = _classes_last(input, dim)
    has_labels = is_integral(target.dtype)
    if not has_labels:
        target = _classes_last(target, dim)
    elif isinstance(target, Tensor):
        target = target.unsqueeze(-1)
    else:
        target = shapes.unsqueeze(target, -1)

    if all(isinstance(part, Tensor) or part.dense_dim for part in (scores, target)):
        losses = on_shared_entries(criterion.of_rows, [scores, target])
    else:
        losses = _among_present_classes(criterion, scores, target)
    if has_labels and reduction == "mean":
        weights = on_shared_entries(lambda _, labels: criterion.weights_of(labels), [losses.detach(), target])
        return reduced_loss(losses, reduction, weights)
    return reduced_loss(shapes.squeeze(losses, -1), reduction)


def _class_dim(criterion: _Criterion, input: AnyTensor, target: AnyTensor) -> int:
    """Check the shapes, and return the dim of the classes."""
    if not input.ndim:
        raise InputError("input has no dims; it must have one for the classes")
    dim = min(1, input.ndim - 1)
    samples = (*input.shape[:dim], *input.shape[dim + 1 :])
    if not (criterion.from_logits or is_integral(target.dtype)):
        raise InputError(f"target has dtype {target.dtype}; nll_loss takes integer labels")
    wanted = samples if is_integral(target.dtype) else tuple(input.shape)
    if tuple(target.shape) != wanted:
        raise InputError(
            f"input has shape {list(input.shape)}, with the classes in dim {dim}, so a target of {target.dtype} must "
            f"have shape {list(wanted)}, not {list(target.shape)}; if the classes are last, pass input.movedim(-1, 1)"
        )
    if criterion.weight is not None and checks.tensor(criterion.weight, "weight").shape != (input.shape[dim],):
        raise InputError(f"weight has shape {list(criterion.weight.shape)}; give one for each of {input.shape[dim]}")
    return dim


def _classes_last(tensor: AnyTensor, dim: int) -> AnyTensor:
    """Move the classes to the last dim, a dense one if possible. A tracer cannot see whether a mask allows that."""
    rows = as_whole_rows(tensor, dim) if has_gaps(tensor) and not tracing() else None
    return moved_last(tensor, dim) if rows is None else rows


def _over_classes(tensor: AnyTensor, reduction: str = "sum") -> AnyTensor:
    if isinstance(tensor, Tensor):
        return getattr(tensor, reduction)(-1, keepdim=True)
    groups: Hybrid = reduced(tensor, reduction, (tensor.ndim - 1,), False, sparse=True)
    return shapes.unsqueeze(groups, -1)


def _among_present_classes(criterion: _Criterion, scores: AnyTensor, target: AnyTensor) -> Hybrid:
    """Return each sample's loss, `[..., 1]`, where its scores or its probabilities may lack some classes."""
    logs = scores
    if torch.is_autocast_enabled(scores.device.type):
        logs = scores.to(accumulator(scores.dtype))  # as autocast does for torch's losses
    if criterion.from_logits:
        logs = logs.log_softmax(-1) if isinstance(logs, Tensor) else statistics.softmax(logs, (logs.ndim - 1,), True)
    if criterion.weight is not None:
        logs = logs * criterion.weight if isinstance(logs, Tensor) else combined(torch.mul, logs, criterion.weight)
    if isinstance(target, HybridTensor) and target._has_fill and has_gaps(logs) and logs._is_masked:
        target = target.to_dense()

    has_labels = is_integral(target.dtype)
    likelihoods = _at_labels(logs, target) if has_labels else _over_classes(combined(torch.mul, logs, target))
    if criterion.smoothing:
        uniform = _over_classes(logs, "mean")
        share = criterion.smoothing
        likelihoods = combined(lambda own, uniform: (1 - share) * own + share * uniform, likelihoods, uniform)
    losses = combined(torch.neg, likelihoods)
    if not has_labels:
        return losses

    def unless_ignored(loss: Tensor, label: Tensor) -> Tensor:
        is_ignored = label == criterion.ignore_index
        _require_classes(label.masked_fill(is_ignored, 0), scores.shape[-1])
        return loss.masked_fill(is_ignored, 0)

    return on_shared_entries(unless_ignored, [losses, target])


def _require_classes(labels: Tensor, count: int) -> None:
    """Refuse a label that names no class, which would otherwise pass for that of a missing one."""
    if tracing():
        private.assert_async(((labels >= 0) & (labels < count)).all(), "a label in target is out of range")
    elif labels.numel():
        low, high = innermost(labels).aminmax()
        checks.in_range(int(low), int(high), count, "target", "the classes")


def _at_labels(logs: AnyTensor, labels: AnyTensor) -> Hybrid:
    """Return each sample's log-probability of its label. That of a missing class is -inf."""
    classes = torch.arange(logs.shape[-1], device=logs.device)
    hits = combined(lambda log, own, label: (own == label).expand_as(log), logs, classes, labels)
    chosen = _over_classes(combined(lambda log, hit: torch.where(hit, log, 0), logs, hits))
    return combined(lambda log, found: torch.where(found > 0, log, -torch.inf), chosen, _over_classes(hits))

"""Layer, RMS and batch normalisation, with the statistics of the entries alone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import fills
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.neural.entries import AnyTensor
from pyhybrid._functions.neural.norms import has_too_many_groups, widened
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import accumulator
from pyhybrid._runtime import private
from pyhybrid._tensor.base import Hybrid, HybridTensor, as_plain
from pyhybrid.checks import InputError


def layer_norm(
    input: Hybrid,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Hybrid:
    """See `F.layer_norm`."""
    dims = _last_dims("layer_norm", input, normalized_shape, weight=weight, bias=bias)
    if len(dims) <= input.dense_dim:
        return fills.mapped(input, lambda values: F.layer_norm(values, normalized_shape, weight, bias, eps))
    wide = widened(input, "layer_norm")
    centred = combined(torch.sub, wide, _mean(wide, dims))
    return _scaled(centred, _mean(combined(torch.square, centred), dims), eps, weight, bias).to(input.dtype)


def rms_norm(
    input: Hybrid, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Hybrid:
    """See `F.rms_norm`."""
    dims = _last_dims("rms_norm", input, normalized_shape, weight=weight)
    if len(dims) <= input.dense_dim:
        return fills.mapped(input, lambda values: F.rms_norm(values, list(normalized_shape), weight, eps))
    wide = widened(input, "rms_norm")
    if eps is None:
        eps = torch.finfo(wide.dtype).eps
    return _scaled(wide, _mean(combined(torch.square, wide), dims), eps, weight, None).to(input.dtype)


def _last_dims(name: str, input: Hybrid, shape: Sequence[int], **parameters: Tensor | None) -> tuple[int, ...]:
    """Check the arguments of a normalisation over the last dims, and return those."""
    checks.instance(input, HybridTensor, f"the input of {name}")
    if not shape or tuple(input.shape[-len(shape) :]) != tuple(shape):
        raise InputError(f"normalized_shape is {list(shape)}; it must be the end of the shape {list(input.shape)}")
    _require_shape(shape, parameters)
    return tuple(range(input.ndim - len(shape), input.ndim))


def _require_shape(shape: Sequence[int], parameters: dict[str, Tensor | None]) -> None:
    for name, parameter in parameters.items():
        if parameter is not None and tuple(checks.tensor(parameter, name).shape) != tuple(shape):
            raise InputError(f"{name} has shape {list(parameter.shape)}, but the normalised dims have {list(shape)}")


def _mean(tensor: Hybrid, dims: tuple[int, ...]) -> AnyTensor:
    return reduced(tensor, "mean", dims, True, has_too_many_groups(tensor, dims))


def _scaled(centred: Hybrid, variance: AnyTensor, eps: float, weight: Tensor | None, bias: Tensor | None) -> Hybrid:
    def scale(values: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        values = values * (variance + eps).rsqrt()
        if weight is not None:
            values = values * weight
        return values if bias is None else values + bias

    return combined(scale, centred, variance, weight, bias)


def batch_norm(
    input: Hybrid,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Hybrid:
    """See `F.batch_norm`. A channel with fewer than two entries takes the running statistics, and leaves them alone."""
    checks.instance(input, HybridTensor, "the input of batch_norm")
    if input.ndim < 2:
        raise InputError(f"batch_norm needs the channels in dim 1, and got shape {list(input.shape)}")
    parameters = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    _require_shape(input.shape[1:2], parameters)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise InputError("pass both running_mean and running_var; only in training may both be None")
    if _is_list_of_samples(input):
        rows = F.batch_norm(input._stored(), running_mean, running_var, weight, bias, training, momentum, eps)
        return input._like(input._structure, rows)

    wide = widened(input, "batch_norm")
    channels = (-1,) + (1,) * (input.ndim - 2)
    mean, variance, weight, bias = [None if part is None else part.view(channels) for part in parameters.values()]
    if training:
        centred, variance = _centred_on_batch(wide, mean, variance, momentum)
    else:
        centred = combined(torch.sub, wide, mean)
    assert variance is not None
    return _scaled(centred, variance.to(accumulator(variance.dtype)), eps, weight, bias).to(input.dtype)


def _is_list_of_samples(input: Hybrid) -> bool:
    """Tell whether the values are themselves a batch that torch can normalise."""
    is_listed = input._structural_dim == 1 and not (input._is_masked or input._has_fill)
    return is_listed and private.is_surely(input._structure.rows[0] > 1)


def _centred_on_batch(
    input: Hybrid, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Hybrid, Tensor]:
    """Return the input less each channel's mean, and their variances. Update the running statistics."""
    dims = (0, *range(2, input.ndim))

    def of_channels(tensor: Hybrid, reduction: str) -> Tensor:
        return as_plain(reduced(tensor, reduction, dims, True))[0]

    mean = of_channels(input, "mean")
    if running_mean is None or running_var is None:
        centred = combined(torch.sub, input, mean)
        return centred, of_channels(combined(torch.square, centred), "mean")

    count = of_channels(combined(torch.ones_like, input.detach()), "sum")
    mean = torch.where(count > 1, mean, running_mean)
    centred = combined(torch.sub, input, mean)
    squares = of_channels(combined(torch.square, centred), "sum")
    variance = torch.where(count > 1, squares / count.clamp_min(1), running_var)
    unbiased = torch.where(count > 1, squares / (count - 1).clamp_min(1), running_var)
    running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
    running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
    return centred, variance

"""Each supported function that `torch.Tensor` has as a method, as a method."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, Self, cast, overload

import torch
from torch import Tensor

from pyhybrid._functions import (
    blocks,
    comparing,
    diagonals,
    dispatch,
    gathering,
    indexing,
    matrices,
    parts,
    quantiles,
    scans,
    shapes,
    signatures,
    sorting,
    windows,
)
from pyhybrid._functions.entry_methods import Selectable
from pyhybrid._planning.structures import Mask, Pattern
from pyhybrid._tensor.base import Hybrid

P = ParamSpec("P")


def _method[**P, R](operation: Callable[P, R]) -> Callable[P, R]:
    """Return an operation as a method with its signature, which also takes NumPy's names for keywords."""

    @functools.wraps(operation)
    def method(*arguments: P.args, **keywords: P.kwargs) -> R:
        if keywords:
            return operation(*arguments, **dispatch.torch_keywords(keywords))
        return operation(*arguments, **keywords)

    return method


def _of_any_kind(function: Callable[..., object]) -> Callable[..., Any]:
    """Return the method for a function in the table, whose result may be plain."""
    method = _method(dispatch.OPERATIONS[function])
    method.__name__ = function.__name__
    method.__doc__ = f"See `torch.Tensor.{function.__name__}`."
    return method


class _KeepsClass(Protocol):
    """To a type checker, a method that takes any arguments and returns its own class."""

    @overload
    def __get__[H: Hybrid](self, tensor: None, owner: type[H], /) -> Callable[..., H]: ...
    @overload
    def __get__[H: Hybrid](self, tensor: H, owner: type, /) -> Callable[..., H]: ...


def _of_same_kind(function: Callable[..., object]) -> _KeepsClass:
    """Do the same for a function that keeps the class."""
    return cast(_KeepsClass, _of_any_kind(function))


def _unary[H: Hybrid](function: Callable[..., object]) -> Callable[[H], H]:
    """Do the same for a function that keeps the class, and has no other argument."""
    return _of_any_kind(function)


def _listed(arguments: tuple[Any, ...]) -> Sequence[int]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


class WithTorchMethods[S: (Pattern, Mask)](Selectable[S]):
    """Gives sparse and masked tensors the methods of `torch.Tensor`."""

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

    def expand(self, *sizes: Any, size: Any = None) -> Self:
        """See `torch.Tensor.expand`. The entries are repeated, so the result takes memory of its own."""
        return parts.expand(self, _listed(sizes) if size is None else size)

    def expand_as(self, other: Hybrid | Tensor) -> Self:
        """Expand to the shape of another tensor."""
        return parts.expand(self, other.shape)

    def flip(self, *chosen: Any, dims: Any = None) -> Self:
        """See `torch.flip`."""
        return parts.flip(self, _listed(chosen) if dims is None else dims)

    @property
    def real(self) -> Self:
        """The real parts."""
        return dispatch.OPERATIONS[torch.real](self)

    @property
    def imag(self) -> Self:
        """The imaginary parts."""
        return dispatch.OPERATIONS[torch.imag](self)

    __neg__ = _unary(torch.neg)
    __pos__ = _unary(torch.positive)
    __abs__ = _unary(torch.abs)
    __invert__ = _unary(torch.bitwise_not)

    abs = _unary(torch.abs)
    absolute = _unary(torch.absolute)
    acos = _unary(torch.acos)
    acosh = _unary(torch.acosh)
    angle = _unary(torch.angle)
    arccos = _unary(torch.arccos)
    arccosh = _unary(torch.arccosh)
    arcsin = _unary(torch.arcsin)
    arcsinh = _unary(torch.arcsinh)
    arctan = _unary(torch.arctan)
    arctanh = _unary(torch.arctanh)
    asin = _unary(torch.asin)
    asinh = _unary(torch.asinh)
    atan = _unary(torch.atan)
    atanh = _unary(torch.atanh)
    bitwise_not = _unary(torch.bitwise_not)
    ceil = _unary(torch.ceil)
    conj = _unary(torch.conj)
    conj_physical = _unary(torch.conj_physical)
    cos = _unary(torch.cos)
    cosh = _unary(torch.cosh)
    deg2rad = _unary(torch.deg2rad)
    digamma = _unary(torch.digamma)
    erf = _unary(torch.erf)
    erfc = _unary(torch.erfc)
    erfinv = _unary(torch.erfinv)
    exp = _unary(torch.exp)
    exp2 = _unary(torch.exp2)
    expm1 = _unary(torch.expm1)
    fix = _unary(torch.fix)
    floor = _unary(torch.floor)
    frac = _unary(torch.frac)
    i0 = _unary(torch.i0)
    isfinite = _unary(torch.isfinite)
    isinf = _unary(torch.isinf)
    isnan = _unary(torch.isnan)
    isneginf = _unary(torch.isneginf)
    isposinf = _unary(torch.isposinf)
    lgamma = _unary(torch.lgamma)
    log = _unary(torch.log)
    log10 = _unary(torch.log10)
    log1p = _unary(torch.log1p)
    log2 = _unary(torch.log2)
    logical_not = _unary(torch.logical_not)
    neg = _unary(torch.neg)
    negative = _unary(torch.negative)
    positive = _unary(torch.positive)
    rad2deg = _unary(torch.rad2deg)
    reciprocal = _unary(torch.reciprocal)
    relu = _unary(torch.relu)
    rsqrt = _unary(torch.rsqrt)
    sgn = _unary(torch.sgn)
    sigmoid = _unary(torch.sigmoid)
    sign = _unary(torch.sign)
    signbit = _unary(torch.signbit)
    sin = _unary(torch.sin)
    sinc = _unary(torch.sinc)
    sinh = _unary(torch.sinh)
    sqrt = _unary(torch.sqrt)
    square = _unary(torch.square)
    tan = _unary(torch.tan)
    tanh = _unary(torch.tanh)
    trunc = _unary(torch.trunc)

    addcdiv = _of_same_kind(torch.addcdiv)
    addcmul = _of_same_kind(torch.addcmul)
    arctan2 = _of_same_kind(torch.arctan2)
    atan2 = _of_same_kind(torch.atan2)
    bitwise_and = _of_same_kind(torch.bitwise_and)
    bitwise_left_shift = _of_same_kind(torch.bitwise_left_shift)
    bitwise_or = _of_same_kind(torch.bitwise_or)
    bitwise_right_shift = _of_same_kind(torch.bitwise_right_shift)
    bitwise_xor = _of_same_kind(torch.bitwise_xor)
    clamp = _of_same_kind(torch.clamp)
    clamp_max = _of_same_kind(torch.clamp_max)
    clamp_min = _of_same_kind(torch.clamp_min)
    clip = _of_same_kind(torch.clip)
    clone = _of_same_kind(torch.clone)
    copysign = _of_same_kind(torch.copysign)
    div = _of_same_kind(torch.div)
    divide = _of_same_kind(torch.divide)
    eq = _of_same_kind(torch.eq)
    float_power = _of_same_kind(torch.float_power)
    floor_divide = _of_same_kind(torch.floor_divide)
    fmax = _of_same_kind(torch.fmax)
    fmin = _of_same_kind(torch.fmin)
    fmod = _of_same_kind(torch.fmod)
    ge = _of_same_kind(torch.ge)
    greater = _of_same_kind(torch.greater)
    greater_equal = _of_same_kind(torch.greater_equal)
    gt = _of_same_kind(torch.gt)
    hardshrink = _of_same_kind(torch.hardshrink)
    hypot = _of_same_kind(torch.hypot)
    isclose = _of_same_kind(torch.isclose)
    le = _of_same_kind(torch.le)
    lerp = _of_same_kind(torch.lerp)
    less = _of_same_kind(torch.less)
    less_equal = _of_same_kind(torch.less_equal)
    logaddexp = _of_same_kind(torch.logaddexp)
    logaddexp2 = _of_same_kind(torch.logaddexp2)
    logical_and = _of_same_kind(torch.logical_and)
    logical_or = _of_same_kind(torch.logical_or)
    logical_xor = _of_same_kind(torch.logical_xor)
    logit = _of_same_kind(torch.logit)
    lt = _of_same_kind(torch.lt)
    masked_fill = _of_same_kind(torch.masked_fill)
    maximum = _of_same_kind(torch.maximum)
    minimum = _of_same_kind(torch.minimum)
    mul = _of_same_kind(torch.mul)
    multiply = _of_same_kind(torch.multiply)
    nan_to_num = _of_same_kind(torch.nan_to_num)
    ne = _of_same_kind(torch.ne)
    nextafter = _of_same_kind(torch.nextafter)
    not_equal = _of_same_kind(torch.not_equal)
    pow = _of_same_kind(torch.pow)
    remainder = _of_same_kind(torch.remainder)
    round = _of_same_kind(torch.round)
    sub = _of_same_kind(torch.sub)
    subtract = _of_same_kind(torch.subtract)
    true_divide = _of_same_kind(torch.true_divide)
    xlogy = _of_same_kind(torch.xlogy)
    softmax = _of_same_kind(torch.softmax)
    log_softmax = _of_same_kind(torch.log_softmax)
    where = _of_same_kind(Tensor.where)

    amax = _of_any_kind(torch.amax)
    amin = _of_any_kind(torch.amin)
    argmax = _of_any_kind(torch.argmax)
    argmin = _of_any_kind(torch.argmin)
    prod = _of_any_kind(torch.prod)
    any = _of_any_kind(torch.any)
    all = _of_any_kind(torch.all)
    var = _of_any_kind(torch.var)
    std = _of_any_kind(torch.std)
    logsumexp = _method(signatures.logsumexp)
    count_nonzero = _method(signatures.count_nonzero)

    sort = _method(sorting.sort)
    argsort = _method(sorting.argsort)
    topk = _method(sorting.topk)
    median = _method(quantiles.median)
    quantile = _method(quantiles.quantile)
    cumsum = _method(scans.cumsum)
    cumprod = _method(scans.cumprod)

    matmul = _method(matrices.matmul)
    mm = _method(matrices.mm)
    bmm = _method(matrices.bmm)
    mv = _method(matrices.mv)
    addmm = _method(matrices.addmm)
    kron = _method(blocks.kron)
    diagonal = _method(diagonals.diagonal)
    triu = _method(diagonals.triu)
    tril = _method(diagonals.tril)
    equal = _method(comparing.equal)
    allclose = _method(comparing.allclose)

    flatten = _method(shapes.flatten)
    unflatten = _method(shapes.unflatten)
    t = _method(shapes.t)
    transpose = _method(shapes.transpose)
    movedim = _method(shapes.movedim)
    squeeze = _method(shapes.squeeze)
    unsqueeze = _method(shapes.unsqueeze)
    unbind = _method(indexing.unbind)
    select = _method(indexing.select)
    index_select = _method(indexing.index_select)
    narrow = _method(parts.narrow)
    chunk = _method(parts.chunk)
    split = _method(parts.split)
    broadcast_to = _method(parts.expand)
    gather = _method(gathering.gather)
    unfold = _method(windows.unfold)

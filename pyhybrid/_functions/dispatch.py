"""Maps torch's functions, by name and with their own signatures, to the operations here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from pyhybrid import checks
from pyhybrid._functions import elementwise, extrema, fills, indexing, joining, matrices, shapes, statistics
from pyhybrid._functions.reductions import reduced
from pyhybrid._runtime import private
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import Dims, InputError

#: These act on the union of their operands' entries.
ADDITIVE = frozenset(
    "add sub subtract rsub __rsub__ logical_or logical_xor bitwise_or bitwise_xor __or__ __xor__".split()  # noqa: SIM905
)
ELEMENTWISE = ADDITIVE | frozenset(
    """
    abs absolute acos acosh angle asin asinh atan atan2 atanh bitwise_and bitwise_not ceil celu clamp clamp_max
    clamp_min clip clone conj copysign cos cosh deg2rad digamma div divide elu eq erf erfc erfinv exp exp2 expit expm1
    float_power floor floor_divide fmax fmin fmod frac ge gelu greater greater_equal gt hardshrink hardsigmoid hardswish
    hardtanh hypot imag isclose isfinite isinf isnan isneginf isposinf le leaky_relu lerp less less_equal lgamma log
    log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logit lt masked_fill maximum minimum mish mul
    multiply nan_to_num ne neg negative not_equal ones_like positive pow rad2deg real reciprocal relu relu6 remainder
    round rsqrt selu sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink softsign sqrt square tan tanh
    tanhshrink threshold _threshold true_divide trunc where xlogy zeros_like full_like addcmul addcdiv
    __and__ __eq__ __floordiv__ __rdiv__ __rfloordiv__ __rmod__ __rpow__
    """.split()  # noqa: SIM905
)


def _dims(tensor: HybridTensor[Any], dim: Dims) -> tuple[int, ...]:
    """In torch, no dims means all dims, and a tensor without any still takes 0 and -1."""
    chosen = () if dim is None else checks.dims(dim, max(tensor.ndim, 1), "dim")
    return chosen if chosen and tensor.ndim else tuple(range(tensor.ndim))


def _cast(tensor: HybridTensor[Any], dtype: torch.dtype | None) -> HybridTensor[Any]:
    return tensor if dtype is None else tensor.to(dtype)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        result = reduced(_cast(input, dtype), name, _dims(input, dim), keepdim)
        return result if dtype is None else result.to(dtype)

    return reduce


def _extremum(name: str) -> Callable[..., Any]:
    def extremum(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, HybridTensor | torch.Tensor):
            return elementwise.combined(getattr(torch, name), input, dim if other is None else other)
        if dim is None:
            return reduced(input, name, _dims(input, None), False)
        return getattr(torch.return_types, name)(extrema.with_positions(input, name, dim, keepdim))

    return extremum


def _variance(root: bool) -> Callable[..., Any]:
    def variance(
        input: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        correction = int(unbiased) if correction is None else correction
        return statistics.variance(input, _dims(input, dim), correction, keepdim, root)

    return variance


def _softmax(log: bool) -> Callable[..., Any]:
    def softmax(input: Any, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Any:
        return statistics.softmax(_cast(input, dtype), checks.dim(dim, input.ndim, "dim"), log)

    return softmax


def _any(input: Any, dim: Dims = None, keepdim: bool = False) -> Any:
    return reduced(input.to(torch.bool), "max", _dims(input, dim), keepdim)


def _layer_norm(input: Any, normalized_shape: Sequence[int], *arguments: Any, **keywords: Any) -> Any:
    if len(normalized_shape) > input.dense_dim:
        raise InputError(f"layer_norm acts on dense dims, and the dense shape is {list(input.denseshape)}")
    return fills.mapped(input, lambda values: F.layer_norm(values, normalized_shape, *arguments, **keywords))


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        input._factors("dropout")
    return input._like(input._structure, F.dropout(input._stored(), p, training))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "prod": _reduction("mul"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max": _extremum("max"),
    "min": _extremum("min"),
    "argmax": lambda input, dim=None, keepdim=False: extrema.position(input, "max", dim, keepdim),
    "argmin": lambda input, dim=None, keepdim=False: extrema.position(input, "min", dim, keepdim),
    "any": _any,
    "all": lambda input, dim=None, keepdim=False: ~_any(input == 0, dim, keepdim),
    "var": _variance(False),
    "std": _variance(True),
    "softmax": _softmax(False),
    "log_softmax": _softmax(True),
    "logsumexp": lambda input, dim, keepdim=False: statistics.logsumexp(input, _dims(input, dim), keepdim),
    "matmul": matrices.matmul,
    "mm": lambda input, mat2: matrices.matmul(input, mat2),
    "bmm": lambda input, mat2: matrices.matmul(input, mat2),
    "mv": lambda input, vec: matrices.matmul(input, vec),
    "linear": matrices.linear,
    "layer_norm": _layer_norm,
    "embedding": lambda input, *rest, **options: fills.mapped(input, lambda ids: F.embedding(ids, *rest, **options)),
    "dropout": _dropout,
    "detach": lambda input: input.detach(),
    "numel": lambda input: input.numel(),
    "stack": joining.stack,
    **dict.fromkeys(["cat", "concat", "concatenate"], joining.cat),
    **{name: getattr(indexing, name) for name in ("select", "index_select", "unbind")},
    **{
        name: getattr(shapes, name)
        for name in ("reshape", "flatten", "unflatten", "permute", "transpose", "t", "movedim", "squeeze", "unsqueeze")
    },
}
_ON_PLAIN = frozenset("__getitem__ __setitem__ __iand__ __ior__ __ixor__ __imod__ __ifloordiv__ __ipow__".split())  # noqa: SIM905
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


def call(function: Any, arguments: Sequence[Any], given: dict[str, Any]) -> Any:
    """Run a torch function on arguments among which is a sparse or masked tensor."""
    name = str(function.__name__)
    if name in ELEMENTWISE and not given and name != "where":
        return elementwise.combined(function, *arguments, additive=name in ADDITIVE)
    name = name.removeprefix("special_").removeprefix("linalg_")
    # These tensors never change, so an activation built with inplace=True returns a new one.
    keywords = {_SYNONYMS.get(key, key): value for key, value in given.items() if key != "inplace"}
    if keywords.pop("out", None) is not None:
        raise InputError(f"{name} got out=, but sparse and masked tensors never change; use the returned one")
    if function is torch.Tensor.matmul and torch.compiler.is_dynamo_compiling():
        # Dynamo turns both `t @ x` and `x @ t` into `x.matmul(t)`. Outside the graph, Python keeps them apart.
        private.break_graph("Write torch.matmul(a, b) in place of a @ b to keep the product in the graph")
    if name in _ON_PLAIN or (name.endswith("_") and not name.endswith("__")):
        # As a TypeError, this would make `x += t` rebind `x` and leave its memory as it was.
        raise InputError(f"{name} cannot take a sparse or masked tensor; pass its .to_dense()")
    if name in ELEMENTWISE and not (name == "where" and len(arguments) + len(keywords) == 1):
        return elementwise.applied(function, arguments, keywords, name in ADDITIVE)
    if name not in FUNCTIONS:
        raise TypeError(
            f"{name} is not supported on sparse or masked tensors; apply it to the entries with "
            ".tuplewiseapply(function), write it with contract, or call .to_dense() first"
        )
    return FUNCTIONS[name](*arguments, **keywords)

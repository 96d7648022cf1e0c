"""The table of supported torch functions. `__torch_function__` looks them up here, and the methods come from here."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._functions import (
    blocks,
    choosing,
    comparing,
    diagonals,
    einsum,
    elementwise,
    gathering,
    indexing,
    joining,
    matrices,
    parts,
    quantiles,
    scans,
    shapes,
    signatures,
    sorting,
    windows,
)
from pyhybrid._functions.broadcasting import hybrids_among
from pyhybrid._functions.elementwise import Rule
from pyhybrid._functions.neural.table import NEURAL_OPERATIONS
from pyhybrid._runtime import private
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError

Function = Callable[..., Any]

#: The elementwise functions, by their names in `torch`, `torch.Tensor` and `torch.special`.
_ELEMENTWISE = {
    Rule.SUM: "add sub subtract rsub __rsub__",
    Rule.PRODUCT: "mul multiply bitwise_and logical_and __and__ __rand__",
    Rule.QUOTIENT: "div divide true_divide floor_divide __floordiv__",
    Rule.INTERSECTION: "__rdiv__ __rfloordiv__",
    Rule.GENERAL: """
        abs absolute acos acosh addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_not bitwise_or bitwise_xor
        ceil celu clamp clamp_max clamp_min clip clone conj copysign cos cosh deg2rad digamma eq erf erfc erfinv exp
        exp2 expit expm1 float_power floor fmax fmin fmod frac full_like ge greater greater_equal gt hardshrink hypot
        imag isclose isfinite isinf isnan isneginf isposinf le lerp less less_equal lgamma log log10 log1p log2
        logaddexp logical_not logical_or logical_xor logit lt maximum minimum nan_to_num ne neg negative not_equal
        ones_like positive pow rad2deg real reciprocal relu remainder round rsqrt selu sgn sigmoid sign signbit sin sinc
        sinh sqrt square tan tanh threshold trunc xlogy zeros_like
        arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_left_shift bitwise_right_shift conj_physical fix i0
        logaddexp2 nextafter __lshift__ __rlshift__ __rrshift__ __rshift__
        __eq__ __mod__ __or__ __pow__ __rmod__ __ror__ __rpow__ __rxor__ __xor__
        """,
}
#: Their names in `torch.nn.functional`.
_ACTIVATIONS = """
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu sigmoid silu softplus
    softshrink softsign tanh tanhshrink threshold
    """
#: NumPy's names for arguments, which torch accepts too.
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


def _spellings(name: str) -> list[Function]:
    """Return the functions that torch has under a name."""
    owners = [Tensor] if name.startswith("__") else [torch, Tensor, torch.special]
    found = [getattr(owner, name, None) for owner in owners]
    return [function for function in found if function is not None and callable(function)]


def _elementwise(function: Function, rule: Rule) -> Function:
    def run(*arguments: object, **keywords: object) -> Hybrid:
        return elementwise.applied(function, arguments, keywords, rule)

    return run


def _with_inplace(operation: Function, function: Function) -> Function:
    """Let an operation take `inplace`, if `function` does: the result then replaces the contents of the input."""
    if not inspect.isfunction(function):
        return operation
    parameters = list(inspect.signature(function).parameters)
    if "inplace" not in parameters:
        return operation
    place = parameters.index("inplace")

    def run(*arguments: Any, inplace: bool = False, **keywords: object) -> Hybrid:
        result: Hybrid = operation(*arguments[:place], **keywords)
        if inplace or any(arguments[place:]):
            return arguments[0]._overwritten(result)
        return result

    return run


def _matmul_method(input: Tensor, other: Hybrid) -> Hybrid | Tensor:
    if torch.compiler.is_dynamo_compiling():
        # Dynamo turns both `t @ x` and `x @ t` into `x.matmul(t)`. Outside the graph, Python keeps them apart.
        private.break_graph("Write torch.matmul(a, b) in place of a @ b to keep the product in the graph")
    return matrices.matmul(input, other)


def _table() -> dict[Function, Function]:
    table: dict[Function, Function] = {}
    for rule, names in _ELEMENTWISE.items():
        for name in names.split():
            table |= {function: _elementwise(function, rule) for function in _spellings(name)}
    for name in _ACTIVATIONS.split():
        activation = getattr(F, name)
        table[activation] = _with_inplace(_elementwise(activation, Rule.GENERAL), activation)

    operations: list[tuple[Function, Iterable[Function]]] = [
        (choosing.where, [torch.where]),
        (choosing.where_method, [Tensor.where]),
        (choosing.masked_fill, [torch.masked_fill, Tensor.masked_fill]),
        (signatures.reduction("sum"), [torch.sum]),
        (signatures.reduction("mean"), [torch.mean]),
        (signatures.reduction("mul"), [torch.prod]),
        (signatures.reduction("max"), [torch.amax]),
        (signatures.reduction("min"), [torch.amin]),
        (signatures.extremum("max"), [torch.max, Tensor.max]),
        (signatures.extremum("min"), [torch.min, Tensor.min]),
        (signatures.position("max"), [torch.argmax]),
        (signatures.position("min"), [torch.argmin]),
        (signatures.any_true, [torch.any]),
        (signatures.all_true, [torch.all]),
        (signatures.variance(root=False), [torch.var]),
        (signatures.variance(root=True), [torch.std]),
        (signatures.softmax(log=False), [torch.softmax, torch.special.softmax, F.softmax]),
        (signatures.softmax(log=True), [torch.log_softmax, torch.special.log_softmax, F.log_softmax]),
        (signatures.logsumexp, [torch.logsumexp, torch.special.logsumexp]),
        (signatures.embedding, [F.embedding]),
        (_with_inplace(signatures.dropout, F.dropout), [F.dropout]),
        (lambda input, p, train: signatures.dropout(input, p, train), [torch.dropout]),
        (matrices.matmul, [torch.matmul, torch.linalg.matmul]),
        (_matmul_method, [Tensor.matmul, Tensor.__matmul__]),
        (matrices.mm, [torch.mm, Tensor.mm]),
        (matrices.bmm, [torch.bmm, Tensor.bmm]),
        (matrices.mv, [torch.mv, Tensor.mv]),
        (einsum.einsum, [torch.einsum]),
        (matrices.linear, [F.linear]),
        (lambda input: input.detach(), [torch.detach]),
        (lambda input: input.numel(), [torch.numel]),
        (joining.stack, [torch.stack]),
        (joining.cat, [torch.cat, torch.concat, torch.concatenate]),
        # Importing PyG replaces these two in `torch` with wrappers, and it is the originals that reach us.
        (indexing.select, [private.builtins.select]),
        (indexing.index_select, [private.builtins.index_select]),
        (indexing.unbind, [torch.unbind]),
        (shapes.reshape, [torch.reshape]),
        (shapes.flatten, [torch.flatten]),
        (shapes.unflatten, [torch.unflatten]),
        (shapes.permute, [torch.permute]),
        (shapes.transpose, [torch.transpose]),
        (shapes.t, [torch.t]),
        (shapes.movedim, [torch.movedim]),
        (shapes.squeeze, [torch.squeeze]),
        (shapes.unsqueeze, [torch.unsqueeze]),
        (parts.narrow, [torch.narrow]),
        (parts.chunk, [torch.chunk]),
        (parts.split, [torch.split]),
        (parts.expand, [torch.broadcast_to]),
        (parts.flip, [torch.flip]),
        (gathering.gather, [torch.gather, Tensor.gather]),
        (windows.image_to_patches, [F.unfold]),
        (windows.patches_to_image, [F.fold]),
        (sorting.sort, [torch.sort]),
        (sorting.argsort, [torch.argsort]),
        (sorting.topk, [torch.topk]),
        (quantiles.median, [torch.median]),
        (quantiles.quantile, [torch.quantile]),
        (scans.cumsum, [torch.cumsum]),
        (scans.cumprod, [torch.cumprod]),
        (diagonals.diagonal, [torch.diagonal]),
        (diagonals.triu, [torch.triu]),
        (diagonals.tril, [torch.tril]),
        (blocks.block_diag, [torch.block_diag]),
        (blocks.kron, [torch.kron, Tensor.kron]),
        (matrices.sparse_mm, [torch.sparse.mm]),
        (matrices.addmm, [torch.addmm, Tensor.addmm, torch.sparse.addmm]),
        (comparing.equal, [torch.equal, Tensor.equal]),
        (comparing.allclose, [torch.allclose, Tensor.allclose]),
        (signatures.softmin, [F.softmin]),
        (signatures.count_nonzero, [torch.count_nonzero]),
        (signatures.one_hot, [F.one_hot]),
    ]
    for operation, functions in operations:
        table |= dict.fromkeys(functions, operation)
    return table


#: For each supported function of torch's, the operation with the same signature.
OPERATIONS = _table() | NEURAL_OPERATIONS
# In a strict export, Dynamo passes an operator on as the function of `operator`.
_OPERATORS = {
    getattr(operator, name): _elementwise(getattr(operator, name), rule)
    for rule, names in {
        Rule.SUM: "add sub",
        Rule.PRODUCT: "mul and_",
        Rule.QUOTIENT: "truediv floordiv",
        Rule.GENERAL: "lshift rshift mod pow or_ xor eq ne lt le gt ge",
    }.items()
    for name in names.split()
} | {operator.matmul: matrices.matmul}
_PLACES = {function: place for place, function in enumerate(OPERATIONS | _OPERATORS)}
_LISTED = tuple((OPERATIONS | _OPERATORS).values())


@private.constant_when_traced
def _place_of(function: Function) -> int:
    """Find a function in the table, or return -1. Dynamo's own look-up in a dict misses methods such as `__rsub__`."""
    return _PLACES.get(function, -1)


def torch_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return keyword arguments under torch's own names, and refuse `out=`."""
    keywords = {_SYNONYMS.get(key, key): value for key, value in given.items()}
    if len(keywords) < len(given):
        raise InputError(f"got {' and '.join(given)}; axis means dim and keepdims means keepdim, so pass one of each")
    if keywords.pop("out", None) is not None:
        raise InputError("got out=, but the entries of sparse and masked tensors never change; use the returned tensor")
    return keywords


def call(function: Function, types: Iterable[type], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Run a torch function on arguments among which is a sparse or masked tensor, as `__torch_function__` does."""
    others = [kind for kind in types if kind is not Tensor and not issubclass(kind, HybridTensor)]
    place = _place_of(function)
    if others and (place < 0 or not all(issubclass(kind, Tensor) for kind in others)):
        return NotImplemented
    if place < 0:
        raise _refusal(function, [*arguments, *keywords.values()])
    if keywords:
        return _LISTED[place](*arguments, **torch_keywords(keywords))
    return _LISTED[place](*arguments)


def _refusal(function: Function, arguments: list[object]) -> Exception:
    """Return the error for an unsupported function, with only such advice as keeps the numbers right."""
    name = getattr(function, "__name__", repr(function))
    tensors = hybrids_among(arguments)
    if tensors and all(tensor._has_fill for tensor in tensors):
        advice = "call .to_dense() first"
    elif name.endswith(("loss", "kl_div")) or "cross_entropy" in name:
        advice = (
            "a loss must skip the missing entries, as F.cross_entropy, F.mse_loss and their like do. For this one, "
            "write it out, or call it on the entries alone: t.data[t.mask] of a masked tensor, or t.values of a "
            "sparse one"
        )
    else:
        advice = "if the missing entries should count as zeros there, call .to_dense() first"

    writes = name.startswith(("__i", "__setitem__")) or (name.endswith("_") and not name.endswith("__"))
    if arguments and isinstance(arguments[0], Tensor) and (writes or name == "__getitem__"):
        # As a TypeError, this would make `x += t` rebind `x` and leave its memory as it was.
        return InputError(f"a plain tensor's {name} cannot take a sparse or masked tensor; {advice}")
    return TypeError(f"{name} is not supported on sparse or masked tensors; {advice}")

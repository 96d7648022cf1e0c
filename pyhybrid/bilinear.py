"""Products whose elements are small vectors."""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup, presets, wigner
from pyhybrid._engine.aggregate import is_integral, reduce_message
from pyhybrid._engine.broadcast import common_shape, padded
from pyhybrid._engine.fusion import reduce_functions
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.messages import promoted
from pyhybrid._engine.recording import Argument
from pyhybrid._engine.vectors import product_of_vectors
from pyhybrid._kernels.task import OUT, accumulator
from pyhybrid._planning.structures import Full
from pyhybrid._runtime.modes import starts_with, tracing, under_transform
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError


class Bilinear:
    """A bilinear product of two vectors: `f(x, y)[r] = Σ coefficients[p, q, r] · x[p] · y[q]`.

    It acts on the last dense axis, and the dense axes before that (channels) broadcast. Pass it as
    `product=` to any product, or call it on two plain tensors.

    Args:
        coefficients: `[k1, k2, k3]`; `[k1, k2]` for a scalar result; or `[paths, k1, k2, k3]` for
            several products to be added, see `weighted`. An array that requires a gradient stays live and
            gets one; any other is copied.

    >>> A = SparseTensor([[0, 0], [0, 1]], [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
    >>> spmm(A, 1, torch.tensor([[0.0, 1.0, 0.0], [0.0, 0.0, 2.0]]), product=Bilinear.cross())
    tensor([[2., 0., 1.]])
    >>> Bilinear([[0, 1], [-1, 0]])(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
    tensor(-2.)
    """

    _coefficients: presets.Table
    _scalar = False
    #: Coefficients that may change or need a gradient. They multiply the reduced outer products.
    _live: Tensor | None = None
    _weights: Any = None

    def __init__(self, coefficients: Any) -> None:
        array = checks.tensor(coefficients, "coefficients")
        if not 2 <= array.ndim <= 4:
            raise InputError(
                f"coefficients has shape {list(array.shape)}; it must be [k1, k2, k3], [k1, k2] or [paths, k1, k2, k3]"
            )
        if not isinstance(coefficients, Tensor) and not array.requires_grad:
            array = torch.from_numpy(np.array(coefficients))  # torch would round Python's floats to 32 bits
        self._scalar = array.ndim == 2
        shape = padded((*array.shape, 1) if self._scalar else tuple(array.shape), 4)
        learned = array.requires_grad or isinstance(array, torch.nn.Parameter)
        if learned or array.is_complex() or tracing() or under_transform():
            self._live, self._coefficients = array, presets.outer(shape[1], shape[2], shape[0])
        elif not array.isfinite().all():
            raise InputError("coefficients holds NaN or an infinity; they must be finite")
        else:
            self._coefficients = presets.of_array(array.cpu().double().reshape(shape).numpy(force=True))

    @classmethod
    def _preset(cls, coefficients: presets.Table, scalar: bool = False) -> Self:
        product = object.__new__(cls)
        product._coefficients, product._scalar = coefficients, scalar
        return product

    @classmethod
    def dot(cls, k: int) -> Self:
        """Return the dot product of two `k`-vectors, whose result has no last axis.

        >>> Bilinear.dot(2)(torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
        tensor(11.)
        """
        return cls._preset(presets.dot(checks.size(k, "k")), scalar=True)

    @classmethod
    def cross(cls) -> Self:
        """Return the cross product of two 3-vectors.

        >>> Bilinear.cross()(torch.tensor([1, 0, 0]), torch.tensor([0, 1, 0]))
        tensor([0, 0, 1])
        """
        return cls._preset(presets.hamilton((1, 2, 3)))

    @classmethod
    def complex(cls) -> Self:
        """Return the product of complex numbers stored as (real, imaginary).

        >>> Bilinear.complex()(torch.tensor([1, 2]), torch.tensor([3, 4]))
        tensor([-5, 10])
        """
        return cls._preset(presets.hamilton((0, 1)))

    @classmethod
    def quaternion(cls) -> Self:
        """Return Hamilton's product of quaternions stored as (w, x, y, z).

        >>> Bilinear.quaternion()(torch.tensor([0, 0, 1, 0]), torch.tensor([0, 1, 0, 0]))
        tensor([ 0,  0,  0, -1])
        """
        return cls._preset(presets.hamilton((0, 1, 2, 3)))

    @classmethod
    def clebsch_gordan(cls, l1: int, l2: int, l3: int) -> Self:
        """Return the equivariant product of degrees `l1` and `l2` into `l3`, with e3nn's `o3.wigner_3j`.

        >>> Bilinear.clebsch_gordan(1, 2, 3).coefficients.shape
        torch.Size([3, 5, 7])
        """
        degrees = wigner.degree(l1, "l1"), wigner.degree(l2, "l2"), wigner.degree(l3, "l3")
        return cls._preset(presets.clebsch_gordan(*degrees))

    @classmethod
    def convolution(
        cls, node: Sequence[int], edge: Sequence[int], out: Sequence[int], paths: Sequence[Sequence[int]] | None = None
    ) -> Self:
        """Return several Clebsch-Gordan paths at once, scaled as in e3nn's `uvu` tensor product.

        The first operand is the edge's vector, and the second the node's. Each vector holds
        `2·l + 1` components for each of its degrees, in the order listed.

        Args:
            node: The degrees of the second operand.
            edge: The degrees of the first operand.
            out: The degrees of the result.
            paths: Positions in `(node, edge, out)`, as in e3nn's instructions. By default, all that
                the triangle rule allows, in lexicographic order.

        >>> Bilinear.convolution(node=[0, 1], edge=[0, 1], out=[0, 1]).paths
        5
        """
        node, edge, out = (
            tuple(
                [
                    wigner.degree(value, f"a degree in {name}")
                    for value in _numbers(degrees, name, "degrees, as in [0, 1]")
                ]
            )
            for name, degrees in (("node", node), ("edge", edge), ("out", out))
        )
        if paths is None:
            triples = [(i, j, k) for i in range(len(node)) for j in range(len(edge)) for k in range(len(out))]
            paths = [(i, j, k) for i, j, k in triples if wigner.couples(node[i], edge[j], out[k])]
            if not paths:
                raise InputError(f"no path joins the degrees {node} and {edge} into {out}; see the triangle rule")
        if not isinstance(paths, Sequence) or not paths:
            raise InputError(f"paths is {paths!r}; list at least one, or leave it out for all")
        chosen = tuple([_numbers(path, "a path", "three positions, as in (0, 1, 1)") for path in paths])
        return cls._preset(presets.convolution(node, edge, out, chosen))

    @property
    def paths(self) -> int:
        """The number of products that are added, each of which can be `weighted`."""
        return self._coefficients[1][-1]

    @property
    def coefficients(self) -> Tensor:
        """The array that the constructor would take."""
        if self._live is not None:
            return self._live
        array = presets.to_array(self._coefficients)
        return torch.tensor(array if self.paths != 1 else array[0, ..., 0] if self._scalar else array[0])

    def weighted(self, weights: Any) -> Self:
        """Return this product with a weight for each entry of the first operand, each path and each channel.

        `weights` is of the first operand's kind and has its entries, as `A.with_values(w)` does. Its
        dense shape is `[paths, *channels]`.

        >>> A = SparseTensor([[0], [0]], [[1.0, 2.0]])
        >>> product = Bilinear.complex().weighted(A.with_values(torch.tensor([[10.0]])))
        >>> spmm(A, 1, torch.tensor([[3.0, 4.0]]), product=product)
        tensor([[-50., 100.]])
        """
        if self._weights is not None:
            raise InputError("this product has weights already; multiply the two, and weight the original product")
        return self._with_weights(weights if isinstance(weights, HybridTensor) else checks.tensor(weights, "weights"))

    def _with_weights(self, weights: Any) -> Self:
        product = self._preset(self._coefficients, self._scalar)
        product._live = self._live
        product._weights = weights
        return product

    def _weights_for(self, first: Any) -> Tensor | None:
        """Return the weights, row by row as the values of the first operand."""
        weights = self._weights
        if weights is None or not isinstance(first, HybridTensor):
            return None if weights is None else checks.instance(weights, Tensor, "the weights of a plain operand")
        message = "the weights must have the first operand's entries; pass weighted(A.with_values(w))"
        own, theirs = first._structure, cast(Any, getattr(weights, "_structure", None))
        if type(theirs) is not type(own) or theirs.shape != own.shape:
            raise InputError(message)
        lookup.require_equal(own, theirs, message)
        return weights._factors()

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """Apply the product to the last axis of two plain tensors.

        Any weights are `[rows, paths, *channels]`, where `rows` is the first size of the broadcast operands.
        """
        x, y = checks.tensor(x, "x"), checks.tensor(y, "y")
        weights = self._weights_for(x)
        if not x.ndim or not y.ndim:
            raise InputError(f"the operands have shapes {list(x.shape)} and {list(y.shape)}; each needs a last axis")
        leading = common_shape(tuple(x.shape[:-1]), tuple(y.shape[:-1]))
        rows = Full(leading[:1], x.device)
        x, y = (
            values.expand(rows.shape + padded(values.shape, len(leading) + 1)[1:]) if leading else values
            for values in (x, y)
        )
        plan = lookup.plan_onto("i->i" if leading else "->", rows, rows)
        return self._reduced(plan, [Argument(OUT, x), Argument(OUT, y)], weights, "sum")

    def _reduced(
        self,
        plan: AnyPlan,
        arguments: Sequence[Argument],
        weights: Tensor | None,
        reduction: str,
        score: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Reduce the product over a plan's terms. A sum or a mean makes no array of messages."""
        if len(arguments) != 2:
            raise InputError(f"a Bilinear takes two operands, and got {len(arguments)}")
        dtype = self._dtype([weights, *[argument.values for argument in arguments]], reduction)
        roles, operands = [argument.role for argument in arguments], []
        for (role, values, *_), size in zip(arguments, self._coefficients[1][1:], strict=False):
            ones = (*plan.shapes[role], size)
            operands.append(torch.ones(ones, dtype=dtype, device=plan.device) if values is None else values)
        if weights is not None:
            rows = plan.shapes[roles[0]]
            if not starts_with(weights.shape, rows):
                raise InputError(f"the weights: the shape is {list(weights.shape)}, and must start with {list(rows)}")
            roles.append(roles[0])
            operands.append(weights)
        if reduction in ("sum", "mean") and score is None:
            return self._fused(plan, operands, tuple(roles), reduction, dtype)

        functions = {"product": lambda x, y, weights=None: self._with_weights(weights)(x, y)}
        if score is not None:
            functions["score"] = lambda x, y, weights=None: score(x, y)
        listed = [Argument(role, values) for role, values in zip(roles, operands, strict=True)]
        return reduce_functions(plan, functions, listed, reduction, "a Bilinear is fused only in sums and means")

    def _dtype(self, operands: Sequence[Tensor | None], reduction: str) -> torch.dtype:
        dtype = promoted([values.dtype for values in operands if values is not None])
        if not is_integral(dtype):
            return dtype
        if self._coefficients[2] and reduction != "mean" and self._live is None:
            return torch.int64 if dtype is torch.bool else dtype
        return torch.get_default_dtype()

    def _fused(
        self, plan: AnyPlan, operands: list[Tensor], roles: tuple[int, ...], reduction: str, dtype: torch.dtype
    ) -> Tensor:
        table, sizes, _ = self._coefficients
        message = product_of_vectors(table, sizes, dtype if self._live is None else accumulator(dtype), roles)
        out = reduce_message(plan, message, operands, reduction)
        if self._live is None:
            return out.squeeze(-1) if self._scalar else out
        live = self._live if self._live.requires_grad else self._live.to(plan.device)
        checks.same_device(live.device, plan.device, "the coefficients and the operands")
        dtype = torch.promote_types(dtype, torch.complex64) if live.is_complex() else dtype
        matrix = live.flatten() if self._scalar else live.flatten(0, -2)
        with torch.autocast(plan.device.type, enabled=False):
            return (out.to(accumulator(dtype)) @ matrix.to(accumulator(dtype))).to(dtype)

    def __repr__(self) -> str:
        return f"Bilinear(shape={list(self.coefficients.shape)}{'' if self._weights is None else ', weighted'})"


def _numbers(values: Any, argument: str, wanted: str) -> tuple[int, ...]:
    try:
        return tuple([checks.integer(value, argument) for value in values])
    except TypeError, InputError:
        raise InputError(f"{argument} is {values!r}; it must list {wanted}") from None

"""Products whose elements are small vectors."""

import math
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup, presets, wigner
from pyhybrid._engine.aggregate import averaged, is_integral, prepared, require_result
from pyhybrid._engine.autograd import AnyPlan, Call, Form, reduce_terms
from pyhybrid._engine.broadcast import common_shape, padded
from pyhybrid._kernels.roles import OUT, WEIGHTS, rows_of
from pyhybrid._kernels.walk import Leg, accumulator
from pyhybrid._planning.plan import Shape
from pyhybrid._planning.structures import Full
from pyhybrid._runtime.cache import memoized
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError

_NAMES = ("", "the first operand", "the second operand", "the weights")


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

    _coefficients: presets.Coefficients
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
            self._coefficients = presets.of_array(array.double().reshape(shape).numpy(force=True))

    @classmethod
    def _preset(cls, coefficients: presets.Coefficients, scalar: bool = False) -> Self:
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
        return self._coefficients[1][WEIGHTS]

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
        product = self._preset(self._coefficients, self._scalar)
        product._live = self._live
        product._weights = weights if isinstance(weights, HybridTensor) else checks.tensor(weights, "weights")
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
        plan = lookup.plan_onto("i,i->i" if leading else ",->", rows, rows, rows)
        return self._over(plan, x, y, weights, "sum")

    def _over(
        self, plan: AnyPlan, x: Tensor | None, y: Tensor | None, weights: Tensor | None, reduction: str
    ) -> Tensor:
        """Sum or average the product over a plan's terms, with no array of messages."""
        table, sizes, whole = self._coefficients
        dtypes = [values.dtype for values in (x, y, weights) if values is not None] or [torch.get_default_dtype()]
        dtype = dtypes[0]
        for other in dtypes[1:]:
            dtype = torch.promote_types(dtype, other)
        if is_integral(dtype):
            exact = whole and reduction == "sum" and self._live is None
            dtype = (torch.int64 if dtype is torch.bool else dtype) if exact else torch.get_default_dtype()
        operands = [x, y, weights]
        for role in (1, 2):
            if operands[role - 1] is None:
                operands[role - 1] = torch.ones((*plan.shapes[role], sizes[role]), dtype=dtype, device=plan.device)
        shapes = tuple([None if values is None else tuple(values.shape) for values in operands])
        form, expansions = _form(plan.shapes, shapes, sizes, table)
        for role, values in enumerate(operands, 1):
            if values is not None:
                structural = len(plan.shapes[rows_of(role)]) + (role == WEIGHTS)
                operands[role - 1] = prepared(values, plan, structural, dtype, expansions[role - 1])
        require_result(plan, form, dtype)
        rounded_later = reduction == "mean" or self._live is not None
        out = reduce_terms(plan, Call(form, OUT, "sum", accumulator(dtype) if rounded_later else dtype), operands)
        out = averaged(plan, out) if reduction == "mean" else out
        if self._live is None:
            return out.to(dtype).squeeze(-1) if self._scalar else out.to(dtype)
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
    except (TypeError, InputError):
        raise InputError(f"{argument} is {values!r}; it must list {wanted}") from None


@memoized
def _form(
    rows: tuple[Shape, ...], shapes: tuple[Shape | None, ...], sizes: tuple[int, ...], table: str
) -> tuple[Form, list[Shape | None]]:
    """Return the form of a product of vectors, and for each operand the shape to expand it to, if it needs that."""
    own: list[Shape] = []
    for role, shape in enumerate(shapes, 1):
        leading = rows[rows_of(role)]
        dense = (sizes[role],) if shape is None else shape[len(leading) :]
        vector, channels = (dense[:1], dense[1:]) if role == WEIGHTS else (dense[-1:], dense[:-1])
        if shape is not None and shape[: len(leading)] != leading:
            raise InputError(f"{_NAMES[role]}: the shape is {list(shape)}, and must start with {list(leading)}")
        if vector != (sizes[role],):
            wanted = f"[{sizes[role]} paths, *channels]" if role == WEIGHTS else f"[*channels, {sizes[role]}]"
            raise InputError(f"{_NAMES[role]}: the dense shape is {list(dense)}, and this product takes {wanted}")
        own.append(channels)
    full = common_shape(*own)
    wanted_shapes, legs = [(*rows[OUT], *full, sizes[OUT])], [Leg(sizes[OUT], math.prod(full))]
    expansions: list[Shape | None] = []
    for role, has in enumerate(own, 1):
        needs = has if math.prod(has) == 1 or padded(has, len(full)) == full else full
        dense = (sizes[role], *needs) if role == WEIGHTS else (*needs, sizes[role])
        wanted_shapes.append(rows[rows_of(role)] + dense)
        legs.append(Leg(sizes[role], math.prod(needs)))
        expansions.append(None if needs == has else wanted_shapes[-1])
    return Form(tuple(wanted_shapes), tuple(legs), table), expansions

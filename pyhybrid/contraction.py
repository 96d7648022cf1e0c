"""The general product of two sparse, masked or plain operands."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import aggregate, promoted
from pyhybrid._engine.autograd import AnyPlan
from pyhybrid._engine.broadcast import diagonal, with_dense_dims
from pyhybrid._planning.equations import parse, result_shape
from pyhybrid._planning.plan import Shape
from pyhybrid._planning.planner import roles_of
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime import memory
from pyhybrid._runtime.cache import memoized
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.bilinear import Bilinear
from pyhybrid.checks import InputError

Operand = HybridTensor[Any] | Tensor
Product = Callable[[Tensor, Tensor], Tensor] | None


def contract(
    equation: str, a: Operand, b: Operand, *, onto: Operand | None = None, aggr: str = "sum", product: Product = None
) -> Any:
    """Multiply the entries of `a` and `b` that agree on their labels, and reduce over the labels not in the result.

    Args:
        equation: As in `einsum`, naming the sparse or masked dims, or a plain tensor's leading dims.
            A leading `...` stands for batch dims. The dims after the named ones broadcast.
        a: The first operand.
        b: The second operand.
        onto: The result gets the kind and the entries of this tensor, and nothing else is computed.
            Without it, the result is sparse if both operands are, masked if one is, and otherwise plain.
        aggr: `"sum"`, `"mean"`, `"max"`, `"min"`, `"mul"` or `"any"`.
        product: What to use in place of `*`. A `Bilinear` is fused for sums and means. Any other
            function gets one row of each operand for every term, and takes memory in proportion to them.

    >>> A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    >>> contract("ij,j->i", A, torch.tensor([10.0, 1.0]), aggr="max")
    tensor([10.,  3.])
    >>> contract("ik,kj->ij", A, A, onto=A).values
    tensor([1., 8., 9.])
    >>> contract("i,j->ij", torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]), onto=A).values
    tensor([3., 4., 8.])
    """
    checks.instance(equation, str, "equation")
    shapes: list[Shape | None] = []
    plain = []
    for name, operand in (("onto", onto), ("a", a), ("b", b)):
        if isinstance(operand, HybridTensor):
            shapes.append(operand._structure.shape)
        elif isinstance(operand, Tensor):
            shapes.append(tuple(checks.tensor(operand, name).shape))
        elif operand is None and name == "onto":
            shapes.append(None)
        else:
            raise InputError(
                f"{name} must be a SparseTensor, a MaskedTensor or a Tensor, got a {type(operand).__name__}"
            )
        plain.append(isinstance(operand, Tensor))
    return multiply(parse(equation, tuple(shapes), tuple(plain)), a, b, onto, aggr, product, ("onto", "a", "b"))


def multiply(equation: str, a: Any, b: Any, onto: Any, aggr: str, product: Product, names: tuple[str, str, str]) -> Any:
    """Do the work of `contract` for a parsed equation. Errors call `(onto, a, b)` by `names`."""
    reduction = checks.reduction(aggr, "aggr")
    weights = None if product is None else weights_of(product, a)
    out, left, right = roles_of(equation)
    structures = None if onto is None else _structure(onto, out), _structure(a, left), _structure(b, right)
    simplifying = reduction if product is None else None
    plan, target, simpler, counting = lookup.cached_on(
        (equation, simplifying), structures, lambda: _route(equation, structures, simplifying, names)
    )
    # A new structure takes after the first operand of its kind.
    template, labels = (
        (onto, out) if target is None else (a, left) if type(target) is type(structures[1]) else (b, right)
    )
    summed, restore = 0, None
    if simpler is not None:
        equation, views, summed, restore = simpler
        if weights is not None and not isinstance(structures[1], Pattern):
            weights = diagonal(weights, *views[0][:2])
        dense = max(_dense_dim(a, structures[1]), _dense_dim(b, structures[2]))
        a, b = _viewed(a, views[0], dense, summed), _viewed(b, views[1], dense, summed)
    values = reduce_products(plan, a, b, reduction, product, weights, counting, summed)
    if restore is not None:
        values = values.movedim(list(range(len(restore))), list(restore))
    if not isinstance(template, HybridTensor):
        return values
    structure = structures[0] if target is None else lookup.recognised(target, *structures[1:])
    result = template._result(structure, values, reduction != "mul" and product is None)
    if template._fill is not None and all(isinstance(part, Tensor) or part._fill is not None for part in (a, b)):
        result._fill = 0
    return result if target is None else result._following(template, labels, out)


def _route(
    equation: str, structures: tuple[Any, ...], reduction: str | None, names: tuple[str, ...]
) -> tuple[Any, ...]:
    """Return the plan, the result's structure if it is new, any simplification, and whether booleans are counted."""
    target, *operands = structures
    derived: Pattern | Mask | None = None
    shape = result_shape(equation, names, tuple([None if one is None else one.shape for one in structures]))
    simpler = _simplified(equation, (type(target), type(operands[0]), type(operands[1])), reduction)
    if simpler is not None:
        equation, views, _, restore = simpler
        operands = [_viewed_structure(one, *view[:2]) for one, view in zip(operands, views, strict=True)]
        if restore is not None:
            shape = tuple([shape[dim] for dim in restore[: len(roles_of(equation)[0])]])
    if target is not None:
        plan = lookup.plan_onto(equation, target, *operands)
    elif isinstance(operands[0], Pattern) and isinstance(operands[1], Pattern):
        derived, plan = lookup.sparse_result(equation, *operands)
    elif isinstance(operands[0], Mask) or isinstance(operands[1], Mask):
        derived, plan = lookup.masked_result(equation, shape, *operands)
    else:
        plan = lookup.plan_onto(equation, Full(shape, operands[0].device), *operands)
    out, left, right = roles_of(equation)
    return plan, derived, simpler, (simpler is not None and simpler[2] > 0) or not set(left + right) <= set(out)


def _viewed_structure(structure: AnyStructure, labels: str, kept: str) -> AnyStructure:
    if isinstance(structure, Full):
        return Full(tuple([structure.shape[labels.index(label)] for label in kept]), structure.device)
    return (
        lookup.mask_diagonal(structure, labels, kept) if isinstance(structure, Mask) and labels != kept else structure
    )


def weights_of(product: Product, a: Operand) -> Tensor | None:
    """Check the argument `product`, and return its weights on the rows of `a`, if it has any."""
    if product is Bilinear or getattr(product, "__self__", None) is Bilinear:
        raise InputError("product is a function that makes a Bilinear; call it, as in product=Bilinear.cross()")
    if product is not None and not callable(product):
        raise InputError(f"product must be None, a Bilinear or a function of two tensors, got {product!r}")
    return product._weights_for(a) if isinstance(product, Bilinear) else None


def reduce_products(
    plan: AnyPlan,
    a: Operand,
    b: Operand,
    reduction: str,
    product: Product,
    weights: Tensor | None,
    counting: bool = True,
    summed: int = 0,
) -> Tensor:
    """Return the values of a product's result. With `counting`, a sum of booleans is an integer."""
    x, y = a if isinstance(a, Tensor) else a._factors(), b if isinstance(b, Tensor) else b._factors()
    if product is None:
        return aggregate(plan, x, y, reduction, counting and promoted(x, y) is torch.bool, summed)
    if isinstance(product, Bilinear) and reduction in ("sum", "mean"):
        return product._over(plan, x, y, weights, reduction)
    terms = lookup.terms_of(plan)
    if isinstance(product, Bilinear):
        x, y, weights = [
            None if part is None else rows_of(terms, role, part, plan) for role, part in ((1, x), (2, y), (1, weights))
        ]
        each = Full(terms.rows, terms.device)
        messages = product._over(lookup.plan_onto("i,i->i", each, each, each), x, y, weights, "sum")
    else:
        messages = product(rows_of(terms, 1, x, plan), rows_of(terms, 2, y, plan))
    values = reduce_messages(terms, messages, reduction, "product")
    return values.view(plan.shapes[0] + values.shape[1:])


def _structure(operand: Operand, labels: str) -> AnyStructure:
    if isinstance(operand, Tensor):
        return Full(tuple(operand.shape[: len(labels)]), operand.device)
    return operand._structure


def _dense_dim(operand: Operand, structure: AnyStructure) -> int:
    return operand.ndim - len(structure.shape)


View = tuple[str, str, str]


@memoized
def _simplified(
    equation: str, kinds: tuple[type, type, type], reduction: str | None
) -> tuple[str, list[View], int, tuple[int, ...] | None] | None:
    """Rewrite an equation for the kernels, or return None if it suits them.

    Masked and plain operands lose their repeated labels. In a product with something sparse, the
    labels that only plain tensors have become dense dims, which cost no terms and are vectorised.
    Returns the equation, each operand's view, the count of dense dims to sum, and the places of the result's dims.
    """
    out, *operands = roles_of(equation)
    distinct = [
        labels if kind is Pattern else "".join(dict.fromkeys(labels))
        for labels, kind in zip(operands, kinds[1:], strict=True)
    ]
    moved, summed, restore = "", 0, None
    if reduction is not None and kinds[1:] == (Full, Full) and kinds[0] is Pattern and reduction == "sum":
        moved = "".join([label for label in distinct[0] if label in distinct[1] and label not in out])
        summed = len(moved)
    elif reduction is not None and kinds[1:] in ((Pattern, Full), (Full, Pattern)) and kinds[0] is type(None):
        moved = "".join([label for label in out if label not in operands[kinds.index(Pattern) - 1]])
        kept = "".join([label for label in out if label not in moved])
        restore = tuple([out.index(label) for label in kept + moved]) if moved else None
        out = kept
    if not moved and distinct == operands:
        return None
    kept_labels = ["".join([label for label in labels if label not in moved]) for labels in distinct]
    views = [(labels, kept, moved) for labels, kept in zip(operands, kept_labels, strict=True)]
    return f"{kept_labels[0]},{kept_labels[1]}->{out}", views, summed, restore


def _viewed(operand: Operand, view: View, dense: int, summed: int) -> Operand:
    """View an operand under the labels `kept`. The `moved` ones become its first dense dims, or if summed its last."""
    labels, kept, moved = view
    if isinstance(operand, HybridTensor):
        return operand if labels == kept else operand._diagonal(labels, kept)
    values = diagonal(operand, labels, kept + moved)
    if not summed:
        return with_dense_dims(values, len(kept + moved), dense) if moved else values
    return values.movedim(list(range(len(kept), len(kept) + summed)), list(range(-summed, 0)))


def rows_of(terms: Pattern, role: int, values: Tensor | None, plan: AnyPlan | None = None) -> Tensor:
    """Return the row of `values` that each term has in `role`. A `plan` says how many dims make up the rows."""
    if values is None:
        return torch.ones(terms.rows, device=terms.device)
    rows = Full((terms.shape[role],), terms.device)
    if plan is not None:
        values = values.reshape(rows.shape + values.shape[len(plan.shapes[role]) :])
    size = terms.rows[0] * math.prod(values.shape[1:]) * values.dtype.itemsize
    memory.require(size, terms.device, "one row for each term", "use the built-in product, or onto= with fewer entries")
    return aggregate(lookup.plan_onto(f"{'oab'[role]}->oab", terms, rows), values, None, "sum")


def reduce_messages(terms: Pattern, messages: Any, reduction: str, source: str) -> Tensor:
    """Reduce one message for each term into the output rows."""
    messages = checks.instance(messages, Tensor, f"the result of {source}")
    if messages.shape[:1] != terms.rows:
        raise InputError(
            f"{source} returned shape {list(messages.shape)} for {terms.rows[0]} terms; it must keep one row a term"
        )
    return aggregate(lookup.plan_onto("oab->o", Full(terms.shape[:1], terms.device), terms), messages, None, reduction)

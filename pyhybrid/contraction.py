"""The general product of sparse, masked and plain operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.aggregate import with_empty
from pyhybrid._engine.broadcast import trimmed
from pyhybrid._engine.factors import Factor, Goal, product_of, route_of, without_repeats
from pyhybrid._engine.filled import sum_with_fills
from pyhybrid._engine.fusion import reduce_functions
from pyhybrid._engine.graphs import AnyPlan
from pyhybrid._engine.ordering import plain_labels, plain_product
from pyhybrid._engine.recording import Argument
from pyhybrid._engine.remembering import cached_on
from pyhybrid._engine.shortcuts import is_small, shortcut_of
from pyhybrid._kernels.task import OUT, Shape
from pyhybrid._planning.equations import operand_names, parse, result_shape
from pyhybrid._planning.planner import roles_of
from pyhybrid._planning.structures import AnyStructure, Full, Mask, Pattern
from pyhybrid._runtime.modes import tracing, under_transform
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.bilinear import Bilinear
from pyhybrid.checks import InputError

Operand = Hybrid | Tensor
#: Takes one row of each operand for every term.
Function = Callable[..., Tensor]


def contract(
    equation: str,
    *operands: Operand,
    onto: Operand | None = None,
    aggr: str = "sum",
    product: Function | None = None,
    score: Function | None = None,
    empty: float | None = None,
    return_sparse: bool = False,
) -> Any:
    """Multiply the operands' entries that agree on their labels, and reduce over the labels not in the result.

    Each choice of one entry from every operand is a term. An output is `aggr` of `product(a, b, ...)` over its
    terms or, with a score, their sum weighted by the softmax of `score(a, b, ...)`.

    Args:
        equation: As in `einsum`, naming the sparse or masked dims, or a plain tensor's leading dims.
            A leading `...` stands for batch dims. The dims after the named ones broadcast.
        operands: One or more, of any kinds.
        onto: The result gets the kind and the entries of this tensor, and nothing else is computed.
            Without it, the result is sparse if all operands are, masked if one is, and otherwise plain.
        aggr: `"sum"`, `"mean"`, `"max"`, `"min"`, `"mul"`, `"any"`, `"logsumexp"`, `"var"` or `"std"`.
        product: What to use in place of `*`: a `Bilinear`, or a function of one row of each operand for every
            term. Elementwise torch code and sums over the last axis are fused into the kernel.
        score: Such a function too. The softmax runs over an output's terms, for each element of the score.
        empty: The value of an output without terms. By default it is 0, or 1 for `"mul"`. Without `onto`,
            it makes a masked result valid there, and is the fill value of a sparse one.
        return_sparse: Gives a sparse result of sparse and plain operands, on the entries that a term reaches.

    >>> A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    >>> x = torch.tensor([10.0, 1.0])
    >>> contract("ij,j->i", A, x, aggr="min", product=torch.add)
    tensor([3., 4.])
    >>> contract("ik,kj->ij", A, A, onto=A).values
    tensor([1., 8., 9.])
    >>> contract("i,ij,j->", x, A, x)
    tensor(123.)
    >>> contract("ij,j->i", A, x, score=lambda a, x: 0 * a, product=lambda a, x: x)
    tensor([5.5000, 1.0000])
    """
    checks.instance(equation, str, "equation")
    names = operand_names(len(operands))
    given = [onto, *operands]
    shapes: list[Shape | None] = []
    plain = []
    for role, operand in enumerate(given):
        if isinstance(operand, HybridTensor):
            shapes.append(operand._structure.shape)
            plain.append(False)
        elif isinstance(operand, Tensor):
            given[role] = checks.tensor(operand, names[role])
            shapes.append(tuple(operand.shape))
            plain.append(True)
        elif operand is None and role == OUT:
            shapes.append(None)
            plain.append(False)
        else:
            raise InputError(
                f"{names[role]} must be a SparseTensor, a MaskedTensor or a Tensor, got a {type(operand).__name__}"
            )
    rule = Rule.of(aggr, product, score, empty)
    return multiply(parse(equation, tuple(shapes), tuple(plain)), given[1:], names, given[OUT], rule, return_sparse)


class Rule(NamedTuple):
    """What is done with a product's terms."""

    reduction: str = "sum"
    product: Function | None = None
    score: Function | None = None
    empty: float | None = None

    @staticmethod
    def of(aggr: str, product: Function | None, score: Function | None = None, empty: float | None = None) -> Rule:
        """Check a user's arguments."""
        reduction = checks.reduction(aggr, "aggr")
        if product is not None:
            if product is Bilinear or getattr(product, "__self__", None) is Bilinear:
                raise InputError("product is a function that makes a Bilinear; call it, as in product=Bilinear.cross()")
            if not callable(product):
                raise InputError(
                    f"product must be None, a Bilinear or a function of the operands' rows, got {product!r}"
                )
        if score is not None:
            checks.function(score, "score")
            if reduction != "sum":
                raise InputError(
                    f"aggr is {aggr!r}, but with a score the terms are summed by their softmax; leave it out"
                )
        return Rule(reduction, product, score, empty)

    @property
    def is_plain(self) -> bool:
        """Whether the operands are only multiplied."""
        return self.product is None and self.score is None

    @property
    def is_linear(self) -> bool:
        """Whether it is a sum to which an entry of 0 adds nothing."""
        is_bilinear = self.product is None or isinstance(self.product, Bilinear)
        return is_bilinear and self.reduction == "sum" and self.score is None and self.empty is None

    def values_of(self, operand: Operand) -> Tensor | None:
        """Return an operand's values, unless its fill value would mean something else than leaving entries out."""
        if not isinstance(operand, HybridTensor):
            return operand
        if operand._fill is None:
            return operand._values
        if not self.is_linear:
            raise InputError(
                "an operand has a fill value, and only a sum of products counts that. For the stored entries alone, as "
                "for a graph's edges, call .with_fill(None) on it; for every position to count, call .to_masked()"
            )
        return operand._values if self.is_plain else operand._factors()

    @property
    def leaves_zeros(self) -> bool:
        """Whether an output without terms is 0."""
        return self.reduction != "mul" and self.empty is None


SUM = Rule()


def multiply(
    equation: str,
    operands: Sequence[Any],
    names: tuple[str, ...],
    onto: Operand | None = None,
    rule: Rule = SUM,
    return_sparse: bool = False,
) -> Any:
    """Do the work of `contract` for a parsed equation. Errors call `onto` and the operands by `names`."""
    out, *labels = roles_of(equation)
    structures = [_structure(operand, own) for operand, own in zip(operands, labels, strict=True)]
    target = None if onto is None else _structure(onto, out)
    given = None if return_sparse else _small_values(operands, rule)
    shortcut = fill = None
    if given is not None:
        key = (equation, *[(values.shape, values.dtype) for values in given])
        shortcut = cached_on(
            key, (target, *structures), lambda: shortcut_of(*_posed(equation, operands, names, target, rule), given)
        )
    if given is not None and shortcut is not None:
        structure, values = shortcut.derived or target, shortcut.run(given, rule.reduction)
    else:
        factors, goal = _posed(equation, operands, names, target, rule, return_sparse)
        is_linear = rule.is_plain and rule.is_linear
        fills = [one._nonzero_fill() if is_linear and isinstance(one, HybridTensor) else None for one in operands]
        if any(one is not None for one in fills):
            structure, values, fill = sum_with_fills(factors, fills, goal)
        elif rule.is_plain:
            structure, values = plain_product(factors, goal, rule.reduction, rule.empty)
        else:
            structure, values = _of_functions(factors, goal, rule, operands[0], labels[0])
    assert structure is not None
    if isinstance(structure, Full):
        return values

    # A new structure takes after the first operand of its kind.
    hybrids = [(one, own) for one, own in zip(operands, labels, strict=True) if isinstance(one, HybridTensor)]
    template, own = onto, out
    if not isinstance(template, HybridTensor):
        template, own = [pair for pair in hybrids if type(pair[0]._structure) is type(structure)][0]  # noqa: RUF015
        structure = lookup.recognised(structure, *structures)
        if rule.empty is not None and isinstance(structure, Mask):
            structure = lookup.all_valid(structure)
    result = template._result(structure, values, rule.leaves_zeros)
    if fill is not None:
        result._fill = trimmed(fill)
    elif rule.empty is not None and onto is None and isinstance(structure, Pattern):
        result = result._filled_with(rule.empty)
    elif template._has_fill and all(one._has_fill for one, _ in hybrids):
        result._fill = 0
    return result if onto is not None else result._following(template, own, out)


def _small_values(operands: Sequence[Any], rule: Rule) -> list[Tensor] | None:
    """Return the operands' values, if their product may have a shortcut."""
    if not rule.is_plain or rule.empty is not None or tracing() or under_transform():
        return None
    found = []
    for operand in operands:
        values = rule.values_of(operand)
        if values is None or not is_small(values) or (values is not operand and operand._has_fill_tensor):
            return None
        found.append(values)
    return found


def _posed(
    equation: str,
    operands: Sequence[Operand],
    names: tuple[str, ...],
    target: AnyStructure | None,
    rule: Rule,
    return_sparse: bool = False,
) -> tuple[list[Factor], Goal]:
    """Check a product's sizes, and return it as the engine takes it."""
    out, *labels = roles_of(equation)
    factors = [
        Factor(own, _structure(one, own), rule.values_of(one)) for one, own in zip(operands, labels, strict=True)
    ]
    shapes = [factor.structure.shape for factor in factors]
    result_shape(equation, names, (None if target is None else target.shape, *shapes))
    factors = [without_repeats(factor) for factor in factors]
    return factors, Goal(out, target or _kind_of_result(factors, out, return_sparse, rule))


def _structure(operand: Operand, labels: str) -> AnyStructure:
    if isinstance(operand, HybridTensor):
        return operand._structure
    return Full(tuple(operand.shape[: len(labels)]), operand.device)


def _kind_of_result(factors: Sequence[Factor], out: str, return_sparse: bool, rule: Rule) -> type[AnyStructure]:
    kinds = [type(factor.structure) for factor in factors]
    if not return_sparse:
        return Mask if Mask in kinds else Full if Full in kinds else Pattern
    if Mask in kinds or Pattern not in kinds:
        raise InputError(
            "return_sparse needs a sparse operand and no masked one; convert with .to_sparse(), or pass onto="
        )
    dense = plain_labels(factors, out)
    if dense and not (rule.is_plain and out.endswith(dense)):
        raise InputError(
            f"no sparse operand has the result's labels {dense!r}, so they cannot be sparse; "
            "leave them out of the equation, and the dims after the named ones broadcast"
        )
    return Pattern


def _of_functions(
    factors: Sequence[Factor], goal: Goal, rule: Rule, first: Operand, first_labels: str
) -> tuple[AnyStructure, Tensor]:
    """Return the structure and values of a product with a user's own functions."""
    route = route_of(factors, goal)
    weights = rule.product._weights_for(first) if isinstance(rule.product, Bilinear) else None
    if weights is not None:
        weights = without_repeats(Factor(first_labels, _structure(first, first_labels), weights)).values
    return route.structure(goal), reduce_by_rule(route.plan, route.arguments(factors), rule, weights)


def reduce_by_rule(plan: AnyPlan, arguments: Sequence[Argument], rule: Rule, weights: Tensor | None) -> Tensor:
    """Reduce a rule's functions over a plan. `weights` are those of a `Bilinear`, on the first operand's rows."""
    if isinstance(rule.product, Bilinear):
        values = rule.product._reduced(plan, arguments, weights, rule.reduction, rule.score)
    else:
        product = rule.product
        if product is None:
            product = product_of([argument.values is not None for argument in arguments])
        functions = {"product": product}
        if rule.score is not None:
            functions["score"] = rule.score
        values = reduce_functions(plan, functions, arguments, rule.reduction)
    return values if rule.empty is None else with_empty(plan, values, rule.empty)

"""`torch.einsum`, whose labels name all dims, as a `contract`, whose labels leave the dense dims out."""

import string
from typing import Any, NamedTuple

from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions import shapes
from pyhybrid._functions.reductions import reduced
from pyhybrid._kernels.task import Shape
from pyhybrid._planning.equations import letters, operand_names
from pyhybrid._runtime.cache import memoized
from pyhybrid._tensor.base import HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import Operand, multiply


class Form(NamedTuple):
    """What the translation needs to know of an operand."""

    shape: Shape
    #: The number of sparse or masked dims, or None for a plain tensor.
    structural: int | None
    is_masked: bool


class Translation(NamedTuple):
    """An einsum in the terms of `contract`."""

    #: The labels of all dims of each operand.
    labels: tuple[str, ...]
    #: The labels that stay dense dims: those of the result, and then those to sum afterwards.
    dense: str
    #: The equation of the other labels.
    equation: str
    return_sparse: bool
    #: The dims of the product to sum.
    summed: tuple[int, ...]
    #: The order that the remaining dims have in the result.
    order: tuple[int, ...]


def einsum(equation: str, *operands: Any) -> Any:
    """See `torch.einsum`. Missing entries add no terms."""
    checks.instance(equation, str, "equation")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    given = [part if isinstance(part, HybridTensor) else checks.tensor(part, "an operand") for part in operands]
    plan = _translated(equation, tuple([_form(part) for part in given]))
    factors = [_arranged(part, labels, plan.dense) for part, labels in zip(given, plan.labels, strict=True)]
    result = multiply(plan.equation, factors, operand_names(len(given)), return_sparse=plan.return_sparse)

    if plan.summed and isinstance(result, Tensor):
        result = result.sum(plan.summed).to(result.dtype)
    elif plan.summed:
        result = reduced(result, "sum", plan.summed, False).to(result.dtype)
    # As with `sum`, a total is plain, and so is what remains of a sparse tensor without its sparse dims.
    if isinstance(result, HybridTensor) and not (result.ndim if result._is_masked else result._structural_dim):
        result = result.to_dense()
    return result if plan.order == tuple(range(result.ndim)) else result.permute(plan.order)


def _form(operand: Operand) -> Form:
    if isinstance(operand, Tensor):
        return Form(tuple(operand.shape), None, False)
    return Form(tuple(operand.shape), operand._structural_dim, operand._is_masked)


def _arranged(operand: Operand, labels: str, dense: str) -> Operand:
    """Move the dims labelled in `dense` to the end, as dense dims that broadcast. The others lead, in their order."""
    if labels.endswith(dense) or set(labels).isdisjoint(dense):
        count = len(labels.rstrip(dense))
        return operand if isinstance(operand, Tensor) else shapes.with_structural(operand, count)
    leading = [dim for dim, label in enumerate(labels) if label not in dense]
    own = [label for label in dense if label in labels]
    order = leading + [labels.index(label) for label in own]
    shape = [operand.shape[dim] for dim in leading]
    if own:
        shape += [operand.shape[labels.index(label)] if label in own else 1 for label in dense[dense.index(own[0]) :]]

    if order != list(range(len(labels))):
        operand = operand.permute(order) if isinstance(operand, Tensor) else shapes.permute(operand, order)
    if isinstance(operand, Tensor):
        return operand if len(shape) == len(labels) else operand.reshape(shape)
    operand = shapes.with_structural(operand, len(leading))
    return operand if len(shape) == len(labels) else shapes.reshaped(operand, tuple(shape), len(leading))


@memoized
def _translated(equation: str, forms: tuple[Form, ...]) -> Translation:
    labels, out = _spelled_out(equation, [form.shape for form in forms])
    sizes = _sizes(equation, labels, [form.shape for form in forms])
    dense = _dense_labels(labels, out, forms)
    leading = "".join([label for label in out if label not in dense])

    named = []
    unused = sum([len(own) for own in labels])
    return_sparse = False
    for own, form in zip(labels, forms, strict=True):
        name = ""
        for label, size in zip(own, form.shape, strict=True):
            # A dim of size 1 broadcasts: under a label of its own it is summed over, which changes nothing.
            if label not in dense:
                name += label if size == sizes[label] else letters(1, unused)
                unused += 1
        named.append(name)
        # As with `*`, a result that lies on a sparse operand's own entries stays sparse.
        if form.structural and set(name[: form.structural]) <= set(leading) <= set(name):
            return_sparse = True

    remaining = leading + "".join([label for label in dense if label in out])
    return Translation(
        labels=tuple(labels),
        dense=dense,
        equation=f"{','.join(named)}->{leading}",
        return_sparse=return_sparse and not any(form.is_masked for form in forms),
        summed=tuple(range(len(out), len(leading + dense))),
        order=tuple([remaining.index(label) for label in out]),
    )


def _dense_labels(labels: list[str], out: str, forms: tuple[Form, ...]) -> str:
    """Return the labels that can stay dense dims, where they cost no terms and are vectorised."""
    barred = ""
    for own, form in zip(labels, forms, strict=True):
        barred += own[: form.structural or 0] + "".join([label for label in own if own.count(label) > 1])
    kept = "".join([label for label in out if label not in barred])
    # A label can be summed after the product if that is no larger than an operand whose entries have the label.
    for own, form in zip(labels, forms, strict=True):
        if form.structural is not None and set(out) <= set(own):
            return kept + "".join([label for label in own if label not in barred + out])
    return kept


def _error(equation: str, problem: str, given: list[Shape]) -> InputError:
    return InputError(f"equation {equation!r} {problem} (shapes: {', '.join([str(list(shape)) for shape in given])})")


def _spelled_out(equation: str, given: list[Shape]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with a label for each dim that `...` stands for."""
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    parts = inputs.split(",")
    if len(parts) != len(given):
        raise _error(equation, f"names {len(parts)} operands, but got {len(given)}", given)
    if not all(label in string.ascii_letters for part in [*parts, out] for label in part.replace("...", "", 1)):
        raise _error(equation, "may hold only letters, and one '...' in each part", given)
    spare = [len(shape) - len(part.replace("...", "")) for part, shape in zip(parts, given, strict=True)]
    for number, part in enumerate(parts):
        if spare[number] < 0 or (spare[number] and "..." not in part):
            raise _error(equation, f"must name all {len(given[number])} dims of operand {number + 1}", given)

    if not arrow:
        out = "..." + "".join(sorted([label for label in string.ascii_letters if inputs.count(label) == 1]))
    for label in out.replace("...", ""):
        if out.count(label) > 1:
            raise _error(equation, f"repeats {label!r} in the result", given)
        if label not in inputs:
            raise _error(equation, f"has {label!r} in the result but in no operand", given)
    batch = letters(max(spare))
    labels = [part.replace("...", batch[len(batch) - count :]) for part, count in zip(parts, spare, strict=True)]
    return labels, out.replace("...", batch)


def _sizes(equation: str, labels: list[str], given: list[Shape]) -> dict[str, int]:
    """Return the size that each label's dims broadcast to."""
    sizes: dict[str, int] = {}
    for own, shape in zip(labels, given, strict=True):
        for label, size in zip(own, shape, strict=True):
            name = repr(label if label in string.ascii_letters else "...")
            if size != shape[own.index(label)]:
                raise _error(equation, f"repeats {name} in one operand, for dims of different sizes", given)
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                raise _error(equation, f"gives {name} the sizes {sizes[label]} and {size}", given)
    return sizes

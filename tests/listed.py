"""The reference for messages: list the terms with plain torch, apply the function in float64, and reduce."""

import functools
import operator

import torch

from tests import oracle
from tests.oracle import close

REDUCE = {
    **oracle.REDUCE,
    "logsumexp": lambda terms: terms.logsumexp(0),
    "var": lambda terms: terms.var(0, correction=0),
    "std": lambda terms: terms.std(0, correction=0) if len(terms) > 1 else terms[0] * 0,
}


def contract(equation, *operands, product=None, score=None, aggr="sum", onto=None):
    """Return the dense result for `oracle.Dense` operands, with zeros for empty groups. `onto` is a mask."""
    inputs, out = equation.split("->")
    inputs = inputs.split(",")
    labels = "".join(dict.fromkeys("".join(inputs)))
    masks = [operand.present.double() for operand in operands] + ([] if onto is None else [onto.double()])
    allowed = torch.einsum(f"{','.join(inputs + [out] * (onto is not None))}->{labels}", *masks)
    coordinates = dict(zip(labels, allowed.nonzero().T, strict=True))
    rows = [x.wide[tuple(coordinates[label] for label in own)] for own, x in zip(inputs, operands, strict=True)]
    messages = product(*rows) if product else functools.reduce(operator.mul, rows)
    scores = score(*rows) if score else torch.zeros(len(messages), dtype=torch.float64)
    shape = [allowed.shape[labels.index(label)] for label in out]
    row = torch.broadcast_shapes(messages.shape[1:], scores.shape[1:])
    result = messages.new_zeros(*shape, *row)
    owners = [tuple(int(coordinates[label][term]) for label in out) for term in range(len(messages))]
    for owner in set(owners):
        mine = torch.tensor([other == owner for other in owners])
        result[owner] = (scores[mine].softmax(0) * messages[mine]).sum(0) if score else REDUCE[aggr](messages[mine])
    return result


def check(found, expected, leaves, order=2, retain=True):
    """Compare values, and derivatives up to an order in random directions."""
    close(found, expected)
    found, expected = [found], [expected]
    for level in range(order):
        directions = [torch.randint(-2, 3, part.shape) / 2 for part in found]
        found, expected = (
            _gradients(parts, directions, leaves, level + 1 < order, retain) for parts in (found, expected)
        )
        for got, wanted in zip(found, expected, strict=True):
            # Sums of many terms cancel, so the error is measured against the largest value.
            scale = max(float(wanted.detach().abs().max()), 1)
            close(got / scale, wanted / scale)


def _gradients(parts, directions, leaves, create_graph, retain):
    total = sum((part * direction.to(part.dtype)).sum() for part, direction in zip(parts, directions, strict=True))
    if not total.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(total, leaves, materialize_grads=True, create_graph=create_graph, retain_graph=retain)

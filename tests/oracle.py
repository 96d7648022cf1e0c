"""The dense float64 reference that the tests compare with: Python loops over every coordinate."""

import itertools
from typing import NamedTuple

import torch

from pyhybrid import MaskedTensor, SparseTensor

REDUCTIONS = ["sum", "mean", "max", "min", "mul", "any"]
KINDS = ["sparse", "masked", "plain"]
REDUCE = {
    "sum": lambda terms: terms.sum(0),
    "mean": lambda terms: terms.mean(0),
    "max": lambda terms: terms.amax(0),
    "min": lambda terms: terms.amin(0),
    "mul": lambda terms: terms.prod(0),
    "any": lambda terms: terms[0],
}
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.complex64: 1e-5}


class Dense(NamedTuple):
    """Values at every coordinate, and which of them are present."""

    values: torch.Tensor
    present: torch.Tensor

    def build(self, kind):
        """Return the library's tensor of that kind, differentiably. Padding is poisoned."""
        if kind == "sparse":
            return SparseTensor(self.present.nonzero().T, self.values[self.present], self.values.shape)
        if kind == "plain":
            return self.values
        poison = self.values.new_full((), torch.nan if self.values.is_floating_point() else 1)
        return MaskedTensor(self.values.where(self.fullmask, poison), self.present)

    @property
    def fullmask(self):
        return self.present.view(self.present.shape + (1,) * (self.values.ndim - self.present.ndim))

    @property
    def wide(self):
        return self.values.to(torch.complex128 if self.values.is_complex() else torch.float64)


def sample(shape, dense=(), kind="sparse", dtype=torch.float64, density=0.6, ties=True, grad=False):
    """Draw an operand. With `ties` the values are small integers, exact in every dtype and often equal or zero."""
    size = (*shape, *dense)
    values = torch.randint(-2, 3, size).to(dtype) if ties else torch.randn(size, dtype=dtype)
    if ties and dtype.is_complex:
        values = values + 1j * torch.randint(-2, 3, size)
    return Dense(values.requires_grad_(grad), torch.rand(shape) < (2 if kind == "plain" else density))


def contract(equation, *operands, aggr="sum", onto=None):
    """Return the reduced products as a Dense. With `onto`, a mask, only its entries are computed."""
    inputs, out = equation.split("->")
    inputs = inputs.split(",")
    sizes = {} if onto is None else dict(zip(out, onto.shape, strict=True))
    for labels, operand in zip(inputs, operands, strict=True):
        for label, size in zip(labels, operand.present.shape, strict=True):
            sizes[label] = min(size, sizes.get(label, size))
    order = list(dict.fromkeys("".join(inputs) + out))
    values, present = [operand.wide for operand in operands], [operand.present.cpu().numpy() for operand in operands]
    groups = {}
    for point in itertools.product(*(range(sizes[label]) for label in order)):
        target, *sources = [tuple(point[order.index(label)] for label in labels) for labels in (out, *inputs)]
        if all(mask[at] for mask, at in zip(present, sources, strict=True)) and (onto is None or onto[target]):
            factors = [tensor[at] for tensor, at in zip(values, sources, strict=True)]
            groups.setdefault(target, []).append(factors[0] * factors[1] if len(factors) == 2 else factors[0])
    shape = [sizes[label] for label in out]
    dense = torch.broadcast_shapes(*(operand.values.shape[operand.present.ndim :] for operand in operands))
    dtype = torch.promote_types(values[0].dtype, values[-1].dtype)
    result = torch.full((*shape, *dense), float(aggr == "mul"), dtype=dtype)
    reached = torch.zeros(shape, dtype=torch.bool)
    for target, terms in groups.items():
        result[target], reached[target] = REDUCE[aggr](torch.stack(terms)), True
    return Dense(result, reached if onto is None else onto)


def present(tensor):
    """Return which entries a sparse or masked tensor has, checking a sparse one's canonical form."""
    if isinstance(tensor, MaskedTensor):
        return tensor.mask
    columns = [tuple(column) for column in tensor.indices.T.tolist()]
    assert columns == sorted(set(columns))
    assert tensor.indices.dtype == torch.int64
    return tensor.with_values(torch.ones(tensor.nnz, dtype=torch.bool)).to_dense()


def close(actual, expected):
    tolerance = _TOLERANCE.get(actual.dtype, 1e-10)
    expected = torch.as_tensor(expected)
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    torch.testing.assert_close(actual.to(wide), expected.to(wide), rtol=tolerance, atol=tolerance, equal_nan=True)


def check(result, expected, leaves=()):
    """Compare a result with the oracle's: entries, values, and the gradients for `leaves`."""
    values, reference = result, expected.values
    if not isinstance(result, torch.Tensor):
        assert torch.equal(present(result), expected.present)
        values, reference = result.to_dense(), reference.where(expected.fullmask, 0)
    close(values, reference)
    if leaves:
        upstream = torch.randint(-3, 4, values.shape)
        for actual, wanted in zip(*(_gradients(out, upstream, leaves) for out in (values, reference)), strict=True):
            close(actual, wanted)


def _gradients(out, upstream, leaves):
    if not out.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True, retain_graph=True)

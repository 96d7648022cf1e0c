"""Random chains of operations, each step compared with torch on dense values and a mask of the whole shape."""

import math
import operator
import random
from typing import NamedTuple

import torch

from pyhybrid import MaskedTensor, SparseTensor, contract
from tests import oracle


class State(NamedTuple):
    tensor: object
    values: torch.Tensor
    present: torch.Tensor


class Chain:
    def __init__(self, seed):
        self.random, self.leaves = random.Random(seed), []
        torch.manual_seed(seed)
        self.kind = self.random.choice(["sparse", "masked", "filled"])

    def fresh(self, shape, count):
        x = oracle.sample(shape[:count], shape[count:], density=self.random.choice([0, 0.3, 0.7, 2]), grad=True)
        self.leaves.append(x.values)
        if self.kind != "filled":
            return State(x.build(self.kind), x.values, x.fullmask.expand(shape))
        fill = 0 if self.random.random() < 0.5 else self.plain(shape)
        everywhere = torch.ones(shape, dtype=torch.bool)
        return State(x.build("sparse").with_fill(fill), x.values.where(x.fullmask, fill), everywhere)

    def plain(self, shape):
        shape = [self.random.choice([1, size]) for size in shape[self.random.randint(0, len(shape)) :]]
        self.leaves.append(torch.randint(-2, 3, shape).double().requires_grad_())
        return self.leaves[-1]

    def dim(self, state, extra=0):
        return self.random.randrange(-state.values.ndim - extra, state.values.ndim + extra)

    @staticmethod
    def moved(state, move):
        return State(*map(move, state))

    def unary(self, state):
        function = self.random.choice(
            [torch.neg, torch.relu, torch.square, lambda x: 2 - x, lambda x: (x > 0).double() + x]
        )
        return State(function(state.tensor), function(state.values), state.present)

    def with_plain(self, state):
        other = self.plain((2,) * (self.random.random() < 0.2) + state.values.shape)
        function = self.random.choice([operator.add, operator.mul, lambda x, y: y - x, torch.maximum])
        values = function(state.values, other)
        if self.kind == "sparse" and function is not operator.mul and other.numel() != 1:
            function = operator.mul  # the others refuse a whole plain matrix
            values = function(state.values, other)
        return State(function(state.tensor, other), values, state.present.expand(values.shape))

    def with_other(self, state):
        shape, additive = state.values.shape, self.random.random() < 0.5
        count = self.random.randint(0, len(shape))
        other = self.fresh([self.random.choice([1, size]) for size in shape], count)
        function = self.random.choice([operator.add, operator.sub] if additive else [operator.mul, torch.minimum])
        a, b = self.random.sample([state, other], 2)
        values = function(a.values.where(a.present, 0), b.values.where(b.present, 0))
        both = self.kind == "masked" or function is operator.mul
        return State(function(a.tensor, b.tensor), values, a.present & b.present if both else a.present | b.present)

    def permute(self, state):
        order = self.random.sample(range(state.values.ndim), state.values.ndim)
        return self.moved(state, lambda x: x.permute(order))

    def reshape(self, state):
        shape, left = [], state.values.numel()
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([size for size in range(1, 7) if not left % size]))
            left //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), -1)
        return self.moved(state, lambda x: x.reshape(shape))

    def squeeze(self, state):
        dim = self.dim(state, 1)
        return self.moved(state, self.random.choice([torch.squeeze, lambda x: x.unsqueeze(dim)]))

    def index(self, state):
        rng, key, count = self.random, [], self.random.randint(0, 3)
        from_end = rng.random() < 0.3
        shape = state.values.shape
        sizes = shape[rng.randint(0, len(shape)) :] if from_end else shape[: rng.randint(0, len(shape))]
        for size in sizes:
            options = [slice(None), slice(rng.randint(-3, 2), rng.choice([None, -1, 2, 9]), rng.randint(1, 2))]
            if size:
                options += [rng.randrange(-size, size), torch.randint(-size, size, rng.choice([(count,), (2, 1)]))]
            key += [None] * (rng.random() < 0.15) + [rng.choice(options)]
        if sizes and rng.random() < 0.15:
            key = [torch.rand(sizes) < 0.6]
        return self.moved(state, lambda x: x[(..., *key) if from_end else tuple(key)])

    def unbind(self, state):
        dim = self.dim(state)
        position = self.random.randrange(state.values.shape[dim] or 1)
        return self.moved(state, lambda x: x.unbind(dim)[position]) if state.values.shape[dim] else state

    def join(self, state):
        stacked, shape = self.random.random() < 0.5, list(state.values.shape)
        dim = self.dim(state, stacked) % (len(shape) + stacked)
        if not stacked:
            shape[dim] = self.random.randint(0, 2)
        other = self.fresh(shape, self.random.randint(min(len(shape), dim + 1), len(shape)))
        return State(*((torch.stack if stacked else torch.cat)(pair, dim) for pair in zip(state, other, strict=True)))

    def reduce(self, state):
        dims = self.random.sample(range(state.values.ndim), self.random.randint(1, state.values.ndim))
        keepdim, (tensor, values, present) = self.random.random() < 0.5, state
        function, blank = self.random.choice([(torch.sum, 0), (torch.amax, -math.inf), (torch.amin, math.inf)])
        if not values.numel():
            function, blank = torch.sum, 0
        reached = present.any(dims, keepdim) | (self.kind == "filled")
        return self.wrapped(
            function(tensor, dims, keepdim), function(values.where(present, blank), dims, keepdim), reached
        )

    def extremum(self, state):
        dim, (tensor, values, present) = self.dim(state), state
        if not values.numel():
            return state
        function, blank = self.random.choice([(torch.max, -math.inf), (torch.min, math.inf)])
        actual, expected, reached = function(tensor, dim), function(values.where(present, blank), dim), present.any(dim)
        assert torch.equal(actual.indices.to_dense()[reached], expected.indices[reached])
        return self.wrapped(actual.values, expected.values, reached)

    def product(self, state):
        tensor, values, present = state
        if self.kind == "filled" or values.ndim < 2 or tensor.dense_dim:
            return state
        other = self.fresh((values.shape[-1], 2), 2)
        result = contract("...ik,kj->...ij", tensor, other.tensor)
        reached = present.double() @ other.present.double() > 0
        return State(result, values.where(present, 0) @ other.values.where(other.present, 0), reached)

    def convert(self, state):
        if self.kind == "filled":
            return state
        self.kind = "masked" if self.kind == "sparse" else "sparse"
        return state._replace(tensor=getattr(state.tensor, f"to_{self.kind}")())

    def wrapped(self, result, values, reached):
        """Check a reduction, and go on from it if it is still sparse or masked."""
        if not isinstance(result, torch.Tensor):
            return State(result, values.where(reached, 0), reached)
        self.compare(result, values.where(reached, 0))
        return None

    def statistic(self, state):
        """End the chain, since rounding would make later ties a matter of chance."""
        dim, (tensor, values, present) = self.dim(state), state
        if not values.numel():
            return None
        reached, count = present.any(dim), present.sum(dim, True).clamp_min(1)
        hidden = values.where(present, -math.inf).where(reached.unsqueeze(dim), 0)
        mean = values.where(present, 0).sum(dim, True) / count
        self.compare(torch.mean(tensor, dim, True).to_dense(), mean)
        spread = (values - mean).where(present, 0).square().sum(dim, True) / count
        self.compare(torch.var(tensor, dim, correction=0, keepdim=True).to_dense(), spread)
        self.compare(torch.softmax(tensor, dim).to_dense(), hidden.softmax(dim).where(present, 0))
        self.compare(torch.logsumexp(tensor, dim).to_dense(), hidden.logsumexp(dim).where(reached, 0))
        if self.kind == "filled":
            self.compare(torch.prod(tensor.clamp(-2, 2), dim).to_dense(), values.clamp(-2, 2).prod(dim))
            assert torch.argmax(tensor).item() == values.argmax().item()
        return None

    def compare(self, actual, expected):
        oracle.check(actual, oracle.Dense(expected, None), self.leaves)

    def check(self, state):
        tensor = state.tensor
        assert type(tensor) is (MaskedTensor if self.kind == "masked" else SparseTensor)
        assert tensor.shape == state.values.shape
        entries = oracle.present(tensor if self.kind == "masked" else tensor.with_fill(None))
        if self.kind != "filled" and state.present.numel():
            assert torch.equal(oracle.Dense(state.values, entries).fullmask.expand(tensor.shape), state.present)
        self.compare(tensor.to_dense(), state.values.where(state.present, 0))


ANY_SHAPE = ["unary", "with_plain", "with_other", "permute", "reshape", "squeeze", "index", "index", "convert"]
WITH_DIMS = ["unbind", "join", "reduce", "extremum", "product", "statistic"]


def run(seed):
    """Run one chain."""
    chain = Chain(seed)
    shape = [chain.random.choice([1, 2, 3, 3, 4]) for _ in range(chain.random.randint(1, 4))]
    state, steps = chain.fresh(shape, chain.random.randint(1, len(shape))), []
    while state is not None and len(steps) < 4:
        steps.append(chain.random.choice(ANY_SHAPE + WITH_DIMS * (state.values.ndim > 0)))
        try:
            state = getattr(chain, steps[-1])(before := state)
            if state is not None:
                chain.check(state)
        except Exception as error:
            error.add_note(f"seed {seed}, steps {steps}, the last on {before.tensor}")
            raise

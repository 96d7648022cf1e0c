"""Products whose kernels are compiled for a GPU and run on the emulator, in a process without Triton's interpreter.

Each takes a number of nodes, and returns its result and the tensors whose gradients are wanted.
"""

import json
from functools import partial

import torch

from pyhybrid import Bilinear, SparseTensor, contract, use_kernels
from pyhybrid._kernels import choice, gemm
from tests import binaries, emulator
from tests.oracle import sample

#: Triton's compiler treats multiples of 16 apart, unless it is told not to.
NODES, OTHER_NODES = 16, 21
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-4, torch.float64: 1e-10}


def values(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, requires_grad=True)
    return torch.randint(-3, 4, shape).to(dtype)


def band(nodes, degree, entries):
    """Return a matrix with as many entries in each row as in each column."""
    present = (torch.arange(nodes) - torch.arange(nodes)[:, None]) % nodes < degree
    return SparseTensor(present.nonzero().T, entries, (nodes, nodes, *entries.shape[1:]))


def x_times_a(width, nodes):
    X, A = (band(nodes, degree, values(nodes * degree, width)) for degree in (nodes, 3))
    return contract("ik,kj->ij", X, A, onto=X), []


def a_times_x(row, weight, nodes, dtype=torch.float32, **options):
    A = band(nodes, 9, values(nodes * 9, *weight, dtype=dtype))
    return contract("ij,j->i", A, values(nodes, *row, dtype=dtype), **options), []


def _dot(x, y):
    return (x * y).sum(-1, keepdim=True)


def attention(nodes):
    A, leaves = band(nodes, 9, values(nodes * 9)), [values(nodes, 8, 16) for _ in range(3)]
    score, product = lambda _, q, k, v: _dot(q, k), lambda _, q, k, v: v
    return contract("ij,i,j,j->i", A, *leaves, score=score, product=product), leaves


CONVOLUTION = Bilinear.convolution([0, 1, 2], [0, 1, 2], [0, 1, 2])


def convolution(nodes):
    edges, weights, x = values(nodes * 9, 1, 9), values(nodes * 9, CONVOLUTION.paths, 32), values(nodes, 32, 9)
    A = band(nodes, 9, edges)
    return contract("ij,j->i", A, x, product=CONVOLUTION.weighted(A.with_values(weights))), [edges, weights, x]


def largest_distance(width, nodes):
    """Its gradient is right only if kernels with different tiles give a sum over channels the same bits."""
    A, x, y = band(nodes, 9, values(nodes * 9)), values(nodes, width), values(nodes, width)
    return contract("ij,i,j->i", A, x, y, product=lambda _, x, y: _dot(x - y, x - y), aggr="max"), [y]


def _elementary(a, x):
    # Beyond 2**31, the sine reduces its argument with a table, in local memory.
    waves = (x * 2.0**40).sin() + x.cos()
    return waves + x.exp() + x.erf() + (a.abs() + 1).log() + a.abs().sqrt() / (x * x + 1) + x.sign() * a.floor()


def masked(aggr, dtype, nodes):
    X, A = (sample((2, nodes, nodes), (3,), dtype=dtype, density=0.4) for _ in range(2))
    X, A = X.build("masked"), A.build("masked")
    return contract("bik,bkj->bij", X, A, aggr=aggr), []


def hubs(nodes):
    """Some rows are long enough to be cut into pieces, and a program has several warps."""
    present = torch.ones(nodes, 1200 + nodes, dtype=torch.bool)
    present[torch.arange(nodes) % 4 > 0, 2:] = False
    A = SparseTensor(present.nonzero().T, values(int(present.sum())), present.shape)
    return contract("ij,j->i", A, values(1200 + nodes, 128), aggr="max"), []


def _name(dtype):
    return str(dtype).removeprefix("torch.")


PRODUCTS = {
    **{f"X·A, {width}": partial(x_times_a, width) for width in (1, 8, 100, 128, 256)},
    **{f"A·x, {width}": partial(a_times_x, (width,), ()) for width in (1, 8)},
    "A·x, 8 heads of 16": partial(a_times_x, (8, 16), (8, 1)),
    "attention": attention,
    "convolution": convolution,
    "hubs": hubs,
    **{f"largest distance, {width}": partial(largest_distance, width) for width in (12, 500)},
    **{
        f"elementary, {_name(dtype)}": partial(a_times_x, (2,), (2,), dtype=dtype, product=_elementary)
        for dtype in (torch.float32, torch.float64)
    },
    **{
        f"A·x, {_name(dtype)}": partial(a_times_x, (128,), (128,), dtype=dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
    },
    "masked min": partial(masked, "min", torch.bfloat16),
    "masked mul": partial(masked, "mul", torch.float64),
}


def _computed(product, nodes, kernels):
    torch.manual_seed(0)
    with use_kernels(kernels):
        result, leaves = product(nodes)
        result = result.to_dense()
        return [result, *(torch.autograd.grad(result, leaves, torch.randn_like(result)) if leaves else ())]


def _outcome(product, nodes):
    with binaries.recorded() as compiled:
        results = _computed(product, nodes, "triton")
    try:
        for result, expected in zip(results, _computed(product, nodes, "torch"), strict=True):
            tolerance = _TOLERANCES.get(result.dtype, 0)
            torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        return {"binaries": compiled, "mismatch": str(error)}
    return {"binaries": compiled, "mismatch": None}


def main(capability, names):
    """Print what each product compiled and how its results differ from torch's, at one size and then at another."""
    emulator.install(capability=capability)
    choice.BACKENDS["triton"] = choice.BACKENDS["triton"]._replace(devices=("cpu",))
    gemm.suits = lambda *arguments: False
    print(json.dumps({name: [_outcome(PRODUCTS[name], nodes) for nodes in (NODES, OTHER_NODES)] for name in names}))

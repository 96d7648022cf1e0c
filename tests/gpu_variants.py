"""Drives the real launchers through Triton's own compiler, for a GPU that isn't there. Nothing is run."""

import itertools
import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pyhybrid import Bilinear, contract
from pyhybrid._kernels import choice, gemm
from pyhybrid._kernels.triton import rows
from tests.oracle import sample

STRUCTURES = [("sparse", "sparse", "sparse"), ("sparse", "masked", "masked"), ("masked", "masked", "masked")]
DENSE = [((), ()), ((), (32,)), ((4, 1), (4, 3)), ((256,), (256,))]
REDUCTIONS = ["sum", "max", "min", "mul", "mean"]
WEIGHT = torch.tensor(0.5, requires_grad=True)
MESSAGES = [
    (lambda a, x: torch.relu(x + a) * 0.1 + WEIGHT * torch.tanh(x).sin().cos() + x.abs() ** 1.5, None, "sum"),
    (lambda a, x: torch.nn.functional.gelu(x) / (x - a).square().mean(-1, keepdim=True).sqrt().log1p(), None, "max"),
    (lambda a, x: x, lambda a, x: (a * x).sum(-1, keepdim=True), "sum"),
]


def cases():
    """Return a few cases that use every option, or with PYHYBRID_TEST_ALL, all combinations, with dtypes in turn."""
    options = STRUCTURES, DENSE, REDUCTIONS, rows.FLOATS
    if os.environ.get("PYHYBRID_TEST_ALL"):
        combinations = itertools.product(*options[:-1])
        return [(*case, dtype) for case, dtype in zip(combinations, itertools.cycle(rows.FLOATS))]
    return [[values[(n + axis) % len(values)] for axis, values in enumerate(options)] for n in range(5)]


def exercise(size):
    for kinds, dense, aggr, dtype in cases():
        long = rows.PIECE + size
        a, b = (
            sample(shape, channels, dtype=dtype, density=0.99, grad=True)
            for shape, channels in zip(((2, size, long), (2, long, size)), dense, strict=True)
        )
        onto = sample((2, size, size)).build(kinds[2])
        out = contract("bik,bkj->bij", a.build(kinds[0]), b.build(kinds[1]), onto=onto, aggr=aggr)
        out.to_dense().sum().backward()
        a.build(kinds[0]).reduce(aggr, 2).to_dense().sum().backward()
    for kind, dtype in itertools.product(
        ["sparse", "masked"], rows.FLOATS if os.environ.get("PYHYBRID_TEST_ALL") else rows.FLOATS[:1]
    ):
        A = sample((size, rows.PIECE + size), (4,), dtype=dtype, density=0.99, grad=True).build(kind)
        weights = A.with_values(A._values.new_ones(*A._structure.rows, 2, 32).requires_grad_())
        x = sample(A.shape[1:2], (32, 3), dtype=dtype, grad=True).values
        product = Bilinear.convolution([1], [0, 1], [1]).weighted(weights)
        contract("ij,j->i", A, x, product=product).to_dense().sum().backward()
    for kind, (product, score, aggr), width in itertools.product(["sparse", "masked"], MESSAGES, [12, 1500]):
        A = sample((size, rows.PIECE + size), (2, 1), dtype=torch.float32, density=0.99, grad=True).build(kind)
        x = sample(A.shape[1:2], (2, width), dtype=torch.float32, grad=True).values
        contract("ij,j->i", A, x, product=product, score=score, aggr=aggr).to_dense().sum().backward()
    for dtype in (torch.int64, torch.float64):
        A = sample((size, size), dtype=dtype).build("sparse")
        contract("ij,j->i", A, torch.ones(size, dtype=dtype), product=lambda a, x: (a - x).abs() * 3 + (a > 0))


def main(capability):
    """Print how many variants were compiled."""
    target, compiled, define = GPUTarget("cuda", capability, 32), set(), rows.jitted
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def for_compiling_only(source):
        kernel = define(source)

        def compile_only(*arguments, grid, warmup, **keywords):
            binary = type(kernel).run(kernel, *arguments, grid=grid, warmup=True, **keywords)
            assert binary.asm["cubin"]
            assert f"sm_{capability}" in binary.asm["ptx"]
            assert "atom." not in binary.asm["ptx"]
            compiled.add(binary.hash)

        kernel.run = compile_only
        return kernel

    rows.jitted = for_compiling_only
    choice._load = lambda request, device: choice._loaded("triton")
    gemm.suits = lambda *arguments: False
    exercise(16)
    count = len(compiled)
    exercise(7)
    assert len(compiled) == count
    print(count)

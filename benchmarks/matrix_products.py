"""The matrix products inside a call, alone and by torch's fastest routine: what a training step cannot beat."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import pyhybrid
from benchmarks.harness import Contender, warm_seconds


class Sizes(NamedTuple):
    """A product of `[rows, inner]` and `[inner, columns]`."""

    rows: int
    inner: int
    columns: int


def recorded(call: Contender) -> list[Sizes]:
    """Return the sizes of the matrix products that a call makes, in its backward passes too."""
    # On this back end, every matrix product is one of torch's.
    with pyhybrid.use_kernels("torch"), torch.autograd.profiler.profile(record_shapes=True) as profile:
        call()
    products = []
    for event in profile.function_events:
        shapes = event.input_shapes
        if event.name == "aten::mm":
            products.append(Sizes(*shapes[0], shapes[1][1]))
        elif event.name in ("aten::addmm", "aten::addmm_"):
            products.append(Sizes(*shapes[1], shapes[2][1]))
    return products


def replayer(device: torch.device) -> Callable[[list[Sizes]], None]:
    """Return a function that makes products of given sizes. It finds the fastest routine for each when it meets it."""
    fastest = functools.cache(functools.partial(_fastest, device))

    def replay(products: list[Sizes]) -> None:
        for sizes in products:
            fastest(sizes)()

    return replay


def _fastest(device: torch.device, sizes: Sizes) -> Contender:
    left, right = torch.randn(sizes.rows, sizes.inner), torch.randn(sizes.inner, sizes.columns)
    left_by_columns, right_by_columns = left.T.contiguous().T, right.T.contiguous().T
    forms = [
        functools.partial(torch.mm, left, right),
        functools.partial(torch.mm, left_by_columns, right),
        functools.partial(torch.mm, left, right_by_columns),
    ]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # oneDNN, as `torch.compile` calls it. On some processors it is twice as fast as MKL.
        forms.append(
            functools.partial(torch.ops.mkldnn._linear_pointwise, left, right_by_columns.T, None, "none", [], "")
        )
        # It is fastest for a weight's gradient when that is posed as a convolution's.
        upstream, rows = (matrix.contiguous()[None, :, None].permute(0, 3, 1, 2) for matrix in (left.T, right))
        forms.append(functools.partial(torch.nn.grad.conv2d_weight, rows, (sizes.rows, sizes.columns, 1, 1), upstream))
    return min(forms, key=lambda form: min(warm_seconds(form, device) for _ in range(2)))

"""One random operand in each form that functions tell apart, beside the plain tensors that it stands for."""

import pytest
import torch

from tests import oracle
from tests.oracle import Dense

BARE = ["sparse", "masked"]
FILLED = ["zero", "number", "rows"]
#: Structural and dense shapes.
LAYOUTS = [((7,), ()), ((4, 9), ()), ((5, 4), (3,)), ((3, 2, 5), ()), ((4,), (2, 3))]

each_layout = pytest.mark.parametrize(("shape", "dense"), LAYOUTS)


def operand(form, shape, dense=(), **options):
    """Return a tensor, its reference, and the leaves of both. With a fill value, the reference lacks nothing."""
    x = oracle.sample(shape, dense, **{"ties": False, "grad": True} | options)
    if len(shape) > 1 and shape[0] > 1:
        x.present[1] = False
    if form in BARE:
        return x.build(form), x, [x.values]
    fill = {"zero": 0, "number": 0.25}.get(form)
    if form == "rows":
        fill = torch.randn(shape[:1] + (1,) * (x.values.ndim - 1), dtype=torch.float64)
    whole = Dense(x.values.where(x.fullmask, fill), torch.ones_like(x.present))
    return x.build("sparse").with_fill(fill), whole, [x.values]


def elements(x):
    """Return a reference with a flag for each element."""
    return Dense(x.values, x.fullmask.expand(x.values.shape))


def check(result, expected, leaves=()):
    """Compare entries, values and gradients, whichever dims are dense. A plain or filled result has 0 for gaps."""
    expected = elements(expected)
    assert result.shape == expected.values.shape
    if getattr(result, "fill_value", None) is not None:
        oracle.present(result.with_fill(None))  # checks the canonical form
    elif not isinstance(result, torch.Tensor):
        assert torch.equal(elements(Dense(expected.values, oracle.present(result))).present, expected.present)
    oracle.check(result.to_dense(), expected._replace(values=expected.values.where(expected.present, 0)), leaves)

"""The small functions and methods, and that none that `torch.masked` or `torch.Tensor` has is missing."""

import inspect
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.masked.maskedtensor import binary, unary

from pyhybrid import InputError, MaskedTensor, SparseTensor
from pyhybrid._functions.dispatch import OPERATIONS
from tests.conftest import require
from tests.oracle import Dense, close, sample
from tests.variants import BARE, FILLED, check, operand

each_kind = pytest.mark.parametrize("form", BARE)


@each_kind
@pytest.mark.parametrize("name", unary.UNARY_NAMES + binary.BINARY_NAMES)
def test_the_elementwise_functions_of_torch_masked(form, name):
    present = torch.rand(3, 4) < 0.6
    count = 1 + (name in binary.BINARY_NAMES)
    if name.startswith("bitwise"):
        arrays = [torch.randint(1, 5, (3, 4)) for _ in range(count)]
    else:
        arrays = [(torch.rand(3, 4, dtype=torch.float64) + ("cosh" in name)).requires_grad_() for _ in range(count)]
    extra = [0.5] if name in ("clamp", "clip", "pow") else []
    expected = Dense(getattr(torch, name)(*arrays, *extra), present)
    first, *others = [Dense(array, present).build(form) for array in arrays]
    leaves = arrays if expected.values.requires_grad and name != "floor_divide" else []
    check(getattr(torch, name)(first, *others, *extra), expected, leaves)
    check(getattr(first, name)(*others, *extra), expected)


@pytest.mark.parametrize("kind", [SparseTensor, MaskedTensor])
def test_every_supported_function_that_is_a_method_in_torch_is_one_here(kind):
    names = {function.__name__ for function in OPERATIONS} - {"__rdiv__"}  # torch's name for __rtruediv__
    assert [name for name in sorted(names) if hasattr(torch.Tensor, name) and not hasattr(kind, name)] == []


def test_methods_are_typed(tmp_path):
    (tmp_path / "typed.py").write_text(
        "from typing import assert_type\n"
        "from pyhybrid import MaskedTensor\n"
        "x = MaskedTensor([1.0])\n"
        "assert_type(x.erf().clamp(0).narrow(0, 0, 1).float().flip(0), MaskedTensor)\n"
        "assert_type(x.chunk(2), tuple[MaskedTensor, ...])\n"
        "assert_type(x.equal(x), bool)\n"
        "x.narrow('first')  # type: ignore[call-arg, arg-type]\n"
    )
    settings = Path(__file__).parent.parent / "pyproject.toml"
    report, _, status = require("mypy.api").run([str(tmp_path / "typed.py"), "--config-file", str(settings)])
    assert status == 0, report


@each_kind
def test_shifts_softmin_and_count_nonzero(form):
    x = sample((3, 4), dtype=torch.int64)
    t = x.build(form)
    check((t << 3) >> 1, x._replace(values=x.values * 4))
    check(2 << t.abs(), x._replace(values=2 << x.values.abs()))
    close(torch.count_nonzero(t, 1).to_dense(), (x.values * x.present).count_nonzero(1))
    close(F.softmin(t.double(), 1).to_dense(), F.softmin(x.wide.where(x.present, torch.inf), 1).nan_to_num())


@pytest.mark.parametrize("form", BARE + FILLED)
def test_equal_and_allclose(form):
    t, x, _ = operand(form, (3, 4), (2,))
    nudged = t * (1 + 1e-9)
    assert torch.equal(t, t.clone()) is True
    assert t.equal(t.mT.mT)
    assert t.to_dense().equal(t)
    assert not torch.equal(t, nudged)
    assert not torch.equal(t, t[:2])
    assert not torch.equal(t, t.filter(t > 0))
    assert torch.allclose(t, nudged) is True
    assert not t.allclose(nudged, rtol=0, atol=0)
    assert torch.allclose(t, x.values) == (form != "sparse")


def test_equality_of_gaps_and_nan():
    assert torch.equal(SparseTensor([[0, 1]], [1.0, 0.0]), SparseTensor([[0]], [1.0], (2,)))
    assert not torch.equal(MaskedTensor([1.0, 0.0]), MaskedTensor([1.0, 0.0], [True, False]))
    nan = MaskedTensor([torch.nan])
    assert not nan.equal(nan)
    with pytest.raises(InputError, match="got a float"):
        nan.equal(1.0)
    assert nan.allclose(nan, equal_nan=True)


def test_one_hot_has_room_for_an_unused_fill_value():
    assert F.one_hot(SparseTensor([[0, 1]], [0, 1], fill_value=2)).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_one_hot():
    labels = MaskedTensor([2, -100, 0], [True, False, True])
    assert F.one_hot(labels).tolist() == [[0, 0, 1], [None] * 3, [1, 0, 0]]
    assert F.one_hot(labels.to_sparse(), 4).values.tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]
    for fill in (0, 3):
        t = labels.to_sparse().with_fill(fill)
        assert torch.equal(F.one_hot(t).to_dense(), F.one_hot(t.to_dense()))


@each_kind
def test_requires_grad_(form):
    x = sample((3, 4))
    t = x.build(form)
    other = t.with_values(t._values)
    assert t.requires_grad_() is t
    assert (t.grad, other.requires_grad) == (None, False)
    t.square().sum().backward()
    check(t.grad, x._replace(values=2 * x.values))
    assert not t.requires_grad_(False).requires_grad


def test_requires_grad_with_missing_values_or_a_parameter():
    assert SparseTensor([[0, 1]]).requires_grad_().values.requires_grad
    for indices in ([[0, 1]], [[1, 0]]):
        parameter = torch.nn.Parameter(torch.ones(2))
        SparseTensor(indices, parameter).requires_grad_(False)
        assert not parameter.requires_grad


def test_pygho_names():
    x = MaskedTensor(torch.ones(2, 3), [True, False])
    assert x.fullnegmask.tolist() == [[False], [True]]
    for t in (x, x.to_sparse()):
        assert torch.equal(t.catvalue(tarXs=[t, 2 * t], samesparse=True), torch.cat([t, t, 2 * t], -1))
        with pytest.raises(InputError, match="one of the two"):
            t.catvalue(t, tarXs=t)


@pytest.mark.parametrize("kind", [SparseTensor, MaskedTensor])
def test_no_annotation_names_a_method(kind):
    """Annotations are evaluated late, when `bool`, `int` and `float` in a class's body are its methods."""
    for name, method in inspect.getmembers(kind, lambda member: inspect.isfunction(member) or inspect.ismethod(member)):
        assert "<function" not in repr(typing.get_type_hints(method)), name

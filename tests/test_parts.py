"""Cutting, repeating, reversing and gathering, against torch on the values and on the mask."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.oracle import Dense, sample
from tests.variants import BARE, FILLED, check, each_layout, elements, operand

each_form = pytest.mark.parametrize("form", BARE + FILLED)

CALLS = {
    "narrow": lambda t, dim: [torch.narrow(t, dim, -2, 1), t.narrow(dim, 1, 0)],
    "chunk": lambda t, dim: torch.chunk(t, 3, dim),
    "split": lambda t, dim: torch.split(t, 2, dim) + t.split([1, 0, t.shape[dim] - 1], dim),
    "flip": lambda t, dim: [t.flip(dim), torch.flip(t, list(range(dim + 1)))],
    "expand": lambda t, dim: [t.unsqueeze(dim).expand(2, *t.shape[:dim], 3, *[-1] * (t.ndim - dim))],
    "broadcast_to": lambda t, dim: [torch.broadcast_to(t.narrow(dim, 0, 1), t.shape)],
    "unfold": lambda t, dim: [t.unfold(dim, 2, 1), t.unfold(dim, 1, 2)],
}


@each_form
@each_layout
@pytest.mark.parametrize("name", CALLS)
def test_rearranging(form, shape, dense, name):
    t, x, leaves = operand(form, shape, dense)
    for dim in range(t.ndim):
        for result, *expected in zip(*[CALLS[name](part, dim) for part in (t, *elements(x))], strict=True):
            check(result, Dense(*expected), leaves)


@each_form
def test_negative_steps_agree_with_numpy(form):
    t, x, leaves = operand(form, (5, 4), (3,))
    ends = [None, -9, -2, 0, 3, 9]
    keys = [slice(start, stop, step) for start, stop in itertools.product(ends, ends) for step in (-1, -2)]
    keys += [np.s_[..., ::-1], np.s_[None, 2, ::-2], np.s_[::-1, ..., 2::-1], np.s_[[0, 3], ::-1]]
    keys += [(x.present.numpy(), slice(None, None, -1))]
    numbers = np.arange(60).reshape(5, 4, 3)
    for key in keys:
        places = torch.tensor(numbers[key].copy())
        check(t[key], Dense(*(part.take(places) for part in elements(x))), leaves)


@pytest.mark.parametrize("form", [*BARE, *FILLED, "plain"])
@each_layout
@pytest.mark.parametrize("kind", [*BARE, "plain"])
def test_gather(form, shape, dense, kind):
    x = sample(shape, dense, "plain", grad=True)
    t, x, leaves = (x.values, x, [x.values]) if form == "plain" else operand(form, shape, dense)
    for dim in range(t.ndim):
        sizes = [6 if place == dim else size - 1 for place, size in enumerate(t.shape)]
        index = Dense(torch.randint(t.shape[dim], sizes), sample(sizes[: len(shape)], kind=kind).present)
        values, present = (part.gather(dim, index.values) for part in elements(x))
        check(t.gather(dim, index.build(kind)), Dense(values, present & index.fullmask), leaves)


@each_form
@each_layout
def test_densify(form, shape, dense):
    t, x, leaves = operand(form, shape, dense)
    for count in range(len(shape) + 1):
        result = t.densify(count, 7 if form in BARE else None)
        present = x.present.reshape(*shape[: len(shape) - count], -1).any(-1)
        assert result.dense_dim == len(dense) + count
        check(result, Dense(x.values.where(x.fullmask, 7), present), leaves)


@pytest.mark.parametrize("form", BARE)
def test_densify_undoes_what_transposing_did(form):
    t = sample((3, 4), (2,)).build(form)
    back = t.mT.mT.densify()
    assert back.denseshape == (2,)
    assert torch.equal(back, t)


@each_form
def test_image_patches(form):
    t, x, leaves = operand(form, (2, 2, 4, 5))
    window = {"kernel_size": (2, 3), "padding": 1, "stride": (1, 2)}
    parts = [F.unfold(part, **window) for part in (x.values * x.present, x.present.double())]
    patches = F.unfold(t, **window)
    check(patches, Dense(parts[0], parts[1] > 0), leaves)
    values, counts = (F.fold(part, (4, 5), **window) for part in parts)
    check(F.fold(patches, (4, 5), **window), Dense(values, counts > 0), leaves)


def test_parts_keep_their_members_metadata():
    stack = torch.stack([SparseTensor([[0]], attrs={"name": name}) for name in "ab"])
    assert [part.attrs["name"] for part in (*stack.chunk(2), stack[::-1][0], stack.sort()[0][1])] == list("abbb")


def test_huge_shapes_stay_sparse():
    t = SparseTensor([[0, 5], [0, 7]], [1.0, 2.0], (10**12, 10**12))
    assert t[::-1, ::-1].values.tolist() == [2, 1]
    assert [part.nnz for part in t.chunk(2, 1)] == [2, 0]
    assert t.gather(1, t.argsort()).values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.narrow(0, 2, 2), "do not fit"),
        (lambda t: t.split([1, 1]), "add up"),
        (lambda t: t.split(0), "split_size is 0"),
        (lambda t: t.chunk(0), "at least 1"),
        (lambda t: t.expand(3), "fewer dims"),
        (lambda t: t.expand(3, 4), "cannot be expanded"),
        (lambda t: t[::-1, 0, 0], "names 3 dims"),
        (lambda t: t.gather(0, torch.tensor([[-1]])), "cannot be negative"),
        (lambda t: t.gather(0, MaskedTensor([[3]])), "out of range"),
        (lambda t: t.gather(0, torch.tensor([0])), "as many dims"),
        (lambda t: t.densify(3), "only 2"),
        (lambda t: t.to_masked().densify(), "pass value="),
        (lambda t: t.unfold(0, 4, 1), "at most 3"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call(SparseTensor.eye(3))

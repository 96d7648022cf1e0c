"""The other tests can fail only if the stand-in refuses and counts what it should."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

from pyhybrid import SparseTensor, active_kernels, contract

standin_only = pytest.mark.standin_only


def test_triton_is_the_default(device):
    assert active_kernels(device) == "triton"


def test_devices_do_not_mix(device):
    x = torch.ones(3).to(device)
    assert (x + torch.tensor(1.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@standin_only
def test_it_refuses_what_cuda_lacks(device):
    integers = torch.zeros(2, 2, dtype=torch.int64, device=device)
    with pytest.raises(NotImplementedError, match="mm is not implemented"):
        integers @ integers
    with pytest.raises(NotImplementedError, match="complex64"):
        integers.cfloat().scatter_reduce_(0, integers, integers.cfloat(), "prod")


@standin_only
def test_it_can_lack_float64(device, without_float64):
    with pytest.raises(TypeError, match=r"no torch\.float64"):
        torch.ones(1, device=device).double()


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda x: x.cumsum(0), False),
        (lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True), False),
        (lambda x: torch.ones(3).to(x.device), True),
        (lambda x: x.sum().item(), True),
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.repeat_interleave(x), True),
    ],
)
def test_waits_are_counted(device, counted, call, waits):
    x = torch.arange(3, device=device)
    with counted() as counts:
        call(x)
    assert bool(counts.waits) == waits


@standin_only
def test_launches_are_counted_with_their_place(device, counted):
    A, x = SparseTensor([[0, 1], [1, 0]], [2.0, 3.0]).to(device), torch.ones(2, 8, device=device)
    contract("ij,j->i", A, x)
    with counted() as counts:
        out = contract("ij,j->i", A, x).neg()
    assert [event.name for event in counts.launches] == ["triton", "neg"]
    assert counts.launches[0].place.startswith("_kernels/triton/")
    assert out[:, 0].tolist() == [-2, -3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins(workers):
    assert not torch.ones(2).is_pinned()
    (batch,) = DataLoader(torch.ones(2, 3), batch_size=2, num_workers=workers, pin_memory=True)
    assert batch.is_pinned()


def test_a_deep_copy_has_its_own_memory(device):
    x = torch.ones(2, device=device)
    copied = copy.deepcopy(x)
    x.zero_()
    assert (copied.device, copied.tolist()) == (device, [1, 1])

"""What goes wrong only off the CPU."""

import math
import shutil

import pytest
import torch

from pyhybrid import MaskedTensor, SparseTensor, active_kernels, contract, torch_scatter_reduce
from pyhybrid._kernels import choice, gemm
from pyhybrid._runtime import cache


def test_a_write_through_data_is_noticed(device):
    values = torch.tensor([1.0, 2.0, 4.0]).to(device)
    mask, index = torch.tensor([True, False, True]).to(device), torch.tensor([0, 0, 1]).to(device)
    points = torch.tensor([[0, 1, 2]]).to(device)

    def results():
        masked, sparse = MaskedTensor(values, mask), SparseTensor(points, values, (4,))
        return (
            masked.data.tolist(),
            torch_scatter_reduce(0, values, index, 2, "sum").tolist(),
            sparse.to_dense().tolist(),
        )

    assert results() == ([1, 0, 4], [3, 4], [1, 2, 4, 0])
    mask.data[0], index.data[0], points.data[0, 0] = False, 1, 3
    assert results() == ([0, 0, 4], [2, 5], [0, 2, 4, 1])


def test_so_is_one_to_indices_or_a_mask_that_we_handed_out(device):
    sparse, masked = SparseTensor([[0, 1]], [1.0, 2.0], (3,)).to(device), MaskedTensor([1.0, 2.0]).to(device)
    indices, mask = sparse.indices, masked.mask
    assert SparseTensor(indices, sparse.values, (3,))._structure is sparse._structure
    indices.data[0, 1], mask.data[0] = 2, False
    assert SparseTensor(indices, sparse.values, (3,)).to_dense().tolist() == [1, 0, 2]
    assert MaskedTensor(masked.data, mask).data.tolist() == [0, 2]
    assert (sparse.to_dense().tolist(), masked.data.tolist()) == ([1, 2, 0], [1, 2])


@pytest.fixture
def undecided():
    """Have the back end chosen anew, in the test and after it."""

    def forget():
        for function in (choice._load, choice._serves, choice.after):
            function.cache_clear()

    forget()
    yield
    forget()


def test_without_a_compiler_it_says_so_once_and_takes_the_next_back_end(device, undecided, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    A = SparseTensor([[0, 1], [1, 0]], [2.0, 3.0]).to(device)
    with pytest.warns(RuntimeWarning) as caught:
        results = (A @ A).values.tolist(), A.sum(0).tolist(), active_kernels(device.type)
    assert results[:2] == ([6, 6], [3, 2])
    assert results[2] != "triton"
    assert sum("Triton builds its launcher with a C compiler" in str(one.message) for one in caught) == 1


@pytest.fixture
def by_matrix_product(monkeypatch):
    """The number of matrix products that were taken. Small inputs take them as large ones would."""
    calls, reduce_rows, suits = [], gemm.reduce_rows, gemm.suits
    monkeypatch.setattr(gemm, "suits", lambda walk, task, _: suits(walk, task, False))
    monkeypatch.setattr(gemm, "reduce_rows", lambda walk, *rest: calls.append(walk.device) or reduce_rows(walk, *rest))
    return calls


@pytest.mark.parametrize("poison", [1.0, math.inf, math.nan])
@pytest.mark.parametrize(("dense", "dtype"), [((), torch.float32), ((4,), torch.float32), ((), torch.bfloat16)])
def test_a_padded_product_is_a_matrix_product_that_never_waits(
    device, counted, by_matrix_product, poison, dense, dtype
):
    data, masks = torch.randint(-3, 4, (2, 9, 9, *dense)).to(dtype), torch.rand(2, 9, 9) < 0.6
    masks[0, 1, 2], data[0, 1, 2], data[1][~masks[1]] = True, poison, math.nan

    def product(data, masks):
        leaf = data.detach().requires_grad_()
        left, right = map(MaskedTensor, leaf, masks, strict=True)
        out = contract("ik,kj->ij", left, right, onto=right).data
        return out.detach(), *torch.autograd.grad(out, leaf, torch.ones_like(out))

    moved = data.to(device), masks.to(device)
    with counted() as counts:
        found = product(*moved)
    assert (by_matrix_product, counts.waits) == ([moved[0].device] * 3, [])
    torch.testing.assert_close([part.cpu() for part in found], product(data, masks), equal_nan=True)


def test_a_large_padded_product_takes_that_route_and_keeps_little(device, monkeypatch):
    from pyhybrid._kernels.triton import launch

    size, launches = 1024, []
    monkeypatch.setattr(launch.Launch, "__call__", lambda self, results, _: launches.append(results[0].numel()))
    cache.clear_caches()
    data, masks = torch.randint(-3, 4, (2, size, size)).float(), torch.rand(2, size, size) < 0.9
    left, right = (MaskedTensor(*parts).to(device) for parts in zip(data, masks, strict=True))
    out = left @ right
    torch.testing.assert_close(
        out.data.cpu(), data[0].where(masks[0], 0) @ data[1].where(masks[1], 0), rtol=0, atol=1e-3
    )
    # The only launch is the one that would mend an infinity, and it has no pieces.
    assert launches == [size * size]
    assert max(entry.footprint.nbytes for entry in cache._LEDGER.entries()) < 3 * out.data.nbytes

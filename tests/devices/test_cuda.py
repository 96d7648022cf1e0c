"""What only a real GPU can show."""

import pytest
import torch

from pyhybrid import MaskedTensor, SparseTensor, contract, nn
from tests.devices.comparison import agree
from tests.oracle import close, sample

pytestmark = pytest.mark.cuda_only


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_a_warm_call_never_waits_and_can_be_captured(device, kind, aggr):
    X = sample((300, 300), (8,), dtype=torch.float32).build(kind).to(device)
    values, mask = X._values.nan_to_num().requires_grad_(), (torch.rand(300, 300) < 0.5).to(device)
    target = MaskedTensor(mask, mask)

    def step():
        Y = X.with_values(values)
        out = contract("ik,kj->ij", Y, Y, onto=target, aggr=aggr).reduce(aggr, 1).data
        return out.detach(), torch.autograd.grad(out.sum(), values)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        values.add_(1)
    graph.replay()
    assert all(map(torch.equal, captured, step(), strict=True))


def test_offsets_past_int32(device):
    rows, channels = 2**21 + 1, 1024
    x = torch.zeros(rows, channels, dtype=torch.float16, device=device)
    x[-1] = 3
    close(contract("ij,j->i", SparseTensor([[0], [rows - 1]]).to(device), x).cpu(), torch.full((1, channels), 3))


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_autocast(device, kind):
    X = sample((6, 6), (8,), dtype=torch.float32).build(kind).to(device)
    layer = nn.SSWLConv(8, 8, norm="layer").to(device)
    with torch.autocast("cuda", torch.bfloat16):
        out = layer(X, X)
    torch.testing.assert_close(out.to_dense().float(), layer(X, X).to_dense(), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_saving(device, kind, tmp_path):
    X = sample((6, 6), (8,)).build(kind)
    torch.save(X.to(device), tmp_path / "X.pt")
    assert torch.load(tmp_path / "X.pt").device == device
    assert torch.equal(torch.load(tmp_path / "X.pt", map_location="cpu"), X)


def test_torchs_own_sparse_tensors(device):
    def there_and_back(A):
        coo, csr = A.to_torch_sparse_coo(), A.to_torch_sparse_csr()
        return SparseTensor.from_torch_sparse_coo(coo), SparseTensor.from_torch_sparse_csr(csr)

    agree(there_and_back, device, sample((6, 6)).build("sparse"), order=0)


def test_compiled_products(device):
    A, x = sample((6, 6), dtype=torch.float32).build("sparse"), torch.randn(6, 8)

    def product(A, x):
        return contract("ij,j->i", A, x).relu()

    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    agree(lambda A, x: (product if x.is_cpu else compiled)(A, x), device, A, x)

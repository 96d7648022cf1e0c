"""What only a real GPU can show."""

import pytest
import torch

from pyhybrid import MaskedTensor, SparseTensor, active_kernels, contract
from tests.oracle import close, sample

pytestmark = pytest.mark.cuda_only


def test_triton_is_the_default():
    assert active_kernels("cuda") == "triton"


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_a_warm_call_never_waits_and_can_be_captured(kind, aggr):
    X = sample((300, 300), (8,), dtype=torch.float32).build(kind)
    values, mask = X._values.nan_to_num().requires_grad_(), torch.rand(300, 300) < 0.5

    def step():
        Y = X.with_values(values)
        out = contract("ik,kj->ij", Y, Y, onto=MaskedTensor(mask, mask), aggr=aggr).reduce(aggr, 1).data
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
    assert all(map(torch.equal, captured, step()))


def test_offsets_past_int32():
    rows, channels = 2**21 + 1, 1024
    x = torch.zeros(rows, channels, dtype=torch.float16)
    x[-1] = 3
    close(contract("ij,j->i", SparseTensor([[0], [rows - 1]]), x), torch.full((1, channels), 3))

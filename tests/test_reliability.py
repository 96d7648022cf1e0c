"""Bad input, long runs and little memory."""

import pytest

from tests.processes import run


@pytest.mark.large
def test_chains_and_malformed_input_with_bounds_checking():
    script = """
    from tests import chains, malformed
    for seed in range(100):
        chains.run(seed)
    print(sum(map(malformed.run, range(300))))
    """
    assert 400 < int(run(script, NUMBA_BOUNDSCHECK="1")) < 1200


TRAINING = """
import gc, weakref, torch, pyhybrid
from pyhybrid import SparseTensor, contract, nn
from pyhybrid.data import Collate, KHop

layers = torch.nn.ModuleList([nn.SUNConv(4, 4), nn.PPGNConv(4, 4)])
lasting = SparseTensor(torch.arange(12).expand(2, 12))
optimizer = torch.optim.Adam(layers.parameters())

def step(number):
    graph = {"edge_index": torch.randint(12, (2, 20)), "num_nodes": 12}
    batch = Collate(KHop(2), ("sparse", "masked")[number % 2])([graph])
    X = batch.X.unsqueeze(-1) * torch.ones(4)
    X = contract("...ik,kj->...ij", layers[1](batch.A, layers[0](batch.A, X)), lasting, onto=X)
    optimizer.zero_grad()
    nn.pool_nodes(nn.pool_tuples(X.softmax(-2) + X, batch.nodes), batch.nodes).sum().backward()
    optimizer.step()
"""


def test_training_on_fresh_patterns_leaves_nothing_behind():
    script = """
    gc.disable()
    counts = []
    for number in range(120):
        step(number)
        if number in (19, 119):
            kinds = torch.Tensor, pyhybrid._planning.plan.Plan, pyhybrid._planning.structures.Structure, weakref.ref
            counts.append(sum(issubclass(type(thing), kinds) for thing in gc.get_objects()))
    print(counts[1] - counts[0])
    """
    assert int(run(TRAINING, script)) < 50


def test_what_cannot_fit_in_4_gb_is_refused_with_the_remedy():
    script = """
    import resource, torch, pytest
    from pyhybrid import SparseTensor, contract
    from pyhybrid.data import KHop, ShortestPaths
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    line = SparseTensor(torch.arange(40_000)[None])
    cube = SparseTensor([[0], [0], [0]], None, (40_000,) * 3)
    star = SparseTensor.from_edge_index([[0] * 39_999 + [*range(1, 40_000)], [*range(1, 40_000)] + [0] * 39_999])
    for call, remedy in [
        (lambda: contract("i,j->ij", line, line), "onto="),
        (lambda: contract("i,j->ij", line.to_dense(), line.to_dense()), "onto="),
        (lambda: cube[0].to_dense(), "index a part"),
        (lambda: cube.sum(2), "return_sparse=True"),
        (lambda: cube.with_fill(1).amax(2), "reduce over more dims"),
        (lambda: line[None] * torch.ones(40_000, 1), "fewer"),
        (lambda: KHop(2)(star), "fewer hops"),
        (lambda: ShortestPaths()(star), "KHop"),
    ]:
        with pytest.raises(MemoryError, match=remedy):
            call()
    print("refused")
    """
    assert run(script) == "refused"

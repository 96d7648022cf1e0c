"""Plans are built once, never go stale, and die with their patterns."""

import gc
import weakref

import pytest
import torch

import pyhybrid
from pyhybrid import InputError, MaskedTensor, SparseTensor, contract, spmm, spspmm, torch_scatter_reduce
from pyhybrid._planning import planner
from pyhybrid._runtime import cache, private
from tests.oracle import Dense, close, sample


@pytest.fixture
def built(monkeypatch):
    """The equations whose plans were built."""
    equations, build = [], planner.build
    monkeypatch.setattr(planner, "build", lambda equation, *rest: equations.append(equation) or build(equation, *rest))
    return equations


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def layer(X, A):
    X = contract("ik,kj->ij", X.tuplewiseapply(torch.tanh), A, onto=X).add(X)
    pooled = X.sum(1, return_sparse=True) if isinstance(X, SparseTensor) else X.sum(1)
    return pooled.unpooling(1, X).add(contract("ik,kj->ij", X, X).unpooling([], X))


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_later_layers_reuse_every_plan(built, kind):
    X, A = sample((5, 5), (3,)).build(kind), sample((5, 5)).build("sparse")
    X = layer(X, A)
    assert len(built) == 5
    layer(layer(X, A), A.with_values(-A.values))
    assert len(built) == 5


def test_raw_tensors_get_cached_plans_too(built):
    indices, acd = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[0], [1], [0]])
    for _ in range(3):
        A = SparseTensor(indices, torch.ones(2))
        spspmm(A, 1, A, 0, tar_ind=A.indices)
        assert spspmm(A, 1, A, 0, tar_ind=A.indices, acd=acd).values.tolist() == [1, 0]
    assert len(built) == 1


@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_plans_die_without_the_cycle_collector(no_collector, kind):
    A = sample((5, 5)).build("sparse")
    for _ in range(2):
        X = sample((5, 5), (3,), grad=True).build(kind)
        layer(X, A).to_dense().sum().backward()
        contract("ik,kj->ij", A, X, onto=A)
        assert (X.indices if kind == "sparse" else X.mask) is not None
        structure = weakref.ref(X._structure)
        del X
        assert structure() is None
        assert not A._structure.cache.entries


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", [lambda tensor: tensor, lambda tensor: tensor.data], ids=["direct", "data"])
def test_writes_to_index_tensors_are_never_stale(kernels, inference, write):
    with torch.inference_mode(inference):
        index, values = torch.tensor([0, 1]), torch.tensor([1.0, 2.0])
        close(torch_scatter_reduce(0, values, index, 2, "sum"), [1, 2])
        write(index).fill_(1)
        close(torch_scatter_reduce(0, values, index, 2, "sum"), [0, 3])
        write(index).fill_(10**9)
        with pytest.raises(InputError, match="out of range"):
            torch_scatter_reduce(0, values, index, 2, "sum")


def test_writes_do_not_reach_a_tensor_that_was_built(kernels):
    indices, mask = torch.tensor([[0, 1], [1, 0]]), torch.tensor([True, False])
    A, M = SparseTensor(indices, [1.0, 2.0]), MaskedTensor([1.0, 2.0], mask)
    for tensor in (indices, A.indices, A.to_torch_sparse_coo().indices()):
        tensor.fill_(10**9)
    for tensor in (mask, M.mask, M.fullmask):
        tensor.fill_(True)
    close(spmm(A, 1, torch.tensor([1.0, 10.0])), [10, 2])
    assert (A.indices.tolist(), M.mask.tolist(), M.sum().data.item()) == ([[0, 1], [1, 0]], [True, False], 1)
    assert MaskedTensor([1.0, 2.0], mask).sum().data.item() == 3


def test_a_rewritten_acd_gets_a_new_plan(kernels):
    A, acd = SparseTensor([[0, 1], [1, 0]], [2.0, 3.0]), torch.tensor([[0], [0], [0]])
    assert spspmm(A, 1, A, 0, tar_ind=A.indices, acd=acd).values.tolist() == [4, 0]
    acd += 1
    assert spspmm(A, 1, A, 0, tar_ind=A.indices, acd=acd).values.tolist() == [0, 9]


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("aggr", ["mean", "any"])
def test_plans_built_for_inference_serve_training(kernels, kind, aggr):
    x = sample((4, 4), (3,), grad=True)
    X = x.build(kind)

    def loss(X):
        return contract("ik,kj->ij", X, X, aggr=aggr).tuplewiseapply(torch.square).to_dense().sum()

    with torch.inference_mode():
        loss(X)
    close(*(torch.autograd.grad(loss(tensor), x.values)[0] for tensor in (X, x.build(kind))))


def test_indices_keep_their_pattern_after_other_calls_saw_them():
    A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    pyhybrid.spspmm_ind(A.indices, 1, A.indices, 0)
    assert SparseTensor(A.indices, A.values, A.shape)._structure is A._structure


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("step", [lambda X, A: A @ X, lambda X, A: X @ A, lambda X, A: X.T])
def test_a_loop_does_not_keep_all_its_steps(no_collector, kind, step):
    X = A = Dense(torch.ones(5, 5), torch.eye(5).roll(1, 0).bool()).build(kind)
    steps = weakref.WeakSet()
    for _ in range(60):
        X = step(X, A)
        steps.add(X._structure)
    assert len(steps) <= 17


def test_a_product_with_an_operands_entries_shares_its_plans():
    A = SparseTensor.from_dense(torch.ones(3, 3))
    assert (A @ A @ A)._structure is A._structure


def random_edges(nodes, count):
    return torch.randint(nodes, (2, count))


def bytes_alive():
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor and private.has_storage(thing)]
    return sum({id(storage): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, tensors)}.values())


@pytest.fixture
def budget(monkeypatch):
    """A budget that small inputs exceed."""
    pyhybrid.clear_caches()
    monkeypatch.setattr(cache, "BUDGET", 1 << 20)
    return cache.BUDGET


def test_a_lost_callback_leaves_no_stale_entry(monkeypatch):
    """An interrupt that arrives in a weak reference's callback is swallowed, and the dead object's id comes again."""
    monkeypatch.setattr(cache, "_forget", lambda *_: None)
    A = sample((6, 6)).build("sparse")

    def reused_id(thing):
        return 0 if isinstance(thing, torch.Tensor | type(A._structure)) else id(thing)

    monkeypatch.setattr(cache, "id", reused_id, raising=False)
    monkeypatch.setattr(cache, "_BY_TENSOR", cache.Cache())
    for shift in range(3):
        dense = torch.eye(6, dtype=A.dtype).roll(shift, 1)
        X = SparseTensor.from_dense(dense).with_fill(None)
        close(contract("ik,kj->ij", A, X).to_dense(), A.to_dense() @ dense)
        del X
        cache._BY_TENSOR.entries.clear()


@pytest.mark.parametrize("view", [lambda copy: copy, lambda copy: copy.data, lambda copy: copy.numpy()])
def test_writes_to_indices_and_masks_show_nowhere_else(view):
    A, M = SparseTensor([[0, 1], [1, 0]], [1.0, 2.0]), MaskedTensor([1.0, 2.0], [True, False])
    indices, mask, earlier = A.indices, M.mask, A.indices
    view(indices)[:] = 0
    view(mask)[:] = True
    assert earlier.tolist() == A.indices.tolist() == (2 * A).indices.tolist() == [[0, 1], [1, 0]]
    assert M.mask.tolist() == (2 * M).mask.tolist() == [True, False]
    assert SparseTensor(indices, [1.0, 2.0], (2, 2)).to_dense().tolist() == [[3, 0], [0, 0]]
    assert MaskedTensor([1.0, 2.0], mask).mask.tolist() == [True, True]


def test_indices_that_were_transposed_in_place_are_new_ones():
    A = SparseTensor([[0, 0], [1, 2]], None, (3, 3))
    assert SparseTensor(A.indices.t_(), None, (3, 3)).indices.tolist() == [[0, 1], [0, 2]]


@pytest.mark.parametrize("shape", [None, (9, 9)])
def test_rebuilding_from_indices_keeps_no_chain(no_collector, shape):
    first = X = SparseTensor([[0, 1], [1, 0]], [1.0, 2.0], (5, 5))
    steps = weakref.WeakSet()
    for _ in range(20):
        X = SparseTensor(X.indices, X.values * 0.5, shape)
        steps.add(X._structure)
    assert (len(steps), X.shape, first.shape) == (1, shape or (2, 2), (5, 5))


def test_a_data_set_of_edges_pins_only_the_budget(budget):
    graphs, before = [random_edges(200, 1000) for _ in range(40)], bytes_alive()
    for edges in graphs * 2:
        A = SparseTensor(edges, None, (200, 200))
        spmm(A @ A, 1, torch.ones(200, 2))
    assert bytes_alive() - before < 1.5 * budget


def test_edges_used_once_do_not_pin_a_large_plan(budget):
    edges, before = random_edges(300, 10_000), bytes_alive()
    A = SparseTensor(edges, None, (300, 300))
    contract("ik,kj->ij", A, A, aggr="max")
    del A
    assert bytes_alive() - before < budget


def test_stacking_in_many_ways_pins_only_the_budget(budget):
    A, before = SparseTensor(random_edges(200, 1000), None, (200, 200)), bytes_alive()
    for count in range(2, 42):
        torch.stack([A] * count)
    assert bytes_alive() - before < 2 * budget


def test_growth_after_caching_is_counted(budget):
    owner = cache.Cache()
    parts = owner.get("plan", dict)
    before = cache._LEDGER.nbytes()
    walk = cache.once(parts, "walk", lambda: {"terms": torch.zeros(10_000)})
    cache.once(walk, "views", lambda: [walk["terms"][1:], torch.zeros(10_000)[:1]])
    assert 80_000 <= cache._LEDGER.nbytes() - before < 90_000


@pytest.mark.parametrize("rebuilt", [False, True], ids=["one tensor", "from the edges at each step"])
def test_a_model_on_one_large_graph_stays_warm(budget, built, rebuilt):
    edges = random_edges(300, 10_000)
    lasting = None if rebuilt else SparseTensor(edges, None, (300, 300))

    def step():
        A = SparseTensor(edges, None, (300, 300)) if rebuilt else lasting
        X = A.with_values(torch.ones(A.nnz, 2, requires_grad=True))
        layer(X, X).values.sum().backward()

    for _ in range(1 + rebuilt):
        step()
    built.clear()
    step()
    assert cache._LEDGER.nbytes() > 3 * budget
    assert not built


def test_clear_caches(built):
    A = SparseTensor(random_edges(100, 1000), None, (100, 100))
    x = torch.ones(A.nnz, requires_grad=True)
    pyhybrid.clear_caches()
    before = bytes_alive()
    square = contract("ik,kj->ij", A.with_values(x), A)
    pyhybrid.clear_caches()
    square.values.sum().backward()
    close(x.grad, A.to_dense().sum(1)[A.indices[1]])
    del square
    assert bytes_alive() - before < 30_000


def test_plans_that_a_cuda_graph_captured_go_only_with_their_operands(monkeypatch):
    A, other = (SparseTensor(torch.randint(50, (2, 400)), torch.randn(400)) for _ in range(2))
    A.sum(0), other.sum(0)
    with monkeypatch.context() as patch:
        patch.setattr("pyhybrid._runtime.cache.capturing", lambda: True)
        A.sum(0)
    held = [weakref.ref(entry) for entry in A._structure.cache.entries.values() if entry.is_captured]
    cache._LEDGER.clock += 1
    cache._LEDGER._evict(0, on_trial=False)
    cache.clear_caches()
    assert held
    assert all(entry() for entry in held)
    assert not other._structure.cache.entries
    del A
    gc.collect()
    assert not any(entry() for entry in held)

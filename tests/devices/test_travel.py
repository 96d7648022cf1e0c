"""Plans follow their tensors to the device, and a loader's workers learn which to build."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from pyhybrid import SparseTensor, contract, nn, use_kernels
from pyhybrid._planning import journal, planner
from pyhybrid.data import Collate, KHop
from tests.devices.models import Model, graphs


def graph(entries):
    pattern = SparseTensor(torch.randint(30, (2, entries)), None, (30, 30))
    return pattern.with_values(torch.randn(pattern.nnz, 8))


def product(X, A):
    values = A.values.detach().requires_grad_()
    out = contract("ik,kj->ij", X, A.with_values(values), onto=X, aggr="mean").values
    return out.detach(), *torch.autograd.grad(out.square().sum(), values)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("order", ["XA", "AX"])
def test_plans_follow_operands_that_move_one_by_one(device, counted, order, pinned):
    operands = {"X": graph(200), "A": graph(60)}
    expected = product(**operands)
    for name in order:
        operands[name] = (operands[name].pin_memory() if pinned else operands[name]).to(device, non_blocking=True)
    with counted() as counts:
        found = product(**operands)
    assert not counts.waits
    torch.testing.assert_close([part.cpu() for part in found], expected)


def test_pinned_plans_are_in_pinned_memory():
    X, A = graph(200), graph(60)
    product(X, A)
    (parcel,) = X.pin_memory()._structure.cache.parcels
    assert parcel.buffer.is_pinned()


def test_a_product_that_the_cpu_never_listed_is_planned_again(device, as_if_large):
    A = graph(200)[..., 0]
    expected, moved = A @ A, A.to(device)
    torch.testing.assert_close((moved @ moved).to_dense().cpu(), expected.to_dense())


@pytest.mark.standin_only
def test_plans_that_served_float64_reach_a_device_without_it(device, without_float64):
    A = graph(200)
    expected = A.double().mean(0)
    torch.testing.assert_close(A.to(device).mean(0).cpu(), expected.float())


def test_the_device_copy_is_freed_at_once(device):
    X, A = graph(200), graph(60)
    product(X, A)
    gc.disable()
    try:
        moved = X.to(device), A.to(device)
        product(*moved)
        references = [weakref.ref(part._structure) for part in moved]
        del moved
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("start", "pin_memory"), [("fork", False), ("fork", True), ("spawn", False)])
def test_workers_learn_what_the_model_needs(device, counted, start, pin_memory):
    on_host = Model(nn.SSWLConv, 1)
    model, options = copy.deepcopy(on_host).to(device), {"multiprocessing_context": start, "pin_memory": pin_memory}
    loader = DataLoader(graphs(21), 3, collate_fn=Collate(KHop(3)), num_workers=1, **options)
    waits = []
    for batch in loader:
        moved = batch.to(device, non_blocking=True)
        with counted() as counts:
            found = model.step(moved)
        waits.append(len(counts.waits))
        torch.testing.assert_close([part.cpu() for part in found], on_host.step(batch), rtol=2e-3, atol=2e-3)
    # Two batches teach, and two more may have been collated by then.
    assert all(waits[:2])
    assert not any(waits[4:])


@pytest.fixture
def planned(monkeypatch):
    devices, build = [], planner.build
    monkeypatch.setattr(planner, "build", lambda *given: devices.append(given[1][1].device.type) or build(*given))
    return devices


def test_a_look_at_one_batch_or_work_on_the_cpu_teaches_nothing(device, planned):
    collate = Collate(KHop(3))
    collate(graphs(3)).to(device).X.sum(0)
    for seed in range(3):
        collate(graphs(3, seed)).X.sum(1)
    planned.clear()
    collate(graphs(3))
    before = list(planned)
    planned.clear()
    Collate(KHop(3))(graphs(3))
    assert before == planned


def test_a_request_that_a_later_batch_cannot_meet_is_passed_over(device):
    collate, plain = Collate(), graphs(3)
    extended = [{**one, "rings": SparseTensor([[0], [1]], None, (one["num_nodes"],) * 2)} for one in plain]
    for _ in range(3):
        assert collate(extended).to(device).rings.sum(0).sum().item() == 3
    assert collate(plain).A.nnz == collate(extended).A.nnz


def random_graph(nodes, edges=None):
    return {"edge_index": torch.randint(nodes, (2, 2 * nodes if edges is None else edges)), "num_nodes": nodes}


CALLS = {
    "flatten": lambda batch: batch.X.flatten(0, 1),
    "unsqueeze": lambda batch: batch.X.unsqueeze(1),
    "reshape": lambda batch: batch.X.reshape(-1, 1),
    "constant": lambda batch: batch.X.reshape(-1, 2) if batch.X.numel() % 2 == 0 else batch.X,
    "cumsum": lambda batch: batch.A.cumsum(1),
    "sort": lambda batch: batch.X.sort(1)[0],
    "pooling": lambda batch: batch.nodes.sum(0),
}


@pytest.mark.parametrize("layout", ["sparse", "masked"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("first", [[4] * 4, [1] * 4, [4]])
def test_sizes_that_agreed_by_chance_do_no_harm_later(device, layout, name, first):
    collate = Collate(KHop(2), layout)
    with use_kernels("torch"):
        for sizes, edges in ((first, None), (first, None), ([7, 3, 5], None), ([3], 0), ([9, 1], None)):
            given = [random_graph(size, edges) for size in sizes]
            found, expected = CALLS[name](collate(given).to(device)), CALLS[name](Collate(KHop(2), layout)(given))
            torch.testing.assert_close(found.to_dense().cpu(), expected.to_dense())


def test_a_plan_is_not_repeated_for_operands_that_no_longer_fit(device, planned):
    def batch(rows, columns):
        return collate(
            [
                {
                    **random_graph(4),
                    "num_rows": rows,
                    "num_columns": columns,
                    "B": SparseTensor([[rows - 1], [columns - 1]], None, (rows, columns)),
                }
            ]
        )

    collate = Collate(index_sizes={"B": ["num_rows", "num_columns"]})
    for _ in range(2):
        B = batch(5, 5).to(device).B
        contract("ik,kj->ij", B, B)
    counts = []
    for shape in ((6, 6), (3, 50)):
        planned.clear()
        batch(*shape)
        counts.append(len(planned))
    assert counts[0] == counts[1] + 1


@pytest.mark.parametrize("name", ["flatten", "sort"])
def test_sizes_that_follow_from_the_batch_are_learnt_once(device, counted, name):
    collate = Collate(KHop(2))
    for size in (5, 6, 7):
        moved = collate([random_graph(size), random_graph(4)]).to(device)
        with counted() as counts:
            CALLS[name](moved)
    assert not counts.waits


def test_requests_that_are_no_longer_made_are_forgotten(device, monkeypatch):
    monkeypatch.setattr(journal, "_MEMORY", 4)
    collate = Collate()
    for offset in range(12):
        for _ in range(2):
            collate([random_graph(20)]).to(device).A.triu(offset)
    assert 0 < len(collate._journal.requests()) <= 4


def test_record_stream_reaches_every_part(device, monkeypatch):
    collate, recorded = Collate(KHop(2), "masked"), set()
    for _ in range(3):
        moved = collate([random_graph(5)]).to(device)
        entries = moved.X.to_sparse()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: recorded.add(id(tensor)))
    moved.record_stream(None)
    (parcel,) = moved.X._structure.cache.parcels
    parts = moved.X._values, moved.X._structure.tensor, parcel.buffer, entries._structure.tensor, moved.edge_index
    assert set(map(id, parts)) <= recorded


def test_a_saved_collate_function_holds_no_journal(device):
    collate = Collate(KHop(3))
    before = pickle.dumps(collate)
    for seed in range(2):
        collate(graphs(3, seed)).to(device).X.sum(0)
    assert pickle.dumps(collate) == before
    assert b"journal" not in before
    assert pickle.loads(before) == collate

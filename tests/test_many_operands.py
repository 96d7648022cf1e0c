"""`contract` with one operand or many, with a score, with fill values, and the reductions that are statistics."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from pyhybrid import InputError, MaskedTensor, SparseTensor, coalesce, contract, spmm, torch_scatter_reduce
from pyhybrid._planning.plan import Plan
from tests import listed
from tests.oracle import KINDS, close, present, sample

SIZES = dict(zip("ijklmr", [3, 4, 2, 3, 2, 5], strict=True))
EQUATIONS = [
    "ij->j", "ijk->ki", "ij,jk,k->i", "i,ij,j->", "ij,jk,ki->", "ijk,j,k->i", "ijk,jr,kr->ir", "ir,jr,kr->ijk",
    "ik,kl,lj->ij", "ij,jk,kr->ir", "ij,jk,kl,lm->im", "ij,ij,jk->k", "i,j,k->ik", "ik,kl,lj,ij->ij", "ij,jk,kl,li->i",
]  # fmt: skip


def operands_for(equation, kinds, row=(2,)):
    inputs = equation.split("->")[0].split(",")
    shapes = [[SIZES[label] for label in labels] for labels in inputs]
    return [sample(shape, row, kind, ties=False, grad=True) for shape, kind in zip(shapes, kinds, strict=True)]


@pytest.mark.parametrize("target", [None, "sparse", "masked"])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_any_mix_of_operands(equation, target):
    mixes = list(itertools.product(KINDS, repeat=equation.count(",") + 1))
    for kinds in [mixes[0], mixes[-1], *random.Random(equation).sample(mixes, 3)]:
        dense = operands_for(equation, kinds)
        onto = target and sample([SIZES[label] for label in equation.split("->")[1]], density=0.7)
        operands = [operand.build(kind) for operand, kind in zip(dense, kinds, strict=True)]
        result = contract(equation, *operands, onto=onto and onto.build(target))
        expected = listed.contract(equation, *dense, onto=onto and onto.present)
        listed.check(result.to_dense(), expected, [operand.values for operand in dense], order=1)
        if not isinstance(result, torch.Tensor):
            reached = torch.einsum(equation, *[operand.present.double() for operand in dense]) > 0
            assert torch.equal(present(result), onto.present if onto else reached)


@pytest.mark.parametrize("aggr", listed.REDUCE)
@pytest.mark.parametrize("equation", ["ij->j", "ijk,j,k->i", "ij,jk,ki->i", "ik,kl,lj->ij"])
def test_any_reduction_of_many_operands(kernels, equation, aggr):
    kinds = ["sparse", "sparse", "masked" if "l" in equation else "sparse"][: equation.count(",") + 1]
    dense = operands_for(equation, kinds)
    result = contract(equation, *[x.build(kind) for x, kind in zip(dense, kinds, strict=True)], aggr=aggr)
    listed.check(result.to_dense(), listed.contract(equation, *dense, aggr=aggr), [x.values for x in dense])


@pytest.fixture
def terms(monkeypatch):
    """The number of terms that each plan lists."""
    counts, real = [], Plan.__init__

    def noting(plan, *arguments):
        real(plan, *arguments)
        counts.append(plan.count)

    monkeypatch.setattr(Plan, "__init__", noting)
    return counts


def random_graph(nodes=400, degree=20):
    return SparseTensor(torch.randint(nodes, (2, nodes * degree)), torch.rand(nodes * degree).double(), (nodes, nodes))


def test_a_chain_visits_no_paths(terms):
    A, x = random_graph(), torch.randn(400, 3, dtype=torch.float64)
    dense = A.to_dense()
    close(contract("ij,jk,kl,lr->ir", A, A, A, x), dense @ dense @ dense @ x)
    assert max(terms) <= 8000


def test_a_label_of_one_operand_is_summed_first(terms):
    A = random_graph()
    close(contract("ij,jk->i", A, A).to_dense(), A.to_dense().matrix_power(2).sum(1))
    assert max(terms) <= 8000


def test_a_target_restricts_every_step(terms):
    A, onto = random_graph(), SparseTensor([[3, 7], [5, 9]], None, (400, 400))
    close(contract("ik,kl,lj->ij", A, A, A, onto=onto).values, A.to_dense().matrix_power(3)[[3, 7], [5, 9]])
    assert max(terms) <= 8000


def test_triangles_list_no_paths(terms):
    A = random_graph()
    close(contract("ij,jk,ki->", A, A, A).to_dense(), A.to_dense().matrix_power(3).trace())
    assert max(terms) <= 16_000


def test_a_factorisation_of_a_huge_tensor(terms):
    size, indices = 200_000, torch.randint(200_000, (3, 500))
    T = SparseTensor(indices, torch.randn(500), (size,) * 3)
    (i, j, k), (A, B, C) = T.indices, torch.randn(3, size, 4)
    expected = torch.zeros(size, 4).index_add(0, i, T.values[:, None] * B[j] * C[k])
    close(contract("ijk,jr,kr->ir", T, B, C), expected)
    close(contract("ir,jr,kr->ijk", A, B, C, onto=T).values, (A[i] * B[j] * C[k]).sum(1))
    with pytest.raises(MemoryError, match="return_sparse=True"):
        contract("ijk,k->ij", T, C)
    for equation in ("ijk,k->ij", "ijk,kr->ijr"):
        fibres = contract(equation, T, C, return_sparse=True)
        assert fibres.shape == (size, size, 4)
        close(fibres.values, T.values[:, None] * C[k])
    assert max(terms) == 500


def test_steps_between_plain_operands_follow_the_sparse_entries():
    size, rank = 100_000, 3
    T = SparseTensor(torch.randint(size, (3, 300)), torch.randn(300).double(), (size,) * 3)
    (i, j, k), U, G = T.indices, torch.randn(size, rank).double(), torch.randn(rank, rank, rank).double()
    close(
        contract("abc,ia,jb,kc->ijk", G, U, U, U, onto=T).values, torch.einsum("abc,ea,eb,ec->e", G, U[i], U[j], U[k])
    )
    terms = T.values * (U[k] @ G[0] * U[j]).sum(1)
    close(contract("ijk,ka,ab,jb->i", T, U, G[0], U), terms.new_zeros(size).index_add(0, i, terms))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_after_a_product_with_a_vector_stays_sparse(compiled):
    size = 200_000
    rows = torch.arange(size)
    T = SparseTensor(rows.expand(3, size), torch.randn(size).double())
    A, x = SparseTensor(rows.expand(2, size), torch.randn(size).double()), torch.randn(size).double()

    def product(x):
        return contract("ikl,lj,j,km,im->i", T, A, x, A, A)

    torch.compiler.reset()
    close((torch.compile(product, backend="aot_eager") if compiled else product)(x), T.values * A.values**3 * x)


def test_an_infinity_opposite_a_gap_between_steps():
    A, B = SparseTensor([[0, 0], [0, 1]], [torch.inf, 2.0], (1, 2)), SparseTensor([[1], [0]], [3.0], (2, 3))
    close(contract("ij,jk,k->i", A, B, torch.ones(3)), [6])


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("rows", [[(2, 3)] * 2, [(2, 3), (2, 5)], [(4,), (4,)]])
def test_triangular_attention(kernels, kind, rows):
    x = sample((4, 4), density=0.7)
    q, k, u, v = (x._replace(values=torch.randn(4, 4, *row).double().requires_grad_()) for row in rows for _ in "ab")
    X = x.build(kind)
    operands = [X.with_values(part.build(kind).values if kind == "sparse" else part.values) for part in (q, k, u, v)]
    functions = {"score": lambda q, k, u, v: (q * k).sum(-1, keepdim=True), "product": lambda q, k, u, v: u * v}
    result = contract("ik,kj,ik,kj->ij", *operands, onto=X, **functions)
    expected = listed.contract("ik,kj,ik,kj->ij", q, k, u, v, onto=x.present, **functions)
    listed.check(result.to_dense(), expected, [part.values for part in (q, k, u, v)])


@pytest.mark.parametrize("nodes", [5, 700])
@pytest.mark.parametrize("per_channel", [False, True])
def test_graph_attention(kernels, nodes, per_channel):
    a = sample((2, nodes), (1, 1), density=0.9)
    left, right = (sample((size,), (2, 3), "plain", ties=False, grad=True) for size in (2, nodes))
    weight = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)

    def score(_, x, y):
        scores = F.leaky_relu(x + y) * weight
        return scores if per_channel else scores.sum(-1, keepdim=True)

    functions = {"score": score, "product": lambda _, x, y: y}
    result = contract("ij,i,j->i", a.build("sparse"), left.values, right.values, **functions)
    expected = listed.contract("ij,i,j->i", a, left, right, **functions)
    listed.check(result, expected, [left.values, right.values, weight], order=2 if nodes < 10 else 1)


def test_a_score_that_is_not_fused():
    a, x = sample((3, 4), (2,), ties=False, grad=True), sample((4,), (2,), "plain", ties=False, grad=True)
    linear = torch.nn.Linear(2, 1).double()
    result = contract("ij,j->i", a.build("masked"), x.values, score=lambda a, x: linear(a + x))
    expected = listed.contract("ij,j->i", a, x, score=lambda a, x: linear(a + x))
    listed.check(result.to_dense(), expected, [a.values, x.values, linear.weight])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_of_any_size(kernels):
    inf = torch.inf
    scores = torch.tensor([[1e30, 1e30], [-1e30, 0], [-inf, -inf], [inf, 3], [-inf, 1]], requires_grad=True)
    x = torch.tensor([2.0, 4.0], requires_grad=True)
    out = contract("ij,j->i", MaskedTensor(scores).to_sparse(), x, score=lambda s, _: s, product=lambda _, x: x)
    close(out, [3, 4, 0, 2, 4])
    out.sum().backward()
    close(x.grad, [1.5, 2.5])
    close(scores.grad, [[-0.5, 0.5], [0, 0], [0, 0], [0, 0], [0, 0]])


def test_attention_saves_nothing_for_each_term():
    A, x, saved = SparseTensor(random_graph(50).indices), torch.randn(50, 2, 4, requires_grad=True), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        out = contract("ij,i,j->i", A, x, x, score=lambda _, q, k: (q * k).sum(-1, True), product=lambda _, q, k: k)
    others = [t for t in saved.values() if t.data_ptr() not in (x.data_ptr(), out.data_ptr()) and t.is_floating_point()]
    assert [t.shape for t in others] == [(50, 2, 1)] * 2


@pytest.mark.parametrize("kind", KINDS[:2])
def test_softmax_over_several_dims(kernels, kind):
    x = sample((3, 4, 2), (2,), ties=False, grad=True)
    scores = x.values.masked_fill(~x.fullmask, -torch.inf)
    expected = scores.flatten(1, 2).softmax(1).view_as(scores)
    listed.check(x.build(kind).softmax((1, 2)).to_dense(), expected, [x.values])
    close(F.softmax(x.build(kind), (1, 2, 3)).to_dense(), scores.flatten(1).softmax(1).view_as(scores))


@pytest.mark.parametrize("aggr", ["logsumexp", "var", "std"])
def test_statistics_wherever_aggr_is_taken(aggr):
    x, reduce = torch.tensor([[1, 4, 6], [2, 2, 5]]), listed.REDUCE[aggr]
    expected, T = reduce(x.T.float()), MaskedTensor(x).to_sparse()
    close(T.reduce(aggr, 1), expected)
    close(MaskedTensor(x, [True, True]).reduce(aggr, 1).to_dense(), expected)
    close(MaskedTensor(x, [True, True]).reduce(aggr, (0, 1)).to_dense(), reduce(x.flatten().float()))
    close(SparseTensor.from_dense(x - 2).reduce(aggr, 1), reduce(x.T - 2.0))
    close(spmm(T, 1, torch.ones(3), aggr), expected)
    close(torch_scatter_reduce(0, x.flatten(), T.indices[0], 3, aggr), [*expected, 0])
    close(coalesce(T.indices[:1], x.flatten(), aggr)[1], expected)
    close(SparseTensor([[0, 1]], [3, 5], reduce=aggr).values, reduce(torch.tensor([[3.0, 5.0]])))


def test_empty_groups_get_a_value():
    G, distance = SparseTensor([[0, 1], [1, 2]], [2.0, 3.0], (4, 4)), torch.tensor([0] + [torch.inf] * 3)
    for _ in range(3):
        distance = distance.minimum(contract("i,ij->j", distance, G, aggr="min", product=torch.add, empty=torch.inf))
    close(distance, [0, 2, 5, torch.inf])
    for tensor in (G, G.to_masked()):
        close(contract("ij->i", tensor, aggr="max", empty=-1).to_dense(), [2, 3, -1, -1])
    close(contract("ik,kj->ij", G, G, onto=G, empty=7).values, [7, 7])
    with pytest.raises(InputError, match=r"empty is inf; it must be a number that torch\.int64 can hold"):
        contract("ij->i", G.long(), aggr="min", empty=torch.inf)


@pytest.mark.parametrize("fill", [(), (3, 1), (4,), (3, 4)])
@pytest.mark.parametrize("other", [*KINDS, "filled"])
@pytest.mark.parametrize("target", [None, "sparse"])
def test_sums_of_products_with_fill_values(fill, other, target):
    a, b = sample((3, 4), ties=False, grad=True), sample((4, 2), kind=other, ties=False, grad=True)
    value, onto = torch.randn(fill, dtype=torch.float64, requires_grad=True), target and sample((3, 2)).build(target)
    A, B = a.build("sparse").with_fill(value), b.build("sparse").with_fill(2) if other == "filled" else b.build(other)
    expected = A.to_dense() @ B.to_dense() * (1 if onto is None else present(onto))
    result = contract("ik,kj->ij", A, B, onto=onto)
    leaves = [a.values, b.values, value]
    listed.check(result.to_dense(), expected, leaves, order=1)


@pytest.mark.parametrize("options", [{"aggr": "mean"}, {"product": torch.add}, {"score": torch.add}, {"empty": 1}])
def test_only_a_sum_of_products_takes_a_fill_value(options):
    with pytest.raises(InputError, match=r"with_fill\(None\).*to_masked"):
        contract("ij,j->i", SparseTensor.from_dense(torch.eye(2)), torch.ones(2), **options)


def test_a_score_for_each_head_is_never_taken_for_the_channels():
    with pytest.raises(InputError, match="keepdim=True"):
        contract("ij,j->i", SparseTensor([[0], [0]]), torch.ones(1, 2, 2), score=lambda _, x: x.sum(-1))


def test_a_fill_value_costs_no_dense_memory():
    size = 1_000_000
    A = SparseTensor([[0], [1]], [3.0], (size, size)).with_fill(0) + torch.arange(size)[:, None] % 3
    close((A @ torch.ones(size, 2))[:3, 0], [3, size, 2 * size])
    with pytest.raises(InputError, match="finite fill values"):
        A.with_fill(torch.inf) @ torch.ones(size)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": torch.add, "aggr": "max"}, "with a score the terms are summed"),
        ({"score": 3}, "score must be a function"),
        ({"return_sparse": True}, "no sparse operand has the result's labels 'r'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        contract("ij,jr->ri", SparseTensor([[0], [0]]), torch.ones(1, 2), **options)

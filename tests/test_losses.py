"""Losses against torch's own, called on the valid entries alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyhybrid import InputError, MaskedTensor, SparseTensor
from tests.oracle import Dense, check, close, sample

KINDS = ["sparse", "masked"]
PAIRS = [(kind, other) for kind in KINDS for other in (kind, "plain")] + [("plain", kind) for kind in KINDS]
REDUCTIONS = ["mean", "sum", "none"]
WEIGHT = [0.5, 1.0, 2.0, 3.0]
POINTWISE = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": lambda x, y, **options: nn.HuberLoss(delta=0.3, **options)(x, y),
    "smooth l1": lambda x, y, **options: nn.SmoothL1Loss(beta=0.3, **options)(x, y),
    "bce": lambda x, y, **options: nn.BCELoss(class_weights(), **options)(x, y),
    "logits": lambda x, y, **options: nn.BCEWithLogitsLoss(
        class_weights(), pos_weight=class_weights().flip(0), **options
    )(x, y),
}


def class_weights():
    return torch.tensor(WEIGHT, dtype=torch.float64)


def probabilities(shape):
    return (0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)).requires_grad_()


def built(values, present, kind):
    """Where the other operand has no entry, a plain one holds garbage too."""
    if kind != "plain":
        return Dense(values, present).build(kind)
    return values.where(Dense(values, present).fullmask, torch.nan if values.is_floating_point() else 99)


def at(present, rows):
    return Dense(rows.new_zeros(present.shape + rows.shape[1:]).index_put((present,), rows), present)


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, kinds):
    x, y = probabilities((3, 5, 4)), probabilities((3, 5, 4))
    present = torch.rand(3, 5) < 0.6
    for reduction in REDUCTIONS:
        result = POINTWISE[name](built(x, present, kinds[0]), built(y, present, kinds[1]), reduction=reduction)
        expected = POINTWISE[name](x[present], y[present], reduction=reduction)
        assert isinstance(result, torch.Tensor) == (reduction != "none")
        check(result, at(present, expected) if reduction == "none" else Dense(expected, None), [x, y])


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.binary_cross_entropy])
def test_masks_intersect_whatever_their_dims(loss):
    x, y = probabilities((6, 4)), probabilities((6, 4))
    rows, cells = torch.rand(6) < 0.7, torch.rand(6, 4) < 0.7
    both = rows[:, None] & cells
    check(loss(built(x, rows, "masked"), built(y, cells, "masked")), Dense(loss(x[both], y[both]), None), [x, y])


@pytest.mark.parametrize(("loss", "power"), [(F.mse_loss, 2), (F.l1_loss, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_of_a_weighted_distance_is_over_the_weights(kind, loss, power):
    x, y, weight = probabilities((3, 5)), probabilities((3, 5)), probabilities((3, 5))
    present = torch.rand(3, 5) < 0.6
    expected = ((x - y).abs() ** power * weight)[present].sum() / weight[present].sum()
    check(loss(built(x, present, kind), y, weight=weight), Dense(expected, None), [x, y, weight])
    with torch.device("cpu"):  # A mode calls the loss a second time.
        close(loss(built(x, present, kind), y, weight=weight), expected)


@pytest.mark.parametrize("name", POINTWISE)
def test_with_a_fill_value_every_position_counts(name):
    x = probabilities((5, 4))
    y = torch.rand(5, 4, dtype=torch.float64) * (torch.rand(5, 4) < 0.4)
    loss, filled = POINTWISE[name], SparseTensor.from_dense(y)
    check(loss(x, filled), Dense(loss(x, y), None), [x])
    close(loss(filled * 0.5 + 0.25, filled), loss(y * 0.5 + 0.25, y))
    present = torch.rand(5) < 0.7
    for kind in KINDS:
        check(loss(built(x, present, kind), filled), Dense(loss(x[present], y[present]), None), [x])


def test_a_loss_of_huge_sparse_tensors_stays_sparse():
    a = SparseTensor([[0, 5], [1, 7]], [1.0, 2.0], (10**6, 10**6))
    assert F.mse_loss(a, 3 * a).item() == 10
    assert F.mse_loss(a.with_fill(0), a.T.with_fill(0), reduction="sum").item() == 10


CLASSWISE = {
    "plain": F.cross_entropy,
    "options": lambda x, y, **options: nn.CrossEntropyLoss(
        class_weights(), ignore_index=2, label_smoothing=0.2, **options
    )(x, y),
    "nll": lambda x, y, **options: nn.NLLLoss(class_weights(), ignore_index=1, **options)(x, y),
}


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("shape", [(9,), (3, 5)], ids=str)
@pytest.mark.parametrize("name", CLASSWISE)
def test_labels(name, shape, kinds):
    x = sample(shape, (4,), ties=False, grad=True)
    labels = torch.randint(4, shape)
    for reduction in REDUCTIONS:
        scores = built(*x, kinds[0]).movedim(-1, 1)
        result = CLASSWISE[name](scores, built(labels, x.present, kinds[1]), reduction=reduction)
        expected = CLASSWISE[name](x.values[x.present], labels[x.present], reduction=reduction)
        check(result, at(x.present, expected) if reduction == "none" else Dense(expected, None), [x.values])


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("shape", [(9,), (3, 5)], ids=str)
def test_probabilities_as_targets(shape, kinds):
    x = sample(shape, (4,), ties=False, grad=True)
    y = probabilities((*shape, 4))
    loss = nn.CrossEntropyLoss(class_weights(), label_smoothing=0.1)
    result = loss(built(*x, kinds[0]).movedim(-1, 1), built(y, x.present, kinds[1]).movedim(-1, 1))
    check(result, Dense(loss(x.values[x.present], y[x.present]), None), [x.values, y])


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_labelled_samples_count(kind):
    x = sample((20,), (4,), ties=False, grad=True)
    labels = Dense(torch.randint(4, (20,)), torch.rand(20) < 0.6)
    both = x.present & labels.present
    expected = F.cross_entropy(x.values[both], labels.values[both])
    check(F.cross_entropy(x.build(kind), labels.build(kind)), Dense(expected, None), [x.values])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_each_sample_has_its_own_classes(kind, smoothing):
    present = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]]).bool()
    x = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([3, 0, 1, 2])
    each = [
        F.cross_entropy(x[row, present[row]], present[row, : labels[row]].sum(), label_smoothing=smoothing)
        for row in (0, 2, 3)
    ]
    scores = built(x, present, kind)
    check(F.cross_entropy(scores, labels, label_smoothing=smoothing), Dense(sum(each) / 3, None), [x])
    assert F.cross_entropy(scores, torch.tensor([2, 0, 1, 2])).isposinf()


def test_classes_with_fill_values():
    x = torch.randn(5, 4).relu()
    labels = torch.tensor([0, 3, 0, 1, 0])
    soft = F.one_hot(labels, 4).float()
    expected = F.cross_entropy(x, labels)
    close(F.cross_entropy(SparseTensor.from_dense(x), labels), expected)
    close(F.cross_entropy(x, SparseTensor.from_dense(labels)), expected)
    close(F.cross_entropy(x, SparseTensor.from_dense(soft)), expected)
    close(F.cross_entropy(x, SparseTensor.from_dense(soft).with_fill(None)), expected)
    for scores in (MaskedTensor(x), MaskedTensor(x).to_sparse(), SparseTensor([range(5)], x)):
        close(F.cross_entropy(scores, SparseTensor.from_dense(labels)), expected)
        close(F.cross_entropy(scores, SparseTensor.from_dense(soft)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_one_sample_without_a_batch(kind):
    scores = built(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([True, False, True]), kind)
    close(F.cross_entropy(scores, torch.tensor(2)), F.cross_entropy(torch.tensor([1.0, 3.0]), torch.tensor(1)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_without_entries_is_zero(kind):
    x = sample((3,), (4,), density=0, grad=True)
    for loss in (F.mse_loss(x.build(kind), x.values.detach()), F.cross_entropy(x.build(kind), torch.arange(3))):
        assert loss.item() == 0
        assert not torch.autograd.grad(loss, x.values)[0].any()


def test_half_precision_counts_many_tokens():
    scores = MaskedTensor(torch.zeros(70_000, 2, dtype=torch.float16), torch.ones(70_000, dtype=torch.bool))
    loss = F.cross_entropy(scores, torch.zeros(70_000, dtype=torch.int64))
    assert loss.dtype is torch.float16
    close(loss, torch.tensor(2.0).log())


@pytest.mark.parametrize("kind", KINDS)
def test_a_scaled_step_under_autocast(kind):
    x = sample((3, 5), (4,), dtype=torch.float32, ties=False)
    labels = torch.randint(4, (3, 5))

    def trained(loss_of):
        torch.manual_seed(1)
        model = nn.Linear(4, 4)
        optimiser = torch.optim.SGD(model.parameters(), 0.5)
        scaler = torch.amp.GradScaler("cpu")
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        assert loss.dtype is torch.float32
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        return model.weight

    ours = trained(lambda model: F.cross_entropy(model(x.build(kind)).transpose(1, 2), labels))
    expected = trained(lambda model: F.cross_entropy(model(x.values[x.present]), labels[x.present]))
    torch.testing.assert_close(ours, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    x = sample((2, 3), (3,), ties=False, grad=True)
    labels = torch.randint(3, (2, 3))

    def loss(values):
        scores = built(values, x.present, kind)
        return F.cross_entropy(scores.transpose(1, 2), labels) * F.mse_loss(scores, torch.ones_like(values))

    assert torch.autograd.gradgradcheck(loss, x.values)


def test_the_label_of_a_missing_sample_may_be_anything():
    scores = MaskedTensor(torch.zeros(2, 3), [[True, True, False], [False] * 3])
    close(F.cross_entropy(scores, torch.tensor([1, 99])), torch.tensor(2.0).log())


def test_losses_compile_to_one_graph():
    x = sample((3, 5), (4,), ties=False, grad=True)
    labels = torch.randint(4, (3, 5))

    def loss(scores):
        return F.cross_entropy(scores.transpose(1, 2), labels) + F.l1_loss(scores, 2 * scores)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    check(compiled(x.build("masked")), Dense(loss(x.build("masked")), None), [x.values])


A = SparseTensor([[0], [1]], [1.0], (2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.mse_loss(A, A.T), "different entries.*with_fill"),
        (lambda: F.mse_loss(A, A.to_masked()), "to_masked"),
        (lambda: F.mse_loss(A, torch.ones(2, 1)), "must be equal"),
        (lambda: F.mse_loss(A, A, reduction="max"), "reduction is 'max'"),
        (lambda: F.mse_loss(A, A, reduce=False), "deprecated"),
        (lambda: F.binary_cross_entropy(A, A, torch.ones(3, 2, 2)), "weight has shape"),
        (lambda: F.cross_entropy(A[None], torch.ones(1, 3).long()), "movedim"),
        (lambda: F.cross_entropy(A, torch.ones(2).long(), torch.ones(3)), "weight has shape"),
        (lambda: F.cross_entropy(A, torch.ones(2).long(), label_smoothing=2), "between 0 and 1"),
        (lambda: F.cross_entropy(A, torch.tensor([2, 0])), "target holds 2"),
        (lambda: F.nll_loss(A.to_masked(), torch.tensor([-1, 0])), "target holds -1"),
        (lambda: F.nll_loss(A, torch.ones(2, 2)), "integer labels"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_mean_whose_second_derivative_is_zero():
    x, target = torch.randn(2, 3, 2)
    second = torch.func.jacfwd(torch.func.jacfwd(lambda x: F.l1_loss(MaskedTensor(x, [True, False, True]), target)))
    assert not second(x).any()

"""Attention against torch's own: on each sequence without its padding, or with a dense mask."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyhybrid import InputError, MaskedTensor, SparseTensor, fusion_report
from tests.oracle import Dense, check, close

KINDS = ["sparse", "masked"]
attend = F.scaled_dot_product_attention
#: Padding on the right, on the left, and nothing but padding.
PRESENT = [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def tokens(*dense_shape):
    return Dense(randn(4, 5, *dense_shape), torch.tensor(PRESENT).bool())


def each_alone(function, present, *batches):
    """Call a function on each sample's tokens, and its mask. Pad the results."""
    rows = [
        function(valid, *[batch[number, valid] for batch in batches])
        for number, valid in enumerate(present)
        if valid.any()
    ]
    rows = torch.cat(rows)
    return Dense(rows.new_zeros(present.shape + rows.shape[1:]).index_put((present,), rows), present)


def by_head(*parts, **options):
    return attend(*[part.transpose(-3, -2) for part in parts], **options).transpose(-3, -2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"enable_gqa": True}], ids=str)
def test_padded_sequences(options, kind):
    shared = 2 if "enable_gqa" in options else 4
    q, k, v = tokens(4, 3), tokens(shared, 3), tokens(shared, 2)
    leaves = [q.values, k.values, v.values]
    expected = each_alone(lambda _, *parts: by_head(*parts, **options), q.present, *leaves)
    result = by_head(q.build(kind), k.build(kind), v.build(kind), **options)
    check(result, Dense(expected.values, q.fullmask[..., 0].expand(4, 5, 4)), leaves)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bias_may_hold_nan_at_the_padding(kind):
    x, bias = tokens(3), randn(5, 5)
    pairs = x.present[:, :, None] & x.present[:, None]
    expected = each_alone(lambda valid, x: attend(x, x, x, bias[valid][:, valid]), x.present, x.values)
    for mask in (bias.where(pairs, torch.nan), Dense(bias.expand(4, 5, 5), pairs).build(kind)):
        check(attend(*[x.build(kind)] * 3, mask), expected, [x.values, bias])


@pytest.mark.parametrize("kind", KINDS)
def test_plain_queries_pool_padded_values(kind):
    queries, keys, v = randn(2, 3), tokens(3), tokens(2)
    expected = attend(queries, keys.values, v.values, v.present[:, None])
    result = attend(queries, keys.values.where(keys.fullmask, torch.nan), v.build(kind))
    assert isinstance(result, torch.Tensor)
    check(result, Dense(expected, None), [queries, keys.values, v.values])


def test_features_that_a_transpose_left_masked():
    x = tokens(3)
    turned = x.build("masked").mT.mT
    check(attend(turned, turned, turned), each_alone(lambda _, x: attend(x, x, x), x.present, x.values), [x.values])


@pytest.mark.parametrize("batch", [(), (3,), (2, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("values", ["none", "bool", "float"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_sparse_mask_is_fused(is_causal, values, batch):
    q, k, v, bias = randn(2, 3, 4, 2), randn(2, 3, 5, 2), randn(1, 3, 5, 3), randn(*batch, 4, 5)
    stored = torch.rand(bias.shape) < 0.5
    stored[..., 1, :] = False
    given = {"none": None, "bool": (bias > -0.5)[stored], "float": bias[stored]}[values]
    allowed = stored & (bias > -0.5) if values == "bool" else stored
    allowed = allowed.tril() if is_causal else allowed
    with fusion_report() as report:
        result = attend(q, k, v, SparseTensor(stored.nonzero().T, given, stored.shape), is_causal=is_causal)
    assert set(report) == {(True, None)}
    expected = attend(q, k, v, bias.where(allowed, -torch.inf) if values == "float" else allowed)
    check(result, Dense(expected, None), [q, k, v, bias])


def test_a_sparse_mask_over_padded_tokens(kernels):
    x, allowed = tokens(3), torch.rand(5, 5) < 0.6
    expected = each_alone(lambda valid, x: attend(x, x, x, allowed[valid][:, valid]), x.present, x.values)
    check(attend(*[x.build("masked")] * 3, SparseTensor.from_dense(allowed)), expected, [x.values])


@pytest.mark.parametrize("fill", [0, -torch.inf, True, False])
def test_a_mask_with_a_fill_value_is_its_dense_form(fill):
    x, bias = randn(4, 3), randn(3)
    mask = SparseTensor([[0, 1, 3], [1, 1, 2]], bias > 0 if isinstance(fill, bool) else bias, (4, 4), fill_value=fill)
    check(attend(x, x, x, mask), Dense(attend(x, x, x, mask.to_dense()), None), [x, bias])


@pytest.mark.large
def test_a_large_graph_needs_no_dense_scores():
    nodes = torch.arange(200_000)
    x = torch.randn(len(nodes), 2)
    close(attend(x, x, x, SparseTensor(torch.stack([nodes, nodes.roll(1)]))), x.roll(1, 0))


def test_dropout_over_a_sparse_mask_drops_weights_in_each_head():
    x, allowed = randn(2, 12, 3), torch.rand(12, 12) < 0.7
    identity = torch.eye(12, dtype=torch.float64)
    weights = attend(x, x, identity, allowed)
    dropped = attend(x, x, identity, SparseTensor.from_dense(allowed), dropout_p=0.25)
    kept = dropped != 0
    check(dropped, Dense(weights * kept / 0.75, None), [x])
    assert 0.6 < kept[:, allowed].double().mean() < 0.9
    assert not torch.equal(kept[0], kept[1])


def module_with(**options):
    module = nn.MultiheadAttention(4, 2, **options).double()
    nn.init.normal_(module.in_proj_bias)
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("options", [{"batch_first": True}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str)
def test_multi_head_attention(options, causal, need_weights, kind):
    module, x = module_with(**options), tokens(4)

    def run(x, length):
        barred = torch.ones(length, length, dtype=torch.bool).triu(1) if causal else None
        return module(x, x, x, need_weights=need_weights, attn_mask=barred)[0]

    result = run(x.build(kind), 5) if module.batch_first else run(x.build(kind).transpose(0, 1), 5).transpose(0, 1)
    expected = each_alone(lambda _, x: run(x, len(x)), x.present, x.values)
    check(result, expected, [x.values, *module.parameters()])


@pytest.mark.parametrize("average", [True, False])
def test_weights_and_further_masks_of_cross_attention(average):
    module = module_with(batch_first=True, kdim=3, vdim=3)
    x, memory = tokens(4), Dense(randn(4, 6, 3), torch.arange(6) < torch.tensor([[6], [2], [3], [4]]))
    barred = (torch.arange(6) == 0).expand(4, 6)
    options = {"attn_mask": randn(8, 5, 6), "average_attn_weights": average}
    ours = module(x.build("masked"), *[memory.build("masked")] * 2, -1e9 * barred.double(), **options)
    padding = torch.zeros(4, 6, dtype=torch.float64).masked_fill(barred | ~memory.present, -torch.inf)
    theirs = module(x.values, memory.values, memory.values, padding, **options)
    check(ours[0], Dense(theirs[0], x.present), [x.values, memory.values, options["attn_mask"]])
    close(ours[1], theirs[1] * (x.fullmask if average else x.fullmask[:, None]))


def test_one_sequence_without_a_batch():
    module, x = module_with(), randn(5, 4)
    valid = torch.tensor(PRESENT[1]).bool()
    out, weights = module(*[MaskedTensor(x, valid)] * 3)
    expected = module(*[x[valid]] * 3)
    close(out.data[valid], expected[0])
    close(weights[valid][:, valid], expected[1])


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_transformer(training):
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True).double().train(training)
    source, target = tokens(4), tokens(4)

    def run(source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[-2], dtype=torch.float64)
        return model(source, target, tgt_mask=causal)

    with torch.set_grad_enabled(training):
        expected = each_alone(lambda _, *parts: run(*parts), source.present, source.values, target.values)
        check(run(source.build("masked"), target.build("masked")), expected, [*model.parameters()])


@pytest.mark.parametrize("kind", KINDS)
def test_attention_compiles_to_one_graph(kind):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True).double()
    x, band = tokens(4), SparseTensor([[0, 1, 2, 3], [1, 2, 3, 4]], shape=(5, 5))

    def model(x):
        return attend(layer(x), x, x, band).to_dense()

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    results = [function(x.build(kind)) for function in (compiled, model)]
    close(*results)
    close(*[torch.autograd.grad(result.square().sum(), x.values)[0] for result in results])


X = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend(MaskedTensor(X, torch.eye(2).bool()), X, X), "whole tokens"),
        (lambda: attend(MaskedTensor(X[0]), X, X), "dim of tokens"),
        (lambda: attend(X, X, X, SparseTensor([[0], [0]])), "numbers of queries and keys"),
        (lambda: attend(X, X, X, SparseTensor([[1], [1]], [1])), "pass booleans"),
        (lambda: attend(X, X[:, :1], X, SparseTensor([[1], [1]])), "must be equal"),
        (lambda: nn.MultiheadAttention(2, 1)(MaskedTensor(X, X[0] > 0), X, X, is_causal=True), "only a hint"),
        (lambda: nn.MultiheadAttention(2, 1)(MaskedTensor(X), X, X, attn_mask=X[:1]), "attn_mask has shape"),
    ],
)
def test_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()

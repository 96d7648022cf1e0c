"""A call of every public function and method, as source text over a few named inputs."""

import copy

import torch
import torch.nn.functional as F

import pyhybrid
from tests.oracle import sample

KINDS = ["sparse", "filled", "masked"]


def inputs(kind):
    """Return the inputs by name, on the CPU. All sizes are 4, so that the calls share most of their kernels."""

    def hybrid(shape, dense=(), kind=kind):
        drawn = sample(shape, dense, dtype=torch.float32, ties=False)
        drawn.present[1] = False
        tensor = drawn.build("masked" if kind == "masked" else "sparse")
        return tensor.with_fill(0.5) if kind == "filled" else tensor

    torch.manual_seed(0)
    return {
        # Of the given kind: two matrices of numbers, two of vectors, a stack of matrices, and sequences of vectors.
        "a": hybrid((4, 4)),
        "b": hybrid((4, 4)),
        "X": hybrid((4, 4), (4,)),
        "Y": hybrid((4, 4), (4,)),
        "T": hybrid((4, 4, 4)),
        # Always sparse, without a fill value.
        "S": hybrid((4, 4), kind="sparse"),
        # Plain.
        "v": torch.randn(4),
        "m": torch.randn(4, 4),
        "cube": torch.randn(4, 4, 4),
        "index": torch.tensor([2, 0, 2, 3]),
        "pairs": torch.tensor([[3, 0, 3, 2, 0], [1, 2, 1, 0, 3]]),
        "keep": torch.rand(4, 4) < 0.6,
    }


NAMES = {
    **{name: getattr(pyhybrid, name) for name in pyhybrid.__all__},
    **{module.__name__: module for module in (copy, torch)},
    "F": F,
    "data": pyhybrid.data,
}


def _lines(text):
    return [line.strip() for line in text.strip().splitlines() if line.strip()]


_FOR_EVERY_KIND = _lines("""
    a + b, a - 2, a * b, a * m, X * v, -a, a / 2, a**2, abs(a), a > b, (a > 0) & (b > 0), a + S
    a * torch.tensor(2.0), a * v.sum(), X * a.unsqueeze(-1), a * b[:1]
    torch.where(a > 0, a, b), torch.where(keep, a, 0.0), a.masked_fill(keep, 0.0), a.where(a > 0, 1.0)
    torch.full_like(a, 3), torch.zeros_like(a), torch.ones_like(a), a.clone(), a.detach(), a.contiguous()
    a.half(), a.bfloat16(), a.float(), a.long(), a.int(), a.bool(), a.to(torch.complex64).imag
    a.cpu().to(v.device), copy.deepcopy(a.detach()), copy.copy(a), a.detach().clone().copy_(b.detach().cpu())
    repr(a).split("(")[0], a.detach().long().tolist(), a.long()[0, 0].to_dense().item(), torch.numel(a)
    torch.equal(a, b), torch.equal(a, a), torch.allclose(a, b), torch.allclose(a, m)

    a.sum(), a.sum(0), X.sum(1), X.sum(2), X.sum((0, 2)), torch.sum(a, 1, keepdim=True)
    a.mean(), a.mean(1), X.mean((1, 2))
    a.long().sum(1), a.long().mean(1), X.long().mean(2), X.long().mean((1, 2)), a.long().mean()
    a.prod(1), a.amax(1), a.amin(1), a.max(), a.min()
    a.max(dim=1), torch.min(a, 1), a.argmax(1), a.argmin(), X.argmax(2)
    (a > 0).any(1), (a > 0).all(1), (a > 0).any(), a.count(1), torch.count_nonzero(a, 1)
    a.var(1, correction=0), a.std(1, correction=0), a.detach().var(1), a.var(), X.var(2)
    a.logsumexp(1), a.softmax(1), a.log_softmax(1), F.softmin(a, 1), X.softmax(2)
    a.reduce("sum", 1, empty=7.0), a.reduce("max", 1)
    a.sort(1), a.argsort(0), a.topk(2).values, X.sort(2), a.keep_topk(2)
    a.median(1).values, a.median(), a.quantile(0.3, 1), a.quantile(v.detach().sigmoid(), 0)
    a.cumsum(1), a.cumprod(1), X.cumsum(2)
    a.norm(), a.norm(1, dim=1), torch.linalg.norm(X, dim=2), torch.linalg.vector_norm(a, torch.inf, 1)
    torch.linalg.matrix_norm(a), F.normalize(a, dim=1), F.cosine_similarity(a, b)

    a @ v, a @ m, m @ a, X @ m, torch.mv(a, v), torch.mm(a, m), torch.addmm(m, a, m), torch.sparse.mm(a, m)
    a @ b, torch.matmul(a, S)
    torch.bmm(T, cube)
    (a.long() @ b.long()), a.long() @ m.long()
    F.linear(X, m, v), F.linear(a, m, v)
    torch.einsum("ijc,jc->ic", X, m), torch.einsum("ii->i", a), torch.einsum("ij,j->ij", a, v)
    contract("ij,j->i", a, m), contract("i,ij,j->", v, a, v)
    a.diagonal(), a.diagonal(1), a.triu(), a.tril(-1), a.set_diagonal(2.0), a.set_diagonal(v), a.remove_diagonal()

    a.reshape(2, 8), X.view(16, 4), X.flatten(1), a.unflatten(1, (2, 2)), a.unsqueeze(1).squeeze(1)
    a.T, a.t(), T.mT, X.permute(2, 0, 1), X.transpose(0, 1), T.movedim(0, 2), a.flip(1)
    a[:1].expand(3, 4), a[:1].expand_as(b), torch.broadcast_to(a, (2, 4, 4))
    a[2], a[:, 1], a[1:3], a[:, ::2], a[::-1], a[2, 3], X[..., 0], a[None], a[1], a[:0]
    a[index], a[:, index], a[index, index], a[keep], a[a > 0], X[:, :, index]
    a[[2, 0]], a[index.cpu()], a[keep.cpu()], a[:, [True, False, True, True]]
    a.select(1, 2), a.index_select(1, index), a.narrow(1, 1, 2), a.chunk(2), a.split(3, 1), a.unbind()
    a.gather(1, keep.long()), torch.gather(m, 1, (a > 0).long())
    a.unfold(1, 2, 1), F.unfold(T, 2, padding=1), F.fold(a, (3, 3), 2)
    torch.stack([a, b]), torch.stack([a, b], 2), torch.cat([a, b]), torch.concat([a, b], 1)
    torch.cat([X, Y], 2), torch.concatenate([X, Y])
    a.filter(keep), a.filter(a > 0), a.with_mask(keep), a.without(b)
    a.to_dense(), X.tuplewiseapply(torch.sin), X.with_values(2 * X._values)

    F.embedding(a.long().abs(), m), F.one_hot(a.long().abs(), 4), F.dropout(a, 0.5, False)
    F.layer_norm(X, (4,), v, v), F.rms_norm(X, (4,), v), F.layer_norm(a, (4,))
    F.batch_norm(a, v.detach() * 0, v.detach() ** 2, v, v, training=True)
    F.batch_norm(a, v.detach() * 0, v.detach() ** 2, v, v)
    F.mse_loss(a, m), F.l1_loss(m, a), F.huber_loss(a, a / 2), F.smooth_l1_loss(a, m, reduction="none")
    F.binary_cross_entropy(a.sigmoid(), keep.float()), F.binary_cross_entropy_with_logits(a, keep.float())
    F.cross_entropy(X.permute(0, 2, 1), keep.long()), F.nll_loss(X.permute(0, 2, 1), keep.long(), v.detach().abs())
    F.cross_entropy(a, index, label_smoothing=0.1, reduction="none")
""")

# Among equal fill values, CUDA's topk and median may pick other positions than the CPU's.
_WITHOUT_A_FILL = _lines("""
    a.topk(2).indices, a.median(1).indices
    contract("ik,kj->ij", X, Y, onto=X), contract("ij,j->i", X, m, aggr="max", empty=-1.0)
    contract("ij,j->i", X, m, product=lambda x, y: torch.relu(x + 0.5 * y))
    contract("ij,j->i", X, m, product=lambda x, y: x.cumsum(-1) * y)
    torch.kron(a, b), torch.block_diag(a, b), a.relu().drop_zeros(), a.densify(value=0.0)
    X.diag([0, 1]), X.diagonalapply(lambda values, flag: values + flag[..., None])
    X.catvalue(Y.to_dense().sum() * X, True), X.sum(None)
    F.scaled_dot_product_attention(m, m, m, attn_mask=a > 0)
    F.dropout(a, 1.0), contract("ij,j->i", X, m, product=Bilinear.quaternion())
""")

_SPARSE = _lines("""
    SparseTensor(pairs), SparseTensor(pairs, pairs[0] * 0.5), SparseTensor(pairs, pairs[0], (4, 4), reduce="mean")
    SparseTensor(pairs, [1.0] * 5), SparseTensor([[1, 0, 1, 2]], v), SparseTensor(pairs[:, :0], v[:0], (4, 4))
    SparseTensor.from_points(pairs.T), SparseTensor.from_dense(m * keep), SparseTensor.from_dense(m * keep, 1)
    SparseTensor.eye(3, device=v.device), SparseTensor.diags([v, 2.0], [0, 1])
    SparseTensor.from_csr(index.new_tensor([0, 3, 4]), index, v), SparseTensor.from_edge_index(pairs), a.to_edge_index()
    a.to_masked(), a.with_fill(2).to_masked()
    SparseTensor(pairs) @ m, SparseTensor(pairs).sum(1), SparseTensor(pairs).to_dense(), SparseTensor(pairs) + 1
    a.with_fill(v).sum(1), a.with_fill(v).mean(1), a.with_fill(2).to_dense(), a.with_fill(v) @ m
    SparseTensor(pairs, pairs[0] * 0.5, (2**40, 2**40), fill_value=1e-20).sum()
    SparseTensor(pairs, pairs[0] * 0.5, (2**13, 2**13)).with_fill(v.repeat(2**11)).sum(1)
    a.sum(1, return_sparse=True), a.diag([0, 1], return_sparse=True), T.sum(2, return_sparse=True)
    X.sum(1, return_sparse=True).unpooling(1, Y), X.unpooling_fromdense1dim(1, m)
    spmm(X, 1, m), spmm(X, 0, m, "mean"), spsphadamard(X, Y), spspmm(X, 1, Y, 0)
    spspmm(X, 1, Y, 0, tar_ind=X.indices)
    spspmm(X, 1, Y, 0, "sum", *spspmm_ind(X.indices, 1, Y.indices, 0)[::-1])
    spspmm(X, 1, Y, 0, tar_ind=X.indices, acd=filterind(X.indices, *spspmm_ind(X.indices, 1, Y.indices, 0)))
    spspmpnn(X, 1, Y, 0, X, None, lambda x, y, z, target: x * y + z)
    spsphadamard_ind(X.indices, Y.indices), spsphadamard(X, Y, spsphadamard_ind(X.indices, Y.indices))
    coalesce(pairs, pairs[0] * 0.5), coalesce(pairs), ptr2batch(index.new_tensor([0, 2, 2, 3])), deg2batch(index)
    torch_scatter_reduce(0, m, index, 4), torch_scatter_reduce(1, m, keep.long(), 2, "max")
    decodehash(indicehash(pairs), 2), decodehash_tight(indicehash_tight(pairs, index[:2] + 4), index[:2] + 4)
    batched_tensordot(cube, 2, 1, cube, 2, 0), broadcast_denseshape(m, 1, cube, 2), filterinf(m.detach() / keep)
    Bilinear(cube)(m, m), Bilinear(cube.detach().round())(m, m), Bilinear.dot(4)(m, m)
    data.KHop(2)(S), data.KHop(1)(S, roots=index), data.KHop(1)(S, roots=[2]), data.EdgeRooted(1)(S)
    data.EdgeRooted(1)(S, roots=index), data.ShortestPaths()(S), data.ShortestPaths(1)(S, [4]), data.Resistance()(S)
    data.subgraphs(S, data.KHop(1), index[:2]), data.subgraphs(S, data.EdgeRooted(1), [2])
""")

_MASKED = _lines("""
    MaskedTensor(m), MaskedTensor(cube, keep, padvalue=3.0), MaskedTensor(m, keep.tolist())
    MaskedTensor.from_list([m, m[:2]]), MaskedTensor.from_lengths(cube, index), MaskedTensor.from_lengths(m, [1] * 4)
    MaskedTensor.from_lengths(cube, index).to_list(), X.fullmask, X.fullnegmask, X.fill_masked(2.0)
    MaskedTensor.from_torch_masked(a.detach().to_torch_masked())
    (Z := X.detach().clone()).fill_masked_(2.0), Z.data
    X.sum(1).unpooling(1, Y), a.to_sparse(), MaskedTensor.from_lengths(cube, index).lengths()
    mamamm(X, 1, Y, 1, keep[0]), mamamm(T, 2, T, 1, T.mask)
    spmamm(torch.stack([S] * 4), 2, X, 1)
    F.scaled_dot_product_attention(X, Y, Y), F.scaled_dot_product_attention(X, Y, Y, is_causal=True)
""")

CALLS = {
    "sparse": _FOR_EVERY_KIND + _WITHOUT_A_FILL + _SPARSE,
    "filled": _FOR_EVERY_KIND,
    "masked": _FOR_EVERY_KIND + _WITHOUT_A_FILL + _MASKED,
}

"""The table of operators and functions in docs/pytorch.md holds, and sizes stay dynamic."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter

from pyhybrid import MaskedTensor, SparseTensor
from tests.oracle import close, sample


def dense(x):
    return x.to_dense()


def activated(t):
    t = t - 1
    F.relu(t, True)
    return t


#: The number of entries in each result is known beforehand.
ALWAYS = {
    "operators": lambda t, u: (2 * t + 1) * t / dense(t).exp() - dense(t)[0],
    "functions": lambda t, u: torch.sub(torch.relu(t), 1).clamp(min=0) + F.gelu(t) + activated(t),
    "where": lambda t, u: torch.where(t > 0, t, 0).masked_fill(dense(t) > 1, 0),
    "products": lambda t, u: F.linear(t, dense(u)[0]),
    "reductions": lambda t, u: t.sum() + torch.mean(t) + dense(t.mean(0)) + dense(t.amax(1) * t.std(1, False)),
    "statistics": lambda t, u: dense(t.softmax(1)).sum(1) + dense(t.logsumexp(1)) + dense(t.max(dim=1).values),
    "log_softmax": lambda t, u: t.log_softmax(0) * dense(t.argmax(1)),
    "from_lengths": lambda t, u: MaskedTensor.from_lengths(dense(t), (dense(t)[:, 0, 0] > 0).long()),
    "plain product": lambda t, u: torch.matmul(t[..., 0], dense(u)[..., 0]),
    "to_masked": lambda t, u: t.to_masked() if isinstance(t, SparseTensor) else t[0, 1:].unbind()[0],
    "empty": lambda t, u: t.reduce("min", 1, empty=torch.inf),
    "shapes": lambda t, u: torch.cat([torch.stack([t, t]).flatten(0, 1).reshape(2, 3, 3, 2)[None]] * 2),
    "dense index": lambda t, u: t[..., 0] + t[..., 1:].unbind(-1)[0],
}
#: For sparse tensors, it depends on the indices.
NEW_PATTERNS = {
    "two patterns": lambda t, u: torch.maximum(t + u, t * u),
    "transpose": lambda t, u: t.transpose(0, 1),
    "sparse result": lambda t, u: torch.matmul(t[..., 0], u[..., 0]),
    "return_sparse": lambda t, u: t.sum(0, return_sparse=True) if isinstance(t, SparseTensor) else t.sum(0),
    "chosen mask": lambda t, u: torch.where(t > 0, t, u),
}
#: For either kind, it depends on the data.
DATA_DEPENDENT = {
    "from_dense": lambda t, u: SparseTensor.from_dense(dense(t)),
    "to_sparse": lambda t, u: MaskedTensor(dense(t), dense(u) > 0).to_sparse(),
    "from_points": lambda t, u: SparseTensor.from_points((dense(t)[0] > 0).long(), None, (2, 2)),
}


@pytest.mark.parametrize("kind", ["sparse", "masked"])
@pytest.mark.parametrize("name", [*ALWAYS, *NEW_PATTERNS, *DATA_DEPENDENT])
@pytest.mark.large
def test_one_graph_without_fullgraph(name, kind):
    function = (ALWAYS | NEW_PATTERNS | DATA_DEPENDENT)[name]
    operands = [sample((3, 3), (2,), ties=False).build(kind) for _ in range(2)]
    needs_setting = name in DATA_DEPENDENT or (name in NEW_PATTERNS and kind == "sparse")
    torch.compiler.reset()
    setting = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=needs_setting)
    with setting, torch._dynamo.error_on_graph_break(True):
        result = torch.compile(function, backend="eager")(*operands)
    close(dense(result), dense(function(*operands)))


@pytest.mark.parametrize(
    ("kind", "index"),
    [
        ("sparse", lambda x: x[..., 0]),
        ("sparse", lambda x: x[:, :, 1:][None]),
        ("masked", lambda x: x[..., -1]),
        ("masked", lambda x: x[1:, -1]),
        ("masked", lambda x: x[x.shape[0] - 1]),
        ("masked", lambda x: x[: x.shape[0] - 1, ::2]),
    ],
)
def test_indexing_keeps_sizes_dynamic(kind, index):
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(index, fullgraph=True, backend=counter)
    for size in range(6, 12):
        t = sample((size, size), (2,)).build(kind)
        close(dense(compiled(t)), index(dense(t)))
    assert counter.frame_count == 2


def test_slicing_a_sparse_dim_breaks_the_graph_without_compiling_for_each_size():
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(lambda x: (x.exp()[1:, -1] * 2).to_dense(), backend=counter)
    counts = []
    for size in range(6, 14):
        t = sample((size, size), (2,), density=0.9).build("sparse")
        close(compiled(t), 2 * dense(t.exp())[1:, -1])
        counts.append(counter.frame_count)
    assert counts[-1] == counts[3]

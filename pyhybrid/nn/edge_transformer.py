"""Triangular attention on pairs of nodes."""

from collections.abc import Callable

from torch import Tensor, nn

from pyhybrid import checks
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract
from pyhybrid.masked import MaskedTensor
from pyhybrid.nn.layers import Layer
from pyhybrid.nn.messages import Message, product_of
from pyhybrid.nn.mlp import MLP, Norm
from pyhybrid.nn.packing import packed, unpacked
from pyhybrid.nn.submodules import mapped
from pyhybrid.sparse import SparseTensor


class EdgeTransformerConv(Layer):
    """The Edge Transformer's triangular attention: `f(H)`, with `H_ij = Σ_k softmax_k(Q_ik·K_kj / √d) U_ik·V_kj`.

    Q, K, U and V are linear maps of X, each cut into `heads` parts of `d = out_channels / heads` channels. Each head
    has its own softmax, over the k for which X has both `(i, k)` and `(k, j)`. The layer reads the graph from X alone,
    and ignores `A`. Its `message` gets `U_ik` as `x` and `V_kj` as `e`, both `[..., heads, d]`. The other options are
    those of the MLP `f`.

    See Bergen et al. 2021, "Systematic Generalization with Edge Transformers", and Müller et al. 2024, "Towards
    Principled Graph Transformers".

    >>> from pyhybrid.nn import EdgeTransformerConv
    >>> EdgeTransformerConv(4, 8, heads=2)(None, SparseTensor([[0, 0, 1], [0, 1, 1]], torch.randn(3, 4))).shape
    torch.Size([2, 2, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        heads: int = 1,
        message: Message = "product",
        depth: int = 1,
        norm: Norm = "batch",
        activation: Callable[[], nn.Module] = nn.ReLU,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(
            in_channels, out_channels, message=message, depth=depth, norm=norm, activation=activation, dropout=dropout
        )
        self.heads = checks.size(heads, "heads")
        if not self.heads or out_channels % self.heads:
            raise InputError(f"heads is {heads}; it must divide out_channels, which is {out_channels}")

    def _build(self, mlp: Callable[[int, int], MLP]) -> int:
        self.f = mlp(checks.size(self.out_channels, "out_channels"), self.out_channels)
        # Slices of one map's output would not be contiguous, and the kernel would have to copy each.
        self.q, self.k, self.u, self.v = (nn.Linear(self.in_channels, self.out_channels) for _ in range(4))
        return 0

    def forward[T: (SparseTensor, MaskedTensor)](self, A: SparseTensor | MaskedTensor | None, X: T) -> T:
        """Return new features on X's entries. A masked product lists no terms, so a masked X stays masked for it."""
        self._check(X)
        entries = packed(X)
        head_shape = (self.heads, self.out_channels // self.heads)
        Q, K, U, V = (
            unpacked(mapped(linear, entries._stored()).unflatten(-1, head_shape), entries, X)
            for linear in (self.q, self.k, self.u, self.v)
        )
        scale = head_shape[1] ** -0.5
        message = product_of(self.message)

        def score(q: Tensor, k: Tensor, u: Tensor, v: Tensor) -> Tensor:
            return (q * k).sum(-1, keepdim=True) * scale

        def product(q: Tensor, k: Tensor, u: Tensor, v: Tensor) -> Tensor:
            return u * v if message is None else message(u, v)

        H = contract("...ik,...kj,...ik,...kj->...ij", Q, K, U, V, onto=Q, score=score, product=product)
        if tuple(H.denseshape) != head_shape:
            raise InputError(f"message must keep x's shape {list(head_shape)}, but it gave {list(H.denseshape)}")
        return unpacked(self.f(packed(H)._stored().flatten(1)), entries, X)

    def _options(self) -> str:
        return f"heads={self.heads}"

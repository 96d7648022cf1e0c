"""PygHO's products, each an equation for `contract`."""

from collections.abc import Callable

from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._engine.broadcast import with_dense_dims
from pyhybrid._engine.factors import reduce_product
from pyhybrid._engine.fusion import reduce_functions
from pyhybrid._engine.recording import Argument
from pyhybrid._kernels.task import OUT
from pyhybrid._planning.equations import letters, pairing, result_shape
from pyhybrid._planning.planner import roles_of
from pyhybrid._planning.structures import Mask
from pyhybrid._runtime.cache import memoized
from pyhybrid.backend import terms
from pyhybrid.bilinear import Bilinear
from pyhybrid.checks import InputError
from pyhybrid.contraction import Function, Rule, multiply, reduce_by_rule
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor


def _contracted(tensor: SparseTensor | MaskedTensor, dim: int, argument: str, batch: int = 0) -> int:
    position = checks.dim(dim, tensor.ndim, argument, len(tensor._structure.shape))
    if position < batch:
        raise InputError(f"{argument} is {dim}, which is the batch dim; contract one of the dims after it")
    return position


def spmm(A: SparseTensor, dim1: int, X: Tensor, aggr: str = "sum", *, product: Function | None = None) -> Tensor:
    """Contract dim `dim1` of a sparse tensor with dim 0 of a plain one: A·X for `dim1=1`, Aᵀ·X for `dim1=0`.

    `A` is `[n, m, *dense]`, and `X` is `[m, *dense]` or `[n, *dense]`.

    >>> spmm(SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0]), 1, torch.ones(2, 3))
    tensor([[3., 3., 3.],
            [3., 3., 3.]])
    """
    A, X = checks.instance(A, SparseTensor, "A"), checks.tensor(X, "X")
    if not X.ndim:
        raise InputError("X has no dims; its dim 0 is contracted with dim1 of A")
    equation = pairing(A.sparse_dim, _contracted(A, dim1, "dim1"), 1, 0, 0)
    return multiply(equation, (A, X), ("", "A", "X"), None, Rule.of(aggr, product))


def _sparse_pairing(A: SparseTensor, dim1: int, B: SparseTensor, dim2: int) -> str:
    A, B = checks.instance(A, SparseTensor, "A"), checks.instance(B, SparseTensor, "B")
    return pairing(A.sparse_dim, _contracted(A, dim1, "dim1"), B.sparse_dim, _contracted(B, dim2, "dim2"), 0)


def spspmm(
    A: SparseTensor,
    dim1: int,
    B: SparseTensor,
    dim2: int,
    aggr: str = "sum",
    bcd: Tensor | None = None,
    tar_ind: Tensor | None = None,
    acd: Tensor | None = None,
    *,
    product: Function | None = None,
) -> SparseTensor:
    """Contract dim `dim1` of `A` with dim `dim2` of `B`. The result has A's other sparse dims, then B's.

    With `tar_ind`, the result has exactly those entries, and only they are computed. Nothing else is
    needed, since plans are cached. Terms from `spspmm_ind` (`bcd`) or `filterind` (`acd`, together
    with its `tar_ind`) are used if given.

    >>> A = SparseTensor([[0, 1], [1, 0]], [2.0, 3.0])
    >>> spspmm(A, 1, A, 0).to_dense()
    tensor([[6., 0.],
            [0., 6.]])
    >>> spspmm(A, 1, A, 0, tar_ind=torch.tensor([[0, 0], [0, 1]])).values
    tensor([6., 0.])
    """
    equation, names = _sparse_pairing(A, dim1, B, dim2), ("tar_ind", "A", "B")
    if tar_ind is None and acd is None and bcd is None:
        return multiply(equation, (A, B), names, None, Rule.of(aggr, product))
    rule, left, right = Rule.of(aggr, product), A._structure, B._structure
    shape = result_shape(equation, names, (None, left.shape, right.shape))
    target, listed = terms.given(equation, shape, left, right, tar_ind, acd, bcd)
    onto = A._like(target, None)._following(A, roles_of(equation)[1], roles_of(equation)[0])
    if listed is None:
        return multiply(equation, (A, B), names, onto, rule)
    for operand in (A, B):
        operand._factors("a product over given terms")
    plan, arguments = lookup.plan_of(listed), [Argument(1, rule.values_of(A)), Argument(2, rule.values_of(B))]
    if rule.is_plain:
        return onto._result(target, reduce_product(plan, arguments, rule.reduction, counts_flags=True))
    weights = product._weights_for(A) if isinstance(product, Bilinear) else None
    return onto._result(target, reduce_by_rule(plan, arguments, rule, weights))


def spspmpnn(
    A: SparseTensor,
    dim1: int,
    B: SparseTensor,
    dim2: int,
    C: SparseTensor,
    acd: Tensor | None,
    message_func: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    aggr: str = "sum",
) -> SparseTensor:
    """Like `spspmm` onto the entries of `C`, with `message_func(a, b, c, target)` in place of `a * b`.

    Its arguments have one row for each term; `target` is the term's entry of `C`. It is fused as the
    `product` of `contract` is. `acd` may be None.

    >>> A = SparseTensor([[0, 0, 1], [0, 1, 1]], [1.0, 2.0, 3.0])
    >>> spspmpnn(A, 1, A, 0, A, None, lambda a, b, c, target: a + b + c).values
    tensor([ 3., 12.,  9.])
    """
    equation, reduction = _sparse_pairing(A, dim1, B, dim2), checks.reduction(aggr, "aggr")
    structures = [checks.instance(C, SparseTensor, "C")._structure, A._structure, B._structure]
    if C.sparse_dim != len(roles_of(equation)[0]):
        raise InputError(f"C has {C.sparse_dim} sparse dims; the product has {len(roles_of(equation)[0])}")
    checks.function(message_func, "message_func")
    result_shape(equation, ("C", "A", "B"), tuple([structure.shape for structure in structures]))
    if acd is None:
        plan = lookup.plan_onto(equation, *structures)
    else:
        plan = lookup.plan_of(terms.listing(acd, "acd", *structures))
    rule = Rule(reduction, message_func)
    arguments = [Argument(1, rule.values_of(A)), Argument(2, rule.values_of(B)), Argument(OUT, C._factors())]
    arguments.append(Argument(OUT, None, is_row_number=True))
    return C._result(C._structure, reduce_functions(plan, {"message_func": message_func}, arguments, reduction))


def spsphadamard(
    A: SparseTensor, B: SparseTensor, b2a: Tensor | None = None, *, product: Function | None = None
) -> SparseTensor:
    """Multiply elementwise, on the entries that both have. A `b2a` from `spsphadamard_ind` is checked, but not needed.

    >>> spsphadamard(SparseTensor([[0, 2]], [2.0, 3.0]), SparseTensor([[1, 2]], [5.0, 7.0])).to_dense()
    tensor([ 0.,  0., 21.])
    """
    A, B = checks.instance(A, SparseTensor, "A"), checks.instance(B, SparseTensor, "B")
    if A.sparse_dim != B.sparse_dim:
        raise InputError(f"A has {A.sparse_dim} sparse dims and B has {B.sparse_dim}; they must have the same")
    labels = letters(A.sparse_dim)
    equation, names = f"{labels},{labels}->{labels}", ("", "A", "B")
    if b2a is not None:
        result_shape(equation, names, (None, A._structure.shape, B._structure.shape))
        terms.check_matches(b2a, A._structure, B._structure)
    return multiply(equation, (A, B), names, A if A._structure is B._structure else None, Rule.of("sum", product))


def _masked_target(mask: Tensor, template: MaskedTensor, equation: str) -> MaskedTensor:
    structure, count = Mask.of(mask, "mask"), len(roles_of(equation)[0])
    if len(structure.shape) != count:
        raise InputError(f"mask has shape {list(structure.shape)}, but the result has {count} masked dims")
    return template._result(structure, structure.tensor)


def spmamm(
    A: SparseTensor,
    dim1: int,
    B: MaskedTensor,
    dim2: int,
    mask: Tensor | None = None,
    aggr: str = "sum",
    *,
    product: Function | None = None,
) -> MaskedTensor:
    """Contract dim `dim1` of a batch of sparse matrices with dim `dim2` of `B`, whose place A's free axis takes.

    `A` is `[batch, n, m, *dense]`, or `[n, m, *dense]` to serve the whole batch. Without `mask`, the
    result has B's mask if it has B's shape, and is otherwise valid wherever a term lands.

    >>> A = SparseTensor([[0, 0], [0, 0], [0, 1]], [1.0, 1.0], (1, 1, 2))
    >>> spmamm(A, 2, MaskedTensor([[-1.0, 9.0]], [[True, False]]), 1, aggr="max").data
    tensor([[-1.]])
    """
    A, B = checks.instance(A, SparseTensor, "A"), checks.instance(B, MaskedTensor, "B")
    batch, names = int(A.sparse_dim > 2), ("mask", "A", "B")
    dims = _contracted(A, dim1, "dim1", batch), _contracted(B, dim2, "dim2", batch)
    equation = _in_place(A.sparse_dim, dims[0], B.masked_dim, dims[1], batch)
    equation = _broadcast_batch(equation, A, B) if batch else equation
    if mask is not None:
        return multiply(equation, (A, B), names, _masked_target(mask, B, equation), Rule.of(aggr, product))
    unchanged = result_shape(equation, names, (None, A._structure.shape, B._structure.shape)) == B._structure.shape
    return multiply(equation, (A, B), names, B if unchanged else None, Rule.of(aggr, product))


@memoized
def _in_place(left_dims: int, dim1: int, right_dims: int, dim2: int, batch: int) -> str:
    _, left, right = roles_of(pairing(left_dims, dim1, right_dims, dim2, batch))
    free = "".join([label for label in left if label not in right])
    return f"{left},{right}->{right[:dim2]}{free}{right[dim2 + 1 :]}"


def _broadcast_batch(equation: str, A: SparseTensor | MaskedTensor, B: MaskedTensor) -> str:
    """Let a batch of one serve every member of the other, by giving it a label of its own."""
    sizes = A._structure.shape[0], B._structure.shape[0]
    if sizes[0] == sizes[1] or 1 not in sizes:
        return equation
    out, left, right = roles_of(equation)
    return f"z{left[1:]},{right}->{out}" if sizes[0] == 1 else f"{left},z{right[1:]}->{out}"


def mamamm(
    A: MaskedTensor,
    dim1: int,
    B: MaskedTensor,
    dim2: int,
    mask: Tensor | None = None,
    broadcast_firstdim: bool = True,
    *,
    aggr: str = "sum",
    product: Function | None = None,
) -> MaskedTensor:
    """Contract dim `dim1` of `A` with dim `dim2` of `B`, over the valid entries.

    The result has the batch dim, A's other masked dims, then B's. With `broadcast_firstdim=False`
    there is no batch dim. Without `mask`, the result is valid wherever a term lands.

    >>> A = MaskedTensor([[1.0, 0.0]], [[True, False]])
    >>> mamamm(A, 1, MaskedTensor([[1.0, torch.inf]], [[True, True]]), 1, torch.tensor([True])).data
    tensor([1.])
    """
    A, B = checks.instance(A, MaskedTensor, "A"), checks.instance(B, MaskedTensor, "B")
    batch = int(bool(broadcast_firstdim))
    dims = _contracted(A, dim1, "dim1", batch), _contracted(B, dim2, "dim2", batch)
    equation = pairing(A.masked_dim, dims[0], B.masked_dim, dims[1], batch)
    equation = _broadcast_batch(equation, A, B) if batch else equation
    onto = None if mask is None else _masked_target(mask, A, equation)
    return multiply(equation, (A, B), ("mask", "A", "B"), onto, Rule.of(aggr, product))


def _dim_count(count: int, tensor: Tensor, argument: str) -> int:
    count = checks.integer(count, argument)
    if not 0 <= count <= tensor.ndim:
        raise InputError(f"{argument} is {count}, but the tensor has {tensor.ndim} dims; use 0 to {tensor.ndim}")
    return count


def batched_tensordot(A: Tensor, catdim1: int, dim1: int, B: Tensor, catdim2: int, dim2: int) -> Tensor:
    """Contract `dim1`, among the first `catdim1` dims of `A`, with `dim2`, among the first `catdim2` of `B`.

    The result has A's other leading dims, then B's, then the remaining dims of both, broadcast.

    >>> batched_tensordot(torch.ones(2, 3, 5), 2, 1, torch.ones(3, 4, 5), 2, 0).shape
    torch.Size([2, 4, 5])
    """
    A, B = checks.tensor(A, "A"), checks.tensor(B, "B")
    catdim1, catdim2 = _dim_count(catdim1, A, "catdim1"), _dim_count(catdim2, B, "catdim2")
    dim1, dim2 = checks.dim(dim1, A.ndim, "dim1", catdim1), checks.dim(dim2, B.ndim, "dim2", catdim2)
    return multiply(pairing(catdim1, dim1, catdim2, dim2, 0), (A, B), ("", "A", "B"))


def broadcast_denseshape(A: Tensor, densedim1: int, B: Tensor, densedim2: int) -> tuple[Tensor, Tensor]:
    """View two tensors with equally many dense dims, by putting axes of size 1 in front of the shorter dense shape.

    >>> [tuple(x.shape) for x in broadcast_denseshape(torch.ones(7, 4), 1, torch.ones(9, 2, 4), 2)]
    [(7, 1, 4), (9, 2, 4)]
    """
    A, B = checks.tensor(A, "A"), checks.tensor(B, "B")
    counts = _dim_count(densedim1, A, "densedim1"), _dim_count(densedim2, B, "densedim2")
    return with_dense_dims(A, A.ndim - counts[0], max(counts)), with_dense_dims(B, B.ndim - counts[1], max(counts))

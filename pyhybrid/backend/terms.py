"""Lists of terms in PygHO's form: building them, and taking the ones that users pass in."""

import torch
from torch import Tensor

from pyhybrid import checks
from pyhybrid._engine import lookup
from pyhybrid._kernels.task import Shape
from pyhybrid._planning import joins
from pyhybrid._planning.equations import letters, pairing
from pyhybrid._planning.structures import Pattern
from pyhybrid._runtime.cache import Cache, from_tensor
from pyhybrid._runtime.modes import deferring, untraced
from pyhybrid.checks import InputError

_COORDINATES = ("sparse_dim", "nnz")


def _raw(indices: Tensor, argument: str) -> Pattern:
    return untraced(Pattern.checked, checks.indices(indices, argument, _COORDINATES), None, argument)


def spspmm_ind(ind1: Tensor, dim1: int, ind2: Tensor, dim2: int, is_k2_sorted: bool = False) -> tuple[Tensor, Tensor]:
    """List the terms of the product that contracts `dim1` of the indices `ind1` with `dim2` of `ind2`.

    Returns the result's sorted indices and `bcd`, `[3, terms]`, sorted by its first row: term `t` adds
    `values1[bcd[1, t]] * values2[bcd[2, t]]` to entry `bcd[0, t]`. `is_k2_sorted` is never needed.

    >>> ind = torch.tensor([[0, 1], [1, 0]])
    >>> [x.tolist() for x in spspmm_ind(ind, 1, ind, 0)]
    [[[0, 1], [0, 1]], [[0, 1], [0, 1], [1, 0]]]
    """
    left, right = _raw(ind1, "ind1"), _raw(ind2, "ind2")
    dim1, dim2 = checks.dim(dim1, len(left.shape), "dim1"), checks.dim(dim2, len(right.shape), "dim2")
    size = max(left.shape[dim1], right.shape[dim2])
    left, right = (
        Pattern(one.tensor, (*one.shape[:dim], size, *one.shape[dim + 1 :]), one.canonical)
        for one, dim in ((left, dim1), (right, dim2))
    )
    pattern, plan = lookup.sparse_result(pairing(len(left.shape), dim1, len(right.shape), dim2, 0), left, right)
    return pattern.tensor, lookup.terms_of(plan).tensor


def _positions(target: Pattern, source: Pattern) -> Tensor:
    """Return the position in `target` of each entry of `source`, or -1."""
    if len(target.shape) != len(source.shape):
        raise InputError(f"tar_ind has {len(target.shape)} rows and ind has {len(source.shape)}; they must be equal")
    checks.same_device(target.device, source.device, "tar_ind and ind")
    _sorted_target(target)
    labels = letters(len(target.shape))
    tables = [
        joins.Table(dict(zip(labels, pattern.tensor.unbind(), strict=True)), pattern.rows[0], pattern.device)
        for pattern in (source, target)
    ]
    found, positions = joins.pairs(
        tables[0], tables[1], dict(zip(labels, map(max, target.shape, source.shape, strict=True), strict=True))
    )
    return torch.full(source.rows, -1, device=source.device).index_put_((found,), positions.long())


@lookup.derivation
def _sorted_target(listing: Pattern) -> Pattern:
    if listing.canonical:
        return listing
    labels = letters(len(listing.shape))
    pattern = lookup.sparse_result(f"{labels}->{labels}", listing)[0]
    if pattern.rows != listing.rows:
        raise InputError(f"tar_ind has {listing.rows[0]} entries, only {pattern.rows[0]} of them distinct; coalesce it")
    return pattern


def spsphadamard_ind(tar_ind: Tensor, ind: Tensor) -> Tensor:
    """Return, for each column of `ind`, its position among the distinct columns of `tar_ind`, or -1.

    >>> spsphadamard_ind(torch.tensor([[0, 1, 1, 2], [2, 1, 0, 2]]), torch.tensor([[2, 1, 0, 1], [1, 0, 2, 2]]))
    tensor([-1,  2,  0, -1])
    """
    return _positions(_raw(tar_ind, "tar_ind"), _raw(ind, "ind"))


def _retargeted(terms: Tensor, positions: Tensor) -> Tensor:
    rows = positions.index_select(0, terms[0])
    return torch.cat([rows[None], terms[1:]])[:, rows >= 0]


def _three_rows(terms: Tensor, argument: str) -> Tensor:
    terms = checks.indices(terms, argument, ("3", "terms"))
    if terms.shape[0] != 3:
        raise InputError(
            f"{argument} has shape {list(terms.shape)}; it must be [3, terms]: the result's entry, A's, B's"
        )
    return terms


def filterind(tar_ind: Tensor, ind: Tensor, bcd: Tensor) -> Tensor:
    """Keep, in order, the terms `bcd` whose entry of `ind` is in `tar_ind`, and point them at `tar_ind`.

    >>> tar_ind, ind = torch.tensor([[0, 1, 1, 2], [2, 1, 0, 2]]), torch.tensor([[2, 1, 0, 1], [1, 0, 2, 2]])
    >>> filterind(tar_ind, ind, torch.tensor([[3, 2, 1, 0], [6, 5, 4, 3], [9, 8, 7, 6]])).tolist()
    [[0, 2], [5, 4], [8, 7]]
    """
    source = _raw(ind, "ind")
    terms = Pattern.checked(_three_rows(bcd, "bcd"), (source.rows[0], 2**63 - 1, 2**63 - 1), "bcd")
    checks.same_device(terms.device, source.device, "bcd and ind")
    return _retargeted(terms.tensor, _positions(_raw(tar_ind, "tar_ind"), source))


def listing(terms: Tensor, argument: str, *patterns: Pattern) -> Pattern:
    """Validate a user's terms against the patterns of the result and the operands."""
    listed = Pattern.of(_three_rows(terms, argument), tuple([pattern.rows[0] for pattern in patterns]), argument)
    for pattern in patterns:
        checks.same_device(listed.device, pattern.device, f"{argument} and the operands")
    return listed


def given(
    equation: str,
    shape: Shape,
    left: Pattern,
    right: Pattern,
    tar_ind: Tensor | None,
    acd: Tensor | None,
    bcd: Tensor | None,
) -> tuple[Pattern, Pattern | None]:
    """Return the result's pattern and the terms, if any, that the optional arguments of `spspmm` describe."""
    if tar_ind is None and acd is not None:
        raise InputError("acd was given without tar_ind, which its first row points into; pass both, or neither")
    wanted = None
    if tar_ind is not None:
        tar_ind = checks.indices(tar_ind, "tar_ind", _COORDINATES)
        if tar_ind.shape[0] != len(shape):
            raise InputError(f"tar_ind has {tar_ind.shape[0]} rows; the result has {len(shape)} sparse dims")
        wanted = Pattern.of(tar_ind, shape, "tar_ind", (left, right))
    target = wanted and lookup.pattern_from(_sorted_target, [wanted], shape, wanted.rows[0])
    if wanted is not None and acd is not None:
        source, listed = wanted, listing(acd, "acd", wanted, left, right)
    elif bcd is not None:
        source = lookup.sparse_result(equation, left, right)[0]
        listed = listing(bcd, "bcd", source, left, right)
    else:
        assert target is not None
        return target, None
    if target is None or target is source:
        return source, listed
    return target, lookup.pattern_from(
        _redirected, [listed, source, target], target.rows + listed.shape[1:], None, False
    )


@lookup.derivation
def _redirected(listed: Pattern, source: Pattern, target: Pattern) -> Pattern:
    """Point terms at the entries of `target` in place of those of `source`."""

    def build() -> Pattern:
        terms = _retargeted(listed.tensor, _positions(target, source))
        return Pattern(terms.contiguous(), target.rows + listed.shape[1:], canonical=False)

    return listed.cache.get("redirected", build, source, target)


def check_matches(b2a: Tensor, first: Pattern, second: Pattern) -> None:
    """Check that `b2a` says where each entry of `second` is in `first`."""
    b2a = checks.indices(b2a, "b2a", ("B.nnz",))
    checks.same_device(b2a.device, first.device, "b2a and A")
    if deferring():
        return

    def agrees(copy: Tensor) -> tuple[Cache, Tensor]:
        return Cache(), copy.long().clamp_min(-1)

    verdicts, positions = from_tensor(b2a, "b2a", agrees)
    if not verdicts.get("b2a", lambda: torch.equal(positions, _positions(first, second)), first, second):
        raise InputError("b2a is not spsphadamard_ind(A.indices, B.indices); recompute it, or leave it out")

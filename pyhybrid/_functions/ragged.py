"""Takes a batch apart into its members, without their padding."""

import torch
from torch import Tensor

from pyhybrid._engine import lookup
from pyhybrid._functions import entries, shapes
from pyhybrid._functions.reductions import reduced
from pyhybrid._planning.structures import Mask
from pyhybrid._tensor.base import Hybrid
from pyhybrid.checks import InputError


def _batch(tensor: Hybrid, name: str) -> Hybrid:
    if tensor.ndim < 2:
        raise InputError(f"{name} needs a batch dim and at least one more, and the shape is {list(tensor.shape)}")
    if tensor._has_fill:
        raise InputError(
            f"with a fill value, every member has the whole shape; for {name} of the entries, call .with_fill(None)"
        )
    return shapes.with_structural(tensor, 2)


def _sizes(batch: Hybrid) -> Tensor:
    """Return how many positions each member uses in each further structural dim, as `[batch, dims]`."""
    present = entries.presence(batch)
    dims = range(1, batch._structural_dim)
    columns = []
    for dim in dims:
        used = reduced(present, "max", tuple([other for other in dims if other != dim]), False, sparse=True)
        columns.append(entries.count(used, (1,)))
    sizes = torch.cat(columns, 1)
    if not torch.equal(sizes.prod(1), entries.count(present, tuple(dims)).flatten()):
        raise InputError("the entries of a member do not form a block; .unbind() gives the members with their gaps")
    return sizes


def lengths(tensor: Hybrid) -> Tensor:
    """Return the lengths that `from_lengths` takes."""
    batch = _batch(tensor, "lengths")
    sizes = _sizes(batch)
    structure = batch._structure
    coordinates = (lookup.valid_entries(structure) if isinstance(structure, Mask) else structure).tensor
    if (coordinates[1:] >= sizes[coordinates[0]].T).any():
        raise InputError(
            "a member has a gap before its last entry, so no length describes it; .count(1) counts entries"
        )
    return sizes[:, 0] if sizes.shape[1] == 1 else sizes


def to_list(tensor: Hybrid) -> list[Tensor]:
    """Return each member's entries as a plain tensor."""
    batch = _batch(tensor, "to_list")
    sizes = _sizes(batch)
    rows = batch._stored()[batch._structure.tensor] if batch._is_masked else batch._stored()
    members = rows.split(sizes.prod(1).tolist()) if len(sizes) else ()
    return [member.unflatten(0, shape) for member, shape in zip(members, sizes.tolist(), strict=True)]

"""Turns the parts of a batch into the masked layout."""

import math
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pyhybrid._runtime import memory
from pyhybrid._tensor import interop
from pyhybrid.checks import InputError
from pyhybrid.data import blocks, edges
from pyhybrid.data.fields import STACKED, Field, Unreadable
from pyhybrid.data.graphs import holds_nodes
from pyhybrid.masked import MaskedTensor
from pyhybrid.sparse import SparseTensor

#: PyG's names for positional encodings and for the splits of nodes.
_USUAL_NAME = re.compile(r"(^|_)pe$|^(train|val|test)_mask$")


class Padding:
    """Pads graphs of the given sizes to the largest, and refuses once all that it has padded cannot fit."""

    def __init__(self, sizes: Tensor) -> None:
        self.sizes: list[int] = sizes.tolist()
        self.width = max(self.sizes)
        self.device = sizes.device
        self.starts = sizes.cumsum(0) - sizes
        self._bytes = 0
        self._require(8 * len(sizes) * self.width)
        self.mask = interop.mask_of_lengths(sizes[:, None], [self.width])

    def _require(self, more: int) -> None:
        self._bytes += more
        what = f"padding {len(self.sizes):,} graphs to {self.width:,} nodes"
        memory.require(self._bytes, self.device, what, 'use layout="sparse", or smaller batches')

    def nodes(self) -> MaskedTensor:
        """Return ones at each graph's nodes."""
        return MaskedTensor(self.mask.to(torch.get_default_dtype()), self.mask)

    def rows(self, values: Tensor, counts: list[int] | None = None) -> MaskedTensor:
        """Pad a tensor that has `counts` rows for each graph: by default, one for each node."""
        counts = counts or self.sizes
        self._require(len(counts) * max(counts) * _row_bytes(values))
        mask = self.mask.to(values.device)
        if counts != self.sizes:
            mask = interop.mask_of_lengths(torch.tensor(counts, device=values.device)[:, None], [max(counts)])
        return MaskedTensor(interop.unpacked(values, mask), mask)

    def stack(self, whole: SparseTensor, field: Field | None = None) -> SparseTensor:
        """Stack the blocks of a tensor. They are those of `field` if that has shapes, and else over the nodes."""
        if field is not None and field.shapes is not None and field.offsets is not None:
            widths = [max(sizes) for sizes in zip(*field.shapes, strict=True)]
            return blocks.stacked(whole, field.offsets.flatten(1), widths)
        return blocks.stacked(whole, self.starts[:, None].expand(-1, whole.sparse_dim), [self.width] * whole.sparse_dim)

    def tuples(self, X: SparseTensor) -> MaskedTensor:
        """Pad a sampler's result."""
        cells = len(self.sizes) * self.width**X.sparse_dim
        # The mask is built, and then copied. The entries get new coordinates, which are copied too.
        self._require(cells * (2 + _row_bytes(X.values)) + 32 * (X.sparse_dim + 2) * X.nnz)
        return self.stack(X).to_masked()

    def field(self, name: str, shown: object, fields: Mapping[str, Field], declared: Collection[str] | None) -> object:
        """Return what the masked layout shows for a field, given what the sparse one does."""
        field = fields[name]
        if isinstance(shown, SparseTensor):
            return self.stack(shown, field)
        if name in (declared or ()):
            if not isinstance(shown, Tensor) or STACKED in (field.lengths or ()):
                raise InputError(f"node_fields has {name!r}, but that is not a tensor with rows of one shape")
            return self.rows(shown.movedim(field.dim, 0), [count or 0 for count in field.counts()])
        if declared is not None or not isinstance(shown, Tensor) or field.counts() != self.sizes:
            return shown
        # A target's length is often a coincidence, and an index counts through the whole batch.
        if name == "y" or holds_nodes(name) or field.offsets is not None:
            return shown
        if edges.is_named_for_edges(name) and not edges.is_named_for_nodes(name):
            return shown
        if not (edges.is_named_for_nodes(name) or _USUAL_NAME.search(name)):
            if edges.describes_other_pairs(name, fields):
                return shown
            if len(set(self.sizes)) == 1 or self.sizes == fields["edge_index"].lengths:
                return Unreadable(
                    f"{name} is as long as the nodes, but may not be about them. Pass node_fields=[{name!r}] to "
                    "Collate to pad it, or node_fields without it to leave it as it is"
                )
        return self.rows(shown.movedim(field.dim, 0))


def _row_bytes(values: Tensor | None) -> int:
    return torch.get_default_dtype().itemsize if values is None else math.prod(values.shape[1:]) * values.itemsize

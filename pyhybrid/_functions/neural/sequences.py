"""Queries, keys and values as torch's attention takes them: padded with zeros, beside a mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyhybrid._engine.broadcast import spread
from pyhybrid._functions.elementwise import combined
from pyhybrid._functions.neural.entries import AnyTensor, as_whole_rows, has_gaps, operand
from pyhybrid._tensor.base import Hybrid, as_plain
from pyhybrid.checks import InputError


class Tokens(NamedTuple):
    """Vectors, of which some may be missing."""

    #: `[..., features]`, with zeros for those that are missing.
    values: Tensor
    #: True at the tokens that are there, `[..., 1]`, with their structure. None if all are.
    present: Hybrid | None

    @staticmethod
    def of(given: object, argument: str) -> Tokens:
        """Check a user's tensor."""
        tensor = operand(given, argument)
        if tensor.ndim < 2:
            raise InputError(f"{argument} has shape {list(tensor.shape)}; it needs a dim of tokens and one of features")
        if not has_gaps(tensor):
            return Tokens(as_plain(tensor), None)
        rows = as_whole_rows(tensor, tensor.ndim - 1)
        if rows is None:
            raise InputError(
                f"attention skips whole tokens, but {argument} may lack single features, since its last dim is sparse "
                "or masked; make that a dense dim, or fill the gaps first"
            )
        true = torch.ones((), dtype=torch.bool, device=rows.device)
        flags = true.expand(*rows._structure.rows, *rows.denseshape[:-1], 1)
        return Tokens(rows.to_dense(), rows._like(rows._structure, flags))

    @property
    def valid(self) -> Tensor | None:
        """`present` as a plain tensor, or one that broadcasts to that."""
        present = self.present
        if present is None:
            return None
        return spread(present._structure.tensor, present.ndim) if present._is_masked else present.to_dense()

    def holding(self, values: Tensor) -> AnyTensor:
        """Return other vectors at these tokens, as a tensor of their kind."""
        if self.present is None:
            return values
        return combined(lambda flags, rows: torch.broadcast_tensors(flags, rows)[1], self.present, values)


def keys_and_values(key: object, value: object) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return both padded with zeros, and where both are there, as `Tokens.valid` does."""
    keys = Tokens.of(key, "key")
    if value is key:
        return keys.values, keys.values, keys.valid
    values = Tokens.of(value, "value")
    if keys.values.shape[-2] != values.values.shape[-2]:
        raise InputError(
            f"key has shape {list(keys.values.shape)}, which value's {list(values.values.shape)} must match"
        )
    masks = [mask for mask in (keys.valid, values.valid) if mask is not None]
    if not masks:
        return keys.values, values.values, None
    valid = masks[0] & masks[-1]
    if keys.present is not None and values.present is not None and keys.present._structure is values.present._structure:
        return keys.values, values.values, valid
    return torch.where(valid, keys.values, 0), torch.where(valid, values.values, 0), valid


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into what is added to the scores."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, -torch.inf)

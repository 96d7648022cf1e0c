"""Scaled dot-product attention: by torch's kernels over padded tokens, and fused over the entries of a sparse mask."""

import math
import string

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid._engine.broadcast import common_shape, padded, spread
from pyhybrid._functions import shapes
from pyhybrid._functions.neural.entries import AnyTensor, operand
from pyhybrid._functions.neural.sequences import Tokens, additive, keys_and_values
from pyhybrid._tensor.base import Hybrid, HybridTensor
from pyhybrid.checks import InputError
from pyhybrid.contraction import contract


def scaled_dot_product_attention(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    attn_mask: AnyTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AnyTensor:
    """See `F.scaled_dot_product_attention`. The result has the entries of the query."""
    tokens = Tokens.of(query, "query")
    queries = tokens.values
    keys, values, valid = keys_and_values(key, value)
    if queries.shape[-1] != keys.shape[-1]:
        raise InputError(f"query has {queries.shape[-1]} features and key {keys.shape[-1]}; they must be equal")
    if enable_gqa:
        keys = _for_each_head(keys, queries)
        values = _for_each_head(values, queries)
        valid = None if valid is None else _for_each_head(valid, queries)
    if scale is None:
        scale = 1 / math.sqrt(queries.shape[-1])

    mask = None if attn_mask is None else operand(attn_mask, "attn_mask")
    if mask is not None and not (mask.dtype is torch.bool or mask.dtype.is_floating_point):
        raise InputError(f"attn_mask has dtype {mask.dtype}; pass booleans, or floats to add to the scores")
    if isinstance(mask, HybridTensor) and _lists_pairs(mask):
        pairs = _pairs(mask, queries, keys, is_causal)
        return tokens.holding(_over_pairs(pairs, queries, keys, values, valid, scale, dropout_p))

    allowed = None if valid is None else valid.mT
    if is_causal and (allowed is not None or mask is not None):
        causal = torch.ones(queries.shape[-2], keys.shape[-2], dtype=torch.bool, device=keys.device).tril()
        allowed = causal if allowed is None else allowed & causal
        is_causal = False
    merged = allowed if mask is None else _merged(mask, allowed, tokens)
    out = F.scaled_dot_product_attention(queries, keys, values, merged, dropout_p, is_causal, scale=scale)
    return tokens.holding(out)


def _for_each_head(shared: Tensor, queries: Tensor) -> Tensor:
    """Repeat what a group of query heads shares."""
    heads = queries.shape[-3]
    if heads % shared.shape[-3]:
        raise InputError(f"query has {heads} heads, which the {shared.shape[-3]} of key and value must divide")
    return shared.repeat_interleave(heads // shared.shape[-3], -3)


def _lists_pairs(mask: Hybrid) -> bool:
    """Tell whether a mask is sparse, and allows no pair that it does not store."""
    if mask._is_masked:
        return False
    if not mask._has_fill:
        return True
    if mask.dtype is torch.bool:
        return mask._has_zero_fill or not mask._fills().any()
    return mask._has_fill_tensor and bool(mask._fills().isneginf().all())


def _merged(mask: AnyTensor, allowed: Tensor | None, queries: Tokens) -> Tensor:
    """Return a user's mask as a plain one that also bars what is not `allowed`."""
    barred = False if mask.dtype is torch.bool else -torch.inf
    if isinstance(mask, HybridTensor) and mask._is_masked:
        mask = torch.where(spread(mask._structure.tensor, mask.ndim), mask._stored(), barred)
    elif isinstance(mask, HybridTensor):
        mask = mask.to_dense()
    if allowed is not None:
        mask = torch.where(allowed, mask, barred)
    valid = queries.valid
    if valid is not None and mask.dtype is not torch.bool:
        # A NaN in the row of a missing query would reach the gradients of the keys.
        mask = torch.where(valid, mask, 0)
    return mask


def _pairs(mask: Hybrid, queries: Tensor, keys: Tensor, is_causal: bool) -> Hybrid:
    """Return a sparse mask with only sparse dims, as many as the scores have, and any values as ones to add."""
    sizes = (queries.shape[-2], keys.shape[-2])
    if tuple(mask.shape[-2:]) != sizes:
        raise InputError(f"a sparse attn_mask must end in the numbers of queries and keys, {list(sizes)}")
    shape = padded(mask.shape, max(queries.ndim, keys.ndim))
    pairs = shapes.reshaped(shapes.with_structural(mask._unfilled(), mask.ndim), shape, len(shape))
    if pairs._values is None and not is_causal:
        return pairs
    bias = pairs._stored()
    bias = additive(bias, queries.dtype) if bias.dtype is torch.bool else bias.to(queries.dtype)
    if is_causal:
        coordinates = pairs._structure.tensor
        bias = bias.masked_fill(coordinates[-1] > coordinates[-2], -torch.inf)
    return pairs._like(pairs._structure, bias)


def _over_pairs(
    pairs: Hybrid, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None, scale: float, dropout_p: float
) -> Tensor:
    """Attend along the entries of `pairs`, in time and memory that grow with their number."""
    batch = common_shape(*[part.shape[:-2] for part in (pairs, queries, keys, values)], what="batch shapes")
    # The batch dims along which the pairs vary get labels. The others, such as the heads, are dense dims.
    sizes = padded(pairs.shape[:-2], len(batch))
    labelled = [dim for dim, size in enumerate(sizes) if size != 1]
    dense = [dim for dim, size in enumerate(sizes) if size == 1]
    order = [*labelled, len(batch), *dense, len(batch) + 1]
    shape = (*[sizes[dim] for dim in labelled], *pairs.shape[-2:])
    pairs = shapes.reshaped(pairs, shape, len(shape))

    def arranged(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-2:]).permute(order)

    # Each operand by its name, with its labels after those of the batch.
    operands: dict[str, tuple[str, AnyTensor]] = {
        "query": ("i", arranged(queries)),
        "key": ("j", arranged(keys)),
        "value": ("j", arranged(values)),
        "pair": ("ij", pairs),
    }
    each_head = (*pairs._structure.rows, *[batch[dim] for dim in dense], 1)
    biases = []
    if pairs._values is not None:
        bias = spread(pairs._values, len(each_head))
        operands["pair"] = ("ij", pairs._like(pairs._structure, bias))
        biases.append("pair")
    if valid is not None:
        operands["padding"] = (
            "j",
            arranged(additive(valid, queries.dtype).expand(*valid.shape[:-2], keys.shape[-2], 1)),
        )
        biases.append("padding")
    if dropout_p:
        kept = F.dropout(values.new_ones(each_head), dropout_p)
        operands["kept"] = ("ij", pairs._like(pairs._structure, kept))

    def score(*given: Tensor) -> Tensor:
        rows = dict(zip(operands, given, strict=True))
        scores = (rows["query"] * rows["key"]).sum(-1, keepdim=True) * scale
        for name in biases:
            scores = scores + rows[name]
        return scores

    def product(*given: Tensor) -> Tensor:
        rows = dict(zip(operands, given, strict=True))
        return rows["value"] * rows["kept"] if dropout_p else rows["value"]

    prefix = string.ascii_uppercase[: len(labelled)]
    equation = ",".join([prefix + labels for labels, _ in operands.values()]) + f"->{prefix}i"
    out = contract(equation, *[tensor for _, tensor in operands.values()], score=score, product=product)
    return out.movedim(list(range(len(order))), order)

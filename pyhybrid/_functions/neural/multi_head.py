"""What `nn.MultiheadAttention` and the Transformer layers call: torch's own attention, told where the padding is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyhybrid import checks
from pyhybrid._functions.neural.entries import AnyTensor
from pyhybrid._functions.neural.sequences import Tokens, additive, keys_and_values
from pyhybrid.checks import InputError


def multi_head_attention_forward(
    query: AnyTensor,
    key: AnyTensor,
    value: AnyTensor,
    embed_dim_to_check: int,
    num_heads: int,
    *parameters: Any,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    **options: Any,
) -> tuple[AnyTensor, Tensor | None]:
    """See `F.multi_head_attention_forward`. The output has the query's entries, and the weights are plain."""
    tokens = Tokens.of(query, "query")
    queries = tokens.values
    if query is key and key is value:
        # torch projects all three at once if they are one tensor.
        keys, values, valid = queries, queries, tokens.valid
    else:
        keys, values, valid = keys_and_values(key, value)
    is_asked = _by_sample(tokens.valid, queries)
    is_known = _by_sample(valid, keys)
    padding = additive(is_known, queries.dtype)
    if key_padding_mask is not None:
        padding = torch.where(is_known, _added(key_padding_mask, "key_padding_mask", [padding.shape], padding), padding)

    if is_causal and attn_mask is None:
        raise InputError("is_causal is only a hint here, as in torch; pass the causal attn_mask too")
    options["need_weights"] = need_weights
    if attn_mask is None and not need_weights:
        options["key_padding_mask"] = padding
    else:
        options["attn_mask"] = _for_each_query(attn_mask, padding, is_asked, num_heads)
    arguments: list[Any] = [queries, keys, values, embed_dim_to_check, num_heads, *parameters]
    out, weights = F.multi_head_attention_forward(*arguments, **options)
    if weights is not None:
        has_heads = weights.ndim > queries.ndim
        weights = torch.where(is_asked[..., None, :, None] if has_heads else is_asked[..., None], weights, 0)
    return tokens.holding(out), weights


def _by_sample(valid: Tensor | None, tokens: Tensor) -> Tensor:
    """Return which of the tokens `[length, batch, features]` are there, as `[batch, length]`. There may be no batch."""
    if valid is None:
        valid = tokens.new_ones(1, dtype=torch.bool)
    return valid[..., 0].expand(tokens.shape[:-1]).movedim(0, -1)


def _added(mask: Tensor, argument: str, shapes: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """Check a user's mask, which is True at what is barred, and return it as what is added to the scores."""
    mask = checks.tensor(mask, argument)
    if tuple(mask.shape) not in shapes:
        wanted = " or ".join([str(list(shape)) for shape in shapes])
        raise InputError(f"{argument} has shape {list(mask.shape)}; it must have {wanted}")
    return additive(~mask, like.dtype) if mask.dtype is torch.bool else mask.to(like.dtype)


def _for_each_query(attn_mask: Tensor | None, padding: Tensor, is_asked: Tensor, heads: int) -> Tensor:
    """Merge the masks into one of `[batch · heads, queries, keys]`.

    A missing query may see every key: if it saw none, its weights would be NaN, and so would all gradients.
    """
    pairs = (is_asked.shape[-1], padding.shape[-1])
    whole = (*padding.shape[:-1], heads, *pairs)
    merged = padding[..., None, None, :]
    if attn_mask is not None:
        given = _added(attn_mask, "attn_mask", [pairs, (torch.Size(whole[:-2]).numel(), *pairs)], padding)
        merged = torch.where(merged.isneginf(), merged, merged + (given if given.ndim == 2 else given.reshape(whole)))
    return torch.where(is_asked[..., None, :, None], merged, 0).expand(whole).flatten(0, -3)


def can_be_nested(input: AnyTensor, mask: AnyTensor) -> bool:
    """Answer no, when `nn.TransformerEncoder` asks in evaluation whether it may turn a batch into a nested tensor."""
    return False

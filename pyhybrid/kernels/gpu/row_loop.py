"""The one loop behind every product, reduction and gradient on a GPU.

A program owns a tile of rows by channels and steps through the rows' terms together, so each
value has one writer and a fixed order of additions.
"""

# Triton reads annotations as the types of arguments, so pointers have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _read(values, offsets, channel, live, narrow: tl.constexpr, dtype: tl.constexpr):
    """Load a tile of the rows at `offsets`. A missing operand is ones."""
    if values is None:
        tile = tl.full(live.shape, 1, dtype)
    elif narrow:
        tile = tl.load(values + offsets + 0 * channel, live, 0).to(dtype)
    else:
        tile = tl.load(values + offsets + channel, live, 0).to(dtype)
    return tile


@triton.jit
def _locate(axes, count: tl.constexpr, position):
    """Return the offsets of flat positions on a table of `count` axes, and what is left over for a further one."""
    group, first, second = position * 0, position * 0, position * 0
    for axis in tl.static_range(count - 1, -1, -1):
        size = tl.load(axes + 4 * axis)
        step = position % size
        position = position // size
        group += step * tl.load(axes + 4 * axis + 1)
        first += step * tl.load(axes + 4 * axis + 2)
        second += step * tl.load(axes + 4 * axis + 3)
    return group, first, second, position


@triton.jit(
    do_not_specialize=["count", "span", "own_heads", "first_heads", "second_heads"],
    do_not_specialize_on_alignment=["pointers", "first_rows", "second_rows", "own_mask", "first_mask", "second_mask"],
)
def reduce_rows(
    out, first, second, own_gate, first_gate, second_gate,
    pointers, first_rows, second_rows, pieces, count: tl.int64,
    outer, inner, span: tl.int64, own_mask, first_mask, second_mask,
    own_heads, first_heads, second_heads, channels,
    reduction: tl.constexpr, start_value: tl.constexpr, dtype: tl.constexpr, forward: tl.constexpr,
    own_narrow: tl.constexpr, first_narrow: tl.constexpr, second_narrow: tl.constexpr,
    outer_axes: tl.constexpr, inner_axes: tl.constexpr, listed: tl.constexpr,
    piece: tl.constexpr, tile_rows: tl.constexpr, tile_channels: tl.constexpr,
):  # fmt: skip
    """Reduce `count` rows, or pieces of rows. The arguments are those of the CPU's loop."""
    blocks = 1 if own_narrow else tl.cdiv(channels, tile_channels)
    program = tl.program_id(0)
    block, own_head = program % blocks, program // blocks % own_heads
    item = (program // blocks // own_heads).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    exists = item < count

    row, low = item, item * 0
    if pieces is not None:
        row, low = tl.load(pieces + 2 * item, exists, 0), tl.load(pieces + 2 * item + 1, exists, 0)
    group, first_base, second_base = row, item * 0, item * 0
    if outer is not None:
        group, first_base, second_base, _ = _locate(outer, outer_axes, row)
    start = tl.load(pointers + group, exists, 0).to(tl.int64)
    candidates = (tl.load(pointers + group + 1, exists, 0) - start) * span
    if own_mask is not None:
        candidates = tl.where(tl.load(own_mask + row, exists, 0) != 0, candidates, 0)
    # A long row is left to its pieces, so no tile waits long for one of its rows.
    steps = tl.where(candidates > piece, 0, candidates) if pieces is None else tl.minimum(candidates - low, piece)
    most = tl.max(steps).to(tl.int32)

    own = (row * own_heads + own_head) * (1 if own_narrow else channels)
    summed_heads = tl.where(own_heads == 1, tl.maximum(first_heads, second_heads), 1)
    channel_blocks = tl.cdiv(channels, tile_channels) if own_narrow else 1
    total = tl.full((tile_rows, tile_channels), start_value, dtype)
    reached = item < 0
    # The loops use `while` because Triton's interpreter cannot take `range` of a computed value on NumPy 2.4.
    sweep = most * 0
    while sweep < summed_heads * channel_blocks:
        head = own_head + sweep // channel_blocks
        channel = (block + sweep % channel_blocks) * tile_channels + tl.arange(0, tile_channels)[None, :]
        inside = exists & (channel < channels)
        own_value = _read(own_gate, own, channel, inside, own_narrow, dtype)
        step = most * 0
        while step < most:
            allowed = step < steps
            term, i, j = low + step, first_base, second_base
            if inner is not None:
                if inner_axes == 1 and not listed:
                    i, j = i + term * tl.load(inner + 2), j + term * tl.load(inner + 3)
                else:
                    _, along_first, along_second, term = _locate(inner, inner_axes, term)
                    i, j = i + along_first, j + along_second
            if listed:
                i += tl.load(first_rows + start + term, allowed, 0)
                j += tl.load(second_rows + start + term, allowed, 0)
            if first_mask is not None:
                allowed &= tl.load(first_mask + i, allowed, 0) != 0
            if second_mask is not None:
                allowed &= tl.load(second_mask + j, allowed, 0) != 0
            reached |= allowed

            live = inside & allowed
            i = (i * first_heads + tl.minimum(head, first_heads - 1)) * (1 if first_narrow else channels)
            j = (j * second_heads + tl.minimum(head, second_heads - 1)) * (1 if second_narrow else channels)
            product = _read(first, i, channel, live, first_narrow, dtype)
            product *= _read(second, j, channel, live, second_narrow, dtype)
            if (own_gate if forward else first_gate) is not None:
                first_value = _read(first_gate, i, channel, live, first_narrow, dtype)
                source = (first_value if forward else own_value) * _read(
                    second_gate, j, channel, live, second_narrow, dtype
                )
                live &= (source == (own_value if forward else first_value)) | (source != source)
            if reduction == "sum":
                total += tl.where(live, product, 0)
            elif reduction == "mul":
                total *= tl.where(live, product, 1)
            else:
                better = product > total if reduction == "max" else product < total
                total = tl.where(live & (better | (product != product)), product, total)
            step += 1
        sweep += 1

    if pieces is None and (reduction == "max" or reduction == "min"):
        total = tl.where(reached, total, 0)
    target = item * own_heads + own_head
    if own_narrow:
        tl.store(out + target, tl.sum(total, 1, keep_dims=True), exists)
    else:
        written = block * tile_channels + tl.arange(0, tile_channels)[None, :]
        mask = exists & (written < channels)
        tl.store(out + target * channels + written, total, mask)

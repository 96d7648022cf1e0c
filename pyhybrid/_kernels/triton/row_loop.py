"""The one loop behind every product, reduction and gradient on a GPU.

A program owns a tile of rows by channels and steps through the rows' terms together, so each
value has one writer and a fixed order of additions.
"""

# Triton reads annotations as the types of arguments, so pointers have none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _place(row, head, heads, channel, channels, narrow: tl.constexpr, interleaved: tl.constexpr):
    """Return the offsets of a tile, in rows stored `[heads, channels]` or, if interleaved, `[channels, heads]`."""
    if narrow:
        offsets = row * heads + head + 0 * channel
    elif interleaved:
        offsets = (row * channels + channel) * heads + head
    else:
        offsets = (row * heads + head) * channels + channel
    return offsets


@triton.jit
def _read(values, offsets, live, dtype: tl.constexpr):
    """Load a tile. A missing operand is ones."""
    return tl.full(live.shape, 1, dtype) if values is None else tl.load(values + offsets, live, 0).to(dtype)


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
    do_not_specialize=["count", "span", "own_heads", "first_heads", "second_heads", "third_heads"],
    do_not_specialize_on_alignment=["pointers", "first_rows", "second_rows", "own_mask", "first_mask", "second_mask"],
)
def reduce_rows(
    out, first, second, third, own_gate, first_gate, second_gate, entry_starts, components, coefficients,
    pointers, first_rows, second_rows, pieces, count: tl.int64,
    outer, inner, span: tl.int64, own_mask, first_mask, second_mask,
    own_heads, first_heads, second_heads, third_heads, channels,
    reduction: tl.constexpr, start_value: tl.constexpr, dtype: tl.constexpr, forward: tl.constexpr,
    own_narrow: tl.constexpr, first_narrow: tl.constexpr, second_narrow: tl.constexpr, third_narrow: tl.constexpr,
    outer_axes: tl.constexpr, inner_axes: tl.constexpr, listed: tl.constexpr,
    planar: tl.constexpr, source: tl.constexpr,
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

    # A sweep over the terms takes one block of channels, and one head or one coefficient.
    if components is None:
        first_head, summed_heads = own_head, tl.where(own_heads == 1, tl.maximum(first_heads, second_heads), 1)
    else:
        first_head = tl.load(entry_starts + own_head)
        summed_heads = tl.load(entry_starts + own_head + 1) - first_head
    channel_blocks = tl.cdiv(channels, tile_channels) if own_narrow else 1
    total = tl.full((tile_rows, tile_channels), start_value, dtype)
    reached = item < 0
    # The loops use `while` because Triton's interpreter cannot take `range` of a computed value on NumPy 2.4.
    sweep = most * 0
    while sweep < summed_heads * channel_blocks:
        head = first_head + sweep // channel_blocks
        if components is None:
            p, q = tl.minimum(head, first_heads - 1), tl.minimum(head, second_heads - 1)
        else:
            p, q = tl.load(components + 4 * head + 1), tl.load(components + 4 * head + 2)
        channel = (block + sweep % channel_blocks) * tile_channels + tl.arange(0, tile_channels)[None, :]
        inside = exists & (channel < channels)
        own = _place(row, own_head, own_heads, channel, channels, own_narrow, False)
        own_value = _read(own_gate, own, inside, dtype)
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
            first_at = _place(i, p, first_heads, channel, channels, first_narrow, planar >= 0)
            second_at = _place(j, q, second_heads, channel, channels, second_narrow, planar >= 0)
            product = _read(first, first_at, live, dtype) * _read(second, second_at, live, dtype)
            if components is not None:
                k, s = row if source == 0 else i if source == 1 else j, tl.load(components + 4 * head + 3)
                third_at = _place(k, s, third_heads, channel, channels, third_narrow, planar != 3)
                product *= tl.load(coefficients + head) * _read(third, third_at, live, dtype)
            if (own_gate if forward else first_gate) is not None:
                first_value = _read(first_gate, first_at, live, dtype)
                term_value = (first_value if forward else own_value) * _read(second_gate, second_at, live, dtype)
                live &= (term_value == (own_value if forward else first_value)) | (term_value != term_value)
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
    if own_narrow:
        tl.store(out + item * own_heads + own_head, tl.sum(total, 1, keep_dims=True), exists)
    else:
        written = block * tile_channels + tl.arange(0, tile_channels)[None, :]
        target = _place(item, own_head, own_heads, written, channels, False, planar > 0)
        tl.store(out + target, total, exists & (written < channels))

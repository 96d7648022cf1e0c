"""Sliding windows."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from pyhybrid import checks
from pyhybrid._functions import indexing, matrices, shapes
from pyhybrid._planning.structures import Pattern
from pyhybrid._runtime.precision import device_with_float64
from pyhybrid._tensor.base import CLASSES, Hybrid
from pyhybrid.checks import InputError

Sizes = int | Sequence[int]


def unfold[H: Hybrid](input: H, dimension: int, size: int, step: int) -> H:
    """Replace a dim by its windows of `size` positions, `step` apart. A new last dim runs through each window."""
    dim = checks.dim(dimension, input.ndim, "dimension")
    length = input.shape[dim]
    if checks.size(size, "size") > length or checks.size(step, "step") < 1:
        raise InputError(f"size is {size} and step is {step}; size may be at most {length}, and step must be positive")
    positions = torch.arange(length, device=input.device).unfold(0, size, step)
    return shapes.movedim(indexing.along(input, dim, positions), dim + 1, -1)


def _patches(image: Sequence[int], like: Hybrid, *window: Sizes) -> Hybrid:
    """Return `[pixels, places in a patch, patches]`, with a 1 wherever a patch reads a pixel."""
    pixels = math.prod(image)
    # Counting from 1 leaves 0 for the margin. float64 holds the numbers exactly.
    numbers = torch.arange(1, pixels + 1, dtype=torch.float64, device=device_with_float64(like.device)).view(1, *image)
    read = F.unfold(numbers, *window).long().to(like.device)  # type: ignore[arg-type]
    places, patches = read.nonzero().T
    ones = torch.ones(len(places), dtype=like.dtype, device=like.device)
    indices = torch.stack([read[places, patches] - 1, places, patches])
    return CLASSES[Pattern](indices, ones, (pixels, *read.shape), fill_value=0 if like._has_fill else None)


def image_to_patches[H: Hybrid](
    input: H, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> H:
    """See `F.unfold`. The margin that `padding` adds has no entries."""
    if input.ndim not in (3, 4):
        raise InputError(f"unfold takes [channels, height, width] or a batch of them, and got {list(input.shape)}")
    patches = _patches(input.shape[-2:], input, kernel_size, dilation, padding, stride)
    read = matrices.matmul(shapes.flatten(input, -2), shapes.flatten(patches, 1))
    return shapes.reshape(read, (*input.shape[:-3], input.shape[-3] * patches.shape[1], patches.shape[2]))


def patches_to_image[H: Hybrid](
    input: H, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> H:
    """See `F.fold`. Each pixel is the sum of the entries that land on it."""
    image = tuple(output_size) if isinstance(output_size, Sequence) else (output_size, output_size)
    patches = _patches(image, input, kernel_size, dilation, padding, stride)
    _, places, count = patches.shape
    if input.ndim not in (2, 3) or input.shape[-2] % places or input.shape[-1] != count:
        raise InputError(f"fold takes [channels * {places}, {count}] or a batch of them, and got {list(input.shape)}")
    rows = shapes.reshape(input, (*input.shape[:-2], input.shape[-2] // places, places * count))
    return shapes.unflatten(matrices.matmul(rows, shapes.t(shapes.flatten(patches, 1))), -1, image)

"""Lines up dense shapes at the right."""

from torch import Tensor

from pyhybrid._kernels.task import Shape
from pyhybrid.checks import InputError


def padded(shape: Shape, ndim: int) -> Shape:
    """Put sizes of 1 in front of a shape."""
    return (1,) * (ndim - len(shape)) + tuple(shape)


def with_dense_dims(values: Tensor, structural: int, ndim: int) -> Tensor:
    """View `values` with `ndim` dims after its first `structural` ones."""
    missing = structural + ndim - values.ndim
    return values[(slice(None),) * structural + (None,) * missing] if missing > 0 else values


def spread(array: Tensor, ndim: int) -> Tensor:
    """View an array that broadcasts over leading dims with `ndim` dims."""
    return array.view(tuple(array.shape) + (1,) * (ndim - array.ndim)) if array.ndim < ndim else array


def trimmed(array: Tensor) -> Tensor:
    """Undo `spread`."""
    return array.view(array.shape[: max([0] + [dim + 1 for dim, size in enumerate(array.shape) if size != 1])])


def diagonal(values: Tensor, labels: str, out: str) -> Tensor:
    """View the leading dims of `values`, named by `labels` with repeats, as the distinct labels `out`."""
    for label in out:
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            values, labels = values.diagonal(0, first, last).movedim(-1, first), labels[:last] + labels[last + 1 :]
    return values.permute([*[labels.index(label) for label in out], *range(len(out), values.ndim)])


def common_shape(*shapes: Shape, what: str = "dense shapes") -> Shape:
    """Return the dense shape that several broadcast to."""
    ndim = max(len(shape) for shape in shapes)
    common = [1] * ndim
    for shape in shapes:
        for dim, size in enumerate(padded(shape, ndim)):
            if common[dim] == 1:
                common[dim] = size
            elif size != 1 and size != common[dim]:
                listing = " and ".join(str(list(shape)) for shape in shapes)
                raise InputError(
                    f"the {what} {listing} do not broadcast; aligned at the right, sizes must be equal or 1"
                )
    return tuple(common)

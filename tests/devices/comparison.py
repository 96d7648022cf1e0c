"""Runs a call on the CPU and on a device, and compares all that comes of it. The CPU has its own tests and oracle."""

import copy

import torch
from torch import Tensor

from pyhybrid import MaskedTensor, SparseTensor, use_kernels
from pyhybrid.data import Batch

CPU = torch.device("cpu")
_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.complex64: 1e-4}


def agree(call, device, *inputs, order=1):
    """Check that `call` gives the CPU's results on `device`, and leaves them there. Return the device's.

    Derivatives up to `order` are compared too, for all floats among the inputs and their parameters.
    """
    with use_kernels("numba"):
        _, expected = _outcome(call, CPU, inputs, order)
    result, found = _outcome(call, device, inputs, order)
    assert len(found) == len(expected)
    for actual, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, Tensor):
            assert actual.device == device
            _close(actual.detach().cpu(), wanted.detach())
        else:
            assert actual == wanted
    return result


def _outcome(call, device, inputs, order):
    leaves = []
    result = call(*[_moved(thing, device, leaves if order else None) for thing in inputs])
    found = latest = list(_parts(result))
    generator = torch.Generator().manual_seed(0)
    for level in range(order):
        outputs = [part for part in latest if isinstance(part, Tensor) and part.requires_grad]
        if outputs:
            upstream = [torch.randint(-2, 3, out.shape, generator=generator).to(device, out.dtype) for out in outputs]
            latest = torch.autograd.grad(
                outputs, leaves, upstream, create_graph=level + 1 < order, materialize_grads=True
            )
            found = [*found, *latest]
    return result, found


def _moved(thing, device, leaves):
    """Return a copy on the device. If there is a list of `leaves`, its floats require gradients and join that."""
    if isinstance(thing, torch.nn.Module):
        thing = copy.deepcopy(thing).to(device)
        if leaves is not None:
            leaves += thing.parameters()
        return thing
    if isinstance(thing, Batch):
        return thing.to(device)
    if not isinstance(thing, Tensor | SparseTensor | MaskedTensor):
        return thing
    thing = thing.to(device)
    values = thing if isinstance(thing, Tensor) else thing._values
    if leaves is None or values is None or not (values.is_floating_point() or values.is_complex()):
        return thing
    leaves.append(values.detach().requires_grad_())
    return leaves[-1] if isinstance(thing, Tensor) else thing.with_values(leaves[-1])


def _parts(result):
    """Yield the tensors and plain Python values that make up a result."""
    if isinstance(result, SparseTensor):
        yield from ("sparse", result.shape, result.indices, result.values)
        yield result.fill_value
    elif isinstance(result, MaskedTensor):
        yield from ("masked", result.mask, result.data)
    elif isinstance(result, list | tuple):
        for part in result:
            yield from _parts(part)
    else:
        yield result


def _close(actual, wanted):
    tolerance = scale = 0
    if wanted.numel() and (wanted.is_floating_point() or wanted.is_complex()):
        tolerance = _TOLERANCE.get(wanted.dtype, 1e-10)
        # Sums of many terms cancel, so the error is measured against the largest value.
        scale = max(float(wanted.abs().nan_to_num(0, 0, 0).max()), 1)
    torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)

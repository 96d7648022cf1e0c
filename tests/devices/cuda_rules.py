"""Where an aten operator is known to behave differently on CUDA than on the CPU."""

import torch

#: These take indices from the host, and upload them.
INDEXING = {"index", "_unsafe_index", "index_put_", "_index_put_impl_"}

# The size of the result, or the result itself, must reach the host.
_WAITS = {
    "_local_scalar_dense": 1,
    "_unique": 1,
    "_unique2": 1,
    "bincount": 2,
    "equal": 1,
    "masked_select": 1,
    "nonzero": 1,
    "unique_consecutive": 1,
    "unique_dim": 1,
    "unique_dim_consecutive": 1,
}
_BLAS = {"addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "vdot"}


def waits(name, args, kwargs):
    """Return how often the operator waits for the device."""
    if name == "repeat_interleave" and kwargs.get("output_size") is None and args[0].numel():
        return 2  # for the total, and to check the signs
    if name in INDEXING:
        return sum(index is not None and (index.dtype is torch.bool or index.is_cpu) for index in args[1])
    return _WAITS.get(name, 0)


def check(name, args):
    """Raise if CUDA has no kernel for the call."""
    name = name.removesuffix("_")
    if name in _BLAS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f"{name} is not implemented for {args[0].dtype} on CUDA")
    if name in ("scatter_reduce", "index_reduce") and args[4] not in ("sum", "mean"):
        if args[0].is_complex() or args[0].dtype is torch.bool:
            raise NotImplementedError(f"{name} with {args[4]!r} is not implemented for {args[0].dtype} on CUDA")
        if torch.are_deterministic_algorithms_enabled() and (args[4] == "prod" or name == "index_reduce"):
            raise RuntimeError(f"{name} with {args[4]!r} does not have a deterministic implementation on CUDA")
